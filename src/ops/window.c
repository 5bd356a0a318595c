// The steps of convolution and pooling; window.h has their shapes.
#include "ops/window.h"

#include <math.h>

#include "ops/infer.h"

enum { ALIGNMENT = 16 };

// The limits keep a padded side within an int.
static Error check_axis(const double *attr, int axis) {
  static const char *const names[] = {"a side of the input", "the window's size", "stride",
                                      "padding", "dilation"};
  for (int triple = 0; triple < WINDOW_TRIPLES; triple++) {
    double value = attr[AXES * triple + axis];
    int least = triple == WINDOW_PADDING ? 0 : 1, bits = triple == WINDOW_EXTENT ? 30 : 29;
    if (!(value >= least && value < 1 << bits && value == floor(value))) {
      return fail("%s is %.14g; it must be a whole number from %d to under 2^%d", names[triple],
                  value, least, bits);
    }
  }
  Axis a = axis_of(attr, axis);
  if (a.stops > 0) return NULL;
  return fail("a window that spans %" PRId64 " does not fit a side of %d with padding %d",
              axis_reach(&a), a.extent, a.padding);
}

// `extra` attributes follow the window's.
static Error read_window(const Call *call, int extra, Window *window) {
  if (call->attrs != WINDOW_ATTRS + extra) return fail("needs %d numbers", WINDOW_ATTRS + extra);
  double taps = 1, pixels = 1;
  for (int axis = 0; axis < AXES; axis++) {
    TRY(check_axis(call->attr, axis));
    Axis a = axis_of(call->attr, axis);
    taps *= a.size;
    pixels *= (double)larger(a.extent, a.stops);
  }
  if (taps > INT32_MAX || pixels >= (double)MAX_ELEMENTS) return fail("the window is too large");
  *window = window_of(call->attr);
  return NULL;
}

static Array pixels_like(const Window *w, bool of_places, DType dtype, int64_t samples,
                         int64_t channels) {
  Array a;
  array_init(&a, dtype, 5,
             (int64_t[]){samples, axis_length(&w->z, of_places), axis_length(&w->y, of_places),
                         axis_length(&w->x, of_places), channels});
  return a;
}

static bool has_layout(const Array *a, const Array *layout) {
  bool fits = (intptr_t)a->data % ALIGNMENT == 0;
  for (int back = 1; back <= a->ndim; back++) {
    fits = fits && stride_back(a, back) == stride_back(layout, back);
  }
  return fits;
}

// Input `i` must have the shape of `layout`. It gets its strides too, and an address that suits
// packs.
static Error want_layout(Call *call, int i, const Array *layout) {
  TRY(need_shape(call, i, layout));
  const Array *a = input(call, i);
  return has_layout(a, layout) || array_count(a) == 0 ? NULL : convert_input(call, i, layout);
}

static Error want_pixels(Call *call, int i, const Window *w, bool of_places) {
  const Array *a = input(call, i);
  Array layout = pixels_like(w, of_places, a->dtype, size_back(input(call, 0), 5), size_back(a, 1));
  return want_layout(call, i, &layout);
}

// Takes the first input as one side of the window, and declares an output on the other.
static Error cross(Call *call, const Window *w, int64_t channels) {
  bool to_places = call->op->variant == TO_PLACES;
  TRY(want_pixels(call, 0, w, !to_places));
  const Array *x = input(call, 0);
  call->result[call->outputs++] = pixels_like(w, to_places, x->dtype, x->shape[0], channels);
  return NULL;
}

// unfold gives each stop T · C channels: what each tap sees, and 0 in the padding. Its transpose,
// fold, adds each of those to the place that it would have come from.
static Error infer_unfold(Call *call) {
  Window w = {0};
  TRY(read_window(call, 0, &w));
  int64_t channels = size_back(input(call, 0), 1), taps = larger(w.taps, 1);
  if (call->op->variant == TO_PLACES) {
    if (channels % taps != 0) return fail("the channels are not a multiple of the taps");
    return cross(call, &w, channels / taps);
  }
  if (channels > MAX_ELEMENTS / taps) return fail("the window is too large");
  return cross(call, &w, channels * taps);
}

// Every window of a pool must cover some of the volume.
static Error infer_pool(Call *call) {
  Window w = {0};
  TRY(read_window(call, 0, &w));
  for (int axis = 0; axis < AXES; axis++) {
    Axis a = axis_of(call->attr, axis);
    if (a.dilation != 1) return fail("a pool cannot be dilated");
    if (a.padding >= a.size) return fail("the padding must be smaller than the window");
  }
  return cross(call, &w, size_back(input(call, 0), 1));
}

static Error infer_avg_pool(Call *call) {
  TRY(need_float(call, 0));
  return infer_pool(call);
}

// `taps` counts from 0, and has each winner's: the first NaN, or else the first of the largest.
static Error infer_max_pool(Call *call) {
  TRY(infer_pool(call));
  add_output(call, window_of(call->attr).taps <= 256 ? UINT8 : INT32, 5, call->result[0].shape);
  return NULL;
}

static Error infer_max_pool_backward(Call *call) {
  TRY(infer_pool(call));
  Array taps = *input(call, 0);
  taps.dtype = input(call, 1)->dtype;
  if (taps.dtype != UINT8 && taps.dtype != INT32) return fail("taps must be uint8 or int32");
  return want_layout(call, 1, &taps);
}

static Array weight_like(const Convolution *c, DType dtype) {
  Array a;
  array_init(&a, dtype, 5,
             (int64_t[]){c->groups * c->outputs, c->w.z.size, c->w.y.size, c->w.x.size, c->inputs});
  if (is_depthwise(c)) array_order(&a, (int[]){1, 2, 3, 0, 4});
  return a;
}

// The last attribute is the number of groups. A depthwise weight's gradient is not rounded to half
// precision.
static Error infer_convolution(Call *call) {
  Convolution c = {0};
  TRY(read_window(call, 1, &c.w));
  TRY(need_float(call, 0));
  const Array *a = input(call, 0), *b = input(call, 1);
  if (a->dtype != b->dtype) {
    return fail("the operands are %s and %s; they must have one dtype", dtype_name(a->dtype),
                dtype_name(b->dtype));
  }
  int made = call->op->variant;
  double groups = call->attr[WINDOW_ATTRS];
  int64_t outputs = made == TO_STOPS ? size_back(b, 5) : size_back(a, 1);
  if (array_count(a) == 0 || array_count(b) == 0) return fail("the operands cannot be empty");
  if (!(groups >= 1 && groups == floor(groups) && fmod((double)outputs, groups) == 0)) {
    return fail("%" PRId64 " channels do not divide among %.14g groups", outputs, groups);
  }
  c.groups = (int64_t)groups;
  c.outputs = outputs / c.groups;
  c.inputs = size_back(b, 1) / (made == TO_WEIGHT ? c.groups : 1);
  if (made != TO_PLACES && size_back(made == TO_STOPS ? a : b, 1) != c.groups * c.inputs) {
    return fail("shapes %s and %s do not suit %.14g groups", SHAPE(a), SHAPE(b), groups);
  }
  if (made == TO_WEIGHT) {
    call->result[call->outputs++] = weight_like(&c, is_depthwise(&c) ? call->compute : a->dtype);
    TRY(want_pixels(call, 0, &c.w, false));
    return want_pixels(call, 1, &c.w, true);
  }
  Array weight = weight_like(&c, a->dtype), as_stored = weight;
  array_order(&as_stored, (int[]){0, 4, 1, 2, 3});
  bool may_stay =
      made == TO_STOPS && !is_depthwise(&c) && device_info(call->device)->takes_taps_last;
  TRY(want_layout(call, 1, may_stay && has_layout(b, &as_stored) ? &as_stored : &weight));
  return cross(call, &c.w, made == TO_STOPS ? outputs : c.groups * c.inputs);
}

#define CONVOLUTION(name, inputs, made) \
  { name, inputs, "window...", "out", infer_convolution, AUTOCAST, "convolution", made }

Op window_ops[] = {
    {"unfold", "x", "window...", "out", infer_unfold, .variant = TO_STOPS},
    {"fold", "x", "window...", "out", infer_unfold, .variant = TO_PLACES},
    {"max_pool", "x", "window...", "out taps", infer_max_pool, .variant = TO_STOPS},
    {"max_pool_backward", "upstream taps", "window...", "out", infer_max_pool_backward,
     .variant = TO_PLACES},
    {"avg_pool", "x", "window...", "out", infer_avg_pool, .variant = TO_STOPS},
    {"avg_pool_backward", "x", "window...", "out", infer_avg_pool, .variant = TO_PLACES},
    CONVOLUTION("convolve", "x weight", TO_STOPS),
    CONVOLUTION("convolve_input", "y weight", TO_PLACES),
    CONVOLUTION("convolve_weight", "y x", TO_WEIGHT),
    {0},
};
