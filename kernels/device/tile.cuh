// Matrices of half-precision numbers in shared memory, laid out as the tensor cores want them:
// panels of 64 columns, in whose row r the 16-byte chunk c is stored at place c ^ (r % 8).
#pragma once

#include "device/either.cuh"

// Cards before sm_80 have none of these instructions, and are never given these kernels.
#if __CUDA_ARCH__ >= 800
#define PTX(...) asm volatile(__VA_ARGS__)
#else
#define PTX(...) asm volatile("trap;")
#pragma nv_diag_suppress 177, 549, 550
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER 1
#else
#define HOPPER 0
#endif

enum { PANEL = 64, ROW_BYTES = 2 * PANEL, TILE_ALIGNMENT = 8 * ROW_BYTES };

struct Tile {
  uint32_t start;        // an address in shared memory, a multiple of TILE_ALIGNMENT
  uint32_t panel_bytes;  // rows * ROW_BYTES

  INLINE uint32_t at(int row, int column) const {
    return start + column / PANEL * panel_bytes + row * ROW_BYTES +
           ((column / 8 ^ row) % 8 * 16 + column % 8 * 2);
  }

  INLINE Tile from_row(int row) const { return {start + row * ROW_BYTES, panel_bytes}; }
  INLINE Tile from_panel(int panel) const { return {start + panel * panel_bytes, panel_bytes}; }
  INLINE Tile moved(uint32_t bytes) const { return {start + bytes, panel_bytes}; }
};

// The start of the block's dynamic shared memory.
INLINE uint32_t shared_start() {
  extern __shared__ __align__(TILE_ALIGNMENT) char dynamic[];
  return (uint32_t)__cvta_generic_to_shared(dynamic);
}

// Starts a copy of 16 bytes, of which those past `bytes` become zeros.
INLINE void copy_chunk(uint32_t to, const void *from, int bytes = 16) {
  PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Starts to fill a tile from rows `stride` bytes apart. Past `rows` and `columns` it gets zeros.
template <int ROWS, int COLUMNS, int THREADS>
INLINE void fill(Tile tile, const char *from, int64_t stride, int rows, int columns) {
  constexpr int SPAN = COLUMNS < THREADS ? COLUMNS : THREADS, ACROSS = SPAN / 8;
  constexpr int DOWN = THREADS / ACROSS;
  if constexpr (COLUMNS > SPAN) {
    Tile rest = tile.from_panel(SPAN / PANEL);
    fill<ROWS, COLUMNS - SPAN, THREADS>(rest, from + 2 * SPAN, stride, rows, columns - SPAN);
  }
  static_assert(DOWN % 8 == 0 && ROWS % DOWN == 0);
  int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 8;
  uint32_t to = tile.at(row, column);
  const char *source = from + row * stride + 2 * column;
  if (rows >= ROWS && columns >= SPAN) {
    UNROLL for (int y = 0; y < ROWS; y += DOWN) copy_chunk(to + y * ROW_BYTES, source + y * stride);
    return;
  }
  UNROLL for (int y = 0; y < ROWS; y += DOWN) {
    int bytes = row + y < rows ? 2 * max(0, min(8, columns - column)) : 0;
    copy_chunk(to + y * ROW_BYTES, bytes ? source + y * stride : from, bytes);
  }
}

// Closes a batch of copies.
INLINE void commit_copies() { PTX("cp.async.commit_group;" ::: "memory"); }

// Waits until the whole block has done all but its last `PENDING` batches.
template <int PENDING = 0>
INLINE void await_copies() {
  PTX("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  if (HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

template <typename T>
INLINE T &shared_at(uint32_t address) {
  return *(T *)__cvta_shared_to_generic(address);
}
