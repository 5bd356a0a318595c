#include "io/image.h"

#include <stdlib.h>
#include <string.h>

#include "io/image_formats.h"
#include "io/reader.h"

enum { MOST_BYTES = 1 << 30, SIGNATURE_BYTES = 12 };
enum { COPIED_COLUMNS = 256 };  // as many lines of a turned picture as stay in the cache

Error picture_check_size(int64_t height, int64_t width) {
  if (height < 1 || width < 1) return "it has no pixels";
  if (larger(height, width) <= LONGEST_SIDE && height * width <= MOST_PIXELS) return NULL;
  return fail(
      "a height of %lld and a width of %lld are over the limit of 2^28 pixels, or 2^20 a side",
      (long long)height, (long long)width);
}

void picture_copy(Picture from, Picture to) {
  for (int64_t left = 0; left < to.width; left += COPIED_COLUMNS) {
    int64_t count = smaller(COPIED_COLUMNS, to.width - left);
    for (int64_t y = 0; y < to.height; y++) {
      for (int64_t c = 0; c < to.channels; c++) {
        const uint8_t *in = picture_at(from, c, y, left);
        uint8_t *out = picture_at(to, c, y, left);
#pragma GCC unroll 4
        for (int64_t x = 0; x < count; x++) out[x * to.column_step] = in[x * from.column_step];
      }
    }
  }
}

Error image_new(Image *image, int64_t channels, int64_t height, int64_t width) {
  TRY(picture_check_size(height, width));
  image->memory = calloc((size_t)(height * width), (size_t)channels);
  image->view = (Picture){image->memory, channels, height, width, 1, width * channels, channels};
  return image->memory ? NULL : OUT_OF_HOST_MEMORY;
}

void image_free(Image *image) {
  free(image->memory);
  *image = (Image){0};
}

static size_t tiff_number(const uint8_t *tiff, size_t at, int bytes) {
  size_t number = 0;
  for (int i = 0; i < bytes; i++)
    number = number << 8 | tiff[at + (*tiff == 'M' ? i : bytes - 1 - i)];
  return number;
}

int exif_orientation(const uint8_t *tiff, size_t size) {
  enum { ENTRY_BYTES = 12, ORIENTATION = 0x112, LONG = 4 };
  if (size < 8 || (memcmp(tiff, "II*\0", 4) != 0 && memcmp(tiff, "MM\0*", 4) != 0)) return 1;
  size_t at = tiff_number(tiff, 4, 4) + 2;
  if (at > size) return 1;
  for (size_t left = tiff_number(tiff, at - 2, 2); left > 0 && at + ENTRY_BYTES <= size; left--) {
    if (tiff_number(tiff, at, 2) == ORIENTATION) {
      size_t value = tiff_number(tiff, at + 8, tiff_number(tiff, at + 2, 2) == LONG ? 4 : 2);
      return value >= 1 && value <= 8 ? (int)value : 1;
    }
    at += ENTRY_BYTES;
  }
  return 1;
}

static Picture upright(Picture p, int orientation) {
  if (orientation > 4) p = picture_transpose(p);
  int turn = (orientation - 1) % 4;
  if (turn == 1 || turn == 2) p = picture_mirror(p);
  return turn >= 2 ? picture_transpose(picture_mirror(picture_transpose(p))) : p;
}

// Grey is BT.601's luma in 16 bits, as in Pillow. Alpha is dropped, and never blended.
static void convert_pixel(const uint8_t *in, int64_t step, int64_t from, uint8_t *out, int to) {
  int64_t next = from < 3 ? 0 : step;
  if (to < 3) {
    out[0] = (uint8_t)((19595 * in[0] + 38470 * in[next] + 7471 * in[2 * next] + 32768) >> 16);
  } else {
    for (int c = 0; c < 3; c++) out[c] = in[c * next];
  }
  if (to % 2 == 0) out[to - 1] = from % 2 == 0 ? in[(from - 1) * step] : 255;
}

static Error convert(Image *image, int channels) {
  Picture from = image->view;
  if (channels == 0 || channels == from.channels) return NULL;
  if (channels == 3 || (channels == 1 && from.channels == 2)) {  // a view will do
    if (from.channels < 3) image->view.channel_step = 0;
    image->view.channels = channels;
    return NULL;
  }
  Image made = {0};
  TRY(image_new(&made, channels, from.height, from.width));
  for (int64_t y = 0; y < from.height; y++) {
    for (int64_t x = 0; x < from.width; x++) {
      convert_pixel(picture_at(from, 0, y, x), from.channel_step, from.channels,
                    picture_at(made.view, 0, y, x), channels);
    }
  }
  image_free(image);
  *image = made;
  return NULL;
}

static Error check_signature(const uint8_t *bytes, size_t size) {
  static const struct {
    size_t at;
    const char *text, *refused;
  } KNOWN[] = {
      {0, "\xff\xd8\xff"}, {0, "\x89PNG"},     {0, "GIF8", "GIF"},  {8, "WEBP", "WebP"},
      {0, "BM", "BMP"},    {0, "II*", "TIFF"}, {8, "heic", "HEIC"}, {8, "avif", "AVIF"},
  };
  for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++) {
    size_t at = KNOWN[i].at, length = strlen(KNOWN[i].text);
    if (at + length > size || memcmp(bytes + at, KNOWN[i].text, length) != 0) continue;
    if (!KNOWN[i].refused) return NULL;
    return fail("it looks like %s; only JPEG and PNG are supported", KNOWN[i].refused);
  }
  return size == 0 ? "it is empty" : "it is neither a JPEG nor a PNG";
}

Error image_decode(Image *image, const uint8_t *bytes, size_t size, int channels) {
  int orientation = 1;
  TRY(check_signature(bytes, size));
  TRY((bytes[0] == 0xff ? jpeg_decode : png_decode)(image, bytes, size, &orientation));
  TRY(convert(image, channels));
  image->view = upright(image->view, orientation);
  return NULL;
}

static Error read_whole(Reader *reader, uint8_t **bytes) {
  uint8_t start[SIGNATURE_BYTES];
  int64_t head = smaller(reader->size, SIGNATURE_BYTES);
  TRY(reader_bytes(reader, (char *)start, head));
  TRY(check_signature(start, (size_t)head));
  if (reader->size > MOST_BYTES) return "it is over the limit of 1 GiB for a picture";
  *bytes = malloc((size_t)reader->size);
  if (!*bytes) return OUT_OF_HOST_MEMORY;
  memcpy(*bytes, start, (size_t)head);
  return reader_bytes(reader, (char *)*bytes + head, reader->size - head);
}

Error image_read(Image *image, const char *path, int channels) {
  Reader reader;
  uint8_t *bytes = NULL;
  Error error = reader_open(&reader, path);
  if (!error) error = read_whole(&reader, &bytes);
  if (!error) error = image_decode(image, bytes, (size_t)reader.size, channels);
  reader_close(&reader);
  free(bytes);
  return error;
}
