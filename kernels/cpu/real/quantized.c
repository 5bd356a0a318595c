// Reference kernels for quantised matrices.
#include <math.h>

#include "cpu/blocks.h"
#include "cpu/tile.h"

static float as_half(float x) { return narrow_decode(narrow_encode(x, 5, 10), 5, 10); }

static void round_block(const WeightType *type, const float *x, Unpacked *block) {
  float scales[MOST_GROUPS], minimums[MOST_GROUPS], top = 0, top_minimum = 0;
  int groups = type->values / type->group;
  for (int g = 0; g < groups; g++) {
    float low = 0, high = 0;
    for (int i = 0; i < type->group; i++) {
      low = fminf(low, x[g * type->group + i]), high = fmaxf(high, x[g * type->group + i]);
    }
    minimums[g] = type->has_minimum ? -low : 0;
    scales[g] = (type->has_minimum ? high - low : fmaxf(high, -low)) / (float)type->high;
    top = fmaxf(top, scales[g]), top_minimum = fmaxf(top_minimum, minimums[g]);
  }
  block->scale = as_half(top / (float)type->high_scale);
  block->minimum = as_half(top_minimum / (float)type->high_scale);
  for (int g = 0; g < groups; g++) {
    block->scales[g] = (int8_t)fminf(rintf(scales[g] / block->scale), (float)type->high_scale);
    block->minimums[g] =
        (int8_t)fminf(rintf(minimums[g] / block->minimum), (float)type->high_scale);
    for (int i = g * type->group; i < (g + 1) * type->group; i++) {
      float q = (x[i] + block->minimum * block->minimums[g]) / (block->scale * block->scales[g]);
      block->values[i] = (int8_t)fmaxf(fminf(rintf(q), (float)type->high), (float)type->low);
    }
  }
}

static Error quantize(const Launch *launch) {
  WeightTypeId id = (WeightTypeId)launch->attr[0];
  const WeightType *type = &weight_types[id];
  for (int64_t b = 0; b < array_count(launch->in[0]) / type->values; b++) {
    float x[LONGEST_BLOCK];
    Unpacked block;
    for (int i = 0; i < type->values; i++)
      x[i] = read_float(launch->in[0]->data, launch->in[0]->dtype, b * type->values + i);
    if (type->dtype != NO_DTYPE) {
      write_float(launch->out->data, type->dtype, b, x[0]);
      continue;
    }
    round_block(type, x, &block);
    block_pack(id, &block, (uint8_t *)launch->out->data + b * type->bytes);
  }
  return NULL;
}

static Error dequantize(const Launch *launch) {
  WeightTypeId id = (WeightTypeId)launch->attr[0];
  const WeightType *type = &weight_types[id];
  for (int64_t at = 0; at < array_count(launch->out); at += TILE) {
    float x[TILE];
    int64_t n = smaller(TILE, array_count(launch->out) - at);
    blocks_expand(id, (uint8_t *)launch->in[0]->data + at / type->values * type->bytes, n, x);
    span_store(launch->out, at, (real *)x, n);
  }
  return NULL;
}

static Error quantized_linear(const Launch *launch) {
  const Array *x = launch->in[QUANTIZED_X], *bias = launch->in[QUANTIZED_BIAS];
  int64_t k = size_back(x, 1), n = size_back(launch->out, 1), m = array_count(x) / k, first = 0;
  real *row = (real *)launch->workspace, *inputs = span_load(row + k, x, 0, m * k);
  for (int part = 0; part < launch->inputs - QUANTIZED_PARTS; part++) {
    const Array *w = launch->in[QUANTIZED_PARTS + part];
    const double *attr = launch->attr + part * PART_ATTRS;
    for (int64_t j = 0; j < w->shape[0]; j++) {
      blocks_expand((WeightTypeId)attr[0], (uint8_t *)w->data + j * w->shape[1], k, (float *)row);
      int64_t place = first + row_place(j, (int64_t)attr[1]);
      for (int64_t i = 0; i < m; i++) {
        double sum =
            dot(row, inputs + i * k, k) + (bias ? read_float(bias->data, bias->dtype, place) : 0);
        write_double(launch->out->data, launch->out->dtype, i * n + place, sum);
      }
    }
    first += w->shape[0];
  }
  return NULL;
}

static size_t linear_workspace(const Launch *launch) {
  return (size_t)(array_count(launch->in[0]) + size_back(launch->in[0], 1)) * sizeof(real);
}

const Kernel BUILT(quantized_kernels)[] = {
    {"quantize", quantize},
    {"dequantize", dequantize},
    {"quantized_linear", quantized_linear, linear_workspace},
    {0},
};
