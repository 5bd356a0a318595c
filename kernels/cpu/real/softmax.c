// softmax and log_softmax, a row at a time.
#include "cpu/maths.h"
#include "ops/variants.h"

enum { BUFFERS = 3 };

static bool all_hidden(const real *x, int64_t n) {
  for (int64_t i = 0; i < n; i++) {
    if (x[i] != -INFINITY) return false;
  }
  return true;
}

static void forward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t n = rows.width;
  real *scratch = scratch_of(launch, part, BUFFERS * n);
  for (int64_t row = begin; row < end; row++) {
    const real *x = row_load(scratch, &rows, row);
    real *y = span_target(scratch + n, launch->out, row * n), top = max_of(x, n, -INFINITY);
    bool is_empty = launch->attr[0] != 0 && top == -INFINITY && all_hidden(x, n);
    double sum = exponentials(y, x, is_empty ? 0 : top, n) + is_empty;
    if (launch->variant == SOFTMAX) {
      real share = (real)(1 / sum);
      for (int64_t i = 0; i < n; i++) y[i] *= share;
    } else {
      real rest = (real)log(sum), shift = is_empty ? 0 : top;
      for (int64_t i = 0; i < n; i++) y[i] = x[i] - shift - rest;
    }
    span_store(launch->out, row * n, y, n);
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
    if (launch->variant == SOFTMAX) {
      real along = (real)dot(g, y, n);
#pragma omp simd
      for (int64_t i = 0; i < n; i++) dx[i] = y[i] * (g[i] - along);
    } else {
      real total = (real)sum_of(g, n);
#pragma omp simd
      for (int64_t i = 0; i < n; i++) dx[i] = g[i] - exponential(y[i]) * total;
    }
    span_store(launch->out, row * n, dx, n);
  }
}

static size_t softmax_workspace(const Launch *launch) { return row_scratch_bytes(launch, BUFFERS); }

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
    {"softmax_backward", softmax_backward, softmax_workspace},
    {0},
};
