// Decodes blocks in registers, for the integer dot products. blocks.c holds the same layouts as
// tables, and is what the specs compare these with.
#pragma once

#include "cpu/quantized/simd.h"
#include "ops/quantized.h"

// Whether the type's bytes reach `dot_piece` as signed.
INLINE bool is_wide(WeightTypeId type) { return type == TYPE_q8_0 && !DOT_IS_UNSIGNED; }

// A byte stands for scale · byte + minimum_factor · minimum, with those of its group. A type with
// no minimums has bytes that are too large by a constant, and so its scales stand in for them.
INLINE float minimum_factor(WeightTypeId type) {
  if (type == TYPE_q8_0) return DOT_IS_UNSIGNED ? -128 : 0;
  if (type == TYPE_q4_1 || type == TYPE_q5_1) return 1;
  return weight_types[type].has_minimum ? -1 : (float)weight_types[type].low;
}

// Those of a block of one group, in every lane.
INLINE Floats short_scale(const uint8_t *block) { return splat_half(block); }

INLINE Floats short_minimum(WeightTypeId type, const uint8_t *block) {
  return splat_half(block + (weight_types[type].has_minimum ? 2 : 0));
}

// Those of each group of any block.
typedef struct Header {
  float scales[MOST_GROUPS], minimums[MOST_GROUPS];
} Header;

INLINE void read_header(WeightTypeId type, const uint8_t *block, Header *header) {
  if (weight_types[type].values < LONGEST_BLOCK) {
    header->scales[0] = short_scale(block)[0];
    header->minimums[0] = short_minimum(type, block)[0];
  } else if (type == TYPE_q6_k) {
    for (ptrdiff_t first = 0; first < MOST_GROUPS; first += 8) {
      uint64_t scales = 0;
      memcpy(&scales, block + 192 + first, sizeof scales);
      scale_bytes(header->scales + first, scales, splat_half(block + 208));
      scale_bytes(header->minimums + first, scales, splat_half(block + 208));
    }
  } else {
    const Word *words = (const Word *)(block + 4);
    uint32_t six = 0x3f3f3f3f, four = 0x0f0f0f0f, two = 0x30303030;
    uint64_t scales = (words[2] & four) | (words[0] >> 2 & two);
    uint64_t minimums = (words[2] >> 4 & four) | (words[1] >> 2 & two);
    scale_bytes(header->scales, scales << 32 | (words[0] & six), splat_half(block));
    scale_bytes(header->minimums, minimums << 32 | (words[1] & six), splat_half(block + 2));
  }
}

// The piece from value `first` on. That and the type must be constants.
INLINE Bytes piece_bytes(WeightTypeId type, const uint8_t *block, ptrdiff_t first) {
  int at = (int)first;
  switch (type) {
    case TYPE_q8_0: return *(const Bytes *)(block + 2 + first) ^ (DOT_IS_UNSIGNED ? 128 : 0);
    case TYPE_q4_0: return nibbles(block + 2, at);
    case TYPE_q4_1: return nibbles(block + 4, at);
    case TYPE_q5_0:
      return with_fifth_bits(nibbles(block + 6, at), *(const Word *)(block + 2) >> at);
    case TYPE_q5_1:
      return with_fifth_bits(nibbles(block + 8, at), *(const Word *)(block + 4) >> at);
    case TYPE_q4_k: return bits_of(block + 16 + first / 64 * 32 + first % 32, at / 32 % 2 * 4, 4);
    case TYPE_q5_k:
      return bits_of(block + 48 + first / 64 * 32 + first % 32, at / 32 % 2 * 4, 4) |
             bits_moved(block + 16 + first % 32, at / 32, 1, 4);
    default:
      return bits_of(block + first / 128 * 64 + first % 64, at / 64 % 2 * 4, 4) |
             bits_moved(block + 128 + first / 128 * 32 + first % 32, at / 32 % 4 * 2, 2, 4);
  }
}
