// What the quantised kernels need of an instruction set. The Makefile sets ISA, a suffix for their
// names, besides the float build whose tiles they use.
#pragma once

#include <stddef.h>

#include "cpu/tile.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define OF_ISA(name) JOIN(name, ISA)

// Blocks are decoded a piece at a time. Each 4 bytes of one share a lane of sums.
enum { PIECE = VECTOR_BYTES < 32 ? 16 : 32, PIECE_LANES = PIECE / 4 };

typedef uint8_t Bytes __attribute__((vector_size(PIECE), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(PIECE)));
typedef uint32_t Words __attribute__((vector_size(PIECE)));
typedef float Floats __attribute__((vector_size(PIECE), aligned(4), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));
typedef uint16_t Half __attribute__((aligned(1), may_alias));

INLINE Floats splat(float x) { return x - (Floats){0}; }

// One float for each 16 bytes of a piece.
INLINE Floats by_sixteen(const float *floats) {
  Floats lanes = splat(floats[0]);
#if defined(__AVX2__)
  lanes = (Floats)_mm256_blend_ps((__m256)lanes, _mm256_set1_ps(floats[1]), 0xf0);
#endif
  return lanes;
}

// `bits` bits of each byte, from bit `first` up, moved to bit `to` and up.
INLINE Bytes bits_moved(const uint8_t *at, int first, int bits, int to) {
  Words words = (Words)(*(const Bytes *)at);
  words = first > to ? words >> (first - to) : words << (to - first);
  return (Bytes)words & (uint8_t)(((1 << bits) - 1) << to);
}

INLINE Bytes bits_of(const uint8_t *at, int first, int bits) {
  return bits_moved(at, first, bits, 0);
}

// dot_piece and dot_vector add to each lane the four products of its bytes. Those of x are within
// ±127. Those of w are signed if `is_wide`, and otherwise below 64; but VNNI takes any unsigned.
#if defined(__AVX512VNNI__)
enum { DOT_IS_UNSIGNED = true };

INLINE Ints dot_piece(Ints sums, Bytes w, Bytes x, bool is_wide) {
  (void)is_wide;
  return (Ints)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
}

// GCC copies the sums round the intrinsic, for which a GEMM has no registers to spare.
INLINE Mask dot_vector(Mask sums, Mask w, Mask x, bool is_wide) {
  (void)is_wide;
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
}
#else
enum { DOT_IS_UNSIGNED = false };

INLINE Ints dot_piece(Ints sums, Bytes w, Bytes x, bool is_wide) {
#if defined(__AVX2__)
  __m256i sizes = is_wide ? _mm256_abs_epi8((__m256i)w) : (__m256i)w;
  __m256i others = is_wide ? _mm256_sign_epi8((__m256i)x, (__m256i)w) : (__m256i)x;
  return sums + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(sizes, others), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  (void)is_wide;
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
#else
  (void)is_wide;
  typedef int16_t Shorts __attribute__((vector_size(PIECE)));
  Shorts a = (Shorts)w, b = (Shorts)x;
  Ints pairs = (Ints)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return sums + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}

INLINE Mask dot_vector(Mask sums, Mask w, Mask x, bool is_wide) {
  return (Mask)dot_piece((Ints)sums, (Bytes)w, (Bytes)x, is_wide);
}
#endif

// Adds to each lane the two products of its bfloat16 values, if the processor can.
#if defined(__AVX512VNNI__)
enum { MAY_DOT_PAIRS = true };

INLINE Vector dot_pairs(Vector sums, Mask w, Mask x) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
}
#else
enum { MAY_DOT_PAIRS = false };

INLINE Vector dot_pairs(Vector sums, Mask w, Mask x) { return (void)w, (void)x, sums; }
#endif

// A float16 in every lane.
INLINE Floats splat_half(const uint8_t *at) {
#if defined(__AVX2__)
  return (Floats)_mm256_cvtph_ps(_mm_set1_epi16((short)*(const Half *)at));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(*(const Half *)at)));
#else
  return splat(narrow_decode(*(const Half *)at, 5, 10));
#endif
}

// Writes 8 signed bytes as floats, times `scale`.
INLINE void scale_bytes(float *out, uint64_t bytes, Floats scale) {
#if defined(__AVX2__)
  Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
  *(Floats *)out = __builtin_convertvector(wide, Floats) * scale;
#else
  for (int i = 0; i < 8; i++) out[i] = (float)(int8_t)(bytes >> 8 * i) * scale[0];
#endif
}

// The piece from value `first` on, of 32 values that lie in the low and then the high halves of 16
// bytes.
INLINE Bytes nibbles(const uint8_t *at, int first) {
#if defined(__AVX2__)
  (void)first;
  Words twice = (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at));
  return (Bytes)(twice >> (Words){0, 0, 0, 0, 4, 4, 4, 4}) & 15;
#else
  return bits_of(at, first / 4, 4);
#endif
}

// Adds 16 to each byte whose bit is set.
INLINE Bytes with_fifth_bits(Bytes low, uint32_t bits) {
#if defined(__AVX512VNNI__)
  return (Bytes)_mm256_mask_add_epi8((__m256i)low, bits, (__m256i)low, _mm256_set1_epi8(16));
#else
  typedef uint64_t Longs __attribute__((vector_size(PIECE)));
  const uint64_t each = 0x0101010101010101;
#if defined(__AVX2__)
  Longs places = {0, each, 2 * each, 3 * each};
  Bytes spread = (Bytes)_mm256_shuffle_epi8(_mm256_set1_epi32((int)bits), (__m256i)places);
#else
  Bytes spread = (Bytes)(Longs){(bits & 255) * each, (bits >> 8 & 255) * each};
#endif
  Bytes own = (Bytes)(0x8040201008040201 + (Longs){0});
  return low | ((Bytes)((spread & own) == own) & 16);
#endif
}

// A vector of floats from `i` on, whichever of the three dtypes they have.
INLINE Vector floats_at(const uint8_t *row, DType dtype, int64_t i) {
  if (dtype == FLOAT32) return vector_at((const float *)row, i);
  const void *at = row + 2 * i;
#if defined(__AVX512F__)
  __m256i halves = _mm256_loadu_si256(at);
  if (dtype == FLOAT16) return (Vector)_mm512_cvtph_ps(halves);
  return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
#elif defined(__AVX2__)
  __m128i halves = _mm_loadu_si128(at);
  if (dtype == FLOAT16) return (Vector)_mm256_cvtph_ps(halves);
  return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
#elif defined(__ARM_FEATURE_DOTPROD)
  if (dtype == FLOAT16) return (Vector)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)));
  return (Vector)vshll_n_u16(vld1_u16(at), 16);
#else
  Vector floats;
  for (int lane = 0; lane < LANES; lane++) floats[lane] = read_float(at, dtype, lane);
  return floats;
#endif
}

INLINE float piece_sum(Floats v) {
#if VECTOR_BYTES >= 32
  typedef float Four __attribute__((vector_size(16)));
  Four four = (Four){v[0], v[1], v[2], v[3]} + (Four){v[4], v[5], v[6], v[7]};
#else
  Floats four = v;
#endif
  return (four[0] + four[2]) + (four[1] + four[3]);
}
