// Looking up rows of a table, and adding rows into one.
#include "ops/infer.h"

static Error infer_embedding(Call *call) {
  TRY(need_integer(call, 0));
  const Array *ids = input(call, 0), *weight = input(call, 1);
  if (weight->ndim != 2)
    return fail("weight has shape %s; it must be [rows, width]", SHAPE(weight));
  if (ids->ndim == MAX_DIMS) return fail("the result would have over %d dimensions", MAX_DIMS);
  Array shape = *ids;
  shape.shape[shape.ndim++] = weight->shape[1];
  add_output(call, weight->dtype, shape.ndim, shape.shape);
  call->compute = FLOAT32;  // the rows are moved as bytes
  TRY(want_contiguous(call, 0));
  return want_rows(call, 1);
}

// Row r of the output is the sum of the upstream rows whose id is r, in a fixed order.
static Error infer_embedding_backward(Call *call) {
  TRY(need_integer(call, 0));
  TRY(need_dims(call, 1, 1));
  Array each = *input(call, 1);
  int64_t width = each.shape[--each.ndim];
  TRY(need_shape(call, 0, &each));
  if (!(call->attr[0] >= 0 && call->attr[0] < INT32_MAX) || array_count(&each) >= INT32_MAX) {
    return fail("the rows and the ids must each number under 2^31");
  }
  add_output(call, each.dtype, 2, (int64_t[]){(int64_t)call->attr[0], width});
  call->compute = dtype_compute(each.dtype);
  TRY(want_contiguous(call, 0));
  return want_rows(call, 1);
}

Op embedding_ops[] = {
    {"embedding", "ids weight", "", "out", infer_embedding},
    {"embedding_backward", "ids upstream", "rows", "out", infer_embedding_backward},
    {0},
};
