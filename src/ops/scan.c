// Running sums, products and maxima along a dimension.
#include "ops/infer.h"
#include "ops/lines.h"

static Error infer_scan(Call *call) {
  const Array *x = input(call, 0);
  int dim = 0;
  if (dtype_is_float8(x->dtype)) TRY(need_float(call, 0));
  TRY(read_dim(call, 0, x->ndim > 0 ? x->ndim : 1, &dim));
  add_output(call, dtype_is_float(x->dtype) ? x->dtype : INT64, x->ndim, x->shape);
  return want_contiguous(call, 0);
}

// out[i] = x[i] + gate[i] out[i - 1]. In reverse it is the transpose of that, which is
// out[i] = x[i] + gate[i + 1] out[i + 1]. It gives cumprod's gradient with no division.
static Error infer_recurrence(Call *call) {
  TRY(need_float(call, 0));
  TRY(need_shape(call, 1, input(call, 0)));
  TRY(want_dtype(call, 1, input(call, 0)->dtype));
  TRY(want_contiguous(call, 1));
  return infer_scan(call);
}

#define RECORD(name, inputs, infer, kind) \
  { name, inputs, "dim reverse?", "out", infer, .kernel = "scan", .variant = (kind) }

Op scan_ops[] = {
    RECORD("cumsum", "x", infer_scan, CUMSUM),
    RECORD("cumprod", "x", infer_scan, CUMPROD),
    RECORD("recurrence", "x gate", infer_recurrence, RECURRENCE),
    {"running_max", "x", "dim reverse?", "out", infer_scan, NO_GRADIENT, "scan", RUNNING_MAX},
    {0},
};
