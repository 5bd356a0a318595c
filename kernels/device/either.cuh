// The few names that tiles and attention need, whether nvcc or NVRTC compiles them.
#pragma once

#ifdef __CUDACC_RTC__
#include "device/values.cuh"

typedef unsigned short uint16_t;
typedef unsigned char uint8_t;

enum DType { FLOAT16 = float16, BFLOAT16 = bfloat16 };

INLINE uint32_t encode_pair(DType dtype, float first, float second) {
  return dtype == FLOAT16 ? encode_pair<float16>(first, second)
                          : encode_pair<bfloat16>(first, second);
}

INLINE float2 decode_pair(DType dtype, uint32_t word) {
  if (dtype == FLOAT16) return {decode_float16(word), decode_float16(word >> 16)};
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>

extern "C" {
#include "core/philox.h"
}

#define UNROLL _Pragma("unroll")
#define INLINE __device__ __forceinline__

// Two half-precision numbers in a word, the first in the low bits.
INLINE uint32_t encode_pair(DType dtype, float first, float second) {
  uint32_t word;
  if (dtype == BFLOAT16) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  } else {
    __half2 pair = __floats2half2_rn(first, second);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

INLINE float2 decode_pair(DType dtype, uint32_t word) {
  if (dtype == BFLOAT16) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  __half2_raw pair = {(unsigned short)word, (unsigned short)(word >> 16)};
  return __half22float2(pair);
}
#endif

enum { WARP = 32, WIDE = 8 };

constexpr float LOG2_E = 1.4426950408889634F;

// One instruction. Results below the normal numbers become 0.
INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
