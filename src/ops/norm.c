// Normalisation over the last dimension. The output has the dtype of x; the weight and the bias
// may have another. `stats` holds each row's mean and 1 / deviation, for the backward pass.
#include "ops/infer.h"
#include "ops/variants.h"

static Error check_vector(Call *call, int i, int64_t width) {
  Array row;
  array_init(&row, FLOAT32, 1, &width);
  TRY(need_float(call, i));
  TRY(need_shape(call, i, &row));
  return want_contiguous(call, i);
}

static Error check_rows(Call *call, int i) {
  TRY(need_float(call, i));
  TRY(need_dims(call, i, 1));
  return want_rows(call, i);
}

static Array stats_of(const Array *x) {
  Array stats;
  array_init(&stats, dtype_compute(x->dtype), 2, (int64_t[]){rows_of(x).count, 2});
  return stats;
}

static Error infer_norm(Call *call) {
  TRY(check_rows(call, 0));
  const Array *x = input(call, 0);
  for (int i = 1; i < call->inputs; i++) TRY(check_vector(call, i, size_back(x, 1)));
  if (!(call->attr[0] >= 0)) return fail("eps is %.14g; it cannot be negative", call->attr[0]);
  add_output(call, x->dtype, x->ndim, x->shape);
  call->result[call->outputs++] = stats_of(x);
  return NULL;
}

// `sums` is [2, C]: the weight's gradient and the bias's. It is [0, C] unless `affine`.
static Error infer_norm_backward(Call *call) {
  TRY(check_rows(call, 0));
  TRY(check_rows(call, 1));
  const Array *x = input(call, 0);
  Array stats = stats_of(x);
  TRY(need_shape(call, 1, x));
  TRY(check_vector(call, 2, size_back(x, 1)));
  TRY(need_shape(call, 3, &stats));
  TRY(want_dtype(call, 3, stats.dtype));
  TRY(want_contiguous(call, 3));
  add_output(call, x->dtype, x->ndim, x->shape);
  add_output(call, stats.dtype, 2, (int64_t[]){call->attr[0] != 0 ? 2 : 0, size_back(x, 1)});
  return NULL;
}

Op norm_ops[] = {
    {"rms_norm", "x weight?", "eps", "out stats", infer_norm, .kernel = "norm",
     .variant = RMS_NORM},
    {"layer_norm", "x weight? bias?", "eps", "out stats", infer_norm, .kernel = "norm",
     .variant = LAYER_NORM},
    {"rms_norm_backward", "x upstream weight? stats", "affine?", "out sums", infer_norm_backward,
     .kernel = "norm_backward", .variant = RMS_NORM},
    {"layer_norm_backward", "x upstream weight? stats", "affine?", "out sums", infer_norm_backward,
     .kernel = "norm_backward", .variant = LAYER_NORM},
    {0},
};
