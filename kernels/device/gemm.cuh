// The GEMM template: a half-precision GEMM on Hopper, whose result goes on to a generated epilogue
// without a trip through memory.
//
// The multipliers (see slices.cuh) leave each finished tile in shared memory. Three warps take it a
// row at a time, while the next is being made; or seven, if that IS_HEAVY.
#pragma once

#include "device/slices.cuh"

// The result has PARTS runs of WIDTH columns, and a tile has the same columns of each run. With
// B_IS_DOWN, b is stored as [DEPTH, columns], and otherwise as [columns, DEPTH].
template <Type T, int ROWS, int WIDTH, int PARTS, int DEPTH, int B_IS_DOWN, bool IS_HEAVY>
struct Gemm {
  using Ring = Slices<T, DEPTH, 3, 0, B_IS_DOWN, IS_HEAVY>;
  static constexpr int HEIGHT = Ring::HEIGHT, BOX = Ring::BOX, MULTIPLIERS = Ring::MULTIPLIERS;
  static constexpr int SPAN = 256 / PARTS, TILE_BYTES = 2 * HEIGHT * 256;
  static constexpr int DOWN = (ROWS + 2 * HEIGHT - 1) / (2 * HEIGHT),
                       ACROSS = (WIDTH + SPAN - 1) / SPAN;
  static constexpr int TILES = DOWN * ACROSS, STRIP = 32;
  static constexpr int CONSUMERS = IS_HEAVY ? 224 : 96, GROUP = SPAN / 8,
                       GROUPS = CONSUMERS / GROUP;

  Ring ring{TILE_BYTES};
  // If set, says for each pair of bands whether to make it, and then whether to make any.
  const int *is_wanted = nullptr;

  INLINE Barrier tile_made() const { return {ring.barriers + Ring::BARRIER_BYTES}; }
  INLINE Barrier tile_taken() const { return {ring.barriers + Ring::BARRIER_BYTES + 8}; }

  // Calls visit(turn, band, left) on this block's tiles, where `band` counts in HEIGHT rows. Pairs
  // go down strips of columns, narrow enough for their part of b to stay in cache.
  template <typename Visit>
  INLINE void each_tile(Visit visit) const {
    for (int at = blockIdx.x / 2, turn = 0; at < TILES; at += gridDim.x / 2) {
      int first = at / (STRIP * DOWN) * STRIP, place = at - first * DOWN;
      int across = ACROSS <= STRIP ? ACROSS : min(STRIP, ACROSS - first);
      if (is_wanted && !is_wanted[place / across]) continue;
      visit(turn++, place / across * 2 + blockIdx.x % 2, (first + place % across) * SPAN);
    }
  }

  INLINE void fetch(const TensorMap &a, const TensorMap &b) {
    each_tile([&](int, int band, int left) {
      auto column_of = [&](int box) { return box * BOX / SPAN * WIDTH + left + box * BOX % SPAN; };
#pragma unroll 1
      for (int k = 0; k < DEPTH; k += BOX) ring.fetch(a, b, k, band * HEIGHT, column_of);
    });
    ring.finish_fetching();
  }

  // Where 8 columns of a row of the finished tile lie. The shuffle spreads them over the banks.
  INLINE uint32_t chunk_at(int row, int chunk) const {
    return ring.start + Ring::BYTES + row * 512 + (chunk ^ row % 8) * 16;
  }

  // Lane l has, for each i, the pair of columns from 64 i + 2 l.
  static INLINE void load_bias(uint32_t (&pairs)[4], const char *bias, int left) {
    UNROLL for (int i = 0; i < 4; i++) {
      int column = left + i * BOX % SPAN + threadIdx.x % 32 * 2;
      const char *at = bias + 2 * (i * BOX / SPAN * WIDTH + column);
      pairs[i] = bias && column < WIDTH ? *(const uint32_t *)at : 0;
    }
  }

  INLINE void leave_tile(const float (&sums)[128], const uint32_t (&pairs)[4],
                         bool has_bias) const {
    int lane = threadIdx.x % 32;
    UNROLL for (int chunk = 0; chunk < 32; chunk += 2) {
      uint32_t words[4];
      Stored<T, 4> bias = {};
      UNROLL for (int i = 0; i < 4; i++) {
        const float *two = sums + 4 * chunk + 2 * i;
        if (has_bias && i % 2 == 0) {
          bias.words.at[0] = __shfl_sync(~0U, pairs[chunk / 8], (chunk + i / 2) % 8 * 4 + lane % 4);
        }
        words[i] = has_bias ? encode_pair<T>(two[0] + bias[0], two[1] + bias[1])
                            : encode_pair<T>(two[0], two[1]);
      }
      PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};",
          "r"(chunk_at(threadIdx.x / 32 * 16 + lane % 16, chunk + lane / 16)), "r"(words[0]),
          "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
    __syncwarp();
    if (lane == 0) tile_made().arrive();
  }

  INLINE void multiply(int warpgroup, const char *bias, bool has_bias) {
    each_tile([&](int turn, int, int left) {
      float sums[128];
      uint32_t pairs[4];
      if (has_bias) load_bias(pairs, bias, left);
      ring.multiply(sums, warpgroup);
      tile_taken().await(turn - 1);
      leave_tile(sums, pairs, has_bias);
    });
  }

  // For the consumers: a thread's row group, its first column in a tile, and its pack of a row.
  static INLINE int group() { return (threadIdx.x - MULTIPLIERS) / GROUP; }
  static INLINE int column() { return threadIdx.x % GROUP * 8; }

  INLINE Stored<T, 8> read_chunk(int row, int chunk) const {
    Stored<T, 8> pack;
    uint32_t at = chunk_at(row, chunk);
    pack.words = *(const typename Stored<T, 8>::Words *)__cvta_shared_to_generic(at);
    return pack;
  }

  INLINE Stored<T, 8> read(int row, int part) const {
    return read_chunk(row, part * GROUP + threadIdx.x % GROUP);
  }

  INLINE void give_back() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) tile_taken().arrive();
  }

  struct AllConsumers {
    INLINE void operator()() const { PTX("bar.sync 1, %0;", "n"(CONSUMERS)); }
  };

  // The whole block calls this. The consumers call take(turn, band, left) on each tile.
  template <typename Take>
  INLINE void run(const TensorMap &a, const TensorMap &b, const char *bias, bool has_bias,
                  Take take) {
    if (threadIdx.x == 0) tile_made().init(MULTIPLIERS / 32), tile_taken().init(CONSUMERS / 32);
    ring.begin(0);
    if (is_wanted && !is_wanted[DOWN]) return;
    int warpgroup = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (warpgroup < 2) {
      if (IS_HEAVY) PTX("setmaxnreg.inc.sync.aligned.u32 160;");
      multiply(warpgroup, bias, has_bias);
    } else {
      if (IS_HEAVY) PTX("setmaxnreg.dec.sync.aligned.u32 96;");
      if (threadIdx.x < MULTIPLIERS + CONSUMERS) {
        each_tile(take);
      } else if (threadIdx.x == MULTIPLIERS + CONSUMERS) {
        fetch(a, b);
      }
    }
  }
};
