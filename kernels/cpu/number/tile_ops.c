#include "cpu/tile_ops.h"

#include "cpu/loops.h"

static void apply(int row, int64_t n, void *out, const void *x, const void *y, const void *z) {
  loops[row](n, out, x, y, z);
}

// A row may be short, so these loops have no set-up.
#define EACH_ELEMENT(on_vectors, on_numbers)                                    \
  do {                                                                          \
    int64_t i = 0;                                                              \
    _Pragma("GCC unroll 2") for (; i + LANES <= width; i += LANES)(on_vectors); \
    for (; i < width; i++) (on_numbers);                                        \
  } while (false)

#define BY_ROW(sign)                                                                         \
  for (int64_t r = 0; r < rows; r++, x += width, y += width) {                               \
    real value = ((const real *)values)[r];                                                  \
    if (is_swapped) {                                                                        \
      EACH_ELEMENT(*(Vector *)(y + i) = value sign vector_at(x, i), y[i] = value sign x[i]); \
    } else {                                                                                 \
      EACH_ELEMENT(*(Vector *)(y + i) = vector_at(x, i) sign value, y[i] = x[i] sign value); \
    }                                                                                        \
  }

static void apply_by_row(int row, bool is_swapped, void *out, const void *from, const void *values,
                         int64_t rows, int64_t width) {
  const real *x = from;
  real *y = out;
  if (row == ROW_add) BY_ROW(+)
  if (row == ROW_sub) BY_ROW(-)
  if (row == ROW_mul) BY_ROW(*)
  if (row == ROW_div && !IS_WHOLE) BY_ROW(/)
}

INLINE void copy_row(real *y, const real *x, int64_t width) {
  EACH_ELEMENT(*(Vector *)(y + i) = vector_at(x, i), y[i] = x[i]);
}

static void read_block(void *to, Block b) {
  for (int64_t r = 0, size = dtype_size(b.dtype); r < b.rows; r++) {
    real *y = (real *)to + r * b.width;
    const char *x = b.data + r * b.row_stride * size;
    if (b.dtype == COMPUTE && b.stride == 1) {
      copy_row(y, (const real *)x, b.width);
    } else {
      tile_read(y, x, b.dtype, b.stride, b.width);
    }
  }
}

static void write_block(Block b, const void *from) {
  for (int64_t r = 0, size = dtype_size(b.dtype); r < b.rows; r++) {
    const real *x = (const real *)from + r * b.width;
    char *y = b.data + r * b.row_stride * size;
    if (b.dtype == COMPUTE && b.stride == 1) {
      copy_row((real *)y, x, b.width);
    } else {
      tile_write(y, b.dtype, b.stride, x, b.width);
    }
  }
}

static void round_tile(void *to, const void *from, DType dtype, int64_t n) {
  const real *x = from;
  real *y = to;
  if (comes_in_pairs(dtype)) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++) y[i] = (real)pair_high(round_high((float)x[i]));
    return;
  }
  _Alignas(64) char stored[TILE * sizeof(real)];
  for (int64_t at = 0; at < n; at += TILE) {
    tile_write(stored, dtype, 1, x + at, smaller(TILE, n - at));
    tile_read(y + at, stored, dtype, 1, smaller(TILE, n - at));
  }
}

static void spread(void *to, const void *values, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++) {
    real value = ((const real *)values)[row], *y = (real *)to + row * width;
    EACH_ELEMENT(*(Vector *)(y + i) = value - (Vector){0}, y[i] = value);
  }
}

// NaN wins.
INLINE real best_of(const real *x, int64_t n, bool largest) {
  real best = x[0];
  int64_t i = 0;
  if (n >= LANES) {
    Vector bests = vector_at(x, 0), nans = {0};
    for (; i + LANES <= n; i += LANES) {
      Vector v = vector_at(x, i);
      bests = vector_best(v, bests, largest);
      nans = (Vector)((Mask)nans | (Mask)(v != v));  // NOLINT(misc-redundant-expression)
    }
    real nan = lane_sum(nans);
    best = nan != 0 ? nan : lane_best(bests, largest);
  }
  for (; i < n; i++) best = (largest ? x[i] > best : x[i] < best) || x[i] != x[i] ? x[i] : best;
  return best;
}

INLINE real short_sum(const real *x, int64_t width) {
  Vector sums = {0};
  real rest = 0;
  EACH_ELEMENT(sums += vector_at(x, i), rest += x[i]);
  return lane_sum(sums) + rest;
}

static void reduce(int row, void *to, const void *from, int64_t rows, int64_t width) {
  if (row == ROW_add && width <= 2 * (int64_t)BRAID) {
    for (int64_t r = 0; r < rows; r++)
      ((real *)to)[r] = short_sum((const real *)from + r * width, width);
    return;
  }
  for (int64_t r = 0; r < rows; r++) {
    const real *x = (const real *)from + r * width;
    ((real *)to)[r] = row == ROW_add       ? (real)sum_of(x, width)
                      : row == ROW_maximum ? best_of(x, width, true)
                                           : best_of(x, width, false);
  }
}

static void fold(int row, void *totals, const void *from, int64_t rows, int64_t width) {
  real *y = totals;
  for (const real *x = from; rows > 0; rows--, x += width) {
    if (row == ROW_add) {
      EACH_ELEMENT(*(Vector *)(y + i) += vector_at(x, i), y[i] += x[i]);
    } else {
      loops[row](width, y, y, x, NULL);
    }
  }
}

static void random_tile(void *to, Draw draw, int64_t first, int64_t n, uint32_t threshold) {
  uint32_t words[TILE + 4];
  for (int64_t at = 0, skipped = first % 4; at < n; at += TILE) {
    int64_t count = smaller(TILE, n - at);
    for (int64_t i = 0; i < ceil_div(skipped + count, 4); i++) {
      Bits128 bits = philox(draw, (uint64_t)((first + at) / 4 + i));
      for (int w = 0; w < 4; w++) words[4 * i + w] = bits.word[w];
    }
    for (int64_t i = 0; i < count; i++)
      ((real *)to)[at + i] = (real)(words[skipped + i] >= threshold);
  }
}

const TileOps BUILT(tile_ops) = {apply,  apply_by_row, read_block, write_block, round_tile,
                                 spread, reduce,       fold,       random_tile};
