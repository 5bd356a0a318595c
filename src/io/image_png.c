#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "io/image_formats.h"

// libspng's numbers.
enum { FORMAT_RGBA8 = 1, FORMAT_RGB8 = 4, FORMAT_G8 = 64, FORMAT_PNG = 256 };
enum { END_OF_FILE = -1, NO_SUCH_CHUNK = 73 };
enum { APPLY_TRNS = 1, ENCODER = 2, FINALIZE = 2, ENCODE_TO_BUFFER = 12 };

// The bits of PNG's colour type.
enum { HAS_COLOR = 2, HAS_ALPHA = 4 };

enum { MOST_METADATA = 1 << 26 };  // bytes, once inflated
enum { BEST_DEFLATE = 1032 };      // the most bytes that one can stand for

typedef struct Header {
  uint32_t width, height;
  uint8_t bits, color_type, compression, filter, interlace;
} Header;

typedef struct Transparency {
  uint16_t gray, red, green, blue;
  uint32_t count;
  uint8_t alphas[256];
} Transparency;

typedef struct Exif {
  size_t size;
  const uint8_t *data;
} Exif;

static struct {
  void *(*ctx_new)(int flags);
  void (*ctx_free)(void *);
  int (*set_png_buffer)(void *, const void *bytes, size_t size);
  int (*set_chunk_limits)(void *, size_t each, size_t all);
  int (*set_option)(void *, int option, int value);
  int (*set_ihdr)(void *, Header *);
  int (*get_ihdr)(void *, Header *);
  int (*get_trns)(void *, Transparency *);
  int (*get_exif)(void *, Exif *);
  int (*decode_image)(void *, void *pixels, size_t size, int format, int flags);
  int (*decode_chunks)(void *);
  int (*encode_image)(void *, const void *pixels, size_t size, int format, int flags);
  void *(*get_png_buffer)(void *, size_t *size, int *status);
  const char *(*strerror)(int status);
  bool is_open;
} spng;

static void open_once(void) {
  void *library = dlopen("libspng.so.0", RTLD_NOW | RTLD_NODELETE);
#define FIND(name) (*(void **)&spng.name = dlsym(library, "spng_" #name))
  spng.is_open = library && FIND(ctx_new) && FIND(ctx_free) && FIND(set_png_buffer) &&
                 FIND(set_chunk_limits) && FIND(set_option) && FIND(set_ihdr) && FIND(get_ihdr) &&
                 FIND(get_trns) && FIND(get_exif) && FIND(decode_image) && FIND(decode_chunks) &&
                 FIND(encode_image) && FIND(get_png_buffer) && FIND(strerror);
}

static Error open_context(int flags, void **context) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_once);
  if (!spng.is_open) return "PNG needs libspng; on Debian or Ubuntu, install libspng0";
  *context = spng.ctx_new(flags);
  return *context ? NULL : OUT_OF_HOST_MEMORY;
}

static Error decoding(int status) {
  if (status == END_OF_FILE) return CUT_SHORT;
  return status == 0 ? NULL : fail("it cannot be decoded: %s", spng.strerror(status));
}

static Error decode(void *context, Image *image, size_t size, int *orientation) {
  Header h;
  TRY(decoding(spng.set_chunk_limits(context, MOST_METADATA, MOST_METADATA)));
  TRY(decoding(spng.get_ihdr(context, &h)));
  TRY(picture_check_size(h.height, h.width));
  if ((size_t)h.height * h.width * h.bits / 8 / BEST_DEFLATE > size) return CUT_SHORT;
  Transparency transparency;
  int status = spng.get_trns(context, &transparency);
  if (status != NO_SUCH_CHUNK) TRY(decoding(status));
  bool has_alpha = status == 0 || h.color_type & HAS_ALPHA, has_color = h.color_type & HAS_COLOR;
  // libspng has narrower formats for only some kinds of grey.
  int stored = has_alpha ? 4 : has_color || h.bits > 8 ? 3 : 1;
  int format = stored == 4 ? FORMAT_RGBA8 : stored == 3 ? FORMAT_RGB8 : FORMAT_G8;
  TRY(image_new(image, stored, h.height, h.width));
  TRY(decoding(spng.decode_image(context, image->memory, (size_t)stored * h.height * h.width,
                                 format, has_alpha ? APPLY_TRNS : 0)));
  TRY(decoding(spng.decode_chunks(context)));
  if (!has_color) {
    image->view.channels = 1 + has_alpha;
    image->view.channel_step = 3;
  }
  Exif exif;
  if (spng.get_exif(context, &exif) == 0) *orientation = exif_orientation(exif.data, exif.size);
  return NULL;
}

Error png_decode(Image *image, const uint8_t *bytes, size_t size, int *orientation) {
  // A file with no whole IEND chunk is refused before any of it is decoded.
  if (!memmem(bytes, size - 4, "\0\0\0\0IEND", 8)) return CUT_SHORT;
  void *context = NULL;
  TRY(open_context(0, &context));
  Error error = decoding(spng.set_png_buffer(context, bytes, size));
  if (!error) error = decode(context, image, size, orientation);
  spng.ctx_free(context);
  return error;
}

Error png_encode(Picture p, Encoded *out) {
  void *context = NULL;
  TRY(open_context(ENCODER, &context));
  int color_type = (p.channels > 2 ? HAS_COLOR : 0) | (p.channels % 2 == 0 ? HAS_ALPHA : 0);
  Header header = {(uint32_t)p.width, (uint32_t)p.height, 8, (uint8_t)color_type};
  size_t size = (size_t)(p.channels * p.height * p.width);
  int status = spng.set_option(context, ENCODE_TO_BUFFER, 1);
  if (status == 0) status = spng.set_ihdr(context, &header);
  if (status == 0) status = spng.encode_image(context, p.data, size, FORMAT_PNG, FINALIZE);
  if (status == 0) out->bytes = spng.get_png_buffer(context, &out->size, &status);
  out->release = free;
  spng.ctx_free(context);
  return status == 0 ? NULL : fail("%s", spng.strerror(status));
}
