// Products of sparse and dense matrices.
#include "cpu/sparse_rows.h"

typedef real Quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

// Four separate loads are faster than a gather instruction.
INLINE real row_dot(Row row, const real *x, int64_t width) {
#define AT(i) x[(row.columns[i] - (int64_t)1) * width]
  Quad sums = {0};
  int64_t i = 0;
  for (; i + 4 <= row.count; i += 4) {
    sums += *(const Quad *)(row.values + i) * (Quad){AT(i), AT(i + 1), AT(i + 2), AT(i + 3)};
  }
  real sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  for (int left = 3; left > 0 && i < row.count; left--, i++) sum += row.values[i] * AT(i);
  return sum;
}

typedef real Half __attribute__((vector_size(VECTOR_BYTES / 2), aligned(sizeof(real)), may_alias));
typedef real Short __attribute__((vector_size(16), aligned(sizeof(real)), may_alias));

// Makes as many of a row's columns from `at` on as fill N vectors of this type.
#define SUM_COLUMNS(Type, N)                                                                    \
  for (; at + (int64_t)((N) * sizeof(Type) / sizeof(real)) <= width;                            \
       at += (int64_t)((N) * sizeof(Type) / sizeof(real))) {                                    \
    Type sums[N] = {0};                                                                         \
    for (int64_t i = 0; i < row.count; i++) {                                                   \
      const Type *from = (const Type *)(x + (row.columns[i] - (int64_t)1) * width + at);        \
      _Pragma("GCC unroll 8") for (int j = 0; j < (N); j++) sums[j] += row.values[i] * from[j]; \
    }                                                                                           \
    _Pragma("GCC unroll 8") for (int j = 0; j < (N); j++)((Type *)(out + at))[j] = sums[j];     \
  }

INLINE void row_product(Row row, const real *x, int64_t width, real *out) {
  int64_t at = 0;
  SUM_COLUMNS(Vector, 8)
  SUM_COLUMNS(Vector, 4)
  SUM_COLUMNS(Vector, 2)
  SUM_COLUMNS(Vector, 1)
  SUM_COLUMNS(Half, 1)
  SUM_COLUMNS(Short, 1)
  for (; at < width; at++) out[at] = row_dot(row, x + at, width);
}

static void multiply(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)part;
  Pattern a = pattern_at(launch, 0);
  const Array *given = launch->in[3], *dense = launch->in[4];
  int64_t width = size_back(dense, 1);
  const real *values = (real *)given->data + (given->ndim > 1 ? matrix * a.count : 0);
  const real *x = (real *)dense->data + matrix * size_back(dense, 2) * width;
  real *out = (real *)launch->out->data + matrix * a.height * width;
  if (width == 1) {
    for (int64_t i = begin; i < end; i++) out[i] = row_dot(row_of(&a, values, i), x, 1);
    return;
  }
  for (int64_t i = begin; i < end; i++)
    row_product(row_of(&a, values, i), x, width, out + i * width);
}

static Error sparse_mm(const Launch *launch) {
  const Array *out = launch->out;
  return each_row((Job){launch, multiply}, batch_of(out, 2), 2 + size_back(out, 1) / 4);
}

INLINE real dense_dot(const real *a, const real *b, int64_t n) {
  Vector even = {0}, odd = {0};
  int64_t i = 0;
  for (; i + LANES + LANES <= n; i += LANES + LANES) {
    even += product_at(a, b, i);
    odd += product_at(a, b, i + LANES);
  }
  if (i + LANES <= n) {
    even += product_at(a, b, i);
    i += LANES;
  }
  real sum = lane_sum(even + odd);
  for (int left = LANES - 1; left > 0 && i < n; left--, i++) sum += a[i] * b[i];
  return sum;
}

enum { CACHED = 1 << 19 };  // bytes

static void sample(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)part;
  Pattern at = pattern_at(launch, 0);
  int64_t depth = size_back(launch->in[3], 1);
  const real *a = (real *)launch->in[3]->data + matrix * at.height * depth;
  const real *b = (real *)launch->in[4]->data + matrix * size_back(launch->in[4], 2) * depth;
  real *out = (real *)launch->out->data + matrix * at.count;
  int64_t bytes = depth * (int64_t)sizeof *b;
  bool is_far = size_back(launch->in[4], 2) * bytes > CACHED;
  for (int64_t i = row_start(&at, begin), past = row_start(&at, end); i < past; i++) {
    if (is_far && i + AHEAD < past) {
      prefetch((const char *)(b + (at.columns[i + AHEAD] - 1) * depth), smaller(bytes, 512));
    }
    out[i] = dense_dot(a + (at.rows[i] - 1) * depth, b + (at.columns[i] - 1) * depth, depth);
  }
}

static Error sampled_mm(const Launch *launch) {
  int64_t cost = 4 + size_back(launch->in[3], 1) / 4;
  return each_row((Job){launch, sample}, batch_of(launch->out, 1), cost);
}

const Kernel BUILT(sparse_kernels)[] = {
    {"sparse_mm", sparse_mm},
    {"sampled_mm", sampled_mm},
    {0},
};
