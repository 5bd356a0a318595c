// Matrices in float8, as src/ops/float8.h defines them.
#include "ops/float8.h"

#include "cpu/tile.h"

enum { ENCODING_COST = 8 };

static void round_rows(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *x = launch->in[0], *values = &launch->out[0];
  int64_t width = x->shape[1];
  real *row = scratch_of(launch, part, width);
  for (int64_t i = begin; i < end; i++) {
    tile_read(row, element_at(x, i * width), x->dtype, 1, width);
    uint32_t largest = 0;  // as bits, among which NaN is the largest
    for (int64_t j = 0; j < width; j++) {
      uint32_t size = float_bits((float)row[j]) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    float unit = float8_unit(bits_float(largest), values->dtype);
    for (int64_t j = 0; j < width; j++) row[j] *= 1 / unit;
    span_store(values, i * width, row, width);
    ((float *)launch->out[1].data)[i] = unit;
  }
}

static size_t round_workspace(const Launch *launch) { return row_scratch_bytes(launch, 1); }

static Error float8_round(const Launch *launch) {
  parallel_rows(launch, round_rows);
  return NULL;
}

static void transpose_rows(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *x = launch->in[0], *values = &launch->out[0];
  const float *units = (const float *)launch->in[1]->data;
  int64_t count = x->shape[0], width = values->shape[1];
  real *row = scratch_of(launch, part, width);
  for (int64_t i = begin; i < end; i++) {
    float inverse = 1 / ((const float *)launch->out[1].data)[i];
    tile_read(row, element_at(x, i), x->dtype, x->shape[1], count);
    for (int64_t j = 0; j < width; j++) row[j] = j < count ? row[j] * (units[j] * inverse) : 0;
    span_store(values, i * width, row, width);
  }
}

static size_t transpose_workspace(const Launch *launch) {
  const int64_t *shape = launch->out[0].shape;
  return scratch_bytes(parallel_parts(shape[0], ENCODING_COST * shape[1]), shape[1]);
}

static Error float8_transpose(const Launch *launch) {
  const int64_t *shape = launch->out[0].shape;
  float largest = 0;
  for (int64_t i = 0; i < launch->in[1]->shape[0]; i++) {
    float unit = ((const float *)launch->in[1]->data)[i];
    if (unit > largest || unit != unit) largest = unit;
  }
  for (int64_t i = 0; i < shape[0]; i++) ((float *)launch->out[1].data)[i] = largest;
  parallel_for(shape[0], ENCODING_COST * shape[1], transpose_rows, launch);
  return NULL;
}

typedef struct Widening {
  const Array *values, *units, *out;
} Widening;

static void widen_rows(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Widening *job = context;
  int64_t width = job->values->shape[1];
  real tile[TILE];
  for (int64_t i = begin; i < end; i++) {
    float unit = ((const float *)job->units->data)[job->units->shape[0] == 1 ? 0 : i];
    for (int64_t at = 0; at < width; at += TILE) {
      int64_t n = smaller(TILE, width - at);
      tile_read(tile, element_at(job->values, i * width + at), job->values->dtype, 1, n);
      for (int64_t j = 0; j < n; j++) tile[j] *= unit;
      span_store(job->out, i * width + at, tile, n);
    }
  }
}

static const Kernel *matmul(void) { return cpu_backend()->find("matmul", COMPUTE); }

static size_t scaled_workspace(const Launch *launch) {
  Widened w;
  widened_init(&w, launch);
  return w.bytes + matmul()->workspace(&w.matmul);
}

static Error scaled_linear(const Launch *launch) {
  Widened w;
  widened_init(&w, launch);
  for (int i = SCALED_A; i <= SCALED_B; i++) {
    Widening job = {launch->in[i], launch->in[SCALED_A_UNITS + i], w.in[i]};
    parallel_for(job.out->shape[0], ENCODING_COST * job.out->shape[1], widen_rows, &job);
  }
  return matmul()->run(&w.matmul);
}

const Kernel BUILT(float8_kernels)[] = {
    {"float8_round", float8_round, round_workspace},
    {"float8_transpose", float8_transpose, transpose_workspace},
    {"scaled_linear", scaled_linear, scaled_workspace},
    {0},
};
