#include "io/image_resize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 32 };  // lines that are resized side by side, in vectors
enum { MOST_SHIFT = 22 };

static double sinc(double x) { return x == 0 ? 1 : sin(M_PI * x) / (M_PI * x); }

// A filter's number is also how far it reaches. The cubic is Keys', with a = -0.5.
static double response(Filter filter, double x) {
  if (x >= filter) return 0;
  if (filter == BILINEAR) return 1 - x;
  if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2;
}

// Sets the weights of result i, and gives its first sample. Near the end, the span moves back to
// stay inside the line.
static int64_t weigh(Filter filter, int64_t from, int64_t to, int64_t i, int64_t span, double *w) {
  if (filter == NEAREST || from == to) {
    *w = 1;
    return smaller((int64_t)(((float)i + 0.5F) * ((float)from / (float)to)), from - 1);
  }
  double scale = (double)from / (double)to, stretch = fmax(scale, 1), total = 0;
  double center = scale * ((double)i + 0.5), reach = filter * stretch;
  int64_t low = larger((int64_t)(center - reach + 0.5), 0), first = smaller(low, from - span);
  int64_t past = smaller((int64_t)(center + reach + 0.5), first + span);
  for (int64_t at = low; at < past; at++) {
    w[at - first] = response(filter, fabs(((double)at - center + 0.5) * (1 / stretch)));
    total += w[at - first];
  }
  for (int64_t k = 0; k < span; k++) w[k] /= total;
  return first;
}

Error taps_init(Taps *taps, Filter filter, int64_t from, int64_t to) {
  if (larger(from, to) > LONGEST_SIDE) return "it is over the limit of 2^20 pixels a side";
  double reach = from == to ? 0 : filter * fmax((double)from / (double)to, 1), largest = 0;
  int64_t span = taps->span = smaller((int64_t)(2 * reach) + 1, from);
  taps->firsts = calloc((size_t)to, sizeof *taps->firsts);
  taps->weights = calloc((size_t)(to * span), sizeof *taps->weights);
  taps->whole = calloc((size_t)(to * span), sizeof *taps->whole);
  if (!taps->firsts || !taps->weights || !taps->whole) return OUT_OF_HOST_MEMORY;
  for (int64_t i = 0; i < to; i++) {
    taps->firsts[i] = weigh(filter, from, to, i, span, taps->weights + i * span);
  }
  for (int64_t k = 0; k < to * span; k++) largest = fmax(largest, taps->weights[k]);
  int shift = 1;
  while (shift < MOST_SHIFT && ldexp(largest, shift + 1) + 0.5 < 1 << 15) shift++;
  for (int64_t k = 0; k < to * span; k++) {
    taps->whole[k] = (int16_t)(taps->weights[k] * (1 << shift) + copysign(0.5, taps->weights[k]));
  }
  taps->shift = shift;
  return NULL;
}

void taps_free(Taps *taps) {
  free(taps->firsts);
  free(taps->weights);
  free(taps->whole);
  *taps = (Taps){0};
}

static void blend(const uint8_t *restrict samples, const int16_t *weights, int64_t span, int shift,
                  uint8_t *restrict out) {
  int32_t sums[LANES];
  for (int lane = 0; lane < LANES; lane++) sums[lane] = 1 << (shift - 1);
  for (int64_t k = 0; k < span; k++) {
    for (int lane = 0; lane < LANES; lane++) sums[lane] += samples[k * LANES + lane] * weights[k];
  }
  for (int lane = 0; lane < LANES; lane++) {
    int16_t value = (int16_t)(sums[lane] >> shift), floored = (int16_t)(value < 0 ? 0 : value);
    out[lane] = (uint8_t)(floored > 255 ? 255 : floored);
  }
}

static inline void move(const uint8_t *in, int64_t in_step, uint8_t *out, int64_t out_step,
                        int64_t lanes) {
  if (lanes == LANES && in_step == 1 && out_step == 1) {
    memcpy(out, in, LANES);
    return;
  }
#pragma GCC unroll 8
  for (int64_t lane = 0; lane < lanes; lane++) out[lane * out_step] = in[lane * in_step];
}

// The samples that `count` results from `first` read.
static int64_t reach_of(const Taps *taps, int64_t first, int64_t count) {
  return taps->firsts[first + count - 1] + taps->span - taps->firsts[first];
}

// Resizes each row. `from` starts at the first sample that result `first` reads.
static Error resize_rows(Picture from, const Taps *taps, int64_t first, Picture to) {
  uint8_t *strip = calloc((size_t)from.width, LANES), out[LANES];
  if (!strip) return OUT_OF_HOST_MEMORY;
  for (int64_t y = 0; y < to.height; y += LANES) {
    int64_t lanes = smaller(LANES, to.height - y);
    for (int64_t c = 0; c < to.channels; c++) {
      for (int64_t x = 0; x < from.width; x++) {
        move(picture_at(from, c, y, x), from.row_step, strip + x * LANES, 1, lanes);
      }
      for (int64_t x = 0; x < to.width; x++) {
        blend(strip + (taps->firsts[first + x] - taps->firsts[first]) * LANES,
              taps->whole + (first + x) * taps->span, taps->span, taps->shift, out);
        move(out, 1, picture_at(to, c, y, x), to.row_step, lanes);
      }
    }
  }
  free(strip);
  return NULL;
}

static Error resize_both(Picture from, const Taps *down, const Taps *across, int64_t top,
                         int64_t left, Picture to) {
  Box read = {down->firsts[top], across->firsts[left], reach_of(down, top, to.height),
              reach_of(across, left, to.width)};
  Image between = {0};
  Error error = image_new(&between, to.channels, read.height, to.width);
  Picture planes = picture_planar(between.memory, to.channels, read.height, to.width);
  if (!error) error = resize_rows(picture_crop(from, read), across, left, planes);
  if (!error) error = resize_rows(picture_transpose(planes), down, top, picture_transpose(to));
  image_free(&between);
  return error;
}

Error picture_resize(Picture from, Filter filter, int64_t height, int64_t width, int64_t top,
                     int64_t left, Picture to) {
  if (height == from.height && width == from.width) {
    picture_copy(picture_crop(from, (Box){top, left, to.height, to.width}), to);
    return NULL;
  }
  Taps down = {0}, across = {0};
  Error error = taps_init(&down, filter, from.height, height);
  if (!error) error = taps_init(&across, filter, from.width, width);
  if (!error) error = resize_both(from, &down, &across, top, left, to);
  taps_free(&down);
  taps_free(&across);
  return error;
}
