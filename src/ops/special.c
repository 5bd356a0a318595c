// Special functions, and draws with a parameter for each element. Inputs are float64 tensors of one
// shape: the public functions broadcast, widen and round.
#include "ops/special.h"

#include "ops/infer.h"
#include "ops/variates.h"

static Error infer_alike(Call *call, int first) {
  const Array *a = input(call, first);
  call->compute = FLOAT64;
  add_output(call, FLOAT64, a->ndim, a->shape);
  for (int i = first; i < call->inputs; i++) {
    TRY(need_float(call, i));
    TRY(need_shape(call, i, &call->result[0]));
    TRY(want_dtype(call, i, FLOAT64));
    TRY(want_contiguous(call, i));
  }
  return NULL;
}

static Error infer_special(Call *call) {
  int row = call->op->variant;
  int most = row == SPECIAL_polygamma ? 1000 : row == SPECIAL_polynomial ? MOST_DERIVATIVES : 4;
  if (call->attrs > 0 && !(call->attr[0] >= 0 && call->attr[0] <= most))
    return fail("the order of derivative is %.14g; the limit is %d", call->attr[0], most);
  return infer_alike(call, 0);
}

static Error infer_variate(Call *call) {
  TRY(need_key(call, 0));
  return infer_alike(call, 1);
}

#define RECORD(name, inputs, attrs, value) \
  {#name, inputs, attrs, "out", infer_special, .kernel = "special", .variant = SPECIAL_##name},
#define VARIATE(name, inputs, flags, kind) \
  { name, inputs, "draw", "out", infer_variate, flags, .kernel = "variate", .variant = (kind) }

Op special_ops[] = {
    SPECIAL_OPS(RECORD)  //
    VARIATE("rand_log_gamma", "key a", 0, LOG_GAMMA_VARIATE),
    VARIATE("rand_poisson", "key a", NO_GRADIENT, POISSON_VARIATE),
    VARIATE("rand_binomial", "key a b", NO_GRADIENT, BINOMIAL_VARIATE),
    {0},
};
