#include "core/dtype.h"

#include <math.h>
#include <string.h>

static const char *const names[DTYPE_COUNT] = {
    "float32", "float64", "int64", "float16", "bfloat16", "float8_e4m3", "float8_e5m2",
    "int32",   "int16",   "int8",  "uint8",   "bool",     "complex64",   "complex128",
};

const char *dtype_name(DType dtype) { return names[dtype]; }

DType dtype_parse(const char *name) {
  for (int i = 0; i < DTYPE_COUNT; i++) {
    if (strcmp(name, names[i]) == 0) return (DType)i;
  }
  return NO_DTYPE;
}

int dtype_kind(DType dtype) {
  return dtype_is_complex(dtype) ? 3 : dtype_is_float(dtype) ? 2 : dtype != BOOL;
}

DType dtype_promote(DType a, DType b) {
  if (a == b) return a;
  if (dtype_is_complex(a) || dtype_is_complex(b)) {
    return dtype_real(a) == FLOAT64 || dtype_real(b) == FLOAT64 ? COMPLEX128 : COMPLEX64;
  }
  if (dtype_kind(a) != dtype_kind(b)) return dtype_kind(a) > dtype_kind(b) ? a : b;
  if (dtype_size(a) != dtype_size(b)) return dtype_size(a) > dtype_size(b) ? a : b;
  return dtype_is_float(a) ? FLOAT32 : INT16;  // one size, and neither holds the other
}

bool dtype_holds(DType dtype, double value) {
  if (!dtype_is_integer(dtype)) return true;
  double span = ldexp(1, 8 * dtype_size(dtype)), low = dtype == UINT8 ? 0 : -span / 2;
  return value == trunc(value) && value >= low && value < low + span;
}
