// Elementwise ops. Each has a kernel for aligned rows of floats; one kernel for each compute type
// serves every other dtype and layout.
#include "cuda/maths.cuh"
#include "cuda/transpose.cuh"
#include "ops/elementwise.h"

namespace {

// Operand 0 is the output.
struct Job {
  int row, ndim, inputs;
  Span operand[WALK_ARRAYS];
  int64_t first, count;
  union {
    double as_double;
    float as_float;
    int64_t as_integer;
  } number[WALK_ARRAYS];
  int64_t stride[MAX_DIMS][WALK_ARRAYS];
  Divider size[MAX_DIMS];

  template <int OPERANDS>
  INLINE void locate(int64_t item, int64_t (&offset)[OPERANDS]) const {
    UNROLL for (int i = 0; i < OPERANDS; i++) offset[i] = 0;
#pragma unroll 1
    for (int d = 0; d < ndim; d++) {
      int64_t place = d + 1 < ndim ? size[d].split(item) : item;
      UNROLL for (int i = 0; i < OPERANDS; i++) offset[i] += place * stride[d][i];
    }
  }
};

template <typename real>
INLINE real evaluate(int row, real a, real b, real c) {
#define CASE(name, inputs, rule, on_floats, on_integers) \
  case ROW_##name:                                       \
    if constexpr (DTYPE<real> == INT64) {                \
      return (real)(on_integers);                        \
    } else {                                             \
      return (real)(on_floats);                          \
    }
  switch (row) { ELEMENTWISE_OPS(CASE) }
  return 0;
}

template <typename real>
__global__ void __launch_bounds__(BLOCK)
    any_layout(const __grid_constant__ Job job, bool checks_divisor, ErrorFlag flag) {
  EACH_ITEM(item, job.count) {
    int64_t offset[WALK_ARRAYS];
    job.locate(job.first + item, offset);
    real x[WALK_ARRAYS];
    UNROLL for (int i = 1; i < WALK_ARRAYS; i++) {
      Span from = job.operand[i];
      memcpy(&x[i], &job.number[i], sizeof(real));
      if (from.data) x[i] = read_as<real>(from.data, from.dtype, offset[i]);
    }
    if (checks_divisor && x[2] == 0) flag.raise(ZERO_DIVISOR);
    write_as(job.operand[0].data, job.operand[0].dtype, offset[0],
             evaluate(job.row, x[1], x[2], x[3]));
  }
}

// An input of `in_packs` that is a number, or is constant along a row, fills its pack.
INLINE bool is_level(const Job &job, int i) { return job.stride[0][i] == 0; }

INLINE float level_of(const Job &job, int i, int64_t offset) {
  Span from = job.operand[i];
  if (!from.data) return job.number[i].as_float;
  if (from.dtype == FLOAT32) return ((const float *)from.data)[offset];
  if (from.dtype == BOOL) return from.data[offset];
  return decode_pair(from.dtype, ((const uint16_t *)from.data)[offset]).x;
}

// The items are packs.
template <int ROW, int INPUTS>
__global__ void __launch_bounds__(BLOCK) in_packs(const __grid_constant__ Job job) {
  int64_t item = (int64_t)blockIdx.x * BLOCK + threadIdx.x, offset[INPUTS + 1];
  if (item >= job.count) return;
  if (job.ndim == 1) {
    UNROLL for (int i = 0; i <= INPUTS; i++) offset[i] = item * job.stride[0][i];
  } else {
    job.locate(item, offset);
  }
  Fetched<float, WIDE> fetched[INPUTS + 1];
  UNROLL for (int i = 1; i <= INPUTS; i++) {
    if (!is_level(job, i)) fetched[i].fetch(job.operand[i].data, job.operand[i].dtype, offset[i]);
  }
  Pack<float, WIDE> x[WALK_ARRAYS] = {};
  UNROLL for (int i = 1; i <= INPUTS; i++) {
    x[i] = is_level(job, i) ? x[i].of(level_of(job, i, offset[i]))
                            : fetched[i].decode(job.operand[i].dtype);
  }
  UNROLL for (int j = 0; j < WIDE; j++) x[0][j] = evaluate(ROW, x[1][j], x[2][j], x[3][j]);
  store(job.operand[0].data, job.operand[0].dtype, offset[0], x[0]);
}

bool walk_fits(const Walk &walk, const Array *const *arrays, int count) {
  bool fits = walk.stride[0][0] == 1 && (walk.ndim == 1 || walk.shape[0] % WIDE == 0);
  for (int i = 0; i < count; i++) {
    if (!arrays[i]) continue;
    bool is_level = walk.stride[i][0] == 0;
    fits = fits && walk.stride[i][0] <= 1 &&
           packs_fit(is_level ? nullptr : arrays[i]->data, arrays[i]->dtype);
    for (int d = 1; d < walk.ndim && !is_level; d++) fits = fits && walk.stride[i][d] % WIDE == 0;
  }
  return fits;
}

// `width` elements of the fastest dimension make one item.
Job plan(const Launch *launch, const Walk &walk, const Array *const *arrays, int width) {
  Job job = {launch->variant, walk.ndim, launch->inputs};
  job.count = array_count(launch->out) / width;
  for (int i = 0; i <= launch->inputs; i++) {
    job.operand[i] = span_of(arrays[i]);
    for (int d = 0; d < walk.ndim; d++) job.stride[d][i] = walk.stride[i][d] * (d ? 1 : width);
    if (arrays[i]) continue;
    double number = launch->number[i - 1];
    if (launch->compute == FLOAT32) job.number[i].as_float = (float)number;
    if (launch->compute == FLOAT64) job.number[i].as_double = number;
    if (launch->compute == INT64) job.number[i].as_integer = double_to_integer(number);
  }
  for (int d = 0; d + 1 < walk.ndim; d++) job.size[d] = Divider(walk.shape[d] / (d ? 1 : width));
  return job;
}

Error elementwise(const Launch *launch) {
#define KERNEL(name, inputs, ...) in_packs<ROW_##name, inputs>,
  static void (*const packed[])(Job) = {ELEMENTWISE_OPS(KERNEL)};
  const Array *arrays[WALK_ARRAYS] = {launch->out};
  for (int i = 0; i < launch->inputs; i++) arrays[i + 1] = launch->in[i];
  Walk walk;
  walk_plan(&walk, launch->inputs + 1, arrays);
  if (launch->variant == ROW_copy && is_transposition(launch, walk)) return transpose(launch, walk);

  int64_t count = array_count(launch->out), done = 0;
  bool is_worth_two_launches = count % WIDE == 0 || count > 1 << 18;
  if (launch->compute == FLOAT32 && is_worth_two_launches &&
      walk_fits(walk, arrays, launch->inputs + 1)) {
    Job job = plan(launch, walk, arrays, WIDE);
    TRY(start(launch, packed[job.row], {ceil_div(job.count, BLOCK)}, job));
    done = job.count * WIDE;
  }
  if (done == count) return nullptr;
  Job job = plan(launch, walk, arrays, 1);
  job.first = done;
  job.count -= done;
  bool checks_divisor = launch->compute == INT64 && row_divides(job.row);
  return with_number(launch, [&](auto zero) {
    return start(launch, any_layout<decltype(zero)>, grid_for(job.count), job, checks_divisor,
                 error_flag_of(launch));
  });
}

}  // namespace

extern const Kernel elementwise_kernels[] = {{"elementwise", elementwise}, {}};
