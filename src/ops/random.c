// Random draws. Each takes the generator's key and the number of its draw; see core/philox.h.
#include <math.h>

#include "ops/infer.h"
#include "ops/variants.h"

static Error infer_draw(Call *call) {
  TRY(need_key(call, 0));
  DType dtype = read_dtype(call, 3, FLOAT32);
  double low = call->attr[1], high = call->attr[2];
  if (call->op->variant == WHOLE_UNIFORM) {
    if (low != floor(low) || high != floor(high) || low > high || fmax(-low, high) > 0x1p53) {
      return fail("%.17g..%.17g is not a range of whole numbers within 2^53", low, high);
    }
    if (!dtype_holds(dtype, low) || !dtype_holds(dtype, high)) {
      return fail("%.17g..%.17g does not fit in %s", low, high, dtype_name(dtype));
    }
  } else if (!dtype_is_float(dtype) || dtype_is_float8(dtype)) {
    return fail("cannot draw %s; use float64, float32, float16 or bfloat16", dtype_name(dtype));
  }
  call->compute = FLOAT64;
  return read_shape(call, 4, dtype, &call->result[call->outputs++]);
}

// `chance` takes the place of p, so that a replayed step sees it change.
static Error infer_dropout(Call *call) {
  TRY(need_float(call, 0));
  TRY(need_key(call, 1));
  const Array *chance = input(call, 2);
  if (chance && (chance->dtype != FLOAT64 || array_count(chance) != 1))
    return fail("the chance must be one float64 value");
  double p = call->attr[1];
  if (!(p >= 0 && p <= 1)) return fail("p is %.14g; it must be from 0 to 1", p);
  add_output(call, input(call, 0)->dtype, input(call, 0)->ndim, input(call, 0)->shape);
  return want_contiguous(call, 0);
}

#define RECORD(name, kind)                                                                    \
  {                                                                                           \
    name, "key", "draw a b dtype shape...", "out", infer_draw, NO_GRADIENT, .kernel = "draw", \
                                                                            .variant = (kind) \
  }

Op random_ops[] = {
    RECORD("rand", UNIFORM),
    RECORD("randn", NORMAL),
    RECORD("randint", WHOLE_UNIFORM),
    {"dropout", "x key chance?", "draw p", "out", infer_dropout},
    {0},
};
