// Ops that show the same memory in another shape.
#include <math.h>
#include <string.h>

#include "ops/infer.h"

static void advance(Array *view, int dim, int64_t count) {
  if (array_count(view) > 0) view->data += count * view->stride[dim] * dtype_size(view->dtype);
}

// Reads the wanted shape, in which one size may be -1.
static Error read_new_shape(const Call *call, Array *out) {
  const Array *x = input(call, 0);
  Array asked;
  TRY(read_shape(call, 0, x->dtype, &asked));
  *out = asked;
  int open = -1;
  for (int d = 0; d < out->ndim; d++) {
    if (out->shape[d] != -1) continue;
    if (open >= 0) return fail("shape %s has more than one -1", SHAPE(&asked));
    out->shape[open = d] = 1;
  }
  TRY(array_check_size(out));
  int64_t count = array_count(x), known = array_count(out);
  if (open >= 0 && known > 0) out->shape[open] = count / known;
  if (array_count(out) != count || (open >= 0 && known == 0)) {
    return fail("shape %s does not hold the %" PRId64 " elements of %s", SHAPE(&asked), count,
                SHAPE(x));
  }
  array_init(out, x->dtype, out->ndim, out->shape);
  return NULL;
}

// Finds strides with which `view` lists the elements of `x` in the same order. Each of its
// dimensions must fall within one evenly spaced run of those of `x`.
static bool find_strides(const Array *x, Array *view) {
  if (array_is_contiguous(x)) return true;
  Array ordered;
  array_init(&ordered, x->dtype, x->ndim, x->shape);
  Walk runs;
  walk_plan(&runs, 2, (const Array *[]){&ordered, x});
  int run = 0;
  int64_t used = 1, stride[MAX_DIMS];
  for (int d = view->ndim - 1; d >= 0; d--) {
    if (used == runs.shape[run] && run + 1 < runs.ndim) {
      run++;
      used = 1;
    }
    stride[d] = used * runs.stride[1][run];
    used *= view->shape[d];
    if (runs.shape[run] % used != 0) return false;
  }
  memcpy(view->stride, stride, (size_t)view->ndim * sizeof *stride);
  return true;
}

static Error infer_reshape(Call *call) {
  Array *out = &call->result[call->outputs++];
  TRY(read_new_shape(call, out));
  if (!find_strides(input(call, 0), out)) {
    if (call->op == known_ops.view) {
      return fail("this %s tensor's strides cannot show shape %s; use reshape, which copies",
                  SHAPE(input(call, 0)), SHAPE(out));
    }
    TRY(want_contiguous(call, 0));
  }
  out->data = input(call, 0)->data;
  return NULL;
}

static Error infer_expand(Call *call) {
  const Array *x = input(call, 0);
  Array asked;
  TRY(read_shape(call, 0, x->dtype, &asked));
  Array *out = add_view(call);
  out->ndim = asked.ndim;
  bool fits = asked.ndim >= x->ndim;
  for (int back = 1; fits && back <= asked.ndim; back++) {
    int64_t have = size_back(x, back), want = size_back(&asked, back);
    if (want == -1 && back <= x->ndim) want = have;
    fits = want >= 0 && (have == want || have == 1);
    out->shape[asked.ndim - back] = want;
    out->stride[asked.ndim - back] = stride_back(x, back);
  }
  return fits ? NULL : fail("shape %s does not broadcast to %s", SHAPE(x), SHAPE(&asked));
}

static Error infer_permute(Call *call) {
  const Array *x = input(call, 0);
  if (call->attrs != x->ndim) return fail("got %d dimensions for shape %s", call->attrs, SHAPE(x));
  Array *out = add_view(call);
  unsigned seen = 0;
  for (int d = 0, from = 0; d < x->ndim; d++) {
    TRY(read_dim(call, d, x->ndim, &from));
    if (seen >> from & 1) return fail("dimension %d is listed twice", from + 1);
    seen |= 1U << from;
    out->shape[d] = x->shape[from];
    out->stride[d] = x->stride[from];
  }
  return NULL;
}

static Error infer_transpose(Call *call) {
  const Array *x = input(call, 0);
  int first = 0, second = 0;
  TRY(read_dim(call, 0, x->ndim, &first));
  TRY(read_dim(call, 1, x->ndim, &second));
  Array *out = add_view(call);
  out->shape[first] = x->shape[second];
  out->stride[first] = x->stride[second];
  out->shape[second] = x->shape[first];
  out->stride[second] = x->stride[first];
  return NULL;
}

static Error infer_select(Call *call) {
  Array *out = add_view(call);
  int dim = 0;
  int64_t at = 0;
  TRY(read_dim(call, 0, out->ndim, &dim));
  TRY(read_position("position", call->attr[1], out->shape[dim], &at));
  advance(out, dim, at);
  for (out->ndim--; dim < out->ndim; dim++) {
    out->shape[dim] = out->shape[dim + 1];
    out->stride[dim] = out->stride[dim + 1];
  }
  return NULL;
}

static Error infer_narrow(Call *call) {
  Array *out = add_view(call);
  int dim = 0;
  TRY(read_dim(call, 0, out->ndim, &dim));
  double first = call->attr[1], count = call->attr[2], step = call->attr[3];
  int64_t size = out->shape[dim], at = size;
  if (count < 0 || count != floor(count)) return fail("%.14g is not a count", count);
  if (step < 1 || step != floor(step))
    return fail("step %.14g is not a whole number above 0", step);
  if (count > 0 || first != (double)size + 1) TRY(read_position("position", first, size, &at));
  double last = (double)at + 1 + (count > 1 ? (count - 1) * step : 0);
  if (count > 0 && last > (double)size) {
    return fail("%.14g elements from position %.14g reach %.14g, outside 1..%" PRId64, count, first,
                last, size);
  }
  out->shape[dim] = (int64_t)count;
  advance(out, dim, at);
  if (count > 1) out->stride[dim] *= (int64_t)step;
  return NULL;
}

// The diagonals of the square matrices in the last two dimensions.
static Error infer_diagonal(Call *call) {
  TRY(need_dims(call, 0, 2));
  Array *out = add_view(call);
  if (size_back(out, 1) != size_back(out, 2)) return fail("shape %s is not square", SHAPE(out));
  out->ndim--;
  out->stride[out->ndim - 1] += out->stride[out->ndim];
  return NULL;
}

static Error infer_split(Call *call) {
  const Array *x = input(call, 0);
  int dim = 0;
  TRY(read_dim(call, 0, x->ndim, &dim));
  if (call->attrs - 1 > MAX_OUTPUTS) return fail("the limit is %d parts at once", MAX_OUTPUTS);
  double total = 0;
  for (int i = 1; i < call->attrs; i++) {
    if (call->attr[i] < 0 || call->attr[i] != floor(call->attr[i])) {
      return fail("%.14g is not a size", call->attr[i]);
    }
    total += call->attr[i];
  }
  if (total != (double)x->shape[dim]) {
    return fail("the sizes add up to %.14g, but dimension %d of %s has %" PRId64, total, dim + 1,
                SHAPE(x), x->shape[dim]);
  }
  int64_t at = 0;
  for (int i = 1; i < call->attrs; i++) {
    Array *part = add_view(call);
    part->shape[dim] = (int64_t)call->attr[i];
    advance(part, dim, at);
    at += part->shape[dim];
  }
  return NULL;
}

// Cuts the last dimension into windows, which may overlap: [..., n] becomes [..., count, size].
static Error infer_windows(Call *call) {
  TRY(need_dims(call, 0, 1));
  Array *out = add_view(call);
  int last = out->ndim - 1;
  double length = (double)out->shape[last], size = call->attr[0], step = call->attr[1];
  if (out->ndim == MAX_DIMS) return fail("the result would have over %d dimensions", MAX_DIMS);
  if (!(size >= 0 && size <= length && step >= 1)) {
    return fail("a window of %.14g with step %.14g does not fit a dimension of %.14g", size, step,
                length);
  }
  out->shape[out->ndim] = (int64_t)size;
  out->stride[out->ndim++] = out->stride[last];
  out->shape[last] = (int64_t)((length - size) / step) + 1;
  if (out->shape[last] > 1) out->stride[last] *= (int64_t)step;
  return array_check_size(out);
}

static Error infer_alias(Call *call) {
  add_view(call);
  return NULL;
}

static Error infer_refused(Call *call) {
  (void)call;
  return fail("this op cannot be called");
}

// Any view of the memory from the input's first element on. `layout` is the offset, the sizes,
// then the strides.
static Error infer_restride(Call *call) {
  Array *out = add_view(call);
  const Storage *storage = call->in[0]->storage;
  out->ndim = (call->attrs - 1) / 2;
  if (call->attrs % 2 == 0 || out->ndim > MAX_DIMS) return fail("the layout is malformed");
  double last = call->attr[0];
  for (int i = 0; i < call->attrs; i++) {
    if (!(call->attr[i] >= 0 && call->attr[i] < MAX_ELEMENTS))
      return fail("the layout is malformed");
  }
  for (int d = 0; d < out->ndim; d++) {
    out->shape[d] = (int64_t)call->attr[1 + d];
    out->stride[d] = (int64_t)call->attr[1 + out->ndim + d];
    last += (double)(out->shape[d] - 1) * (double)out->stride[d];
  }
  TRY(array_check_size(out));
  if (array_count(out) == 0) return NULL;
  if ((last + 1) * dtype_size(out->dtype) > (double)(storage->data + storage->bytes - out->data)) {
    return fail("the layout reaches past the tensor's memory");
  }
  out->data += (int64_t)call->attr[0] * dtype_size(out->dtype);
  return NULL;
}

Op view_ops[] = {
    {"view", "x", "shape...", "out", infer_reshape, .flags = VIEW},
    {"reshape", "x", "shape...", "out", infer_reshape, .flags = VIEW},
    {"expand", "x", "shape...", "out", infer_expand, .flags = VIEW},
    {"permute", "x", "dims...", "out", infer_permute, .flags = VIEW},
    {"transpose", "x", "first second", "out", infer_transpose, .flags = VIEW},
    {"select", "x", "dim position", "out", infer_select, .flags = VIEW},
    {"narrow", "x", "dim first count step", "out", infer_narrow, .flags = VIEW},
    {"diagonal", "x", "", "out", infer_diagonal, .flags = VIEW},
    {"split", "x", "dim sizes...", "parts...", infer_split, .flags = VIEW},
    {"windows", "x", "size step", "out", infer_windows, .flags = VIEW},
    {"restride", "x", "layout...", "out", infer_restride, .flags = VIEW},
    // Autograd records these two for a write through a view; see src/autograd/in_place.c.
    {"rebase", "x", "layouts...", "out", infer_alias, .flags = VIEW},
    {"overwrite", "x value?", "layouts...", "out", infer_alias, .flags = VIEW},
    // Makes `result` a function of `arguments`, with the host's closure as its gradient rule.
    {"custom", "result arguments...", "closure", "out", infer_alias, .flags = VIEW | OWN_HISTORY},
    // Only ever recorded; see `tape_link`.
    {"link", "sources...", "closure", "out", infer_refused, .flags = VIEW},
    // Makes `result` a function of x, weight and bias, whose rule needs only the rounded operands.
    {"float8_linear", "result x weight bias? x8? x_units? weight8? weight_units?", "", "out",
     infer_alias, .flags = VIEW | OWN_HISTORY},
    {0},
};
