// softmax and log_softmax, a row at a time.
#include "cpu/maths.h"
#include "ops/variants.h"

enum { BUFFERS = 3 };

static bool all_are(real value, const real *x, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    if (x[i] != value) return false;
  }
  return true;
}

// Short rows are done in groups, a step at a time, so that the work on one overlaps the next's.
enum { GROUP = 32, RUN = 256 };

static int64_t group_of(int64_t width) {
  return larger(1, smaller(GROUP, TILE / larger(width, 1)));
}

// y = (x - shift) · factor. It starts sooner than a loop that the compiler has vectorised.
INLINE void shift_and_scale(real *y, const real *x, int64_t n, real shift, real factor) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) *(Vector *)(y + i) = (vector_at(x, i) - shift) * factor;
  for (; i < n; i++) y[i] = (x[i] - shift) * factor;
}

static void forward_group(const Launch *launch, const Rows *rows, int64_t first, int64_t count,
                          real *scratch) {
  int64_t n = rows->width;
  real *y = span_target(scratch, launch->out, first * n),
       *powers = launch->variant == SOFTMAX ? y : scratch + count * n;
  bool is_empty[GROUP];
  double sums[GROUP];
  // Rows with no gaps are fetched as one.
  bool is_run = rows->stride[0] == n && rows->size[0] == rows->count;
  const real *run = is_run ? tile_load(y, row_at(rows, first), rows->dtype, 1, count * n) : NULL;
  for (int64_t row = 0; row < count; row++) {
    const real *x = is_run ? run + row * n : row_load(y + row * n, rows, first + row);
    real top = max_of(x, n, -INFINITY);
    is_empty[row] = launch->attr[0] != 0 && top == -INFINITY && all_are(-INFINITY, x, n);
    if (is_empty[row]) top = 0;
    shift_and_scale(y + row * n, x, n, top, 1);
  }
  const char *next = row_at(rows, smaller(first + count, rows->count - 1));
  for (int64_t at = 0, size = dtype_size(rows->dtype); at < count * n; at += RUN) {
    int64_t end = smaller(at + RUN, count * n);
    prefetch(next + at * size, (end - at) * size);
#pragma omp simd
    for (int64_t i = at; i < end; i++) powers[i] = share_of(y[i]);
  }
  for (int64_t row = 0; row < count; row++) sums[row] = sum_of(powers + row * n, n) + is_empty[row];
  for (int64_t row = 0; row < count; row++) {
    double sum = sums[row];
    if (launch->variant == SOFTMAX) {
      shift_and_scale(y + row * n, y + row * n, n, 0, (real)(1 / sum));
    } else {
      shift_and_scale(y + row * n, y + row * n, n, (real)log(sum), 1);
    }
  }
  span_store(launch->out, first * n, y, count * n);
}

static void forward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t group = group_of(rows.width);
  real *scratch = scratch_of(launch, part, 2 * group * rows.width);
  for (int64_t row = begin; row < end; row += group) {
    forward_group(launch, &rows, row, smaller(group, end - row), scratch);
  }
}

static void backward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]), upstream = rows_of(launch->in[1]);
  int64_t n = rows.width;
  real *scratch = scratch_of(launch, part, BUFFERS * n);
  for (int64_t row = begin; row < end; row++) {
    const real *y = row_load(scratch, &rows, row), *g = row_load(scratch + n, &upstream, row);
    real *dx = span_target(scratch + 2 * n, launch->out, row * n);
    if (n > 0 && isnan(y[0]) && all_are(0, g, n)) {  // a row of -inf that the loss does not use
      memset(dx, 0, (size_t)n * sizeof *dx);
    } else if (launch->variant == SOFTMAX) {
      real along = (real)dot(g, y, n);
#pragma omp simd
      for (int64_t i = 0; i < n; i++) dx[i] = y[i] * (g[i] - along);
    } else {
      real total = (real)sum_of(g, n);
#pragma omp simd
      for (int64_t i = 0; i < n; i++) dx[i] = g[i] - share_from_log(y[i]) * total;
    }
    span_store(launch->out, row * n, dx, n);
  }
}

static size_t softmax_workspace(const Launch *launch) {
  return row_scratch_bytes(launch, 2 * (int)group_of(size_back(launch->in[0], 1)));
}

static size_t backward_workspace(const Launch *launch) {
  return row_scratch_bytes(launch, BUFFERS);
}

static Error softmax(const Launch *launch) {
  parallel_rows(launch, forward_rows);
  return NULL;
}

static Error softmax_backward(const Launch *launch) {
  parallel_rows(launch, backward_rows);
  return NULL;
}

const Kernel BUILT(softmax_kernels)[] = {
    {"softmax", softmax, softmax_workspace},
    {"softmax_backward", softmax_backward, backward_workspace},
    {0},
};
