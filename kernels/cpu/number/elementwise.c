// Runs a row of ops/elementwise.h over arrays of any dtypes and strides.
#include "cpu/loops.h"
#include "cpu/maths.h"
#include "cpu/stream.h"
#include "cpu/transpose.h"

#ifdef WHOLE_NUMBERS
#define EXPRESSION(floats, integers) (integers)
#else
#define EXPRESSION(floats, integers) (floats)
#endif

// Whether a row rounds several times. Its vector and scalar forms may then differ in the last bit.
INLINE bool is_approximate(ElementwiseRow row, DTypeRule rule) {
  bool is_exact = row == ROW_div || row == ROW_reciprocal || row == ROW_sqrt || row == ROW_rsqrt ||
                  row == ROW_relu_backward;
  return !IS_WHOLE && (rule == FLOATS || row == ROW_pow) && !is_exact;
}

// Runs a loop that takes only whole vectors on fewer values, by padding them.
static __attribute__((noinline)) void run_padded(Loop loop, int inputs, int64_t first, int64_t n,
                                                 real *out, const real *const *in) {
  Vector padded[3] = {{0}}, result;
  for (int k = 0; k < inputs; k++) {
    for (int i = 0; i < LANES; i++) padded[k][i] = first + i < n ? in[k][first + i] : (real)0.5;
  }
  loop(LANES, (real *)&result, (real *)padded, (real *)(padded + 1), (real *)(padded + 2));
  for (int64_t i = first; i < n; i++) out[i] = result[i - first];
}

// Two rows in forms with no branch. As they are written, GCC makes jumps of them, which data in no
// order mispredicts at every other element.
INLINE real where_without_branch(real a, real b, real c) { return c + (real)(a != 0) * (b - c); }

INLINE real clamp_without_branch(real a, real b, real c) {
  real above = a > b ? a : b, within = above < c ? above : c;
  return (a != a) | (b != b) ? a + b : within;
}

// Every element of an approximate row goes through the same instructions, wherever it lies.
#define LOOP(name, inputs, rule, floats, integers)                                             \
  static void loop_##name(int64_t n, real *out, const real *x, const real *y, const real *z) { \
    int64_t count = is_approximate(ROW_##name, rule) ? n & -(int64_t)LANES : n;                \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                  \
      real a = x[i], b = (inputs) > 1 ? y[i] : 0, c = (inputs) > 2 ? z[i] : 0;                 \
      (void)a, (void)b, (void)c;                                                               \
      out[i] = IS_WHOLE && ROW_##name == ROW_where ? where_without_branch(a, b, c)             \
               : ROW_##name == ROW_clamp           ? clamp_without_branch(a, b, c)             \
                                                   : (real)EXPRESSION(floats, integers);                 \
    }                                                                                          \
    if (count < n) run_padded(loop_##name, inputs, count, n, out, (const real *[]){x, y, z});  \
  }
ELEMENTWISE_OPS(LOOP)

#define MENTION(name, ...) loop_##name,
const Loop loops[ROW_COUNT] = {ELEMENTWISE_OPS(MENTION)};

#define PAIR_LOOP(name, sign)                                                                     \
  static void pairs_##name(int64_t n, Pair *out, const Pair *x, const Pair *y) {                  \
    _Pragma("omp simd") for (int64_t i = 0; i < n; i++) {                                         \
      out[i] = pair_of(pair_low(x[i]) sign pair_low(y[i]), pair_high(x[i]) sign pair_high(y[i])); \
    }                                                                                             \
  }
PAIR_LOOP(add, +)
PAIR_LOOP(sub, -)
PAIR_LOOP(mul, *)

typedef void (*PairLoop)(int64_t n, Pair *out, const Pair *x, const Pair *y);
static const PairLoop pair_loops[ROW_COUNT] = {
    [ROW_add] = pairs_add, [ROW_sub] = pairs_sub, [ROW_mul] = pairs_mul};

// The rows that do little but move memory, for an output of whole cache lines.
#define STREAM_LOOP(name, expression)                                                            \
  static void stream_##name(int64_t n, real *out, const real *x, const real *y, const real *z) { \
    (void)z;                                                                                     \
    const Vector *a = (const Vector *)x, *b = (const Vector *)y;                                 \
    (void)b;                                                                                     \
    for (int64_t i = 0; i < n / LANES; i++) stream_store((Vector *)out + i, expression);         \
  }
STREAM_LOOP(copy, a[i])
STREAM_LOOP(add, a[i] + b[i])
STREAM_LOOP(sub, a[i] - b[i])
STREAM_LOOP(mul, a[i] * b[i])

static const Loop stream_loops[ROW_COUNT] = {[ROW_copy] = stream_copy,
                                             [ROW_add] = stream_add,
                                             [ROW_sub] = stream_sub,
                                             [ROW_mul] = stream_mul};

typedef struct Job {
  const Launch *launch;
  int count;                         // of arrays
  const Array *arrays[WALK_ARRAYS];  // the output, then the inputs
  Walk walk;
  PairLoop pairs;  // if every array runs along the first dimension in pairs
  Loop stream;     // if the output is written past the cache
  int turned;      // the array that is read in squares, or 0
} Job;

// Computes `n` elements along the fastest dimension. `turned` holds those of the array that is read
// in squares.
static void run_tile(const Job *job, const int64_t *offset, int64_t n, real *const *buffers,
                     const real *turned) {
  if (job->pairs && n % 2 == 0) {
    const Array *const *a = job->arrays;
    job->pairs(n / 2, (Pair *)element_at(a[0], offset[0]), (Pair *)element_at(a[1], offset[1]),
               (Pair *)element_at(a[2], offset[2]));
    return;
  }
  const real *in[WALK_ARRAYS] = {NULL, NULL, NULL, NULL};
  for (int k = 1; k < job->count; k++) {
    const Array *a = job->arrays[k];
    in[k] =
        k == job->turned ? turned
        : a ? tile_load(buffers[k], element_at(a, offset[k]), a->dtype, job->walk.stride[k][0], n)
            : buffers[k];
  }
  const Array *out = job->arrays[0];
  char *data = element_at(out, offset[0]);
  if (job->stream && is_whole_lines(data, n)) {
    job->stream(n, (real *)data, in[1], in[2], in[3]);
  } else if (job->launch->variant == ROW_copy) {
    tile_store(data, out->dtype, job->walk.stride[0][0], in[1], n);
  } else {
    real *values = tile_target(buffers[0], data, out->dtype, job->walk.stride[0][0]);
    loops[job->launch->variant](n, values, in[1], in[2], in[3]);
    tile_store(data, out->dtype, job->walk.stride[0][0], values, n);
  }
}

static void fill_numbers(const Job *job, int64_t n, real *const *buffers) {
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
  _Alignas(64) real tiles[WALK_ARRAYS][TILE];
  real *const buffers[WALK_ARRAYS] = {tiles[0], tiles[1], tiles[2], tiles[3]};
  int64_t index[MAX_DIMS] = {0}, offset[WALK_ARRAYS] = {0};
  fill_numbers(job, end - begin, buffers);
  for (int64_t d = 0, rest = begin; rest > 0; rest /= walk->shape[d++]) {
    index[d] = rest % walk->shape[d];
    for (int k = 0; k < job->count; k++) offset[k] += index[d] * walk->stride[k][d];
  }
  while (begin < end) {
    int64_t step = smaller(smaller(TILE, end - begin), walk->shape[0] - index[0]);
    run_tile(job, offset, step, buffers, NULL);
    begin += step;
    for (int d = 0; begin < end && d < walk->ndim; d++, step = 1) {  // an odometer
      bool wraps = index[d] + step == walk->shape[d];
      int64_t move = wraps ? -index[d] : step;
      index[d] += move;
      for (int k = 0; k < job->count; k++) offset[k] += move * walk->stride[k][d];
      if (!wraps) break;
    }
  }
  if (job->stream) stream_finish();
}

// An input that runs along the second dimension is read a square at a time, in its own order, so
// that each of its cache lines is fetched once. An item is one square.
enum { SIDE = 64, AHEAD = 8 };

static bool is_turned(const Walk *walk, int k) {
  return walk->ndim > 1 && walk->stride[k][1] == 1 && walk->stride[k][0] > SIDE / 4;
}

static void read_square(real (*square)[SIDE], const Array *a, int64_t offset, int64_t stride,
                        int64_t rows, int64_t columns) {
  for (int64_t column = 0; column < columns; column++, offset += stride) {
    if (column + AHEAD < columns) {
      prefetch(element_at(a, offset + AHEAD * stride), rows * dtype_size(a->dtype));
    }
    tile_read(square[column], element_at(a, offset), a->dtype, 1, rows);
  }
}

static void run_squares(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  const Walk *walk = &job->walk;
  _Alignas(64) real lines[WALK_ARRAYS][SIDE], square[SIDE][SIDE], turned[LANES][SIDE];
  real *const buffers[WALK_ARRAYS] = {lines[0], lines[1], lines[2], lines[3]};
  int64_t width = walk->shape[0], height = walk->shape[1];
  const Array *out = job->arrays[0];
  int64_t across = ceil_div(width, SIDE), down = ceil_div(height, SIDE);
  fill_numbers(job, SIDE, buffers);
  for (int64_t item = begin; item < end; item++) {
    int64_t left = item % across * SIDE, top = item / across % down * SIDE,
            offset[WALK_ARRAYS] = {0};
    int64_t columns = smaller(SIDE, width - left), rows = smaller(SIDE, height - top);
    for (int k = 0; k < job->count; k++) {
      offset[k] = walk_offset(walk, k, (item / across / down * height + top) * width + left);
    }
    int k = job->turned;
    read_square(square, job->arrays[k], offset[k], walk->stride[k][0], rows, columns);
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t column = 0; row % LANES == 0 && column < columns; column += LANES) {
        transpose_block(&turned[0][column], SIDE, &square[column][row], SIDE);
      }
      if (row + AHEAD < rows && walk->stride[0][0] == 1) {
        prefetch(element_at(out, offset[0] + AHEAD * walk->stride[0][1]),
                 columns * dtype_size(out->dtype));
      }
      run_tile(job, offset, columns, buffers, turned[row % LANES]);
      for (int j = 0; j < job->count; j++) offset[j] += walk->stride[j][1];
    }
  }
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
  job.pairs = pair_loops[launch->variant];
  for (int k = 0; k < job.count; k++) {
    const Array *a = job.arrays[k];
    if (!a || !comes_in_pairs(a->dtype) || job.walk.stride[k][0] != 1) job.pairs = NULL;
  }
  job.turned = job.count - 1;
  while (job.turned > 0 && !is_turned(&job.walk, job.turned)) job.turned--;
  bool streams = !job.turned && launch->out->dtype == COMPUTE && job.walk.stride[0][0] == 1;
  job.stream = streams && outgrows_cache(launch) ? stream_loops[launch->variant] : NULL;
  if (job.turned) {
    int64_t width = job.walk.shape[0], height = job.walk.shape[1];
    int64_t squares = count / (width * height) * ceil_div(height, SIDE) * ceil_div(width, SIDE);
    parallel_for(squares, count / squares, run_squares, &job);
  } else {
    parallel_for(count, 1, run_range, &job);
  }
  return NULL;
}

const Kernel BUILT(elementwise_kernels)[] = {{"elementwise", elementwise}, {0}};
