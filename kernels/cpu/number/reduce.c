// Reductions. A long one is cut into chunks of a fixed size, whose results are reduced in turn:
// that keeps sums accurate, and the same for any number of threads.
#include "ops/reduce.h"

#include <math.h>

#include "cpu/tile.h"

enum { ROW_CHUNK = 16384, COLUMN_CHUNK = 128, LONGEST_RUN = 4096, BYTES_AHEAD = 2048 };
enum { SEARCH_COLUMNS = 256 };  // a search is not cut into chunks, so its tiles are narrower

typedef struct Job {
  Fold fold;
  Reduction plan;
  Array from, to;  // only their data and dtypes count
  int64_t chunk, chunks, tiles;
  real divisor;
  bool squares, takes_root;  // of a sum: of each value before, and of the result
} Job;

static real identity(Fold fold) { return (real)(fold == PRODUCT); }

// NaN wins.
static inline bool beats(Fold fold, real x, real best) {
  return (best == best) & !(fold == MAX || fold == ARGMAX ? x <= best : x >= best);
}

static void merge(Fold fold, real *restrict total, const real *restrict x, int64_t n) {
  if (fold == PRODUCT) {
    for (int64_t i = 0; i < n; i++) total[i] *= x[i];
  } else if (fold == MAX) {
    for (int64_t i = 0; i < n; i++) total[i] = (x[i] > total[i]) | (x[i] != x[i]) ? x[i] : total[i];
  } else if (fold == MIN) {
    for (int64_t i = 0; i < n; i++) total[i] = (x[i] < total[i]) | (x[i] != x[i]) ? x[i] : total[i];
  } else {
    for (int64_t i = 0; i < n; i++) total[i] += x[i];
  }
}

// The next BRAID values, in some order.
INLINE void load_braid(Vector *to, const char *data, DType dtype) {
  typedef Pair Pairs __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));
#pragma GCC unroll 4
  for (int s = 0; s < STRANDS; s++) {
    if (dtype == COMPUTE) {
      to[s] = ((const Vector *)data)[s];
    } else {
      Pairs pairs = ((const Pairs *)data)[s / 2];
      to[s] = (Vector)(pairs << (s % 2 ? 0 : 16) & 0xffff0000);
    }
  }
}

INLINE Vector join(Fold fold, Vector a, Vector b) {
  if (fold == SUM) return a + b;
  return vector_best(a, b, fold == MAX);
}

INLINE Mask either_is_nan(Vector a, Vector b) {
#if VECTOR_BYTES == 32
  typedef float Floats __attribute__((vector_size(32)));
  enum { UNORDERED = 3 };
  if (COMPUTE == FLOAT32) return (Mask)__builtin_ia32_cmpps256((Floats)a, (Floats)b, UNORDERED);
#endif
  return (Mask)(a != a) | (Mask)(b != b);
}

INLINE real fold_braids_of(Fold fold, const char *data, DType dtype, int64_t n) {
  Vector total[STRANDS], next[STRANDS];
  Mask nans = {0};
  load_braid(total, data, dtype);
  for (int64_t i = fold == SUM ? BRAID : 0; i < n; i += BRAID) {
    prefetch(data + i * dtype_size(dtype) + BYTES_AHEAD, (int64_t)BRAID * dtype_size(dtype));
    load_braid(next, data + i * dtype_size(dtype), dtype);
    for (int s = 0; s < STRANDS; s++) total[s] = join(fold, next[s], total[s]);
    if (fold == SUM) continue;
    nans |= either_is_nan(next[0], next[1]) | either_is_nan(next[2], next[3]);
  }
  Vector all = join(fold, join(fold, total[0], total[1]), join(fold, total[2], total[3]));
  if (fold == SUM) return lane_sum(all);
  for (int lane = 0; lane < LANES; lane++) {
    if (nans[lane]) return (real)bits_float(0x7fc00000);
  }
  return lane_best(all, fold == MAX);
}

// Any fold but a product, of values of the compute type or in pairs. BRAID divides `n`.
static real fold_braids(Fold fold, const char *data, DType dtype, int64_t n) {
#define FOLD(kind)                                                 \
  (comes_in_pairs(dtype) ? fold_braids_of(kind, data, BFLOAT16, n) \
                         : fold_braids_of(kind, data, COMPUTE, n))
  return fold == MAX ? FOLD(MAX) : fold == MIN ? FOLD(MIN) : FOLD(SUM);
}

static real fold_tile(Fold fold, const real *x, int64_t n) {
  if (fold <= MEAN) return (real)sum_of(x, n);
  if (fold != PRODUCT && n % BRAID == 0) return fold_braids(fold, (const char *)x, COMPUTE, n);
  enum { WIDTH = 64 };
  real lanes[WIDTH];
  int64_t width = smaller(n, WIDTH);
  memcpy(lanes, x, (size_t)width * sizeof *x);
  for (int64_t i = width; i < n; i += WIDTH) merge(fold, lanes, x + i, smaller(WIDTH, n - i));
  for (; width > 1; width -= width / 2) merge(fold, lanes, lanes + width - width / 2, width / 2);
  return lanes[0];
}

static bool needs_no_tile(DType dtype) { return dtype == COMPUTE || comes_in_pairs(dtype); }

// Folds `count` neighbours, at least one, from element `at` on.
static real fold_row(const Job *job, int64_t at, int64_t count, real *buffer) {
  const Array *from = &job->from;
  real total = 0;
  for (int64_t done = 0, step; done < count; done += step) {
    real folded = 0;
    step = smaller(LONGEST_RUN, count - done) / BRAID * BRAID;
    if (step > 0 && job->fold != PRODUCT && needs_no_tile(from->dtype)) {
      folded = fold_braids(job->fold, element_at(from, at + done), from->dtype, step);
    } else {
      step = smaller(TILE, count - done);
      folded = fold_tile(job->fold, span_load(buffer, from, at + done, step), step);
    }
    if (done == 0) total = folded;
    if (done > 0) merge(job->fold, &total, &folded, 1);
  }
  return total;
}

INLINE void add_four_rows(real *restrict total, const char *data, DType dtype, int64_t stride,
                          int64_t n) {
#define AT(row)                                              \
  (dtype == COMPUTE ? ((const real *)data)[(row)*stride + i] \
                    : (real)bfloat16_decode(((const uint16_t *)data)[(row)*stride + i]))
#pragma omp simd
  for (int64_t i = 0; i < n; i++) total[i] += (AT(0) + AT(1)) + (AT(2) + AT(3));
}

// Folds `count` rows, at least one, of `n` columns from element `at` on.
static void fold_columns(const Job *job, int64_t at, int64_t count, int64_t n, real *total,
                         real *buffer) {
  const Array *from = &job->from;
  int64_t inner = job->plan.inner, row = 1;
  tile_read(total, element_at(from, at), from->dtype, 1, n);
  for (; job->fold <= MEAN && needs_no_tile(from->dtype) && row + 4 <= count; row += 4) {
    const char *data = element_at(from, at + row * inner);
    if (comes_in_pairs(from->dtype)) {
      add_four_rows(total, data, BFLOAT16, inner, n);
    } else {
      add_four_rows(total, data, COMPUTE, inner, n);
    }
  }
  for (; row < count; row++)
    merge(job->fold, total, span_load(buffer, from, at + row * inner, n), n);
}

// BRAID divides `n`.
static real square_floats(const float *x, int64_t n) {
  real sums[BRAID] = {0};
  for (int64_t i = 0; i < n; i += BRAID) {
#pragma omp simd
    for (int j = 0; j < BRAID; j++) sums[j] += (real)x[i + j] * (real)x[i + j];
  }
  return (real)sum_of(sums, BRAID);
}

static real square_row(const Array *from, int64_t at, int64_t count, real *buffer) {
  int64_t done = from->dtype == FLOAT32 ? count / BRAID * BRAID : 0;
  real total = done ? square_floats((const float *)element_at(from, at), done) : 0;
  for (; done < count; done += TILE) {
    int64_t n = smaller(TILE, count - done);
    const real *x = span_load(buffer, from, at + done, n);
    total += (real)dot(x, x, n);
  }
  return total;
}

static void square_columns(const Job *job, int64_t at, int64_t count, int64_t n, real *total,
                           real *buffer) {
  memset(total, 0, (size_t)n * sizeof *total);
  for (int64_t row = 0; row < count; row++) {
    const real *x = span_load(buffer, &job->from, at + row * job->plan.inner, n);
#pragma omp simd
    for (int64_t i = 0; i < n; i++) total[i] += x[i] * x[i];
  }
}

// An item is one chunk of one tile of columns.
static void reduce_range(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  int64_t length = job->plan.length, inner = job->plan.inner;
  _Alignas(64) real buffer[TILE], total[TILE];
  for (int64_t item = begin; item < end; item++) {
    int64_t slot = item / job->tiles, column = item % job->tiles * TILE;
    int64_t first = slot % job->chunks * job->chunk, count = smaller(job->chunk, length - first);
    int64_t at = (slot / job->chunks * length + first) * inner + column,
            n = smaller(TILE, inner - column);
    if (count == 0) {
      for (int64_t i = 0; i < n; i++) total[i] = identity(job->fold);
    } else if (inner == 1) {
      total[0] = job->squares ? square_row(&job->from, at, count, buffer)
                              : fold_row(job, at, count, buffer);
    } else {
      (job->squares ? square_columns : fold_columns)(job, at, count, n, total, buffer);
    }
    for (int64_t i = 0; job->divisor != 1 && i < n; i++) total[i] /= job->divisor;
    for (int64_t i = 0; job->takes_root && i < n; i++) total[i] = (real)sqrt((double)total[i]);
    tile_write(element_at(&job->to, slot * inner + column), job->to.dtype, 1, total, n);
  }
}

static int64_t chunk_of(Reduction plan) { return plan.inner == 1 ? ROW_CHUNK : COLUMN_CHUNK; }

static size_t reduce_workspace(const Launch *launch) {
  Reduction plan = reduction_of(launch);
  int64_t count = 0;
  while (launch->variant < ARGMAX && plan.length > chunk_of(plan)) {
    plan.length = ceil_div(plan.length, chunk_of(plan));
    count += plan.outer * plan.length * plan.inner;
  }
  return (size_t)count * sizeof(real);
}

static void find_in_row(const Job *job, int64_t row) {
  _Alignas(64) real buffer[TILE];
  int64_t length = job->plan.length, place = 0;
  real best = 0;
  for (int64_t first = 0; first < length; first += TILE) {
    int64_t n = smaller(TILE, length - first), i = 0;
    const real *x = span_load(buffer, &job->from, row * length + first, n);
    real top = fold_tile(job->fold == ARGMAX ? MAX : MIN, x, n);
    if (first > 0 && !beats(job->fold, top, best)) continue;
    while (x[i] != top && x[i] == x[i]) i++;
    best = top;
    place = first + i;
  }
  write_integer(job->to.data, job->to.dtype, row, place + 1);
}

INLINE void challenge(Fold fold, real *best, int64_t *place, const real *x, int64_t row,
                      int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; i++) {
    bool wins = beats(fold, x[i], best[i]);
    best[i] = wins ? x[i] : best[i];
    place[i] = wins ? row : place[i];
  }
}

static void find_in_columns(const Job *job, int64_t item) {
  _Alignas(64) real buffer[SEARCH_COLUMNS], best[SEARCH_COLUMNS];
  int64_t outer = item / job->tiles, column = item % job->tiles * SEARCH_COLUMNS,
          inner = job->plan.inner;
  int64_t n = smaller(SEARCH_COLUMNS, inner - column), place[SEARCH_COLUMNS] = {0};
  for (int64_t row = 0; row < job->plan.length; row++) {
    const real *x =
        span_load(buffer, &job->from, (outer * job->plan.length + row) * inner + column, n);
    if (row == 0) memcpy(best, x, (size_t)n * sizeof *x);
    if (job->fold == ARGMAX) {
      challenge(ARGMAX, best, place, x, row, n);
    } else {
      challenge(ARGMIN, best, place, x, row, n);
    }
  }
  for (int64_t i = 0; i < n; i++) {
    write_integer(job->to.data, job->to.dtype, outer * inner + column + i, place[i] + 1);
  }
}

static void find_range(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  for (int64_t item = begin; item < end; item++) {
    (job->plan.inner == 1 ? find_in_row : find_in_columns)(job, item);
  }
}

static Error reduce(const Launch *launch) {
  Job job = {(Fold)launch->variant, reduction_of(launch), *launch->in[0], *launch->out};
  int64_t length = job.plan.length, outer = job.plan.outer;
  int64_t width = smaller(job.fold >= ARGMAX ? SEARCH_COLUMNS : TILE, job.plan.inner);
  job.chunk = chunk_of(job.plan);
  job.tiles = ceil_div(job.plan.inner, larger(width, 1));
  if (job.fold >= ARGMAX) {
    parallel_for(outer * job.tiles, length * width, find_range, &job);
    return NULL;
  }
  job.squares = fold_squares(job.fold);
  if (job.squares) job.fold = SUM;
  for (real *free = (real *)launch->workspace;; free += outer * job.chunks * job.plan.inner) {
    job.chunks = larger(1, ceil_div(job.plan.length, job.chunk));
    job.to = job.chunks == 1 ? *launch->out : (Array){(char *)free, COMPUTE};
    job.divisor = job.chunks == 1 && job.fold == MEAN ? (real)length : 1;
    job.takes_root = job.chunks == 1 && launch->variant == NORM;
    parallel_for(outer * job.chunks * job.tiles, smaller(job.chunk, job.plan.length) * width,
                 reduce_range, &job);
    if (job.chunks == 1) return NULL;
    job.from = job.to;
    job.squares = false;
    job.plan.length = job.chunks;
  }
}

const Kernel BUILT(reduce_kernels)[] = {
    {"reduce", reduce, reduce_workspace}, {"squares", reduce, reduce_workspace}, {0}};
