// Reductions. A long one is cut into chunks of a fixed size, whose results are reduced in turn:
// that keeps sums accurate, and the same for any number of threads.
#include "ops/reduce.h"

#include "cpu/tile.h"

enum { ROW_CHUNK = 16384, COLUMN_CHUNK = 128 };

typedef struct Job {
  Fold fold;
  Reduction plan;
  Array from, to;  // only their data and dtypes count
  int64_t chunk, chunks, tiles;
  real divisor;
} Job;

static real identity(Fold fold) { return (real)(fold == PRODUCT); }

// NaN wins.
static inline bool beats(Fold fold, real x, real best) {
  return best == best && (x != x || (fold == MAX || fold == ARGMAX ? x > best : x < best));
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

static real fold_tile(Fold fold, const real *x, int64_t n) {
  if (fold <= MEAN) return (real)sum_of(x, n);
  enum { WIDTH = 64 };
  real lanes[WIDTH];
  int64_t width = smaller(n, WIDTH);
  memcpy(lanes, x, (size_t)width * sizeof *x);
  for (int64_t i = width; i < n; i += WIDTH) merge(fold, lanes, x + i, smaller(WIDTH, n - i));
  for (; width > 1; width -= width / 2) merge(fold, lanes, lanes + width - width / 2, width / 2);
  return lanes[0];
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
    for (int64_t i = 0; count == 0 && i < n; i++) total[i] = identity(job->fold);
    for (int64_t done = 0, step; done < count; done += step) {
      step = inner == 1 ? smaller(TILE, count - done) : 1;
      const real *x = span_load(buffer, &job->from, at + done * inner, step * n);
      real folded = inner == 1 ? fold_tile(job->fold, x, step) : 0;
      if (inner == 1) x = &folded;
      if (done == 0) memcpy(total, x, (size_t)n * sizeof *x);
      if (done > 0) merge(job->fold, total, x, n);
    }
    for (int64_t i = 0; job->divisor != 1 && i < n; i++) total[i] /= job->divisor;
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

static void find_in_columns(const Job *job, int64_t item) {
  _Alignas(64) real buffer[TILE], best[TILE];
  int64_t outer = item / job->tiles, column = item % job->tiles * TILE, inner = job->plan.inner;
  int64_t n = smaller(TILE, inner - column), place[TILE] = {0};
  for (int64_t row = 0; row < job->plan.length; row++) {
    const real *x =
        span_load(buffer, &job->from, (outer * job->plan.length + row) * inner + column, n);
    for (int64_t i = 0; i < n; i++) {
      if (row > 0 && !beats(job->fold, x[i], best[i])) continue;
      best[i] = x[i];
      place[i] = row;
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
  int64_t length = job.plan.length, outer = job.plan.outer, width = smaller(TILE, job.plan.inner);
  job.chunk = chunk_of(job.plan);
  job.tiles = ceil_div(job.plan.inner, TILE);
  if (job.fold >= ARGMAX) {
    parallel_for(outer * job.tiles, length * width, find_range, &job);
    return NULL;
  }
  for (real *free = (real *)launch->workspace;; free += outer * job.chunks * job.plan.inner) {
    job.chunks = larger(1, ceil_div(job.plan.length, job.chunk));
    job.to = job.chunks == 1 ? *launch->out : (Array){(char *)free, COMPUTE};
    job.divisor = job.chunks == 1 && job.fold == MEAN ? (real)length : 1;
    parallel_for(outer * job.chunks * job.tiles, smaller(job.chunk, job.plan.length) * width,
                 reduce_range, &job);
    if (job.chunks == 1) return NULL;
    job.from = job.to;
    job.plan.length = job.chunks;
  }
}

const Kernel BUILT(reduce_kernels)[] = {{"reduce", reduce, reduce_workspace}, {0}};
