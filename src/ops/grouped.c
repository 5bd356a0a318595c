// A matrix product for each group of rows, and the product that is its weights' gradient.
#include "ops/grouped.h"

#include "ops/infer.h"

static Error check_operands(Call *call) {
  const Array *x = input(call, 0), *other = input(call, 1), *counts = input(call, 2);
  TRY(need_float(call, 0));
  TRY(need_integer(call, 2));
  if (x->ndim != 2) return fail("x has shape %s; it must be [N, K]", SHAPE(x));
  if (counts->ndim != 1) return fail("counts has shape %s; it must be [G]", SHAPE(counts));
  if (other->dtype != x->dtype) {
    return fail("the operands are %s and %s; they must have one dtype", dtype_name(x->dtype),
                dtype_name(other->dtype));
  }
  if (counts->shape[0] == 0 && x->shape[0] > 0) return fault_message(BAD_TOTAL, 0, x->shape[0]);
  if (larger(x->shape[0] + counts->shape[0], larger(x->shape[1], size_back(other, 1))) >
      INT32_MAX) {
    return fail("shapes %s and %s are too large; each side must be under 2^31", SHAPE(x),
                SHAPE(other));
  }
  return want_contiguous(call, 2);
}

// An operand that is cut into groups must lie row by row. Weights may also be transposed.
static Error want_matrix(Call *call, int i) {
  Matrix matrix;
  bool fits = read_matrix(input(call, i), &matrix);
  return fits && (matrix.column == 1 || input(call, i)->ndim == 3) ? NULL
                                                                   : want_contiguous(call, i);
}

static Error infer_grouped_matmul(Call *call) {
  TRY(check_operands(call));
  const Array *x = input(call, 0), *weights = input(call, 1);
  int64_t groups = input(call, 2)->shape[0];
  if (weights->ndim != 3 || weights->shape[0] != groups || weights->shape[1] != x->shape[1]) {
    return fail("weights has shape %s; for x of %s and %" PRId64 " counts it must be [%" PRId64
                ", %" PRId64 ", M]",
                SHAPE(weights), SHAPE(x), groups, groups, x->shape[1]);
  }
  add_output(call, x->dtype, 2, (int64_t[]){x->shape[0], weights->shape[2]});
  TRY(want_matrix(call, 0));
  return want_matrix(call, 1);
}

// Half types add up in float32, so they can also be written as that.
static Error infer_grouped_outer(Call *call) {
  TRY(check_operands(call));
  const Array *x = input(call, 0), *y = input(call, 1);
  if (y->ndim != 2 || y->shape[0] != x->shape[0]) {
    return fail("shapes %s and %s must be [N, K] and [N, M]", SHAPE(x), SHAPE(y));
  }
  bool widens = dtype_is_half(x->dtype) && read_dtype(call, 0, x->dtype) == FLOAT32;
  add_output(call, widens ? FLOAT32 : x->dtype, 3,
             (int64_t[]){input(call, 2)->shape[0], x->shape[1], y->shape[1]});
  TRY(want_matrix(call, 0));
  return want_matrix(call, 1);
}

Op grouped_ops[] = {
    {"grouped_matmul", "x weights counts", "", "out", infer_grouped_matmul, .flags = AUTOCAST,
     .variant = GROUPED_ROWS},
    {"grouped_outer", "x y counts", "dtype", "out", infer_grouped_outer, .flags = AUTOCAST,
     .kernel = "grouped_matmul", .variant = GROUPED_DEPTH},
    {0},
};
