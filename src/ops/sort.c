// Putting lines in order, and searching lines that are. `order_key` defines the order.
#include "ops/infer.h"

// The positions of the first `count` elements of each line in its stable order.
static Error infer_argsort(Call *call) {
  Array shape = *input(call, 0);
  int dim = 0;
  TRY(need_dims(call, 0, 1));
  TRY(read_dim(call, 0, shape.ndim, &dim));
  double count = call->attr[2];
  if (!(count >= 0 && count <= (double)shape.shape[dim])) {
    return fail("cannot take %.14g from dimension %d of %s", count, dim + 1, SHAPE(&shape));
  }
  shape.shape[dim] = (int64_t)count;
  add_output(call, INT64, shape.ndim, shape.shape);
  call->compute = INT64;
  return want_contiguous(call, 0);
}

// `sorted` is one line for all the values, or has a line for each of their rows.
static Error infer_searchsorted(Call *call) {
  TRY(need_dims(call, 0, 1));
  Array rows = *input(call, 0), values = *input(call, 1);
  rows.shape[rows.ndim - 1] = size_back(&values, 1);
  if (rows.ndim > 1 && !array_same_shape(&rows, &values)) {
    return fail("shapes %s and %s may differ only in the last dimension", SHAPE(input(call, 0)),
                SHAPE(&values));
  }
  add_output(call, INT64, values.ndim, values.shape);
  call->compute = INT64;
  DType dtype = rows.dtype;
  if (dtype != values.dtype) {  // widened, so that neither is rounded to the other's dtype
    dtype = dtype_is_float(dtype) || dtype_is_float(values.dtype) ? FLOAT64 : INT64;
  }
  for (int i = 0; i < 2; i++) {
    TRY(want_dtype(call, i, dtype));
    TRY(want_contiguous(call, i));
  }
  return NULL;
}

// Reports a fault unless every row of multinomial's weights is marked as usable.
static Error infer_check_weights(Call *call) {
  if (input(call, 0)->dtype != BOOL) return fail("the marks must be bool");
  return want_contiguous(call, 0);
}

Op sort_ops[] = {
    {"argsort", "x", "dim descending? count", "out", infer_argsort, NO_GRADIENT},
    {"searchsorted", "sorted values", "right?", "out", infer_searchsorted, NO_GRADIENT},
    // It has the user's name, for an error that comes later.
    {"multinomial", "usable", "needed", "", infer_check_weights, .kernel = "check_weights"},
    {0},
};
