// Products of sparse matrices. One thread makes each row, so results do not depend on their number.
#include "ops/sparse.h"

#include "cpu/share.h"
#include "cpu/tile.h"

// A loop's items are slices of rows, which have about as many rows and entries together.
typedef struct Job {
  const Launch *launch;
  void (*run)(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part);
  int64_t slices;
} Job;

static int64_t slice_start(const Pattern *a, int64_t slice, int64_t slices) {
  int64_t goal = ((int64_t)a->count + a->height) * slice / slices, low = 0, high = a->height;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (row_start(a, middle) + middle < goal) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static void run_slices(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  Pattern a = pattern_at(job->launch, 0);
  for (int64_t item = begin; item < end; item++) {
    int64_t slice = item % job->slices;
    job->run(job->launch, item / job->slices, slice_start(&a, slice, job->slices),
             slice_start(&a, slice + 1, job->slices), part);
  }
}

// Runs over the rows of the first pattern, for each of a batch. An entry costs `cost`.
static Error each_row(Job job, int64_t batch, int64_t cost) {
  Pattern a = pattern_at(job.launch, 0);
  if (batch == 0 || a.height == 0) return NULL;
  job.slices = slices_for(batch, a.height);
  cost = ((int64_t)a.count + a.height) * cost / job.slices + 1;
  parallel_share(batch * job.slices, cost, run_slices, &job);
  return NULL;
}

static int64_t batch_of(const Array *a, int dims) {
  int64_t batch = 1;
  for (int d = 0; d < a->ndim - dims; d++) batch *= a->shape[d];
  return batch;
}

typedef struct Row {
  const int32_t *columns;
  const real *values;
  int64_t count;
} Row;

INLINE Row row_of(const Pattern *a, const real *values, int64_t row) {
  int64_t first = row_start(a, row);
  return (Row){a->columns + first, values + first, row_start(a, row + 1) - first};
}

INLINE real row_dot(Row row, const real *x, int64_t width) {
  real even = 0, odd = 0;
  int64_t i = 0;
  for (; i + 1 < row.count; i += 2) {
    even += row.values[i] * x[(row.columns[i] - (int64_t)1) * width];
    odd += row.values[i + 1] * x[(row.columns[i + 1] - (int64_t)1) * width];
  }
  if (i < row.count) even += row.values[i] * x[(row.columns[i] - (int64_t)1) * width];
  return even + odd;
}

typedef real Half __attribute__((vector_size(VECTOR_BYTES / 2), aligned(sizeof(real)), may_alias));
typedef real Short __attribute__((vector_size(16), aligned(sizeof(real)), may_alias));

// Makes as many of a row's columns from `at` on as fill N vectors of this type.
#define SUM_COLUMNS(Type, N)                                                          \
  for (; at + (int64_t)((N) * sizeof(Type) / sizeof(real)) <= width;                  \
       at += (int64_t)((N) * sizeof(Type) / sizeof(real))) {                          \
    Type sums[N] = {0};                                                               \
    for (int64_t i = 0; i < row.count; i++) {                                         \
      const Type *from = (const Type *)(x + (row.columns[i] - (int64_t)1) * width + at); \
      _Pragma("GCC unroll 8") for (int j = 0; j < (N); j++) sums[j] += row.values[i] * from[j]; \
    }                                                                                 \
    _Pragma("GCC unroll 8") for (int j = 0; j < (N); j++) ((Type *)(out + at))[j] = sums[j]; \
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
  for (int64_t i = begin; i < end; i++) row_product(row_of(&a, values, i), x, width, out + i * width);
}

static Error sparse_mm(const Launch *launch) {
  const Array *out = launch->out;
  return each_row((Job){launch, multiply}, batch_of(out, 2), 2 + size_back(out, 1) / 4);
}

INLINE real dense_dot(const real *a, const real *b, int64_t n) {
  real sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < n; i++) sum += a[i] * b[i];
  return sum;
}

static void sample(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)part;
  Pattern at = pattern_at(launch, 0);
  int64_t depth = size_back(launch->in[3], 1);
  const real *a = (real *)launch->in[3]->data + matrix * at.height * depth;
  const real *b = (real *)launch->in[4]->data + matrix * size_back(launch->in[4], 2) * depth;
  real *out = (real *)launch->out->data + matrix * at.count;
  for (int64_t i = row_start(&at, begin), past = row_start(&at, end); i < past; i++) {
    out[i] = dense_dot(a + (at.rows[i] - 1) * depth, b + (at.columns[i] - 1) * depth, depth);
  }
}

static Error sampled_mm(const Launch *launch) {
  int64_t cost = 4 + size_back(launch->in[3], 1) / 4;
  return each_row((Job){launch, sample}, batch_of(launch->out, 1), cost);
}

// What an entry of the first factor costs, in a product of two sparse matrices.
static int64_t pair_cost(const Launch *launch) {
  Pattern b = pattern_at(launch, 3);
  return 4 + 4 * (b.count / larger(b.height, 1));
}

// A set of columns, which lists them in order. A bit of each level says that a word of the level
// below is not zero.
typedef struct Marks {
  uint64_t *low, *middle, *top;
  int64_t tops;
} Marks;

static int64_t words_for(const Launch *launch, int shift) {
  return round_up(((int64_t)launch->attr[0] >> shift) + 1, 8);
}

static int64_t marks_words(const Launch *launch) {
  return words_for(launch, 6) + words_for(launch, 12) + words_for(launch, 18);
}

static size_t marks_workspace(const Launch *launch) {
  return (size_t)(cpu_threads() * marks_words(launch)) * sizeof(uint64_t);
}

static Marks marks_of(const Launch *launch, int part) {
  Marks marks = {(uint64_t *)launch->workspace + part * marks_words(launch)};
  marks.middle = marks.low + words_for(launch, 6);
  marks.top = marks.middle + words_for(launch, 12);
  marks.tops = ((int64_t)launch->attr[0] >> 18) + 1;
  memset(marks.low, 0, (size_t)marks_words(launch) * sizeof(uint64_t));
  return marks;
}

// Visits the bits of a word, as places in the level below, and clears it.
#define DRAIN(place, level, i)                                                     \
  for (uint64_t bits_##place = (level)[i], place = (level)[i] = 0;                 \
       bits_##place && ((place) = 64 * (i) + (uint64_t)__builtin_ctzll(bits_##place), true); \
       bits_##place &= bits_##place - 1)

#define EACH_PAIR(a, b, row, i, j)                                                      \
  for (int64_t i = row_start(a, row), past_a = row_start(a, (row) + 1); (i) < past_a; (i)++) \
    for (int64_t j = row_start(b, (a)->columns[i] - 1), past_b = row_start(b, (a)->columns[i]); \
         (j) < past_b; (j)++)

static void count_rows(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)matrix;
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3);
  int32_t *last_row = (int32_t *)launch->workspace + part * ((int64_t)launch->attr[0] + 1);
  memset(last_row, 0xff, ((size_t)launch->attr[0] + 1) * sizeof *last_row);
  for (int64_t row = begin; row < end; row++) {
    int32_t count = 0;
    EACH_PAIR(&a, &b, row, i, j) {
      count += last_row[b.columns[j]] != row;
      last_row[b.columns[j]] = (int32_t)row;
    }
    ((int32_t *)launch->out->data)[row] = count;
  }
}

static void list_rows(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)matrix;
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3);
  Marks marks = marks_of(launch, part);
  int32_t *rows = (int32_t *)launch->out[0].data, *columns = (int32_t *)launch->out[1].data;
  int64_t at = ((int32_t *)launch->in[6]->data)[begin] - 1;
  for (int64_t row = begin; row < end; row++) {
    EACH_PAIR(&a, &b, row, i, j) {
      uint32_t column = (uint32_t)b.columns[j];
      marks.low[column >> 6] |= (uint64_t)1 << column % 64;
      marks.middle[column >> 12] |= (uint64_t)1 << (column >> 6) % 64;
      marks.top[column >> 18] |= (uint64_t)1 << (column >> 12) % 64;
    }
    int64_t first = at;
    for (uint64_t top = 0; top < (uint64_t)marks.tops; top++) {
      DRAIN(middle, marks.top, top) {
        DRAIN(low, marks.middle, middle) {
          DRAIN(column, marks.low, low) columns[at++] = (int32_t)column;
        }
      }
    }
    for (int64_t i = first; i < at; i++) rows[i] = (int32_t)row + 1;
  }
}

static Error product_counts(const Launch *launch) {
  return each_row((Job){launch, count_rows}, 1, pair_cost(launch));
}

static Error product_pattern(const Launch *launch) {
  return each_row((Job){launch, list_rows}, 1, pair_cost(launch));
}

// A dense row for each thread, counting from 1.
static size_t rows_workspace(const Launch *launch) {
  return (size_t)cpu_threads() * ((size_t)launch->attr[0] + 1) * sizeof(real);
}

// Sums at columns that the result lacks are never read, so they are not cleared between rows.
static void sum_pairs(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3), c = pattern_at(launch, 6);
  const real *left = (real *)launch->in[9]->data + matrix * a.count;
  const real *right = (real *)launch->in[10]->data + matrix * b.count;
  real *restrict sums = (real *)launch->workspace + part * ((int64_t)launch->attr[0] + 1);
  real *out = (real *)launch->out->data + matrix * c.count;
  for (int64_t row = begin; row < end; row++) {
    int64_t first = row_start(&c, row), past = row_start(&c, row + 1);
    if (first == past) continue;
    for (int64_t k = first; k < past; k++) sums[c.columns[k]] = 0;
    EACH_PAIR(&a, &b, row, i, j) sums[b.columns[j]] += left[i] * right[j];
    for (int64_t k = first; k < past; k++) out[k] = sums[c.columns[k]];
  }
}

static Error masked_mm(const Launch *launch) {
  return each_row((Job){launch, sum_pairs}, batch_of(launch->out, 1), pair_cost(launch));
}

const Kernel BUILT(sparse_kernels)[] = {
    {"sparse_mm", sparse_mm},
    {"sampled_mm", sampled_mm},
    {"product_counts", product_counts, rows_workspace},
    {"product_pattern", product_pattern, marks_workspace},
    {"masked_mm", masked_mm, rows_workspace},
    {0},
};
