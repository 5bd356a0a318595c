// Between the bytes of a quantised block and its numbers.
#pragma once

#include "cpu/quantized/simd.h"
#include "ops/quantized.h"

#define block_pack OF_ISA(block_pack)
#define blocks_expand OF_ISA(blocks_expand)

// Value i of group g stands for scale · scales[g] · values[i] - minimum · minimums[g].
typedef struct Unpacked {
  float scale, minimum;  // float16 holds these two
  int8_t scales[MOST_GROUPS], minimums[MOST_GROUPS];
  int8_t values[LONGEST_BLOCK];
} Unpacked;

void block_pack(WeightTypeId type, const Unpacked *block, uint8_t *bytes);

// Gives the `count` values of whole blocks, which are not of floats.
void blocks_expand(WeightTypeId type, const uint8_t *bytes, int64_t count, float *out);
