// The one random generator: Philox4x32-10 (Salmon et al., 2011). A value is a function of the
// seed, the draw and its place in the draw, so any thread on any device can compute any of them.
#pragma once

#include "core/dtype.h"

// One op's share of the random numbers.
typedef struct Draw {
  uint64_t seed, number;
} Draw;

typedef struct Bits128 {
  uint32_t word[4];
} Bits128;

// `key` is {seed, first draw}. It is a tensor so that a replayed step can be given new numbers.
ANYWHERE Draw draw_open(const void *key, uint64_t number) {
  Draw draw = {((const uint64_t *)key)[0], ((const uint64_t *)key)[1] + number};
  return draw;
}

ANYWHERE Bits128 philox(Draw draw, uint64_t place) {
  uint32_t a = (uint32_t)place, b = (uint32_t)(place >> 32);
  uint32_t c = (uint32_t)draw.number, d = (uint32_t)(draw.number >> 32);
  uint32_t low = (uint32_t)draw.seed, high = (uint32_t)(draw.seed >> 32);
  for (int round = 0; round < 10; round++) {
    uint64_t first = (uint64_t)0xD2511F53 * a, second = (uint64_t)0xCD9E8D57 * c;
    a = (uint32_t)(second >> 32) ^ b ^ low;
    b = (uint32_t)second;
    c = (uint32_t)(first >> 32) ^ d ^ high;
    d = (uint32_t)first;
    low += 0x9E3779B9;
    high += 0xBB67AE85;
  }
  Bits128 bits = {{a, b, c, d}};
  return bits;
}
