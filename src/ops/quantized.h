// Quantised matrices, in GGUF's layouts. A row is a run of blocks, and a block is groups of small
// integers, each of which stands for scale · integer - minimum, with its group's scale and minimum.
#pragma once

#include "core/backend.h"

// clang-format off
//  name  values and bytes of a block; values of a group; the integers' range; whether there are
//        minimums; the range of the integers that multiply a block's scale into its groups'
#define BLOCK_TYPES(X) \
  X(q8_0,  32,  34, 32, -127, 127, false,    1,   1) \
  X(q4_0,  32,  18, 32,   -8,   7, false,    1,   1) \
  X(q4_1,  32,  20, 32,    0,  15, true,     1,   1) \
  X(q5_0,  32,  22, 32,  -16,  15, false,    1,   1) \
  X(q5_1,  32,  24, 32,    0,  31, true,     1,   1) \
  X(q4_k, 256, 144, 32,    0,  15, true,     0,  63) \
  X(q5_k, 256, 176, 32,    0,  31, true,     0,  63) \
  X(q6_k, 256, 210, 16,  -32,  31, false, -128, 127)

// Floats as they are, so that a matrix may be stacked from any tensors of a file.
#define FLOAT_TYPES(X) X(f32, FLOAT32, 4) X(f16, FLOAT16, 2) X(bf16, BFLOAT16, 2)
// clang-format on

#define TYPE_NUMBER(name, ...) TYPE_##name,
typedef enum WeightTypeId {
  BLOCK_TYPES(TYPE_NUMBER) FLOAT_TYPES(TYPE_NUMBER) WEIGHT_TYPES
} WeightTypeId;

enum { LONGEST_BLOCK = 256, MOST_GROUPS = 16 };

typedef struct WeightType {
  const char *name;
  DType dtype;  // of the floats; NO_DTYPE for blocks
  int values, bytes, group, low, high;
  bool has_minimum;
  int low_scale, high_scale;
} WeightType;

#define BLOCK_ROW(name, ...) {#name, NO_DTYPE, __VA_ARGS__},
#define FLOAT_ROW(name, dtype, bytes) {#name, dtype, 1, bytes},
static const WeightType weight_types[WEIGHT_TYPES] = {BLOCK_TYPES(BLOCK_ROW)
                                                          FLOAT_TYPES(FLOAT_ROW)};

// The weight of quantized_linear is parts, one above another. Each is an input of bytes, with two
// attributes: its type, and 0 or the rows of a head whose two halves are interleaved.
enum { QUANTIZED_X, QUANTIZED_BIAS, QUANTIZED_PARTS };
enum { PART_TYPE, PART_INTERLEAVED, PART_ATTRS };
enum { MOST_PARTS = 32 };

// Where a row of a part is stored.
static inline int64_t row_stored(int64_t place, int64_t interleaved) {
  if (!interleaved) return place;
  int64_t within = place % interleaved, half = interleaved / 2;
  return place - within + within % half * 2 + within / half;
}
