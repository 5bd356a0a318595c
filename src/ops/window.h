// A window that slides over planes, as the kernels of convolution and pooling see it.
#pragma once

#include "core/backend.h"

// The attributes of every such op are these pairs, each a value for rows and one for columns.
enum { WINDOW_EXTENT, WINDOW_SIZE, WINDOW_STRIDE, WINDOW_PADDING, WINDOW_DILATION, WINDOW_PAIRS };

// One direction of a plane that is `extent` long. The window has `size` taps, and makes `stops`.
typedef struct Axis {
  int64_t extent, size, stride, padding, dilation, stops;
} Axis;

typedef struct Window {
  Axis y, x;
  int64_t area, taps, stops;  // of both directions together
} Window;

// `direction` is 0 for rows and 1 for columns.
static inline Axis axis_of(const double *attr, int direction) {
  const double *own = attr + direction;
  Axis a = {(int64_t)own[2L * WINDOW_EXTENT],   (int64_t)own[2L * WINDOW_SIZE],
            (int64_t)own[2L * WINDOW_STRIDE],   (int64_t)own[2L * WINDOW_PADDING],
            (int64_t)own[2L * WINDOW_DILATION], 0};
  int64_t room = a.extent + 2 * a.padding - a.dilation * (a.size - 1) - 1;
  a.stops = room < 0 ? 0 : room / a.stride + 1;
  return a;
}

static inline Window window_of(const double *attr) {
  Axis y = axis_of(attr, 0), x = axis_of(attr, 1);
  Window w = {y, x, y.extent * x.extent, y.size * x.size, y.stops * x.stops};
  return w;
}

// Where a tap lies at a stop. Outside [0, extent) it is in the padding.
ANYWHERE int64_t axis_place(const Axis *a, int64_t stop, int64_t tap) {
  return stop * a->stride - a->padding + tap * a->dilation;
}

typedef struct Range {
  int64_t begin, end;
} Range;

// The places of the plane that a window with no dilation covers at a stop.
ANYWHERE Range axis_covered(const Axis *a, int64_t stop) {
  int64_t start = axis_place(a, stop, 0);
  Range places = {larger(0, start), smaller(a->extent, start + a->size)};
  return places;
}
