// The GEMM template: a half-precision GEMM on Hopper, whose result goes on to a generated epilogue
// without a trip through memory.
//
// A block stays on its SM and makes tiles of 128 x 256. Its warps have three jobs:
//   one asks TMA for slices of the operands, two turns ahead;
//   eight multiply them, and leave each finished tile in shared memory;
//   three take that tile a row at a time, while the next is being made; or seven, if that IS_HEAVY.
// Blocks work in pairs, one above the other, and each fetches half of the slice that they share.
#pragma once

#ifndef X_LEAD
#define X_LEAD 0
#endif
#ifndef X_SHARERS
#define X_SHARERS 4
#endif
#ifndef X_B
#define X_B 1
#endif
#ifndef X_TURNS
#define X_TURNS 0
#endif
#ifndef X_STRIP
#define X_STRIP 32
#endif
#ifndef X_LAST
#define X_LAST 0
#endif
#include "device/barrier.cuh"
#include "device/reduce.cuh"

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

// clang-format off
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define TEN(tens) "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens \
  "6,%" #tens "7,%" #tens "8,%" #tens "9,"
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define WGMMA_OF(type, n, adds_at, sums, rest, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds_at ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" sums "}, " rest ";}" \
               : __VA_ARGS__ : "r"(adds), "l"(a), "l"(b), "n"(B_IS_DOWN))
#define WGMMA(...) \
  if constexpr (T == bfloat16) WGMMA_OF("bf16", __VA_ARGS__); else WGMMA_OF("f16", __VA_ARGS__)
#define WGMMA_128(first) WGMMA(128, "%64", SIXTY "%60,%61,%62,%63", "%65, %66, p, 1, 1, 0, %67", SUMS_64(first))
#define WGMMA_256 WGMMA(256, "%128", SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
  "%120,%121,%122,%123,%124,%125,%126,%127", "%129, %130, p, 1, 1, 0, %131", SUMS_64(0), SUMS_64(64))
// clang-format on

// The result has PARTS runs of WIDTH columns, and a tile has the same columns of each run. With
// B_IS_DOWN, b is stored as [DEPTH, columns], and otherwise as [columns, DEPTH].
template <Type T, int ROWS, int WIDTH, int PARTS, int DEPTH, int B_IS_DOWN, bool IS_HEAVY>
struct Gemm {
  static constexpr int HEIGHT = 128, SPAN = 256 / PARTS, BOX = 64, BOX_BYTES = 2 * BOX * BOX;
  static constexpr int STAGES = 3, STAGE_BYTES = 6 * BOX_BYTES, TILE_BYTES = 2 * HEIGHT * 256;
  static constexpr int DOWN = (ROWS + 2 * HEIGHT - 1) / (2 * HEIGHT),
                       ACROSS = (WIDTH + SPAN - 1) / SPAN;
  static constexpr int TILES = DOWN * ACROSS, SLICES = (DEPTH + BOX - 1) / BOX, STRIP = X_STRIP;
  static constexpr int MULTIPLIERS = 256, CONSUMERS = IS_HEAVY ? 224 : 96, GROUP = SPAN / 8,
                       GROUPS = CONSUMERS / GROUP;

  uint32_t stages, tile, barriers;
  // If set, says for each pair of bands whether to make it, and then whether to make any.
  const int *is_wanted = nullptr;

  INLINE Barrier filled(int stage) const { return {barriers + 8 * stage}; }
  INLINE Barrier emptied(int stage) const { return {barriers + 8 * (STAGES + stage)}; }
  INLINE Barrier tile_made() const { return {barriers + 16 * STAGES}; }
  INLINE Barrier tile_taken() const { return {barriers + 16 * STAGES + 8}; }

  // `band` counts in HEIGHT rows. Pairs go down strips of columns, narrow enough for their part of b
  // to stay in cache.
  struct Place {
    int band, left;
  };

  static INLINE Place place_of(int at) {
    int first = at / (STRIP * DOWN) * STRIP, place = at - first * DOWN;
    int across = ACROSS <= STRIP ? ACROSS : min(STRIP, ACROSS - first);
    return {place / across * 2 + (int)blockIdx.x % 2, (first + place % across) * SPAN};
  }

  // Calls visit(turn, band, left, at) on this block's tiles.
  template <typename Visit>
  INLINE void each_tile(Visit visit) const {
    for (int at = blockIdx.x / 2, turn = 0; at < TILES; at += gridDim.x / 2) {
      auto [band, left] = place_of(at);
      if (!is_wanted || is_wanted[band / 2]) visit(turn++, band, left, at);
    }
  }

  static INLINE int column_of(int box, int left) {
    return box * BOX / SPAN * WIDTH + left + box * BOX % SPAN;
  }

  // Three stages cover the wait for the cache, but not for memory. Neighbours share the asking.
  static INLINE void ask_cache(const TensorMap &a, const TensorMap &b, Place place, int slice) {
    constexpr int SHARERS = ACROSS < 4 ? ACROSS : X_SHARERS;
    auto ask = [](const TensorMap &map, int x, int y) {
      PTX("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];", "l"(&map), "r"(x), "r"(y));
    };
    int k = slice * BOX;
    UNROLL for (int i = 0; i < 2; i++) {
      int n = column_of(blockIdx.x % 2 * 2 + i, place.left);
      if ((slice + place.left / SPAN) % SHARERS == 0) ask(a, k, place.band * HEIGHT + i * BOX);
      if (X_B && place.band < 2) ask(b, B_IS_DOWN ? n : k, B_IS_DOWN ? k : n);
    }
  }

  INLINE void fetch(const TensorMap &a, const TensorMap &b) const {
    int stage = 0, round = -1;
    auto next_stage = [&] {
      if (++stage == STAGES) stage = 0, round++;
    };
    each_tile([&](int, int band, int left, int at) {
      Place next = place_of(at + gridDim.x / 2 < TILES ? at + gridDim.x / 2 : at);
#pragma unroll 1
      for (int k = 0; k < DEPTH; k += BOX, next_stage()) {
        constexpr int LEAD = X_LEAD < SLICES ? X_LEAD : SLICES;
        int later = k / BOX + LEAD;
        if (LEAD) {
          ask_cache(a, b, later < SLICES ? Place{band, left} : next, later % SLICES);
        }
        emptied(stage).await(round);
        filled(stage).expect(STAGE_BYTES);
        uint32_t to = stages + stage * STAGE_BYTES;
        UNROLL for (int i = 0; i < 2; i++) {
          int box = blockIdx.x % 2 * 2 + i, n = column_of(box, left);
          PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
              " [%0], [%1, {%2, %3}], [%4];",
              "r"(to + i * BOX_BYTES), "l"(&a), "r"(k), "r"(band * HEIGHT + i * BOX),
              "r"(filled(stage).at));
          PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#if X_LAST
              ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, 0x14F0000000000000;",
#else
              ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;",
#endif
              "r"(to + (2 + box) * BOX_BYTES), "l"(&b), "r"(B_IS_DOWN ? n : k),
              "r"(B_IS_DOWN ? k : n), "r"(filled(stage).at), "h"((unsigned short)3));
        }
      }
    });
    // The block must outlive the other's last signals to it.
    for (int i = 0; i < STAGES; i++, next_stage()) emptied(stage).await(round);
  }

  // The layout is that of tile.cuh.
  static INLINE uint64_t describe(uint32_t start) {
    return (uint64_t)(1 << 30 | 1024 >> 4) << 32 | BOX_BYTES >> 4 << 16 | (start & 0x3ffff) >> 4;
  }

  // ptxas refuses the widest instruction in a block of 512 threads. Two halves are 6% slower.
  static INLINE void wgmma(float (&d)[128], uint64_t a, uint64_t b, int adds) {
    if constexpr (IS_HEAVY) {
      WGMMA_128(0);
      b += 2 * BOX_BYTES / 16;
      WGMMA_128(64);
    } else {
      WGMMA_256;
    }
  }

  // Where 8 columns of a row of the finished tile lie. The shuffle spreads them over the banks.
  INLINE uint32_t chunk_at(int row, int chunk) const {
    return tile + row * 512 + (chunk ^ row % 8) * 16;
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

  INLINE void multiply(int warpgroup, const char *bias, bool has_bias) const {
    int stage = 0, round = 0, previous = 0;
    auto release = [&] {
      if (threadIdx.x % 128 < 2) emptied(previous).arrive_in(threadIdx.x % 2);
    };
    if (X_TURNS && warpgroup == 1) PTX("bar.arrive 2, 256;");
    each_tile([&](int turn, int, int left, int) {
      float sums[128];
      uint32_t pairs[4];
      if (has_bias) load_bias(pairs, bias, left);
#pragma unroll 1
      for (int slice = 0; slice < SLICES; slice++) {
        uint32_t from = stages + stage * STAGE_BYTES;
        uint64_t a = describe(from + warpgroup * BOX_BYTES), b = describe(from + 2 * BOX_BYTES);
        filled(stage).await(round);
        if (X_TURNS) PTX("bar.sync %0, 256;", "r"(2 + warpgroup));
        PTX("wgmma.fence.sync.aligned;");
        UNROLL for (int k = 0; k < BOX; k += 16) {
          wgmma(sums, a + k * 2 / 16, b + k * (B_IS_DOWN ? 2 * BOX : 2) / 16, slice > 0 || k > 0);
        }
        PTX("wgmma.commit_group.sync.aligned;");
        if (X_TURNS) PTX("bar.arrive %0, 256;", "r"(3 - warpgroup));
#ifdef X_NOW
        PTX("wgmma.wait_group.sync.aligned 0;");
        previous = stage;
        release();
        if (++stage == STAGES) stage = 0, round++;
        continue;
#endif
        PTX("wgmma.wait_group.sync.aligned 1;");
        if (slice > 0) release();
        previous = stage;
        if (++stage == STAGES) stage = 0, round++;
      }
      PTX("wgmma.wait_group.sync.aligned 0;");
      UNROLL for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
#ifndef X_NOW
      release();
#endif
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
    extern __shared__ char dynamic[];
    stages = ((uint32_t)__cvta_generic_to_shared(dynamic) + 1023) & ~1023;
    tile = stages + STAGES * STAGE_BYTES;
    barriers = tile + TILE_BYTES;
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < STAGES; stage++) filled(stage).init(1), emptied(stage).init(4);
      tile_made().init(MULTIPLIERS / 32);
      tile_taken().init(CONSUMERS / 32);
      PTX("fence.mbarrier_init.release.cluster;");
    }
    __syncwarp();
    PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
    admit_next();
    await_earlier();
    if (is_wanted && !is_wanted[DOWN]) return;
    int warpgroup = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (warpgroup < 2) {
      if (IS_HEAVY) PTX("setmaxnreg.inc.sync.aligned.u32 160;");
      multiply(warpgroup, bias, has_bias);
    } else {
      if (IS_HEAVY) PTX("setmaxnreg.dec.sync.aligned.u32 96;");
      if (threadIdx.x < MULTIPLIERS + CONSUMERS) {
        each_tile([&](int turn, int band, int left, int) { take(turn, band, left); });
      } else if (threadIdx.x == MULTIPLIERS + CONSUMERS) {
        fetch(a, b);
      }
    }
  }
};
