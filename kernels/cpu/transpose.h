// Transposing a square of values in registers.
#pragma once

#include "cpu/tile.h"

#if VECTOR_BYTES == 32
#include <immintrin.h>

// AVX2 shuffles two vectors quickly only within their halves, so the loads put the halves in place.
INLINE void transpose_floats(float *to, int64_t to_row, const float *from, int64_t from_row) {
#pragma GCC unroll 2
  for (int64_t left = 0; left < 8; left += 4) {
    __m256 rows[4];
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; i++) {
      rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_row + left, from + i * from_row + left);
    }
    __m256 pairs[4] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                       _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
#pragma GCC unroll 2
    for (int64_t i = 0; i < 4; i += 2) {
      _mm256_storeu_ps(to + (left + i) * to_row, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
      _mm256_storeu_ps(to + (left + i + 1) * to_row,
                       _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
    }
  }
}
#endif

// Transposes LANES by LANES values in registers, by exchanging the quarters off the diagonal at
// every scale. The two may not overlap.
INLINE void transpose_block(real *to, int64_t to_row, const real *from, int64_t from_row) {
#if VECTOR_BYTES == 32
  if (COMPUTE == FLOAT32)
    return transpose_floats((float *)to, to_row, (const float *)from, from_row);
#endif
  Vector block[LANES];
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) block[i] = *(const Vector *)(from + i * from_row);
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) {
    Mask lanes = lane_numbers(), places = lanes + ((Mask)((lanes & half) != 0) & (LANES - half));
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) {
      if (i & half) continue;
      Vector a = block[i], b = block[i + half];
      block[i] = shuffle(a, b, places);
      block[i + half] = shuffle(a, b, places + half);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) *(Vector *)(to + i * to_row) = block[i];
}
