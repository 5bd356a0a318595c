// Decodes blocks in registers, for the integer dot products. blocks.c holds the same layouts as
// tables, and is what the specs compare these with.
#pragma once

#include "cpu/quantized/simd.h"
#include "ops/quantized.h"

// A span is what is decoded at once: a block, or two if a vector is longer than one.
INLINE int span_values(WeightTypeId type) {
  return (int)larger(weight_types[type].values, VECTOR_BYTES);
}

INLINE int span_bytes(WeightTypeId type) {
  return span_values(type) / weight_types[type].values * weight_types[type].bytes;
}

// A row's last block, if it is half a span, with a block of zeros after it.
typedef struct Padded {
  uint8_t bytes[72];
} Padded;

INLINE const uint8_t *pad_block(WeightTypeId type, const uint8_t *block, Padded *padded) {
  *padded = (Padded){{0}};
  return memcpy(padded->bytes, block, (size_t)smaller(weight_types[type].bytes, sizeof *padded));
}

// Whether the type's bytes reach `dot_bytes` as signed.
INLINE bool is_wide(WeightTypeId type) { return type == TYPE_q8_0 && !DOT_IS_UNSIGNED; }

// A byte stands for scale · byte + minimum_factor · minimum, with those of its group. A type with
// no minimums has bytes that are too large by a constant, and so its scales stand in for them.
INLINE float minimum_factor(WeightTypeId type) {
  if (type == TYPE_q8_0) return DOT_IS_UNSIGNED ? -128 : 0;
  if (type == TYPE_q4_1 || type == TYPE_q5_1) return 1;
  return weight_types[type].has_minimum ? -1 : (float)weight_types[type].low;
}

// For blocks of one group, those of each lane's bytes.
INLINE Vector short_scales(WeightTypeId type, const uint8_t *span) {
  return splat_half(span, 0, weight_types[type].bytes);
}

INLINE Vector short_minimums(WeightTypeId type, const uint8_t *span) {
  return splat_half(span, weight_types[type].has_minimum ? 2 : 0, weight_types[type].bytes);
}

// A long block's factors are the scale and the minimum of each group in turn. This gives a vector
// of them, from `first` on.
INLINE Vector long_factors(WeightTypeId type, const uint8_t *block, int first) {
  if (type == TYPE_q6_k) {
    Sixteen places = (Sixteen){0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
    Sixteen twice = pick_bytes(*(const Sixteen *)(block + 192), places + (uint8_t)(first / 16 * 8));
    return widen(twice, first % 16) * splat_halves(*(const Half *)(block + 208) * 0x10001U);
  }
  // The first eight have 6 bits. The rest have 4 in the last bytes, and 2 above the first eight.
  typedef uint16_t Eight __attribute__((vector_size(16)));
  Sixteen head = *(const Sixteen *)block;
  Eight low =
      (Eight)pick_bytes(head, (Sixteen){4, 8, 5, 9, 6, 10, 7, 11, 12, 12, 13, 13, 14, 14, 15, 15});
  Eight high = (Eight)pick_bytes(head, (Sixteen){0, 0, 0, 0, 0, 0, 0, 0, 4, 8, 5, 9, 6, 10, 7, 11});
  Eight is_late = {0, 0, 0, 0, 0xffff, 0xffff, 0xffff, 0xffff};
  Eight six = (low & (0x3f3f ^ (is_late & 0x3f30))) | (low >> 4 & (is_late & 0x0f00)) |
              (high >> 2 & (is_late & 0x3030));
  return widen((Sixteen)six, first) * splat_halves(*(const Word *)block);
}

// A span's bytes from value `first` on. That and the type must be constants.
INLINE Bytes decode_bytes(WeightTypeId type, const uint8_t *span, int first) {
  int apart = weight_types[type].bytes, layer = first / 32, within = first % 32;
  int low = first / 64 * 32 + within, low6 = first / 128 * 64 + first % 64,
      high6 = first / 128 * 32;
  switch (type) {
    case TYPE_q8_0: return whole_bytes(span + 2, first, apart) ^ (DOT_IS_UNSIGNED ? 128 : 0);
    case TYPE_q4_0: return nibbles(span + 2, first, apart);
    case TYPE_q4_1: return nibbles(span + 4, first, apart);
    case TYPE_q5_0: return with_fifth_bits(nibbles(span + 6, first, apart), span + 2, first, apart);
    case TYPE_q5_1: return with_fifth_bits(nibbles(span + 8, first, apart), span + 4, first, apart);
    case TYPE_q4_k: return layers_of(span + 16 + low, layer % 2 * 4, 4, 0);
    case TYPE_q5_k:
      return layers_of(span + 48 + low, layer % 2 * 4, 4, 0) |
             layers_of(span + 16 + within, layer, 1, 4);
    default:
      return bits_of(bytes_at(span + low6), layer / 2 % 2 * 4, 4, 0) |
             layers_of(span + 128 + high6 + within, layer % 4 * 2, 2, 4);
  }
}
