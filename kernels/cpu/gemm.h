// One GEMM of `real`s on one thread, for the kernels that are built of them.
#pragma once

#include "cpu/epilogue.h"

// One of the two strides is 1.
typedef struct Operand {
  const real *data;
  int64_t row, column;
} Operand;

static inline Operand transposed(Operand x) { return (Operand){x.data, x.column, x.row}; }

#define gemm_open BUILT(gemm_open)
#define gemm BUILT(gemm)
#define gemm_panels BUILT(gemm_panels)
#define gemm_filters BUILT(gemm_filters)
#define filters_scratch BUILT(filters_scratch)
#define gemm_scratch BUILT(gemm_scratch)

Error gemm_open(void);  // before the first GEMM

// float32 with AVX2 or AVX-512 has a kernel of its own, and other floats go to BLAS.
#define USES_PANELS (COMPUTE == FLOAT32 && VECTOR_BYTES >= 32)

enum { FEW_ROWS = 4 };

// What one thread's GEMMs share.
typedef struct Multiplier {
  real *scratch;
  // Of the whole product, and not of a block of it, so that all its rows are added up alike.
  bool has_few_rows;
  const real *bias;  // a row to add to each of c, where c is not added to itself
  const Epilogue *epilogue;
  int64_t columns_after;  // of b, which the thread is likely to take next
} Multiplier;

// How many reals of scratch memory do for GEMMs of up to these sizes.
int64_t gemm_scratch(int64_t n, int64_t k);

// Whether each result is a dot product of the operands as they lie, which needs no scratch.
static inline bool gemm_takes_dots(bool has_few_rows, int64_t a_column, int64_t b_row) {
  return has_few_rows && a_column == 1 && b_row == 1;
}

// Whether a has so few rows that each panel of b is used as soon as it is packed.
static inline bool gemm_is_short(int64_t m, int64_t k, Operand a, Operand b) {
  return USES_PANELS && m <= 256 && m * k <= 1 << 18 && a.column == 1 && b.row == 1 &&
         b.column == k;
}

// c [m, n] = scale · a [m, k] · b [k, n], plus what c holds if `add`. No size may be 0.
void gemm(Multiplier with, int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b,
          bool add, real *c, int64_t c_row);

// The same, always by neap's own kernel.
void gemm_panels(Multiplier with, int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b,
                 bool add, real *c, int64_t c_row);

// With USES_PANELS: c [m, n] from a [m, taps, k / taps] and filters [n, k / taps, taps].
void gemm_filters(Multiplier with, int64_t m, int64_t n, int64_t k, int64_t taps, Operand a,
                  const real *filters, real *c, int64_t c_row);
int64_t filters_scratch(int64_t k, int64_t taps);
