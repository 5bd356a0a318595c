// LAPACK's routines, by their real and complex names, for any of its four types.
#pragma once

#include "core/array.h"

// clang-format off
#define ROUTINES(X) \
  X(gemm, gemm) X(trsm, trsm) X(getrf, getrf) X(getrs, getrs) X(potrf, potrf) X(sytrf, sytrf) \
  X(sytrs, sytrs) X(hetrf, hetrf) X(hetrs, hetrs) X(geqrf, geqrf) X(orgqr, ungqr) X(gesdd, gesdd) \
  X(getrf2, getrf2) X(syevd, heevd) X(geev, geev) X(laswp, laswp) X(stedc, stedc) X(bdsdc, bdsdc)
// clang-format on

#define ROUTINE_ID(real, complex) LAPACK_##real,
typedef enum Routine { ROUTINES(ROUTINE_ID) ROUTINE_COUNT } Routine;

enum { MOST_ARGUMENTS = 18 };

Error lapack_open(void);

// Every argument is a pointer. The list ends at the first NULL.
void lapack_call(Routine routine, DType dtype, const void *arguments[MOST_ARGUMENTS]);

#define LAPACK(routine, dtype, ...) \
  lapack_call(LAPACK_##routine, dtype, (const void *[MOST_ARGUMENTS]){__VA_ARGS__})

#define INT(value) (&(int){(int)(value)})

// Room for the answer to a query, or for a factor, in any type.
typedef union Number {
  float single[2];
  double twice[2];
} Number;

static inline Number number_of(DType dtype, double value) {
  if (dtype_real(dtype) == FLOAT64) return (Number){.twice = {value, 0}};
  return (Number){.single = {(float)value, 0}};
}

// The LWORK that a query asks for. A float may have rounded it down.
static inline int wanted_work(Number answer, DType dtype) {
  double count = dtype_real(dtype) == FLOAT64 ? answer.twice[0] : answer.single[0] * (1 + 0x1p-22);
  return (int)larger(1, smaller((int64_t)count, INT32_MAX));
}
