// Stores that go past the cache. A plain store first reads the line that it overwrites, which is
// wasted on an output that will have left the cache before anything uses it.
#pragma once

#include "cpu/cache.h"
#include "cpu/tile.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Only these may be streamed.
INLINE bool is_whole_lines(const void *data, int64_t n) {
  return ((uintptr_t)data | (uintptr_t)n * sizeof(real)) % 64 == 0;
}

INLINE void stream_store(Vector *to, Vector values) {
#if VECTOR_BYTES == 64
  _mm512_stream_ps((float *)to, (__m512)values);
#elif VECTOR_BYTES == 32
  _mm256_stream_ps((float *)to, (__m256)values);
#else
  *to = values;
#endif
}

// Each thread calls this after its last store, before any other may read the output.
INLINE void stream_finish(void) {
#ifdef __AVX2__
  _mm_sfence();
#endif
}
