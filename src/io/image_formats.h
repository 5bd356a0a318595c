// JPEG through TurboJPEG and PNG through libspng. Each library is opened on first use.
#pragma once

#include "io/image.h"

#define CUT_SHORT "it is cut short"

// The bytes of a file. Start it as zeros, and call `release`, if it is set, even after a failure.
typedef struct Encoded {
  void *bytes;
  size_t size;
  void (*release)(void *bytes);
} Encoded;

// These give the pixels as they are stored, and set `*orientation` if the file has EXIF data.
Error jpeg_decode(Image *image, const uint8_t *bytes, size_t size, int *orientation);
Error png_decode(Image *image, const uint8_t *bytes, size_t size, int *orientation);

// These take a picture that is laid out as by `image_new`.
Error jpeg_encode(Picture picture, int quality, Encoded *out);
Error png_encode(Picture picture, Encoded *out);

// From 1 to 8, by the TIFF structure in EXIF data. Data that makes no sense gives 1, for upright.
int exif_orientation(const uint8_t *tiff, size_t size);
