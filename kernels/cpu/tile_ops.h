// What a generated kernel does to tiles of one compute type. Each build of number/ has a table.
#pragma once

#include "core/philox.h"

// Rows of elements in memory. In a tile they lie one after another.
typedef struct Block {
  char *data;
  DType dtype;
  int64_t rows, width, row_stride, stride;
} Block;

typedef struct TileOps {
  // A row of ops/elementwise.h. `out` may be one of the inputs.
  void (*apply)(int row, int64_t n, void *out, const void *x, const void *y, const void *z);
  // add, sub, mul or div, between each row of `x` and one of `values`, which may come first.
  void (*apply_by_row)(int row, bool is_swapped, void *out, const void *x, const void *values,
                       int64_t rows, int64_t width);
  void (*read)(void *to, Block from);
  void (*write)(Block to, const void *from);
  // Rounds to `dtype`, and back.
  void (*round)(void *to, const void *from, DType dtype, int64_t n);
  // Fills each row with one of `values`.
  void (*spread)(void *to, const void *values, int64_t rows, int64_t width);
  // Joins each row by add, maximum or minimum.
  void (*reduce)(int row, void *to, const void *from, int64_t rows, int64_t width);
  // Joins each row to `totals`.
  void (*fold)(int row, void *totals, const void *from, int64_t rows, int64_t width);
  // Whether each of a draw's words, from `first` on, is at least `threshold`.
  void (*random)(void *to, Draw draw, int64_t first, int64_t n, uint32_t threshold);
} TileOps;

// For this processor, by compute type.
extern const TileOps *tile_ops[COMPUTE_TYPES];
