// x [m, k] times the transpose of a weight [n, k] that is read as it is stored.
#pragma once

#include "cpu/quantized/simd.h"
#include "ops/quantized.h"

#define linear_gemv OF_ISA(linear_gemv)
#define linear_gemm OF_ISA(linear_gemm)
#define linear_gemm_scratch OF_ISA(linear_gemm_scratch)
#define rounding_kernels OF_ISA(rounding_kernels)

// A row of x is rounded to k bytes, with a scale for each 32. After the bytes come floats: for
// groups of 32 and then of 16, the scale of each group and then the sum of its values.
enum { ROUNDED = 32 };

INLINE int64_t rounded_size(int64_t k) { return round_up(k + k / ROUNDED * 24, 64); }
INLINE int64_t scales_at(int64_t k, int group) { return group == ROUNDED ? k : k + k / 4; }
INLINE int64_t sums_at(int64_t k, int group) { return scales_at(k, group) + k / group * 4; }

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
