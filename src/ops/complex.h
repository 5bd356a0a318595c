// Complex numbers as pairs of real ones. An op's kernel meets them only if its record has
// TAKES_COMPLEX; the host has formulas on the real views for the rest.
#pragma once

#include "ops/op.h"

static inline bool dtype_has_gradient(DType dtype) {
  return dtype_is_float(dtype) || dtype_is_complex(dtype);
}

// Whether an input, the destination or the dtype that is asked for is complex.
static inline bool call_is_complex(const Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    if (call->given[i] && dtype_is_complex(call->given[i]->array.dtype)) return true;
  }
  int at = call->op->dtype_attr;
  if (at >= 0 && dtype_is_complex((DType)call->attr[at])) return true;
  return call->into && dtype_is_complex(call->into->array.dtype);
}

// Gives a complex array a last dimension of 2, and its real dtype.
Error array_as_real(Array *a);

// The inverse, for an array whose layout allows it.
void array_as_complex(Array *a);

// In place of the kernel of an op that COPIES, once its output is made.
Error copy_complex(Call *call);
