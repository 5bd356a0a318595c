// Quantised matrices, in GGUF's layouts. A row is a run of blocks, and a block is groups of small
// integers, each of which stands for scale · integer - minimum, with its group's scale and minimum.
#pragma once

#include "core/backend.h"
#include "ops/weight_types.h"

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
