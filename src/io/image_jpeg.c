#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "io/image_formats.h"

// TurboJPEG's numbers.
enum { FORMAT_RGB = 0, FORMAT_GRAY = 6, FORMAT_CMYK = 11 };
enum { SAMPLING_420 = 2, SAMPLING_GRAY = 3 };
enum { ACCURATE_DCT = 4096, LIMIT_SCANS = 32768 };

// JPEG's markers.
enum { SOF0 = 0xc0, SOF2 = 0xc2, SOF9 = 0xc9, SOF10 = 0xca, RST0 = 0xd0, EOI = 0xd9, APP1 = 0xe1 };

static struct {
  void *(*InitDecompress)(void);
  void *(*InitCompress)(void);
  int (*Decompress2)(void *, const uint8_t *bytes, unsigned long size, uint8_t *pixels, int width,
                     int pitch, int height, int format, int flags);
  int (*Compress2)(void *, const uint8_t *pixels, int width, int pitch, int height, int format,
                   void **bytes, unsigned long *size, int sampling, int quality, int flags);
  const char *(*GetErrorStr2)(void *);
  int (*Destroy)(void *);
  void (*Free)(void *bytes);
  bool is_open;
} tj;

static void open_once(void) {
  void *library = dlopen("libturbojpeg.so.0", RTLD_NOW | RTLD_NODELETE);
#define FIND(name) (*(void **)&tj.name = dlsym(library, "tj" #name))
  tj.is_open = library && FIND(InitDecompress) && FIND(InitCompress) && FIND(Decompress2) &&
               FIND(Compress2) && FIND(GetErrorStr2) && FIND(Destroy) && FIND(Free);
}

static Error open_library(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_once);
  return tj.is_open ? NULL : "JPEG needs libturbojpeg; on Debian or Ubuntu, install libturbojpeg0";
}

typedef struct Frame {
  int marker, bits, height, width, channels;
} Frame;

// TurboJPEG gives no EXIF data, no size for unusual subsampling, and only the first of its
// warnings, one of which tells of a cut file. So the markers are walked here, to the last.
static Error survey(const uint8_t *at, const uint8_t *end, Frame *frame, int *orientation) {
  bool has_exif = false;
  while ((at = memchr(at, 0xff, (size_t)(end - at))) && end - at >= 2) {
    int marker = *++at;
    if (marker == EOI) return frame->marker ? NULL : "it is damaged, or a lossless JPEG";
    if (marker < SOF0 || marker == 0xff || (marker >= RST0 && marker < EOI)) continue;
    int length = end - at < 3 ? -1 : at[1] << 8 | at[2];
    if (length < 0 || length >= end - at) break;
    const uint8_t *body = at + 3;
    bool is_frame = marker <= SOF2 || marker == SOF9 || marker == SOF10;
    if (is_frame && length >= 8 && !frame->marker) {
      *frame = (Frame){marker, body[0], body[1] << 8 | body[2], body[3] << 8 | body[4], body[5]};
    } else if (marker == APP1 && length >= 8 && !has_exif && memcmp(body, "Exif\0", 6) == 0) {
      *orientation = exif_orientation(body + 6, (size_t)length - 8);
      has_exif = true;
    }
    at += 1 + length;
  }
  return CUT_SHORT;
}

// Cameras and editors write files that draw these warnings, and whose pixels are all there.
static bool is_harmless(const char *message) {
  return strstr(message, "extraneous bytes") || strstr(message, "unknown JFIF revision") ||
         strstr(message, "Invalid SOS parameters") || strstr(message, "Unknown Adobe color");
}

// Inks are stored inverted, as Adobe's programs write them. No colour profile is applied.
static void inks_to_rgb(Picture *p) {
  for (uint8_t *at = p->data, *end = at + 4 * p->height * p->width; at < end; at += 4) {
    for (int c = 0; c < 3; c++) at[c] = (uint8_t)((at[c] * at[3] + 127) / 255);
  }
  p->channels = 3;
}

Error jpeg_decode(Image *image, const uint8_t *bytes, size_t size, int *orientation) {
  Frame f = {0};
  TRY(open_library());
  TRY(survey(bytes, bytes + size, &f, orientation));
  if (f.bits != 8) return fail("it is a JPEG of %d bits; only 8 are supported", f.bits);
  if (f.channels < 1 || f.channels == 2 || f.channels > 4) {
    return fail("it is a JPEG of %d channels; only 1, 3 and 4 are supported", f.channels);
  }
  TRY(picture_check_size(f.height, f.width));
  // Huffman codes spend at least a bit on each block of 64 pixels.
  if (f.marker <= SOF2 && (size_t)f.height * (size_t)f.width / 512 > size) return CUT_SHORT;
  TRY(image_new(image, f.channels, f.height, f.width));
  void *decoder = tj.InitDecompress();
  if (!decoder) return OUT_OF_HOST_MEMORY;
  int format = f.channels == 1 ? FORMAT_GRAY : f.channels == 3 ? FORMAT_RGB : FORMAT_CMYK;
  Error error = NULL;
  if (tj.Decompress2(decoder, bytes, size, image->memory, f.width, f.width * f.channels, f.height,
                     format, ACCURATE_DCT | LIMIT_SCANS) != 0) {
    const char *message = tj.GetErrorStr2(decoder);
    if (!is_harmless(message)) error = fail("it cannot be decoded: %s", message);
  }
  tj.Destroy(decoder);
  if (!error && f.channels == 4) inks_to_rgb(&image->view);
  return error;
}

Error jpeg_encode(Picture p, int quality, Encoded *out) {
  TRY(open_library());
  if (p.channels % 2 == 0) return "a JPEG holds no alpha; drop that channel, or save a PNG";
  void *encoder = tj.InitCompress();
  if (!encoder) return OUT_OF_HOST_MEMORY;
  bool is_gray = p.channels == 1;
  unsigned long size = 0;
  int status = tj.Compress2(encoder, p.data, (int)p.width, 0, (int)p.height,
                            is_gray ? FORMAT_GRAY : FORMAT_RGB, &out->bytes, &size,
                            is_gray ? SAMPLING_GRAY : SAMPLING_420, quality, ACCURATE_DCT);
  Error error = status == 0 ? NULL : fail("%s", tj.GetErrorStr2(encoder));
  tj.Destroy(encoder);
  out->size = size;
  out->release = tj.Free;
  return error;
}
