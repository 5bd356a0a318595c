// Between the bytes of a quantised block and its numbers.
#pragma once

#include "ops/quantized.h"

// Value i of group g stands for scale · scales[g] · values[i] - minimum · minimums[g].
typedef struct Unpacked {
  float scale, minimum;  // float16 holds these two
  int8_t scales[MOST_GROUPS], minimums[MOST_GROUPS];
  int8_t values[LONGEST_BLOCK];
} Unpacked;

void block_unpack(WeightTypeId type, const uint8_t *bytes, Unpacked *block);
void block_pack(WeightTypeId type, const Unpacked *block, uint8_t *bytes);

// Gives the `count` values of whole blocks.
void blocks_expand(WeightTypeId type, const uint8_t *bytes, int64_t count, float *out);
