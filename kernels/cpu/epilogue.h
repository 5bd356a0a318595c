// What `compile` may add to a GEMM or a convolution in float32:
// relu((x - centre) · scale + shift + residual). The first three have a value for each column, and
// any part may be absent. The operands are inputs 3 to 6, and the last attribute asks for the relu.
#pragma once

#include "cpu/tile.h"

typedef struct Epilogue {
  const real *out;  // NULL if there is nothing to do
  int64_t width;
  const real *centre, *scale, *shift, *residual;
  real least;
} Epilogue;

#define epilogue_of BUILT(epilogue_of)
#define epilogue_apply BUILT(epilogue_apply)

Epilogue epilogue_of(const Launch *launch);

// Finishes m rows of n results, from `c` on in the output. `epilogue` may be NULL.
void epilogue_apply(const Epilogue *epilogue, real *c, int64_t m, int64_t n);
