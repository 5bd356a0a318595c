// The inner part of neap's own GEMM: strips of a few rows of a pass over packed panels of b, with
// their sums in registers.
#pragma once

#include "cpu/gemm.h"

// With 32 registers a strip holds 24 sums, and with 16 it holds 12.
enum { PANEL_VECTORS = VECTOR_BYTES == 64 ? 4 : 2 };
enum { STRIP = 6, PANEL = PANEL_VECTORS * LANES };  // rows of a; columns of b

// Memory that is fetched while the sums are made, so that it is in the cache when it is packed.
typedef struct Lookahead {
  uintptr_t at;
  int64_t step;  // in bytes; 0 for none
} Lookahead;

enum { FETCHES = (PANEL + 15) / 16 };  // in each step along the depth

// Spreads some reals over the products of m rows with a panel, up to a depth of k in all.
static inline Lookahead lookahead(const real *data, int64_t count, int64_t m, int64_t k) {
  int64_t step = ceil_div(count * (int64_t)sizeof(real), FETCHES * ceil_div(m, STRIP) * k);
  return (Lookahead){(uintptr_t)data, smaller(step, 64)};
}

// c = scale · a · panels + addend, where that is c itself, one row for all, or NULL.
typedef struct Block {
  int64_t n, k;
  real scale;
  const real *panels;  // [n / PANEL, k, PANEL]
  real *c;
  int64_t c_row;
  const real *addend;
  int64_t addend_row;
  const Epilogue *epilogue;  // for each strip, once it has crossed the block
  Lookahead ahead;           // only where a is stored by rows
} Block;

#define multiply_strip BUILT(multiply_strip)
#define multiply_rows BUILT(multiply_rows)

// Some rows of c from `top` on, whose rows of a begin at `a`.
void multiply_strip(Block *block, Operand a, int64_t top, int64_t rows);

// The first m rows, in strips of even heights.
void multiply_rows(Block *block, Operand a, int64_t m);
