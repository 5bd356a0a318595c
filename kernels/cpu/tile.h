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
enum { LANES = VECTOR_BYTES / sizeof(real) };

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

static inline real lane_sum(Vector v) {
  real lanes[LANES];
  memcpy(lanes, &v, sizeof v);
  for (int half = LANES / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The sum of x[i] y[i], or of x[i] if y is NULL. Each tile is added to a wide total.
static inline Wide dot(const real *x, const real *y, int64_t n) {
  Wide total = 0;
  int64_t i = 0;
  while (i + 2 * (int64_t)LANES <= n) {
    Vector even = {0}, odd = {0};
    for (int64_t end = smaller(n, i + TILE); i + 2 * (int64_t)LANES <= end;
         i += 2 * (int64_t)LANES) {
      const Vector *a = (const Vector *)(x + i), *b = (const Vector *)((y ? y : x) + i);
      if (y) {
        even += a[0] * b[0];
        odd += a[1] * b[1];
      } else {
        even += a[0];
        odd += a[1];
      }
    }
    total += lane_sum(even + odd);
  }
  real rest = 0;
#pragma omp simd reduction(+ : rest)
  for (int64_t j = i; j < n; j++) rest += y ? x[j] * y[j] : x[j];
  return total + rest;
}

static inline Wide sum_of(const real *x, int64_t n) { return dot(x, NULL, n); }

// The largest of `start` and the values that are not NaN.
static inline real max_of(const real *x, int64_t n, real start) {
  real top = start;
#pragma omp simd reduction(max : top)
  for (int64_t i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
  return top;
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
