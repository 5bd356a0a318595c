// Puts x into the forms that a weight's parts take, and chooses between the GEMV and the GEMM.
#include "cpu/quantized/linear.h"

#include "cpu/quantized.h"
#include "ops/matmul.h"

enum { MOST_GEMV_ROWS = 8 };

// NaN or infinity among the values makes the scale so too, and with it every result.
INLINE void round_values(const float *restrict x, uint8_t *restrict row, int64_t k, int64_t at) {
  Vector sizes = {0}, zeros = {0}, wholes[2] = {{0}};
  for (int64_t i = 0; i < ROUNDED; i += LANES) {
    sizes = vector_best((Vector)((Mask)vector_at(x, i) & INT32_MAX), sizes, true);
    zeros += vector_at(x, i) * 0;
  }
  float size = lane_best(sizes, true), inverse = size > 0x1p-120F ? 127 / size : 0;
  for (int64_t i = 0; i < ROUNDED; i += LANES) {
    Vector shifted = vector_at(x, i) * inverse + 0x1.8p23F;  // its low bits are the nearest integer
    store_low_bytes(row + at + i, (Mask)shifted);
    wholes[i / (ROUNDED / 2)] += shifted - 0x1.8p23F;
  }
  float sums[2] = {lane_sum(wholes[0] + zeros), lane_sum(wholes[1])};
  float scale = size / 127 + sums[0] * 0;
  float *factors = (float *)(row + factors_at(k, ROUNDED)) + at / ROUNDED * 2;
  float *finer = (float *)(row + factors_at(k, ROUNDED / 2)) + at / ROUNDED * 4;
  factors[0] = finer[0] = finer[2] = scale;
  factors[1] = scale * (sums[0] + sums[1]);
  finer[1] = scale * sums[0], finer[3] = scale * sums[1];
}

static void prepare_rows(const void *job, int64_t begin, int64_t end, int thread) {
  (void)thread;
  const Linear *linear = job;
  _Alignas(64) float buffer[TILE];
  int64_t k = linear->k;
  for (int64_t row = begin; row < end; row++) {
    if (linear->rounded && k % 64) {
      round_values((const float[ROUNDED]){0}, linear->rounded + row * rounded_size(k), k, k);
    }
    for (int64_t at = 0; at < k; at += TILE) {
      int64_t n = smaller(TILE, k - at), first = row * k + at;
      const float *x =
          span_load(linear->floats ? linear->floats + first : buffer, linear->x, first, n);
      for (int64_t i = 0; linear->rounded && i < n; i += ROUNDED) {
        round_values(x + i, linear->rounded + row * rounded_size(k), k, at + i);
      }
      if (!linear->pairs || linear->pairs == (uint32_t *)linear->x->data) continue;
      uint32_t *pairs = linear->pairs + row * ceil_div(k, 2) + at / 2;
      for (int64_t i = 0; i < n / 2; i++) pairs[i] = pair_of(x[2 * i], x[2 * i + 1]);
      if (n % 2) pairs[n / 2] = pair_of(x[n - 1], 0);
    }
  }
}

// Takes `bytes` of the workspace, which may have no memory yet.
static void *take(char *workspace, size_t *used, int64_t bytes) {
  size_t at = *used;
  *used += (size_t)round_up(bytes, 64);
  return workspace ? workspace + at : NULL;
}

// Places the forms of x and the scratch memory, and gives their size.
static size_t place(Linear *linear, char *workspace) {
  bool is_gemm = linear->m > MOST_GEMV_ROWS, rounded = false, floats = false, pairs = false;
  linear->dots_pairs = is_gemm && MAY_DOT_PAIRS && cpu_dots_bfloat16;
  for (const Part *part = linear->part; part < linear->part + linear->parts; part++) {
    bool is_float = weight_types[part->type].dtype != NO_DTYPE;
    *(!is_float                                       ? &rounded
      : linear->dots_pairs && part->type == TYPE_bf16 ? &pairs
                                                      : &floats) = true;
  }
  size_t used = 0;
  int64_t count = linear->m * linear->k;
  DType dtype = linear->x->dtype;
  void *own = linear->x->data;
  if (rounded) linear->rounded = take(workspace, &used, linear->m * rounded_size(linear->k));
  if (floats) linear->floats = dtype == FLOAT32 ? own : take(workspace, &used, 4 * count);
  if (pairs) {
    bool is_ready = dtype == BFLOAT16 && linear->k % 2 == 0;
    linear->pairs = is_ready ? own : take(workspace, &used, 2 * (count + linear->m));
  }
  if (is_gemm) linear->scratch = take(workspace, &used, 4 * linear_gemm_scratch(linear));
  return used;
}

static Error run(Linear *linear, char *workspace) {
  place(linear, workspace);
  parallel_for(linear->m, linear->k, prepare_rows, linear);
  (linear->m > MOST_GEMV_ROWS ? linear_gemm : linear_gemv)(linear);
  return NULL;
}

static void describe_quantized(const Launch *launch, Linear *linear) {
  const Array *x = launch->in[QUANTIZED_X];
  int64_t k = size_back(x, 1);
  *linear = (Linear){array_count(x) / k, 0, k, x, launch->in[QUANTIZED_BIAS], launch->out};
  for (; linear->parts < launch->inputs - QUANTIZED_PARTS; linear->parts++) {
    const Array *blocks = launch->in[QUANTIZED_PARTS + linear->parts];
    const double *attr = launch->attr + (ptrdiff_t)linear->parts * PART_ATTRS;
    linear->part[linear->parts] = (Part){(WeightTypeId)attr[PART_TYPE],
                                         (const uint8_t *)blocks->data,
                                         linear->n,
                                         blocks->shape[0],
                                         blocks->shape[1],
                                         (int64_t)attr[PART_INTERLEAVED]};
    linear->n += blocks->shape[0];
  }
}

// Of a matmul that `suits_half`.
static void describe_half(const Launch *launch, Linear *linear) {
  Product p = product_of(launch);
  *linear = (Linear){p.m, p.n, p.k, launch->in[0], launch->in[2], launch->out, 1};
  WeightTypeId type = launch->in[1]->dtype == FLOAT16 ? TYPE_f16 : TYPE_bf16;
  linear->part[0] = (Part){type, (const uint8_t *)p.b.data, 0, p.n, 2 * p.b.column};
}

static bool suits_half(const Launch *launch) {
  DType dtype = launch->in[0]->dtype;
  if (!dtype_is_half(dtype) || launch->attr[0] != 1 || launch->accumulates) return false;
  Product p = product_of(launch);
  bool is_linear = p.batch == 1 && p.k > 0 && p.b.row == 1 && p.a.column == 1 && p.a.row == p.k;
  bool is_faster = dtype == BFLOAT16 && MAY_DOT_PAIRS && cpu_dots_bfloat16;
  return is_linear && (p.m <= MOST_GEMV_ROWS || (is_faster && launch->out->dtype == dtype));
}

#define KERNEL(name)                                     \
  static Error run_##name(const Launch *launch) {        \
    Linear linear;                                       \
    describe_##name(launch, &linear);                    \
    return run(&linear, launch->workspace);              \
  }                                                      \
  static size_t name##_workspace(const Launch *launch) { \
    Linear linear;                                       \
    describe_##name(launch, &linear);                    \
    return place(&linear, NULL);                         \
  }
KERNEL(quantized)
KERNEL(half)

const QuantizedKernels OF_ISA(quantized_kernels) = {
    rounding_kernels,
    {"quantized_linear", run_quantized, quantized_workspace},
    {"matmul", run_half, half_workspace},
    suits_half,
};
