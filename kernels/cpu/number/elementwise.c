// Runs a row of ops/elementwise.h over arrays of any dtypes and strides.
#include "ops/elementwise.h"

#include "cpu/maths.h"

typedef void (*Loop)(int64_t n, real *out, const real *x, const real *y, const real *z);

#ifdef WHOLE_NUMBERS
#define EXPRESSION(floats, integers) (integers)
#else
#define EXPRESSION(floats, integers) (floats)
#endif

// `out` may be one of the inputs, but never overlaps one in part.
#define LOOP(name, inputs, rule, floats, integers)                                             \
  static void loop_##name(int64_t n, real *out, const real *x, const real *y, const real *z) { \
    _Pragma("omp simd") for (int64_t i = 0; i < n; i++) {                                      \
      real a = x[i], b = (inputs) > 1 ? y[i] : 0, c = (inputs) > 2 ? z[i] : 0;                 \
      (void)a, (void)b, (void)c;                                                               \
      out[i] = (real)EXPRESSION(floats, integers);                                             \
    }                                                                                          \
  }
ELEMENTWISE_OPS(LOOP)

#define MENTION(name, ...) loop_##name,
static const Loop loops[] = {ELEMENTWISE_OPS(MENTION)};

typedef struct Job {
  const Launch *launch;
  int count;                         // of arrays
  const Array *arrays[WALK_ARRAYS];  // the output, then the inputs
  Walk walk;
} Job;

// Computes `n` elements along the fastest dimension.
static void run_tile(const Job *job, const int64_t *offset, int64_t n, real (*buffers)[TILE]) {
  const real *in[WALK_ARRAYS] = {NULL, NULL, NULL, NULL};
  for (int k = 1; k < job->count; k++) {
    const Array *a = job->arrays[k];
    in[k] = a ? tile_load(buffers[k], element_at(a, offset[k]), a->dtype, job->walk.stride[k][0], n)
              : buffers[k];
  }
  const Array *out = job->arrays[0];
  char *data = element_at(out, offset[0]);
  if (job->launch->variant == ROW_copy) {
    tile_store(data, out->dtype, job->walk.stride[0][0], in[1], n);
    return;
  }
  real *values = tile_target(buffers[0], data, out->dtype, job->walk.stride[0][0]);
  loops[job->launch->variant](n, values, in[1], in[2], in[3]);
  tile_store(data, out->dtype, job->walk.stride[0][0], values, n);
}

static void fill_numbers(const Job *job, int64_t n, real (*buffers)[TILE]) {
  for (int k = 1; k < job->count; k++) {
    if (job->arrays[k]) continue;
    double number = job->launch->number[k - 1];
    real value = IS_WHOLE ? (real)double_to_integer(number) : (real)number;
    for (int64_t i = 0; i < smaller(n, TILE); i++) buffers[k][i] = value;
  }
}

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  const Walk *walk = &job->walk;
  _Alignas(64) real buffers[WALK_ARRAYS][TILE];
  int64_t index[MAX_DIMS] = {0}, offset[WALK_ARRAYS] = {0};
  fill_numbers(job, end - begin, buffers);
  for (int64_t d = 0, rest = begin; rest > 0; rest /= walk->shape[d++]) {
    index[d] = rest % walk->shape[d];
    for (int k = 0; k < job->count; k++) offset[k] += index[d] * walk->stride[k][d];
  }
  while (begin < end) {
    int64_t step = smaller(smaller(TILE, end - begin), walk->shape[0] - index[0]);
    run_tile(job, offset, step, buffers);
    begin += step;
    for (int d = 0; begin < end && d < walk->ndim; d++, step = 1) {  // an odometer
      bool wraps = index[d] + step == walk->shape[d];
      int64_t move = wraps ? -index[d] : step;
      index[d] += move;
      for (int k = 0; k < job->count; k++) offset[k] += move * walk->stride[k][d];
      if (!wraps) break;
    }
  }
}

// When an input runs along the second dimension, a band of that many rows is done a few columns
// at a time, so that each cache line of the input is used up while it is at hand.
enum { BAND = 32, BAND_COLUMNS = 64 };

static void run_bands(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  const Walk *walk = &job->walk;
  _Alignas(64) real buffers[WALK_ARRAYS][TILE];
  int64_t width = walk->shape[0], height = walk->shape[1], bands = ceil_div(height, BAND);
  fill_numbers(job, BAND_COLUMNS, buffers);
  for (int64_t band = begin; band < end; band++) {
    int64_t top = band % bands * BAND, corner[WALK_ARRAYS] = {0}, offset[WALK_ARRAYS] = {0};
    for (int k = 0; k < job->count; k++)
      corner[k] = walk_offset(walk, k, (band / bands * height + top) * width);
    for (int64_t left = 0; left < width; left += BAND_COLUMNS) {
      for (int64_t row = 0; row < smaller(BAND, height - top); row++) {
        for (int k = 0; k < job->count; k++) {
          offset[k] = corner[k] + row * walk->stride[k][1] + left * walk->stride[k][0];
        }
        run_tile(job, offset, smaller(BAND_COLUMNS, width - left), buffers);
      }
    }
  }
}

static bool transposes(const Job *job) {
  for (int k = 1; job->walk.ndim > 1 && k < job->count; k++) {
    if (job->walk.stride[k][1] == 1 && job->walk.stride[k][0] > BAND / 2) return true;
  }
  return false;
}

// Looked for before anything is written, so that a failed op in place changes nothing.
static bool has_zero(const Array *a) {
  Walk walk;
  walk_plan(&walk, 1, &a);
  for (int64_t i = 0, count = array_count(a); i < count; i++) {
    if (read_integer(a->data, a->dtype, walk_offset(&walk, 0, i)) == 0) return true;
  }
  return false;
}

// Whether the op is one thread's work on arrays that its loop can take as they are.
static bool is_direct(const Launch *launch, int64_t count) {
  if (count > GRAIN) return false;
  for (int i = -1; i < launch->inputs; i++) {
    const Array *a = i < 0 ? launch->out : launch->in[i];
    if (!a || a->dtype != COMPUTE || array_count(a) != count || !array_is_contiguous(a))
      return false;
  }
  return true;
}

static Error elementwise(const Launch *launch) {
  if (IS_WHOLE && row_divides(launch->variant) && launch->in[1] && has_zero(launch->in[1])) {
    return fault_message(ZERO_DIVISOR, 0, 0);
  }
  int64_t count = array_count(launch->out);
  if (is_direct(launch, count)) {
    const real *in[WALK_ARRAYS] = {NULL, NULL, NULL, NULL};
    for (int i = 0; i < launch->inputs; i++) in[i] = (const real *)launch->in[i]->data;
    loops[launch->variant](count, (real *)launch->out->data, in[0], in[1], in[2]);
    return NULL;
  }
  Job job;
  job.launch = launch;
  job.count = launch->inputs + 1;
  job.arrays[0] = launch->out;
  for (int i = 0; i < launch->inputs; i++) job.arrays[i + 1] = launch->in[i];
  walk_plan(&job.walk, job.count, job.arrays);
  if (transposes(&job)) {
    int64_t width = job.walk.shape[0], height = job.walk.shape[1];
    parallel_for(count / (width * height) * ceil_div(height, BAND), BAND * width, run_bands, &job);
  } else {
    parallel_for(count, 1, run_range, &job);
  }
  return NULL;
}

const Kernel BUILT(elementwise_kernels)[] = {{"elementwise", elementwise}, {0}};
