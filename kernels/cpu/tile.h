// What the kernels of one build share. The Makefile sets REAL, the compute type, and BUILD, a
// suffix for names. Data of any other dtype passes through small tiles of `real`.
#pragma once

#include <string.h>

#include "core/element.h"
#include "cpu/pool.h"

typedef REAL real;

#define COMPUTE _Generic((real)0, float : FLOAT32, double : FLOAT64, default : INT64)
#define IS_WHOLE (COMPUTE == INT64)

// For long sums.
typedef __typeof__(_Generic((real)0, int64_t : (int64_t)0, default : 0.0)) Wide;

#define JOIN_AGAIN(a, b) a##_##b
#define JOIN(a, b) JOIN_AGAIN(a, b)
#define BUILT(name) JOIN(name, BUILD)

enum { TILE = 1024 };

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef real Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef __typeof__(_Generic((real)0, float : (int32_t)0, default : (int64_t)0)) Bits;
typedef Bits Mask __attribute__((vector_size(VECTOR_BYTES)));  // all ones where a test holds
enum { LANES = VECTOR_BYTES / sizeof(real) };

#define INLINE static inline __attribute__((always_inline))

// Two bfloat16 values side by side. They become floats by a shift and a mask, so the cheapest loops
// take them as they are stored, not through a tile.
typedef uint32_t Pair __attribute__((aligned(2), may_alias));

INLINE bool comes_in_pairs(DType dtype) { return COMPUTE == FLOAT32 && dtype == BFLOAT16; }
INLINE float pair_low(Pair pair) { return bits_float(pair << 16); }
INLINE float pair_high(Pair pair) { return bits_float(pair & 0xffff0000); }

// Rounds as `bfloat16_encode` does, but leaves the result in the high half.
INLINE uint32_t round_high(float x) {
  uint32_t bits = float_bits(x);
  return x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
}

INLINE uint32_t pair_of(float low, float high) {
  return round_high(low) >> 16 | (round_high(high) & 0xffff0000);
}

#define tile_read BUILT(tile_read)
#define tile_write BUILT(tile_write)
void tile_read(real *to, const char *from, DType dtype, int64_t stride, int64_t n);
void tile_write(char *to, DType dtype, int64_t stride, const real *from, int64_t n);

// Gives `n` elements as `real`: the data itself if it can, or else a copy in `buffer`.
static inline real *tile_load(real *buffer, char *data, DType dtype, int64_t stride, int64_t n) {
  if (dtype == COMPUTE && stride == 1) return (real *)data;
  tile_read(buffer, data, dtype, stride, n);
  return buffer;
}

// Where to compute values that `tile_store` will then put at `data`.
static inline real *tile_target(real *buffer, char *data, DType dtype, int64_t stride) {
  return dtype == COMPUTE && stride == 1 ? (real *)data : buffer;
}

static inline void tile_store(char *data, DType dtype, int64_t stride, const real *values,
                              int64_t n) {
  if ((const char *)values != data) tile_write(data, dtype, stride, values, n);
}

// The same three, for elements from `first` on of a contiguous array.
static inline char *element_at(const Array *a, int64_t i) {
  return a->data + i * dtype_size(a->dtype);
}

static inline real *span_load(real *buffer, const Array *a, int64_t first, int64_t n) {
  return tile_load(buffer, element_at(a, first), a->dtype, 1, n);
}

static inline real *span_target(real *buffer, const Array *a, int64_t first) {
  return tile_target(buffer, element_at(a, first), a->dtype, 1);
}

static inline void span_store(const Array *a, int64_t first, const real *values, int64_t n) {
  tile_store(element_at(a, first), a->dtype, 1, values, n);
}

static inline real *row_load(real *buffer, const Rows *rows, int64_t row) {
  return tile_load(buffer, row_at(rows, row), rows->dtype, 1, rows->width);
}

INLINE Vector vector_at(const real *x, int64_t i) { return *(const Vector *)(x + i); }

// A lane of `a` where it is the larger (or else the smaller), and otherwise of `b`.
INLINE Vector vector_best(Vector a, Vector b, bool largest) {
#if VECTOR_BYTES == 32
  typedef float Floats __attribute__((vector_size(32)));
  if (COMPUTE == FLOAT32 && largest) return (Vector)__builtin_ia32_maxps256((Floats)a, (Floats)b);
  if (COMPUTE == FLOAT32) return (Vector)__builtin_ia32_minps256((Floats)a, (Floats)b);
#endif
  Mask wins = largest ? (Mask)(a > b) : (Mask)(a < b);
  return (Vector)(((Mask)a & wins) | ((Mask)b & ~wins));
}

INLINE Mask lane_numbers(void) {
  static const Bits numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Mask first;
  memcpy(&first, numbers, sizeof first);
  return first;
}

// Picks lanes by number; those of `b` follow those of `a`.
INLINE Vector shuffle(Vector a, Vector b, Mask places) {
#ifdef __clang__
  Vector picked = {0};
  for (int i = 0; i < LANES; i++)
    picked[i] = places[i] < LANES ? a[places[i]] : b[places[i] - LANES];
  return picked;
#else
  return __builtin_shuffle(a, b, places);
#endif
}

INLINE Vector swap_lanes(Vector v, int distance) {
  return shuffle(v, v, lane_numbers() ^ distance);
}

INLINE real lane_sum(Vector v) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) v += swap_lanes(v, half);
  return v[0];
}

// Lane i of the result is the sum of the lanes of `all[i]`, which are overwritten.
INLINE Vector lane_sums(Vector all[LANES]) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) {
    Mask lanes = lane_numbers(), places = lanes + ((Mask)((lanes & half) != 0) & (LANES - half));
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) {
      all[i] =
          shuffle(all[i], all[i + half], places) + shuffle(all[i], all[i + half], places + half);
    }
  }
  return all[0];
}

INLINE real lane_best(Vector v, bool largest) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) v = vector_best(v, swap_lanes(v, half), largest);
  return v[0];
}

// Long folds keep this many lanes apart, so that no step waits for the one before.
enum { STRANDS = 4, BRAID = STRANDS * LANES };

INLINE Vector product_at(const real *x, const real *y, int64_t i) {
  Vector product = *(const Vector *)(x + i);
  if (y) product *= *(const Vector *)(y + i);
  return product;
}

// The sum of x[i] y[i], or of x[i] if y is NULL. Each tile is added to a wide total.
INLINE Wide dot(const real *x, const real *y, int64_t n) {
  Wide total = 0;
  int64_t i = 0;
  while (i + LANES <= n) {
    Vector sums[STRANDS] = {{0}};
    int64_t end = smaller(n, i + TILE);
    for (; i + BRAID <= end; i += BRAID) {
      for (int s = 0; s < STRANDS; s++) sums[s] += product_at(x, y, i + (int64_t)s * LANES);
    }
    for (; i + LANES <= end; i += LANES) sums[0] += product_at(x, y, i);
    total += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  if (i == n) return total;
  real rest = 0;
  for (; i < n; i++) rest += y ? x[i] * y[i] : x[i];
  return total + rest;
}

static inline Wide sum_of(const real *x, int64_t n) { return dot(x, NULL, n); }

// The largest of `start` and the values that are not NaN.
INLINE real max_of(const real *x, int64_t n, real start) {
  real top = start;
  int64_t i = 0;
  if (n >= LANES) {
    Vector tops[STRANDS];
    for (int s = 0; s < STRANDS; s++) tops[s] = start - (Vector){0};
    for (; i + BRAID <= n; i += BRAID) {
      for (int s = 0; s < STRANDS; s++)
        tops[s] = vector_best(((const Vector *)(x + i))[s], tops[s], true);
    }
    for (; i + LANES <= n; i += LANES)
      tops[0] = vector_best(*(const Vector *)(x + i), tops[0], true);
    for (int s = 1; s < STRANDS; s++) tops[0] = vector_best(tops[s], tops[0], true);
    top = lane_best(tops[0], true);
  }
  for (; i < n; i++) top = x[i] > top ? x[i] : top;
  return top;
}

// Asks for memory that is read next, so that it arrives while the present values are worked on.
INLINE void prefetch(const char *data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(data + at);
}

// Scratch memory of `count` reals for each part of a loop. Parts share no cache line.
static inline size_t scratch_bytes(int parts, int64_t count) {
  return (size_t)(parts * round_up(count, 16)) * sizeof(real);
}

static inline real *scratch_of(const Launch *launch, int part, int64_t count) {
  return (real *)launch->workspace + part * round_up(count, 16);
}

// For kernels that give each part whole rows of the first input, and `buffers` rows of scratch.
enum { ROW_COST = 3 };

static inline size_t row_scratch_bytes(const Launch *launch, int buffers) {
  Rows rows = rows_of(launch->in[0]);
  return scratch_bytes(parallel_parts(rows.count, ROW_COST * rows.width), buffers * rows.width);
}

static inline void parallel_rows(const Launch *launch, Task task) {
  Rows rows = rows_of(launch->in[0]);
  parallel_for(rows.count, ROW_COST * rows.width, task, launch);
}

// Every id must be in 1..limit, or be `ignored`.
static inline Error check_ids(const Array *ids, int64_t limit, double ignored) {
  for (int64_t i = 0, count = array_count(ids); i < count; i++) {
    int64_t id = read_integer(ids->data, ids->dtype, i);
    if ((id < 1 || id > limit) && (double)id != ignored) return fault_message(BAD_INDEX, id, limit);
  }
  return NULL;
}
