// rms_norm and layer_norm, a row at a time.
#include "cpu/maths.h"
#include "cpu/stream.h"
#include "ops/variants.h"

enum { BUFFERS = 6 };

// An absent weight or bias is a row of `otherwise`.
static const real *load_vector(real *buffer, const Array *a, int64_t width, real otherwise) {
  if (a) return span_load(buffer, a, 0, width);
  for (int64_t i = 0; i < width; i++) buffer[i] = otherwise;
  return buffer;
}

// The variance of `n` values whose mean is near `guess`. The mean is `guess + *rest`. Meanwhile
// it fetches the `next` row, whose elements have this size.
static double spread(const real *x, int64_t n, real guess, real *rest, const char *next, int size) {
  double sum = 0, squares = 0;
  int64_t i = 0;
  while (i + BRAID <= n) {
    Vector sums[STRANDS] = {{0}}, powers[STRANDS] = {{0}};
    for (int64_t end = smaller(n, i + TILE); i + BRAID <= end; i += BRAID) {
      prefetch(next + i * size, (int64_t)BRAID * size);
      for (int64_t s = 0; s < STRANDS; s++) {
        Vector centred = vector_at(x, i + s * LANES) - guess;
        sums[s] += centred;
        powers[s] += centred * centred;
      }
    }
    sum += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    squares += lane_sum((powers[0] + powers[1]) + (powers[2] + powers[3]));
  }
  if (i < n) {
    real centred[BRAID];
    for (int64_t j = i; j < n; j++) centred[j - i] = x[j] - guess;
    sum += sum_of(centred, n - i);
    squares += dot(centred, centred, n - i);
  }
  double mean = sum / (double)n, variance = squares / (double)n - mean * mean;
  *rest = (real)mean;
  return variance < 0 ? 0 : variance;
}

// A row's scale, and with `centres` its mean, for values whose squares overflow or vanish.
static real wide_scale(const real *x, int64_t n, double eps, bool centres, real *guess,
                       real *rest) {
  long double mean = 0, squares = 0;
  for (int64_t i = 0; centres && i < n; i++) mean += x[i];
  mean /= n;
  *guess = (real)mean;
  *rest = (real)(mean - *guess);
  for (int64_t i = 0; i < n; i++) squares += (x[i] - mean) * (x[i] - mean);
  return (real)(1 / sqrt(squares / n + eps));
}

static void forward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t n = rows.width;
  bool centres = launch->variant == LAYER_NORM;
  real *scratch = scratch_of(launch, part, BUFFERS * n), *stats = (real *)launch->out[1].data;
  const real *weight = load_vector(scratch, launch->in[1], n, 1);
  const real *bias = load_vector(scratch + n, centres ? launch->in[2] : NULL, n, 0);
  bool streams = launch->out->dtype == COMPUTE && is_whole_lines(launch->out->data, n) &&
                 outgrows_cache(launch);
  for (int64_t row = begin; row < end; row++) {
    const real *x = row_load(scratch + 2 * n, &rows, row);
    real *y = span_target(scratch + 3 * n, launch->out, row * n), guess = 0, rest = 0;
    double squares = 0;
    if (centres) {
      // The second pass takes out the first one's rounding, which matters far from zero.
      guess = (real)(sum_of(x, n) / (double)n);
      squares = spread(x, n, guess, &rest, row_at(&rows, smaller(row + 1, end - 1)),
                       dtype_size(rows.dtype));
    } else {
      squares = dot(x, x, n) / (double)n;
    }
    double eps = launch->attr[0], floored = squares + eps;
    bool fits = floored > (COMPUTE == FLOAT32 ? 0x1p-100 : 0x1p-900) && floored < INFINITY;
    real scale = fits ? (real)(1 / sqrt(floored)) : wide_scale(x, n, eps, centres, &guess, &rest);
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
      Vector unit = (vector_at(x, i) - guess - rest) * scale;
      Vector values = unit * vector_at(weight, i) + vector_at(bias, i);
      if (streams) {
        stream_store((Vector *)(y + i), values);
      } else {
        *(Vector *)(y + i) = values;
      }
    }
    for (; i < n; i++) y[i] = (x[i] - guess - rest) * scale * weight[i] + bias[i];
    span_store(launch->out, row * n, y, n);
    stats[2 * row] = guess + rest;
    stats[2 * row + 1] = scale;
  }
  if (streams) stream_finish();
}

typedef struct Row {
  const real *x, *g, *weight;
  real mean, scale;
} Row;

// Adds a row's terms to the sums for the weight and the bias. `totals` gets the sums of the
// weighted gradient times the normalised row, and of the weighted gradient.
INLINE void add_terms(Row row, int64_t n, real *restrict sums, double *totals) {
  int64_t i = 0;
  while (i + LANES <= n) {
    Vector along = {0}, level = {0};
    for (int64_t end = smaller(n, i + TILE / STRANDS); i + LANES <= end; i += LANES) {
      Vector g = vector_at(row.g, i), term = g * ((vector_at(row.x, i) - row.mean) * row.scale);
      *(Vector *)(sums + i) += term;
      *(Vector *)(sums + n + i) += g;
      along += term * vector_at(row.weight, i);
      level += g * vector_at(row.weight, i);
    }
    totals[0] += lane_sum(along);
    totals[1] += lane_sum(level);
  }
  for (; i < n; i++) {
    real term = row.g[i] * ((row.x[i] - row.mean) * row.scale);
    sums[i] += term;
    sums[n + i] += row.g[i];
    totals[0] += term * row.weight[i];
    totals[1] += row.g[i] * row.weight[i];
  }
}

// Leaves the part's sums for the weight and the bias in its first two buffers. In a compiled step,
// the rows of the output may lie apart.
static void backward_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]), upstream = rows_of(launch->in[1]), out = rows_of(launch->out);
  int64_t n = rows.width;
  real *sums = scratch_of(launch, part, BUFFERS * n);
  const real *weight = load_vector(sums + 4 * n, launch->in[2], n, 1);
  const real *stats = (const real *)launch->in[3]->data;
  memset(sums, 0, (size_t)(2 * n) * sizeof *sums);
  for (int64_t row = begin; row < end; row++) {
    const real *x = row_load(sums + 2 * n, &rows, row), *g = row_load(sums + 3 * n, &upstream, row);
    real mean = stats[2 * row], scale = stats[2 * row + 1];
    double totals[2] = {0, 0};
    add_terms((Row){x, g, weight, mean, scale}, n, sums, totals);
    real along = (real)(totals[0] / (double)n);
    real level = launch->variant == LAYER_NORM ? (real)(totals[1] / (double)n) : 0;
    char *data = row_at(&out, row);
    real *dx = tile_target(sums + 5 * n, data, out.dtype, 1);
#pragma omp simd
    for (int64_t i = 0; i < n; i++) {
      dx[i] = (g[i] * weight[i] - level - (x[i] - mean) * scale * along) * scale;
    }
    tile_store(data, out.dtype, 1, dx, n);
  }
}

static size_t norm_workspace(const Launch *launch) {
  return row_scratch_bytes(launch, BUFFERS) + 1;
}

static Error norm(const Launch *launch) {
  parallel_rows(launch, forward_rows);
  return NULL;
}

static Error norm_backward(const Launch *launch) {
  parallel_rows(launch, backward_rows);
  Rows rows = rows_of(launch->in[0]);
  real *sums = (real *)launch->out[1].data;
  int64_t count = array_count(&launch->out[1]);
  for (int part = 0; part < parallel_parts(rows.count, ROW_COST * rows.width); part++) {
    const real *share = scratch_of(launch, part, BUFFERS * rows.width);
    for (int64_t i = 0; i < count; i++) sums[i] = part == 0 ? share[i] : sums[i] + share[i];
  }
  return NULL;
}

const Kernel BUILT(norm_kernels)[] = {
    {"norm", norm, norm_workspace},
    {"norm_backward", norm_backward, norm_workspace},
    {0},
};
