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

// A copy for each type takes long to compile, and is worth it only where speed counts.
#if !defined(__OPTIMIZE__) || defined(__SANITIZE_ADDRESS__)
#undef INLINE
#define INLINE static inline
#endif

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t Sixteen __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));
typedef uint16_t Half __attribute__((aligned(1), may_alias));

INLINE Vector splat(float x) { return x - (Vector){0}; }
INLINE Bytes bytes_at(const uint8_t *at) { return *(const Bytes *)at; }

// `dot_bytes` adds to each lane the four products of its bytes. Those of x are within ±127. Those
// of w are signed if `is_wide`, and otherwise below 64; but VNNI takes any that are unsigned.
// `dot_pairs` adds the two products of its bfloat16 values, on a processor that can.
#if defined(__AVX512VNNI__)
enum { DOT_IS_UNSIGNED = true, MAY_DOT_PAIRS = true };

// GCC copies the sums round the intrinsic, for which a GEMM has no registers to spare.
INLINE Mask dot_bytes(Mask sums, Bytes w, Bytes x, bool is_wide) {
  (void)is_wide;
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
}

INLINE Vector dot_pairs(Vector sums, Bytes w, Bytes x) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
}
#else
enum { DOT_IS_UNSIGNED = false, MAY_DOT_PAIRS = false };

INLINE Mask dot_bytes(Mask sums, Bytes w, Bytes x, bool is_wide) {
#if defined(__AVX2__)
  __m256i sizes = is_wide ? _mm256_abs_epi8((__m256i)w) : (__m256i)w;
  __m256i others = is_wide ? _mm256_sign_epi8((__m256i)x, (__m256i)w) : (__m256i)x;
  return sums + (Mask)_mm256_madd_epi16(_mm256_maddubs_epi16(sizes, others), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  (void)is_wide;
  return (Mask)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
#else
  (void)is_wide;
  typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));
  Shorts a = (Shorts)w, b = (Shorts)x;
  Mask pairs = (Mask)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return sums + (pairs << 16 >> 16) + (pairs >> 16);
#endif
}

INLINE Vector dot_pairs(Vector sums, Bytes w, Bytes x) { return (void)w, (void)x, sums; }
#endif

// The two float16 values of `halves`, by turns.
INLINE Vector splat_halves(uint32_t halves) {
#if defined(__AVX512F__)
  return (Vector)_mm512_cvtph_ps(_mm256_set1_epi32((int)halves));
#elif defined(__AVX2__)
  return (Vector)_mm256_cvtph_ps(_mm_set1_epi32((int)halves));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Vector)vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(halves)));
#else
  float low = narrow_decode(halves & 0xffff, 5, 10), high = narrow_decode(halves >> 16, 5, 10);
  return (Vector){low, high, low, high};
#endif
}

// The float16 at `offset` in every lane. With 64 bytes, the upper lanes take that of the next
// block.
INLINE Vector splat_half(const uint8_t *block, int offset, int apart) {
#if defined(__AVX512F__)
  __m256i places = _mm256_set_m128i(_mm_set1_epi16((short)((offset + apart) / 2)),
                                    _mm_set1_epi16((short)(offset / 2)));
  if (offset + apart < 32) {
    return (Vector)_mm512_cvtph_ps(_mm256_permutexvar_epi16(places, _mm256_loadu_epi8(block)));
  }
  __m512i all = _mm512_permutexvar_epi16(_mm512_castsi256_si512(places), (__m512i)bytes_at(block));
  return (Vector)_mm512_cvtph_ps(_mm512_castsi512_si256(all));
#elif defined(__AVX2__)
  (void)apart;
  return (Vector)_mm256_cvtph_ps(_mm_set1_epi16((short)*(const Half *)(block + offset)));
#else
  (void)apart;
  return splat_halves(*(const Half *)(block + offset) * 0x10001U);
#endif
}

// A vector of signed bytes, from `first` on, as floats.
INLINE Vector widen(Sixteen bytes, int first) {
#if defined(__AVX512F__)
  (void)first;
  Mask wide = (Mask)_mm512_cvtepi8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  Mask wide =
      (Mask)_mm256_cvtepi8_epi32(first ? _mm_srli_si128((__m128i)bytes, 8) : (__m128i)bytes);
#else
  Mask wide = (((Mask)bytes)[first / 4] + (Mask){0}) << (Mask){24, 16, 8, 0} >> 24;
#endif
  return __builtin_convertvector(wide, Vector);
}

INLINE void store_low_bytes(uint8_t *out, Mask words) {
#if defined(__AVX512F__)
  _mm_storeu_epi8(out, _mm512_cvtepi32_epi8((__m512i)words));
#elif defined(__AVX2__)
  Mask low = (Mask)_mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
  ((Word *)out)[0] = (uint32_t)low[0], ((Word *)out)[1] = (uint32_t)low[4];
#else
  for (int lane = 0; lane < LANES; lane++) out[lane] = (uint8_t)words[lane];
#endif
}

INLINE Sixteen pick_bytes(Sixteen bytes, Sixteen places) {
#ifdef __clang__
  Sixteen picked = {0};
  for (int i = 0; i < 16; i++) picked[i] = bytes[places[i]];
  return picked;
#else
  return __builtin_shuffle(bytes, places);
#endif
}

// `bits` bits of each byte, from bit `first` up, moved to bit `to` and up.
INLINE Bytes bits_of(Bytes bytes, int first, int bits, int to) {
  Words words = first > to ? (Words)bytes >> (first - to) : (Words)bytes << (to - first);
  return (Bytes)words & (uint8_t)(((1 << bits) - 1) << to);
}

// The same of up to 32 bytes, which a longer vector takes again for their next bits.
INLINE Bytes layers_of(const uint8_t *at, int first, int bits, int to) {
#if defined(__AVX512F__)
  Mask turns = (to - first - ((lane_numbers() >= 8) & bits)) & 31;
  __m512i twice = _mm512_broadcast_i64x4(_mm256_loadu_epi8(at));
  return (Bytes)_mm512_rolv_epi32(twice, (__m512i)turns) & (uint8_t)(((1 << bits) - 1) << to);
#else
  return bits_of(bytes_at(at), first, bits, to);
#endif
}

// The next three read values from `first` on of a block of 32. With 64 bytes they go on to the
// next block, which is `apart`.

INLINE Bytes whole_bytes(const uint8_t *at, int first, int apart) {
#if defined(__AVX512F__)
  __m512i low = _mm512_castsi256_si512(_mm256_loadu_epi8(at + first));
  return (Bytes)_mm512_inserti64x4(low, _mm256_loadu_epi8(at + apart), 1);
#else
  (void)apart;
  return bytes_at(at + first);
#endif
}

// From the low and then the high halves of 16 bytes.
INLINE Bytes nibbles(const uint8_t *at, int first, int apart) {
  (void)first, (void)apart;
#if defined(__AVX512F__)
  __m512i twice = _mm512_broadcast_i32x4(_mm_loadu_epi8(at));
  twice = _mm512_mask_broadcast_i32x4(twice, 0xff00, _mm_loadu_epi8(at + apart));
  return (Bytes)((Words)twice >> (Words)(lane_numbers() & 4)) & 15;
#elif defined(__AVX2__)
  Words twice = (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at));
  return (Bytes)(twice >> (Words)(lane_numbers() & 4)) & 15;
#else
  return bits_of(bytes_at(at), first / 4, 4, 0);
#endif
}

// Adds 16 to each byte whose bit is set.
INLINE Bytes with_fifth_bits(Bytes low, const uint8_t *at, int first, int apart) {
  uint32_t bits = *(const Word *)at >> first;
#if defined(__AVX512F__)
  uint64_t both = bits | (uint64_t)(*(const Word *)(at + apart)) << 32;
  return (Bytes)_mm512_mask_add_epi8((__m512i)low, both, (__m512i)low, _mm512_set1_epi8(16));
#else
  (void)apart;
  typedef uint64_t Longs __attribute__((vector_size(VECTOR_BYTES)));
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
  Vector floats = {0};
  for (int lane = 0; lane < LANES; lane++) floats[lane] = read_float(at, dtype, lane);
  return floats;
#endif
}
