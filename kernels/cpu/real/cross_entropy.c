// Cross-entropy from logits, with no tensor of probabilities.
#include "cpu/maths.h"
#include "ops/variants.h"

enum { BUFFERS = 2 };

// The row's class from 0, or -1 if it is ignored.
static int64_t target_of(const Launch *launch, int64_t row) {
  int64_t id = read_integer(launch->in[1]->data, launch->in[1]->dtype, row);
  return (double)id == launch->attr[LOSS_IGNORE] ? -1 : id - 1;
}

static real *losses_of(const Launch *launch) {
  if (launch->attr[LOSS_REDUCTION] == EACH_LOSS) return (real *)launch->out->data;
  return (real *)(launch->workspace + row_scratch_bytes(launch, BUFFERS));
}

static void forward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t n = rows.width;
  real *scratch = scratch_of(launch, part, BUFFERS * n), *stats = (real *)launch->out[1].data;
  real *losses = losses_of(launch);
  double smoothing = launch->attr[LOSS_SMOOTHING];
  for (int64_t row = begin; row < end; row++) {
    int64_t target = target_of(launch, row);
    losses[row] = stats[2 * row] = stats[2 * row + 1] = 0;
    if (target < 0) continue;
    const real *x = row_load(scratch, &rows, row);
    real top = max_of(x, n, -INFINITY);
    double rest = log(exponentials(scratch + n, x, top, n)), gap = (double)top - x[target];
    if (smoothing > 0) gap = (1 - smoothing) * gap + smoothing * (top - sum_of(x, n) / (double)n);
    losses[row] = (real)(gap + rest);
    stats[2 * row] = top;
    stats[2 * row + 1] = (real)rest;
  }
}

static void backward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t n = rows.width;
  real *scratch = scratch_of(launch, part, BUFFERS * n),
       smoothing = (real)launch->attr[LOSS_SMOOTHING];
  const real *stats = (const real *)launch->in[2]->data,
             *upstream = (const real *)launch->in[3]->data;
  for (int64_t row = begin; row < end; row++) {
    int64_t target = target_of(launch, row);
    real *dx = span_target(scratch + n, launch->out, row * n);
    real g = upstream[launch->attr[LOSS_REDUCTION] == EACH_LOSS ? row : 0] * stats[2 * rows.count];
    if (target < 0 || g == 0) {
      memset(dx, 0, (size_t)n * sizeof *dx);
    } else {
      const real *x = row_load(scratch, &rows, row);
      real top = stats[2 * row], rest = stats[2 * row + 1], spread = smoothing / (real)n;
#pragma omp simd
      for (int64_t i = 0; i < n; i++) dx[i] = (share_from_log(x[i] - top - rest) - spread) * g;
      dx[target] -= (1 - smoothing) * g;
    }
    span_store(launch->out, row * n, dx, n);
  }
}

static size_t loss_workspace(const Launch *launch) {
  return row_scratch_bytes(launch, BUFFERS) + (size_t)array_count(launch->in[1]) * sizeof(real);
}

static Error check_targets(const Launch *launch) {
  return check_ids(launch->in[1], size_back(launch->in[0], 1), launch->attr[LOSS_IGNORE]);
}

static Error cross_entropy(const Launch *launch) {
  TRY(check_targets(launch));
  parallel_rows(launch, forward_rows);
  int64_t rows = array_count(launch->in[1]), counted = 0;
  for (int64_t row = 0; row < rows; row++) counted += target_of(launch, row) >= 0;
  double factor = launch->attr[LOSS_REDUCTION] == MEAN_LOSS ? 1 / (double)larger(counted, 1) : 1;
  real *stats = (real *)launch->out[1].data;
  stats[2 * rows] = (real)factor;
  stats[2 * rows + 1] = 0;
  if (launch->attr[LOSS_REDUCTION] == EACH_LOSS) return NULL;
  *(real *)launch->out->data = (real)(sum_of(losses_of(launch), rows) * factor);
  return NULL;
}

static Error cross_entropy_backward(const Launch *launch) {
  TRY(check_targets(launch));
  parallel_rows(launch, backward_rows);
  return NULL;
}

const Kernel BUILT(cross_entropy_kernels)[] = {
    {"cross_entropy", cross_entropy, loss_workspace},
    {"cross_entropy_backward", cross_entropy_backward, loss_workspace},
    {0},
};
