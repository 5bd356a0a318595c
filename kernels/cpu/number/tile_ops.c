#include "cpu/tile_ops.h"

#include "cpu/loops.h"

static void apply(int row, int64_t n, void *out, const void *x, const void *y, const void *z) {
  loops[row](n, out, x, y, z);
}

static void read_tile(void *to, const char *from, DType dtype, int64_t stride, int64_t n) {
  tile_read(to, from, dtype, stride, n);
}

static void write_tile(char *to, DType dtype, int64_t stride, const void *from, int64_t n) {
  tile_write(to, dtype, stride, from, n);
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
#pragma omp simd
    for (int64_t i = 0; i < width; i++) y[i] = value;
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

static void reduce(int row, void *to, const void *from, int64_t rows, int64_t width) {
  for (int64_t r = 0; r < rows; r++) {
    const real *x = (const real *)from + r * width;
    ((real *)to)[r] = row == ROW_add       ? (real)sum_of(x, width)
                      : row == ROW_maximum ? best_of(x, width, true)
                                           : best_of(x, width, false);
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
    for (int64_t i = 0; i < count; i++) ((real *)to)[at + i] = words[skipped + i] >= threshold;
  }
}

const TileOps BUILT(tile_ops) = {apply,  read_tile, write_tile, round_tile,
                                 spread, reduce,    random_tile};
