// Reductions in generated kernels. A row group is GROUP threads that share a row: a power of two
// within a warp, or whole warps.
#pragma once

#include "device/values.cuh"

// Gives each of WIDTH neighbouring lanes the join of all their values.
template <int WIDTH, typename V, typename Join>
INLINE V across_warp(V x, Join join) {
  UNROLL for (int distance = 1; distance < WIDTH && distance < 32; distance *= 2) {
    x = join(x, __shfl_xor_sync(~0U, x, distance));
  }
  return x;
}

// The two halves of a reduction over a row group. If it has several warps, the block must wait
// between them, and `of_warp` has a place for each of the block's warps.
template <int GROUP, typename V, typename Join>
INLINE void offer(V &x, V *of_warp, Join join) {
  x = across_warp<GROUP>(x, join);
  if (GROUP > 32 && threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
}

template <int GROUP, typename V, typename Join>
INLINE void collect(V &x, const V *of_warp, V identity, Join join) {
  constexpr int WARPS = GROUP / 32;
  of_warp += threadIdx.x / GROUP * WARPS;
  if constexpr (WARPS > 8) {
    x = across_warp<32>(threadIdx.x % 32 < WARPS ? of_warp[threadIdx.x % 32] : identity, join);
  } else if constexpr (WARPS > 1) {
    x = of_warp[0];
    UNROLL for (int warp = 1; warp < WARPS; warp++) x = join(x, of_warp[warp]);
  }
}

// All of a kernel's folds of one size take turns with it.
template <int BYTES>
INLINE void *fold_memory() {
  __shared__ uint64_t words[(BYTES + 7) / 8];
  return words;
}

// Joins one pack from each of GROUPS row groups, and writes the first `count` columns. All the
// threads of those groups call it, and `wait` is their barrier.
template <int GROUP, int GROUPS, typename V, int N, typename Join, typename Wait>
INLINE void write_folds(V (&x)[N], V *to, int count, int thread, Join join, Wait wait) {
  constexpr int SHARERS = GROUP < 32 ? 32 / GROUP : 1, PARTS = GROUPS / SHARERS;  // of a warp
  constexpr int STEP = N * sizeof(V) * GROUP * PARTS > 16384 ? N / 2 : N;
  UNROLL for (int distance = GROUP; distance < 32; distance *= 2) {
    EACH_LANE x[lane] = join(x[lane], __shfl_xor_sync(~0U, x[lane], distance));
  }
  if constexpr (PARTS == 1) {
    EACH_LANE if (thread < GROUP && thread * N + lane < count) to[thread * N + lane] = x[lane];
  } else {
    auto &shared = *(V(*)[PARTS][STEP][GROUP])fold_memory<sizeof(V) * PARTS * STEP * GROUP>();
    UNROLL for (int first = 0; first < N; first += STEP) {
      wait();
      UNROLL for (int lane = 0; lane < STEP; lane++) {
        if (thread / GROUP % SHARERS == 0)
          shared[thread / GROUP / SHARERS][lane][thread % GROUP] = x[first + lane];
      }
      wait();
      for (int i = thread; i < GROUP * STEP; i += GROUP * GROUPS) {
        int column = i / STEP * N + first + i % STEP;
        V total = shared[0][i % STEP][i / STEP];
        UNROLL for (int part = 1; part < PARTS; part++) total =
            join(total, shared[part][i % STEP][i / STEP]);
        if (column < count) to[column] = total;
      }
    }
  }
}

// One type for each way of joining, so that kernels share the code and its memory.
#define JOIN(name)                        \
  struct Join_##name {                    \
    template <typename V>                 \
    INLINE V operator()(V a, V b) const { \
      return Ops<V>::op_##name(a, b);     \
    }                                     \
  };
JOIN(add)
JOIN(maximum)
JOIN(minimum)

struct WholeBlock {
  INLINE void operator()() const { __syncthreads(); }
};

// Which of a launch's COUNT parts has this block, given where each ends.
template <int COUNT>
INLINE int part_of_block(const uint32_t (&ends)[COUNT]) {
  int low = 0;
  for (int high = COUNT - 1; low < high;) {
    int middle = (low + high) / 2;
    if (blockIdx.x < ends[middle])
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}
