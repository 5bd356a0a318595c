// Pictures in host memory. Any thread may call these functions, and none touches a tensor.
#pragma once

#include "core/array.h"

enum { MOST_PIXELS = 1 << 28, LONGEST_SIDE = 1 << 20 };

// A view of 8-bit samples. Steps are in bytes, and may be 0 or negative, so that to crop, turn or
// mirror a picture copies nothing.
typedef struct Picture {
  uint8_t *data;
  int64_t channels, height, width;
  int64_t channel_step, row_step, column_step;
} Picture;

typedef struct Box {
  int64_t top, left, height, width;
} Box;

// A picture that owns its samples. Start it as zeros, and free it even after a failure.
typedef struct Image {
  Picture view;
  uint8_t *memory;
} Image;

static inline Picture picture_planar(uint8_t *data, int64_t channels, int64_t height,
                                     int64_t width) {
  return (Picture){data, channels, height, width, height * width, width, 1};
}

static inline uint8_t *picture_at(Picture p, int64_t channel, int64_t row, int64_t column) {
  return p.data + channel * p.channel_step + row * p.row_step + column * p.column_step;
}

static inline Picture picture_crop(Picture p, Box box) {
  p.data = picture_at(p, 0, box.top, box.left);
  p.height = box.height;
  p.width = box.width;
  return p;
}

static inline Picture picture_transpose(Picture p) {
  return (Picture){p.data,         p.channels,    p.width,   p.height,
                   p.channel_step, p.column_step, p.row_step};
}

static inline Picture picture_mirror(Picture p) {
  p.data = picture_at(p, 0, 0, p.width - 1);
  p.column_step = -p.column_step;
  return p;
}

Error picture_check_size(int64_t height, int64_t width);
void picture_copy(Picture from, Picture to);

// Gives an empty image zeros, with each pixel's channels side by side.
Error image_new(Image *image, int64_t channels, int64_t height, int64_t width);
void image_free(Image *image);

// Decodes a JPEG or a PNG, upright. `channels` is 1 for grey, 2 for that and alpha, 3 for RGB, 4
// for RGBA, or 0 for whichever the file has.
Error image_decode(Image *image, const uint8_t *bytes, size_t size, int channels);
Error image_read(Image *image, const char *path, int channels);
