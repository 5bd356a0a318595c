// Antialiased resizing. The arithmetic is that of torchvision on uint8, so the bytes are the same:
// 16-bit weights, first across and then down, with a rounding after each.
#pragma once

#include "io/image.h"

typedef enum Filter { NEAREST, BILINEAR, BICUBIC, LANCZOS } Filter;

// Result i is the sum over k < span of weights[i * span + k] times sample firsts[i] + k.
typedef struct Taps {
  int64_t span;
  int64_t *firsts;
  double *weights;
  int16_t *whole;  // the weights times 2^shift
  int shift;
} Taps;

// For a line of `from` samples that becomes one of `to`. Start with zeros, and free them even after
// a failure.
Error taps_init(Taps *taps, Filter filter, int64_t from, int64_t to);
void taps_free(Taps *taps);

// Fills `to` with the part at `top` and `left` of what `from` would be at this height and width.
Error picture_resize(Picture from, Filter filter, int64_t height, int64_t width, int64_t top,
                     int64_t left, Picture to);
