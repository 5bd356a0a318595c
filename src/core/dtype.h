// Element types, and the rules that combine them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Marks a function that both the host and a CUDA device can run.
#ifdef __CUDACC__
#define ANYWHERE static inline __host__ __device__
#else
#define ANYWHERE static inline
#endif

// The first three are the types that kernels compute in. Floats are listed apart by
// `dtype_is_float`.
typedef enum DType {
  FLOAT32,
  FLOAT64,
  INT64,
  FLOAT16,
  BFLOAT16,
  FLOAT8_E4M3,
  FLOAT8_E5M2,
  INT32,
  INT16,
  INT8,
  UINT8,
  BOOL,
  COMPLEX64,
  COMPLEX128,
  DTYPE_COUNT,
  NO_DTYPE = DTYPE_COUNT
} DType;

enum { COMPUTE_TYPES = 3 };

ANYWHERE int dtype_size(DType dtype) {
  switch (dtype) {
    case COMPLEX128: return 16;
    case COMPLEX64:
    case FLOAT64:
    case INT64: return 8;
    case FLOAT32:
    case INT32: return 4;
    case FLOAT16:
    case BFLOAT16:
    case INT16: return 2;
    default: return 1;
  }
}

ANYWHERE bool dtype_is_float(DType dtype) { return dtype <= FLOAT8_E5M2 && dtype != INT64; }
ANYWHERE bool dtype_is_half(DType dtype) { return dtype == FLOAT16 || dtype == BFLOAT16; }
ANYWHERE bool dtype_is_float8(DType dtype) { return dtype == FLOAT8_E4M3 || dtype == FLOAT8_E5M2; }
ANYWHERE bool dtype_is_complex(DType dtype) { return dtype == COMPLEX64 || dtype == COMPLEX128; }
ANYWHERE bool dtype_is_integer(DType dtype) { return !dtype_is_float(dtype) && dtype < BOOL; }

// The type of a complex number's two parts. Any other type is its own.
ANYWHERE DType dtype_real(DType dtype) {
  return dtype == COMPLEX64 ? FLOAT32 : dtype == COMPLEX128 ? FLOAT64 : dtype;
}

// The type in which arithmetic on `dtype` is done.
ANYWHERE DType dtype_compute(DType dtype) {
  if (dtype_is_complex(dtype)) return dtype_real(dtype);
  if (!dtype_is_float(dtype)) return INT64;
  return dtype == FLOAT64 ? FLOAT64 : FLOAT32;
}

const char *dtype_name(DType dtype);
DType dtype_parse(const char *name);  // NO_DTYPE for an unknown name

// 0 for bool, 1 for integers, 2 for floats, 3 for complex numbers.
int dtype_kind(DType dtype);

// The smallest type that holds both, by PyTorch's table.
DType dtype_promote(DType a, DType b);

// Whether `dtype` can store `value`. Floats take any, by rounding, and so does bool.
bool dtype_holds(DType dtype, double value);
