// Optimizer steps. The threads share out the elements of all the tensors as if they were one.
#include "cpu/maths.h"
#include "ops/adam.h"
#include "ops/variants.h"

typedef struct Job {
  const Launch *launch;
  int first, every;  // which inputs lead a group
  // Does elements [at, at + n) of the group that input `i` leads, and returns what they add up to.
  double (*run)(const Launch *launch, int i, int64_t at, int64_t n);
  double *totals;  // one a part
} Job;

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  const Launch *launch = job->launch;
  double total = 0;
  int64_t start = 0;
  for (int i = job->first; i + job->every <= launch->inputs && start < end; i += job->every) {
    int64_t count = array_count(launch->in[i]), stop = smaller(count, end - start);
    for (int64_t at = larger(0, begin - start), step = 16 * (int64_t)TILE; at < stop; at += step) {
      total += job->run(launch, i, at, smaller(step, stop - at));
    }
    start += count;
  }
  job->totals[part] = total;
}

static double run_all(Job job) {
  double totals[MAX_PARTS], total = 0;
  int64_t count = 0;
  for (int i = job.first; i + job.every <= job.launch->inputs; i += job.every)
    count += array_count(job.launch->in[i]);
  job.totals = totals;
  parallel_for(count, 1, run_range, &job);
  for (int part = 0; part < parallel_parts(count, 1); part++) total += totals[part];
  return total;
}

static double scalar_of(const Array *a) { return *(const double *)a->data; }

// A weight that no longer rounds from its master was changed from outside, and replaces it.
static void follow_weight(real *master, const real *weight, DType dtype, int64_t n) {
  uint16_t bits[TILE];
  real rounded[TILE];
  tile_write((char *)bits, dtype, 1, master, n);
  tile_read(rounded, (char *)bits, dtype, 1, n);
  for (int64_t i = 0; i < n; i++) master[i] = rounded[i] == weight[i] ? master[i] : weight[i];
}

static double adam_span(const Launch *launch, int i, int64_t first, int64_t count) {
  const Array *const *in = launch->in + i;
  AdamStep step = adam_step(launch->attr, scalar_of(launch->in[0]), scalar_of(in[ADAM_STEP]));
  _Alignas(64) real weights[TILE], grads[TILE];
  for (int64_t at = first; at < first + count; at += TILE) {
    int64_t n = smaller(TILE, first + count - at);
    real *weight = span_load(weights, in[ADAM_WEIGHT], at, n);
    real *mean = (real *)in[ADAM_MEAN]->data + at, *square = (real *)in[ADAM_SQUARE]->data + at;
    const real *grad = span_load(grads, in[ADAM_GRAD], at, n);
    if (dtype_is_half(in[ADAM_WEIGHT]->dtype)) {
      real *master = (real *)in[ADAM_MASTER]->data + at;
      follow_weight(master, weight, in[ADAM_WEIGHT]->dtype, n);
      weight = master;
    }
#pragma omp simd
    for (int64_t j = 0; j < n; j++)
      weight[j] = adam_update(step, weight[j], grad[j], &mean[j], &square[j]);
    span_store(in[ADAM_WEIGHT], at, weight, n);
  }
  return 0;
}

static Error adam(const Launch *launch) {
  for (int i = 1; i + ADAM_INPUTS <= launch->inputs; i += ADAM_INPUTS)
    *(double *)launch->in[i + ADAM_STEP]->data += 1;
  run_all((Job){launch, 1, ADAM_INPUTS, adam_span});
  return NULL;
}

static double wide_squares(const real *x, int64_t n) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < n; i++) total += (double)x[i] * (double)x[i];
  return total;
}

static double square_span(const Launch *launch, int i, int64_t first, int64_t count) {
  _Alignas(64) real buffer[TILE];
  double total = 0;
  for (int64_t at = first; at < first + count; at += TILE) {
    int64_t n = smaller(TILE, first + count - at);
    const real *x = span_load(buffer, launch->in[i], at, n);
    double squares = dot(x, x, n);  // done again if some may have overflowed or vanished
    total += squares > 0x1p-80 && squares < INFINITY ? squares : wide_squares(x, n);
  }
  return total;
}

static Error sum_squares(const Launch *launch) {
  *(double *)launch->out->data = run_all((Job){launch, 0, 1, square_span});
  return NULL;
}

static double clip_span(const Launch *launch, int i, int64_t first, int64_t count) {
  _Alignas(64) real buffer[TILE];
  real factor = (real)clip_factor(scalar_of(launch->in[0]), launch->attr[0]);
  for (int64_t at = first; factor != 1 && at < first + count; at += TILE) {
    int64_t n = smaller(TILE, first + count - at);
    real *x = span_load(buffer, launch->in[i], at, n);
    for (int64_t j = 0; j < n; j++) x[j] *= factor;
    span_store(launch->in[i], at, x, n);
  }
  return 0;
}

static Error clip(const Launch *launch) {
  run_all((Job){launch, 1, 1, clip_span});
  return NULL;
}

const Kernel BUILT(optim_kernels)[] = {
    {"adam", adam}, {"sum_squares", sum_squares}, {"clip", clip}, {0}};
