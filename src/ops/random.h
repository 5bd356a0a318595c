// How random bits become values, the same on every backend.
#pragma once

#include <math.h>

#include "core/element.h"
#include "core/philox.h"
#include "ops/variants.h"

// Dropout keeps element i if word i % 4 of philox(draw, i / 4) is at least this.
ANYWHERE uint32_t dropout_threshold(double p) {
  return (uint32_t)fmin(p * 4294967296.0, 4294967295.0);
}

ANYWHERE int mantissa_bits(DType dtype) {
  switch (dtype) {
    case FLOAT64: return 53;
    case FLOAT16: return 11;
    case BFLOAT16: return 8;
    default: return 24;
  }
}

ANYWHERE uint64_t high_product(uint64_t a, uint64_t b) {
  return (uint64_t)((unsigned __int128)a * b >> 64);
}

// Writes elements 2 pair and 2 pair + 1 of `out`, if they are below `count`. Uniform values lie in
// [0, 1), with only as many bits as the dtype keeps, so that none rounds up to 1. Whole ones lie
// in [a, b]. Normal ones have mean a and deviation b.
ANYWHERE void draw_pair(Draw draw, int variant, double a, double b, void *out, DType dtype,
                        int64_t pair, int64_t count) {
  Bits128 bits = philox(draw, (uint64_t)pair);
  uint64_t word[2] = {(uint64_t)bits.word[0] << 32 | bits.word[1],
                      (uint64_t)bits.word[2] << 32 | bits.word[3]};
  double value[2];
  if (variant == NORMAL) {  // Box and Muller's transform
    double radius = b * sqrt(-2 * log((double)((word[0] >> 11) + 1) * 0x1p-53));
    double angle = (double)(word[1] >> 11) * (0x1p-53 * 6.283185307179586);
    value[0] = a + radius * cos(angle);
    value[1] = a + radius * sin(angle);
  } else {
    int kept = mantissa_bits(dtype);
    uint64_t span = (uint64_t)((int64_t)b - (int64_t)a) + 1;
    for (int i = 0; i < 2; i++) {
      value[i] = variant == UNIFORM ? ldexp((double)(word[i] >> (64 - kept)), -kept)
                                    : (double)((int64_t)a + (int64_t)high_product(word[i], span));
    }
  }
  write_double(out, dtype, 2 * pair, value[0]);
  if (2 * pair + 1 < count) write_double(out, dtype, 2 * pair + 1, value[1]);
}
