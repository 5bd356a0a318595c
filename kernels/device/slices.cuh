// How the GEMM templates multiply on Hopper. A block stays on its SM and makes tiles of 128 x 256.
// One thread has TMA fill a ring of stages with slices of the operands, and two warpgroups multiply
// them. Blocks work in pairs, one above the other, and each fetches half of the slice that they
// share.
#pragma once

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
               : __VA_ARGS__ : "r"(adds), "l"(a), "l"(b), "n"(A_IS_DOWN), "n"(B_IS_DOWN))
#define WGMMA(...) \
  if constexpr (T == bfloat16) WGMMA_OF("bf16", __VA_ARGS__); else WGMMA_OF("f16", __VA_ARGS__)
#define WGMMA_128(first) WGMMA(128, "%64", SIXTY "%60,%61,%62,%63", "%65, %66, p, 1, 1, %67, %68", SUMS_64(first))
#define WGMMA_256 WGMMA(256, "%128", SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
  "%120,%121,%122,%123,%124,%125,%126,%127", "%129, %130, p, 1, 1, %131, %132", SUMS_64(0), SUMS_64(64))
// clang-format on

// An operand that IS_DOWN is stored as [DEPTH, rows or columns]. Every thread that works on the
// stages has a copy, and goes through all of them.
template <Type T, int DEPTH, int STAGES, int A_IS_DOWN, int B_IS_DOWN, bool IN_HALVES = false>
struct Slices {
  static constexpr int HEIGHT = 128, BOX = 64, BOX_BYTES = 2 * BOX * BOX, MULTIPLIERS = 256;
  static constexpr int STAGE_BYTES = 6 * BOX_BYTES, BYTES = STAGES * STAGE_BYTES;
  static constexpr int COUNT = (DEPTH + BOX - 1) / BOX, BARRIER_BYTES = 16 * STAGES;

  uint32_t start, barriers;
  int stage = 0, round = 0;

  // The barriers lie `gap` bytes past the stages.
  INLINE explicit Slices(int gap) {
    extern __shared__ char dynamic[];
    start = ((uint32_t)__cvta_generic_to_shared(dynamic) + 1023) & ~1023;
    barriers = start + BYTES + gap;
  }

  INLINE Barrier filled(int at) const { return {barriers + 8 * at}; }
  INLINE Barrier emptied(int at) const { return {barriers + 8 * (STAGES + at)}; }
  INLINE uint32_t box_at(int box) const { return start + stage * STAGE_BYTES + box * BOX_BYTES; }

  INLINE void next() {
    if (++stage == STAGES) stage = 0, round++;
  }

  // The whole block calls this. So many `readers` give each stage back, besides the multipliers.
  INLINE void begin(int readers) const {
    if (threadIdx.x == 0) {
      for (int at = 0; at < STAGES; at++) filled(at).init(1), emptied(at).init(4 + readers);
      PTX("fence.mbarrier_init.release.cluster;");
    }
    __syncwarp();
    PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
    admit_next();
    await_earlier();
  }

  // Fills a stage. `column_of` gives the first column of each of b's four boxes.
  template <typename Columns>
  INLINE void fetch(const TensorMap &a, const TensorMap &b, int k, int top, Columns column_of) {
    emptied(stage).await(round - 1);
    filled(stage).expect(STAGE_BYTES);
    UNROLL for (int i = 0; i < 2; i++) {
      int box = blockIdx.x % 2 * 2 + i, m = top + i * BOX, n = column_of(box);
      PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3}], [%4];",
          "r"(box_at(i)), "l"(&a), "r"(A_IS_DOWN ? m : k), "r"(A_IS_DOWN ? k : m),
          "r"(filled(stage).at));
      PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;",
          "r"(box_at(2 + box)), "l"(&b), "r"(B_IS_DOWN ? n : k), "r"(B_IS_DOWN ? k : n),
          "r"(filled(stage).at), "h"((unsigned short)3));
    }
    next();
  }

  // For a warp that is one of the `readers`.
  INLINE void give_back() const {
    __syncwarp();
    emptied(stage).arrive_if(threadIdx.x % 32 == 0);
  }

  // The block must outlive the other's last signals to it.
  INLINE void finish_fetching() {
    for (int i = 0; i < STAGES; i++, next()) emptied(stage).await(round - 1);
  }

  // The layout is that of tile.cuh.
  static INLINE uint64_t describe(uint32_t at) {
    return (uint64_t)(1 << 30 | 1024 >> 4) << 32 | BOX_BYTES >> 4 << 16 | (at & 0x3ffff) >> 4;
  }

  // ptxas refuses the widest instruction in a block of 512 threads. Two halves are 6% slower.
  static INLINE void wgmma(float (&d)[128], uint64_t a, uint64_t b, int adds) {
    if constexpr (IN_HALVES) {
      WGMMA_128(0);
      b += 2 * BOX_BYTES / 16;
      WGMMA_128(64);
    } else {
      WGMMA_256;
    }
  }

  // Makes a warpgroup's 64 rows of the next tile. With four stages, it starts a slice before the
  // last has ended. With three, that would keep a stage too long: so the warpgroups take turns, and
  // each waits for its slice while the other's runs.
  INLINE void multiply(float (&sums)[128], int warpgroup) {
    constexpr bool IN_TURNS = STAGES < 4;
    int previous = 0;
    auto release = [](Barrier barrier) {
      if (threadIdx.x % 128 < 2) barrier.arrive_in(threadIdx.x % 2);
    };
#pragma unroll 1
    for (int slice = 0; slice < COUNT; slice++, previous = stage, next()) {
      uint64_t a = describe(box_at(warpgroup)), b = describe(box_at(2));
      filled(stage).await(round);
      if (IN_TURNS && (warpgroup || round || stage)) PTX("bar.sync %0, 256;", "r"(2 + warpgroup));
      PTX("wgmma.fence.sync.aligned;");
      UNROLL for (int k = 0; k < BOX; k += 16) {
        wgmma(sums, a + k * (A_IS_DOWN ? 2 * BOX : 2) / 16, b + k * (B_IS_DOWN ? 2 * BOX : 2) / 16,
              slice > 0 || k > 0);
      }
      PTX("wgmma.commit_group.sync.aligned;");
      if (IN_TURNS) PTX("bar.arrive %0, 256;", "r"(3 - warpgroup));
      PTX("wgmma.wait_group.sync.aligned %0;", "n"(IN_TURNS ? 0 : 1));
      if (IN_TURNS || slice > 0) release(emptied(IN_TURNS ? stage : previous));
    }
    PTX("wgmma.wait_group.sync.aligned 0;");
    UNROLL for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
    if (!IN_TURNS) release(emptied(previous));
  }
};
