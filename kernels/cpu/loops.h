// The loop of each row of ops/elementwise.h, over contiguous `real`s.
#pragma once

#include "cpu/tile.h"
#include "ops/elementwise.h"

// `out` may be one of the inputs, but never overlaps one in part.
typedef void (*Loop)(int64_t n, real *out, const real *x, const real *y, const real *z);

#define loops BUILT(loops)
extern const Loop loops[ROW_COUNT];
