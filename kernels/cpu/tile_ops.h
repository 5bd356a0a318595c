// What a generated kernel does to tiles of one compute type. Each build of number/ has a table.
#pragma once

#include "core/philox.h"

typedef struct TileOps {
  // A row of ops/elementwise.h. `out` may be one of the inputs.
  void (*apply)(int row, int64_t n, void *out, const void *x, const void *y, const void *z);
  void (*read)(void *to, const char *from, DType dtype, int64_t stride, int64_t n);
  void (*write)(char *to, DType dtype, int64_t stride, const void *from, int64_t n);
  // Rounds to `dtype`, and back.
  void (*round)(void *to, const void *from, DType dtype, int64_t n);
  // Fills each row with one of `values`.
  void (*spread)(void *to, const void *values, int64_t rows, int64_t width);
  // Joins each row by add, maximum or minimum.
  void (*reduce)(int row, void *to, const void *from, int64_t rows, int64_t width);
  // Whether each of a draw's words, from `first` on, is at least `threshold`.
  void (*random)(void *to, Draw draw, int64_t first, int64_t n, uint32_t threshold);
} TileOps;

// For this processor, by compute type.
extern const TileOps *tile_ops[COMPUTE_TYPES];
