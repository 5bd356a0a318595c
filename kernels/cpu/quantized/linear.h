// x [m, k] times the transpose of a weight [n, k] that is read as it is stored.
#pragma once

#include "cpu/quantized/simd.h"
#include "ops/quantized.h"

#define linear_gemv OF_ISA(linear_gemv)
#define linear_gemm OF_ISA(linear_gemm)
#define linear_gemm_scratch OF_ISA(linear_gemm_scratch)
#define rounding_kernels OF_ISA(rounding_kernels)

// A row of x is rounded to bytes, with a scale for each 32, and padded with zeros to 64. Then come
// its factors, for groups of 32 and again for groups of 16: each one's scale, and its values' sum.
enum { ROUNDED = 32 };

INLINE int64_t factors_at(int64_t k, int group) {
  return round_up(k, 64) + (group == ROUNDED ? 0 : round_up(k, 64) / 4);
}

INLINE int64_t rounded_size(int64_t k) { return round_up(round_up(k, 64) * 7 / 4, 64); }

typedef struct Part {
  WeightTypeId type;
  const uint8_t *data;
  int64_t first, rows, row_bytes, interleaved;  // `first` is its place in the weight
} Part;

typedef struct Linear {
  int64_t m, n, k;
  const Array *x, *bias, *out;
  int parts;
  Part part[MOST_PARTS];
  // x in each form that some part needs. Pairs are bfloat16, with a zero after an odd row.
  uint8_t *rounded;
  float *floats;
  uint32_t *pairs;
  bool dots_pairs;  // whether a part of bfloat16 takes those
  float *scratch;
} Linear;

void linear_gemv(const Linear *linear);
void linear_gemm(const Linear *linear);
int64_t linear_gemm_scratch(const Linear *linear);  // in floats

extern const Kernel rounding_kernels[];
