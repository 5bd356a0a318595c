// Reductions over any set of dimensions.
#include "ops/reduce.h"

#include "ops/infer.h"

// Leaves the attributes listing each reduced dimension once. An empty list means all of them.
static Error read_dims(Call *call, int ndim) {
  unsigned seen = 0;
  for (int i = FIRST_REDUCED_DIM, dim = 0; i < call->attrs; i++) {
    TRY(read_dim(call, i, ndim > 0 ? ndim : 1, &dim));
    if (seen >> dim & 1) return fail("dimension %d is listed twice", dim + 1);
    seen |= 1U << dim;
  }
  call->attrs = FIRST_REDUCED_DIM;
  for (int d = 0; d < ndim; d++) {
    if (seen == 0 || seen >> d & 1) call->attr[call->attrs++] = d + 1;
  }
  return NULL;
}

static Error infer_reduce(Call *call) {
  Array x = *input(call, 0);
  Fold fold = (Fold)call->op->variant;
  if (fold == MEAN || fold_squares(fold) || dtype_is_float8(x.dtype)) TRY(need_float(call, 0));
  TRY(read_dims(call, x.ndim));
  unsigned mask = reduced_dims(call->attrs, call->attr);

  int64_t shape[MAX_DIMS];
  int ndim = 0;
  for (int d = 0; d < x.ndim; d++) {
    bool reduced = mask >> d & 1;
    if (reduced && x.shape[d] == 0 && fold >= MAX) {
      return fail("dimension %d of %s is empty", d + 1, SHAPE(&x));
    }
    if (!reduced || call->attr[0] != 0) shape[ndim++] = reduced ? 1 : x.shape[d];
  }
  bool counts = fold >= ARGMAX || (fold < MAX && !dtype_is_float(x.dtype));
  DType dtype = read_dtype(call, 1, counts ? INT64 : x.dtype);
  if (dtype == FLOAT64 || fold_squares(fold)) call->compute = FLOAT64;
  add_output(call, dtype, ndim, shape);

  Reduction plan;
  if (reduction_plan(&plan, &x, mask)) return NULL;
  int order[MAX_DIMS], kept = x.ndim - __builtin_popcount(mask);
  reduction_order(x.ndim, mask, mask >> (x.ndim - 1) ? kept : 0, order);
  array_order(&x, order);
  return convert_input(call, 0, &x);
}

#define RECORD(name, fold, family)                                                         \
  {                                                                                        \
    name, "x", "keepdim? dtype dims...", "out", infer_reduce,                              \
        .flags = (fold) >= ARGMAX ? NO_GRADIENT : 0, .kernel = (family), .variant = (fold) \
  }

Op reduce_ops[] = {
    RECORD("sum", SUM, "reduce"),       RECORD("mean", MEAN, "reduce"),
    RECORD("prod", PRODUCT, "reduce"),  RECORD("max", MAX, "reduce"),
    RECORD("min", MIN, "reduce"),       RECORD("argmax", ARGMAX, "reduce"),
    RECORD("argmin", ARGMIN, "reduce"), RECORD("squares", SQUARES, "squares"),
    RECORD("norm", NORM, "squares"),    {0},
};
