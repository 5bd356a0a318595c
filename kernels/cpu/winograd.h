// Convolutions of 3 × 3 by Winograd's F(2 × 2, 3 × 3), which makes four stops with 16 products for
// each pair of channels, in place of 36. A stop still depends only on the places under its window.
#pragma once

#include "cpu/epilogue.h"
#include "ops/window.h"

#define suits_winograd BUILT(suits_winograd)
#define winograd_scratch BUILT(winograd_scratch)
#define winograd BUILT(winograd)

bool suits_winograd(const Convolution *c);

int64_t winograd_scratch(const Convolution *c);  // in reals, for all the threads

// Takes the operands as `real`. Says whether every stop is finite: if not, differences of
// infinities may have made NaN of what the plain sum would not.
bool winograd(const Convolution *c, const real *places, const real *weight, real *stops,
              const Epilogue *epilogue, real *scratch);
