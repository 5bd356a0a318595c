// Keeps small pieces of host memory for reuse. The host's collector frees tensors by the thousand,
// far more than malloc's own cache holds.
#pragma once

#include <stdlib.h>

enum { SPARE_GRAIN = 64, SPARE_LARGEST = 384 };

#ifdef __SANITIZE_ADDRESS__
enum { SPARE_LIMIT = 0 };  // so that a use after a release is seen
#else
enum { SPARE_LIMIT = 16 << 20 };  // bytes
#endif

typedef struct Spares {
  void *lists[SPARE_LARGEST / SPARE_GRAIN];  // by size; a piece begins with the next one's address
  size_t bytes;
} Spares;

static inline __attribute__((always_inline)) void prefetch_piece(const void *piece, size_t bytes) {
  for (size_t at = 0; at < bytes + SPARE_GRAIN - 1; at += SPARE_GRAIN) {
    __builtin_prefetch((const char *)piece + at, 1);
  }
}

// `bytes` is from 1 to SPARE_LARGEST. NULL when memory is full.
static inline void *spares_take(Spares *spares, size_t bytes) {
  size_t list = (bytes - 1) / SPARE_GRAIN, size = (list + 1) * SPARE_GRAIN;
  void **piece = spares->lists[list];
  if (!piece) return malloc(size);
  spares->lists[list] = *piece;
  spares->bytes -= size;
  if (*piece) prefetch_piece(*piece, size);
  return piece;
}

// `bytes` is what the piece was taken with.
static inline void spares_give(Spares *spares, void *piece, size_t bytes) {
  size_t list = (bytes - 1) / SPARE_GRAIN, size = (list + 1) * SPARE_GRAIN;
  if (spares->bytes + size > SPARE_LIMIT) {
    free(piece);
    return;
  }
  *(void **)piece = spares->lists[list];
  spares->lists[list] = piece;
  spares->bytes += size;
}

// Frees every piece, now and whenever one is given later.
static inline void spares_close(Spares *spares) {
  for (size_t bytes = SPARE_GRAIN; bytes <= SPARE_LARGEST; bytes += SPARE_GRAIN) {
    while (spares->lists[bytes / SPARE_GRAIN - 1]) free(spares_take(spares, bytes));
  }
  spares->bytes = SPARE_LIMIT;
}
