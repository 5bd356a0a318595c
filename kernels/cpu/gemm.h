// One GEMM of `real`s on one thread, for the kernels that are built of them.
#pragma once

#include "cpu/tile.h"

// One of the two strides is 1.
typedef struct Operand {
  const real *data;
  int64_t row, column;
} Operand;

static inline Operand transposed(Operand x) { return (Operand){x.data, x.column, x.row}; }

#define gemm_open BUILT(gemm_open)
#define gemm BUILT(gemm)
#define gemm_panels BUILT(gemm_panels)

Error gemm_open(void);  // before the first GEMM

// c [m, n] = scale · a [m, k] · b [k, n], plus what c holds if `add`. No size may be 0.
void gemm(int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b, bool add, real *c,
          int64_t c_row);

// The same, always by neap's own kernel. It takes about 400 KiB of stack.
void gemm_panels(int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b, bool add,
                 real *c, int64_t c_row);
