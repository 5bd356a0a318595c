// The steps of convolution and pooling. Planes are [N, C, H, W], and a window of T taps makes
// Y by X stops on each.
#include "ops/window.h"

#include <math.h>

#include "ops/infer.h"

static Error check_axis(const double *attr, int direction) {
  static const char *const names[] = {"a side of the input", "the window's size", "stride",
                                      "padding", "dilation"};
  for (int pair = 0; pair < WINDOW_PAIRS; pair++) {
    double value = attr[2 * pair + direction];
    int least = pair == WINDOW_PADDING ? 0 : 1;
    if (!(value >= least && value < 1 << 30 && value == floor(value))) {
      return fail("%s is %.14g; it must be a whole number from %d to under 2^30", names[pair],
                  value, least);
    }
  }
  Axis a = axis_of(attr, direction);
  if (a.stops > 0) return NULL;
  return fail("a window that spans %" PRId64 " does not fit a side of %" PRId64
              " with padding %" PRId64,
              a.dilation * (a.size - 1) + 1, a.extent, a.padding);
}

// Also makes the first input contiguous.
static Error read_window(Call *call, int ndim, Window *window) {
  if (call->attrs != 2 * WINDOW_PAIRS) return fail("a window is %d numbers", 2 * WINDOW_PAIRS);
  TRY(check_axis(call->attr, 0));
  TRY(check_axis(call->attr, 1));
  *window = window_of(call->attr);
  if (input(call, 0)->ndim != ndim) {
    return fail("the input has shape %s; it needs %d dimensions", SHAPE(input(call, 0)), ndim);
  }
  return want_contiguous(call, 0);
}

static Error need_sizes(const Call *call, int i, int ndim, const int64_t *shape) {
  Array like = {.ndim = ndim};
  for (int d = 0; d < ndim; d++) like.shape[d] = shape[d];
  return need_shape(call, i, &like);
}

// Gives [C, T, N, Y, X]: what each tap sees at each stop, and 0 in the padding.
static Error infer_unfold(Call *call) {
  Window w = {0};
  TRY(read_window(call, 4, &w));
  const Array *x = input(call, 0);
  add_output(call, x->dtype, 5,
             (int64_t[]){x->shape[1], w.taps, x->shape[0], w.y.stops, w.x.stops});
  return need_sizes(call, 0, 4, (int64_t[]){x->shape[0], x->shape[1], w.y.extent, w.x.extent});
}

// The transpose of unfold: adds each entry to the place that it would have come from.
static Error infer_fold(Call *call) {
  Window w = {0};
  TRY(read_window(call, 5, &w));
  const Array *x = input(call, 0);
  add_output(call, x->dtype, 4, (int64_t[]){x->shape[2], x->shape[0], w.y.extent, w.x.extent});
  return need_sizes(call, 0, 5,
                    (int64_t[]){x->shape[0], w.taps, x->shape[2], w.y.stops, w.x.stops});
}

// Every window of a pool must cover some of the plane.
static Error read_pool(Call *call, Window *w) {
  TRY(read_window(call, 4, w));
  if (w->y.dilation != 1 || w->x.dilation != 1) return fail("a pool cannot be dilated");
  if (w->y.padding >= w->y.size || w->x.padding >= w->x.size) {
    return fail("the padding must be smaller than the window");
  }
  return w->area < INT32_MAX ? NULL : fail("a plane must have under 2^31 elements");
}

// `places` holds each winner's position in its flattened plane: the first NaN, or else the first
// of the largest.
static Error infer_max_pool(Call *call) {
  Window w = {0};
  TRY(read_pool(call, &w));
  const Array *x = input(call, 0);
  int64_t shape[] = {x->shape[0], x->shape[1], w.y.stops, w.x.stops};
  add_output(call, x->dtype, 4, shape);
  add_output(call, INT32, 4, shape);
  return need_sizes(call, 0, 4, (int64_t[]){shape[0], shape[1], w.y.extent, w.x.extent});
}

static Error infer_max_pool_backward(Call *call) {
  Window w = {0};
  TRY(read_pool(call, &w));
  const Array *g = input(call, 0);
  if (input(call, 1)->dtype != INT32) return fail("places must be int32");
  TRY(need_shape(call, 1, g));
  TRY(want_contiguous(call, 1));
  add_output(call, g->dtype, 4, (int64_t[]){g->shape[0], g->shape[1], w.y.extent, w.x.extent});
  return need_sizes(call, 0, 4, (int64_t[]){g->shape[0], g->shape[1], w.y.stops, w.x.stops});
}

Op window_ops[] = {
    {"unfold", "x", "window...", "out", infer_unfold},
    {"fold", "x", "window...", "out", infer_fold},
    {"max_pool", "x", "window...", "out places", infer_max_pool},
    {"max_pool_backward", "upstream places", "window...", "out", infer_max_pool_backward},
    {0},
};
