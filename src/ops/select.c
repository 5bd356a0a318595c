// Reading and writing at ids along a dimension. The ids are either a vector, which serves every
// line, or have one id for each element that is read or written.
#include "ops/infer.h"
#include "ops/lines.h"

// The shape of what the ids pick from an array shaped like `x`.
static Error picked_shape(Call *call, const Array *x, int *dim, Array *picked) {
  TRY(need_integer(call, 0));
  TRY(read_dim(call, 0, x->ndim, dim));
  const Array *ids = input(call, 0);
  *picked = *x;
  picked->shape[*dim] = ids->ndim == x->ndim ? ids->shape[*dim] : size_back(ids, 1);
  if (ids->ndim != 1) TRY(need_shape(call, 0, picked));
  if (x->shape[*dim] == 0 && array_count(picked) > 0) {
    return fail("dimension %d of %s is empty, so no id is valid", *dim + 1, SHAPE(x));
  }
  return want_contiguous(call, 0);
}

static Error infer_gather(Call *call) {
  Array picked;
  int dim = 0;
  TRY(picked_shape(call, input(call, 1), &dim, &picked));
  add_output(call, picked.dtype, picked.ndim, picked.shape);
  call->compute = INT64;  // the elements are moved as bytes
  return NULL;
}

static Error check_scatter(Call *call, const Array *x) {
  Array picked;
  int dim = 0;
  TRY(picked_shape(call, x, &dim, &picked));
  TRY(need_shape(call, 1, &picked));
  if (input(call, 1)->dtype != x->dtype) {
    return fail("source is %s; it must be %s, like the tensor", dtype_name(input(call, 1)->dtype),
                dtype_name(x->dtype));
  }
  if (call->op->variant != SCATTER_SET && dtype_is_float8(x->dtype)) TRY(need_float(call, 1));
  call->compute = dtype_compute(x->dtype);
  return want_contiguous(call, 1);
}

// A copy of x with the source written or combined at the ids. Of writes to one place, the last
// stays.
static Error infer_scatter(Call *call) {
  const Array *x = input(call, 2);
  TRY(check_scatter(call, x));
  add_output(call, x->dtype, x->ndim, x->shape);
  return want_contiguous(call, 2);
}

// The same in x itself, unseen by autograd.
static Error infer_scatter_in_place(Call *call) {
  TRY(check_scatter(call, input(call, 2)));
  for (int i = 0; i < 2; i++) {
    Array layout = *input(call, i);
    if (call->in[i]->storage == call->in[2]->storage) TRY(convert_input(call, i, &layout));
  }
  return will_write(call, 2);
}

// scatter_add into zeros whose lines have this size.
static Error infer_gather_backward(Call *call) {
  Array x = *input(call, 1);
  int dim = 0;
  TRY(read_dim(call, 0, x.ndim, &dim));
  x.shape[dim] = double_to_integer(call->attr[1]);
  add_output(call, x.dtype, x.ndim, x.shape);
  return check_scatter(call, &x);
}

// `counts` is the running sum of a flat mask, and ends at `total`. Gives where the mask is true.
static Error infer_true_places(Call *call) {
  if (input(call, 0)->dtype != INT64) return fail("the counts must be int64");
  add_output(call, INT64, 1, (int64_t[]){double_to_integer(call->attr[0])});
  return want_contiguous(call, 0);
}

#define SCATTER(name, outputs, infer, kind) \
  { name, "ids source x", "dim", outputs, infer, .kernel = "scatter", .variant = (kind) }

Op select_ops[] = {
    {"gather", "ids x", "dim", "out", infer_gather},
    {"gather_backward", "ids source", "dim size", "out", infer_gather_backward, .kernel = "scatter",
     .variant = SCATTER_ADD},
    // The same, so that an error that comes later, from a program or a GPU, has the user's name.
    {"bincount", "ids source", "dim size", "out", infer_gather_backward, .kernel = "scatter",
     .variant = SCATTER_ADD},
    SCATTER("scatter", "out", infer_scatter, SCATTER_SET),
    SCATTER("scatter_add", "out", infer_scatter, SCATTER_ADD),
    SCATTER("scatter_mul", "out", infer_scatter, SCATTER_MUL),
    {"scatter_max", "ids source x", "dim", "out", infer_scatter, NO_GRADIENT, "scatter",
     SCATTER_MAX},
    SCATTER("scatter_", "", infer_scatter_in_place, SCATTER_SET),
    SCATTER("scatter_add_", "", infer_scatter_in_place, SCATTER_ADD),
    {"true_places", "counts", "total", "out", infer_true_places, NO_GRADIENT},
    {0},
};
