// Products on the tensor cores, by a group of four warps that each own 16 of the result's 64 rows.
// Hopper has instructions for the whole group, which run in the background until `finish`. Other
// cards do the same with ldmatrix and mma. Both keep results in the same registers.
#pragma once

#include "device/tile.cuh"

enum { GROUP = 4 * WARP, GROUP_ROWS = 64 };

// A thread's share of a [64, N] result: value[n][i] is at row `my_row() + 8 (i / 2)` and column
// `8 n + my_column() + i % 2`.
template <int N>
struct Sums {
  float value[N / 8][4];
};

INLINE int my_row() { return threadIdx.x % GROUP / WARP * 16 + threadIdx.x % WARP / 4; }
INLINE int my_column() { return threadIdx.x % 4 * 2; }

#define EACH_SUM(n, i, N) \
  UNROLL for (int n = 0; n < (N) / 8; n++) UNROLL for (int i = 0; i < 4; i++)

// A [64, K] left operand in registers.
template <int K>
struct Halves {
  uint32_t word[K / 16][4];
};

template <DType HALF, int K>
INLINE Halves<K> to_halves(const Sums<K> &sums) {
  Halves<K> halves;
  UNROLL for (int i = 0; i < K / 4; i++) {
    const float *pair = &sums.value[i / 2][i % 2 * 2];
    halves.word[i / 4][i % 4] = encode_pair(HALF, pair[0], pair[1]);
  }
  return halves;
}

// How a tile holds an operand: with the summed dimension along its rows, or down its columns.
enum Lie { K_ACROSS, K_DOWN };

// Four 8 x 8 squares of a 16 x 16 one, in the order that mma takes the left or right operand.
template <Lie LIE, bool IS_LEFT>
INLINE void load_square(uint32_t (&word)[4], Tile tile, int place, int k) {
  int lane = threadIdx.x % WARP, first = lane / 8 % 2 * 8, second = lane / 16 * 8;
  place += IS_LEFT ? first : second;
  k += IS_LEFT ? second : first;
  if (LIE == K_ACROSS) {
    PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
        : "r"(tile.at(place + lane % 8, k))
        : "memory");
  } else {
    PTX("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
        : "r"(tile.at(k + lane % 8, place)));
  }
}

#if HOPPER

INLINE uint64_t describe(Tile tile, Lie lie, int k) {
  uint32_t offset = lie == K_DOWN ? k * ROW_BYTES : k / PANEL * tile.panel_bytes + k % PANEL * 2;
  uint32_t low = (tile.start >> 4) + (offset >> 4) + (tile.panel_bytes >> 4 << 16);
  return (uint64_t)(1 << 30 | TILE_ALIGNMENT >> 4) << 32 | low;
}

// clang-format off
#define SUMS_8(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SUMS_32(n) SUMS_8(n), SUMS_8(n + 1), SUMS_8(n + 2), SUMS_8(n + 3)
#define SUMS_64 SUMS_32(0), SUMS_32(4)
#define SUMS_128 SUMS_64, SUMS_32(8), SUMS_32(12)
#define LIST_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
  "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST_128 LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48," \
  "%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_OF(type, N, adds, rest, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k16.f32." type "." type " {" LIST_##N "}, " rest ";}" : SUMS_##N : __VA_ARGS__)
#define WGMMA(...) \
  if constexpr (HALF == BFLOAT16) WGMMA_OF("bf16", __VA_ARGS__); else WGMMA_OF("f16", __VA_ARGS__)

template <DType HALF, Lie A, Lie B, int ROWS>
INLINE void wgmma(float (&d)[ROWS][4], uint64_t a, uint64_t b, int adds) {
  if constexpr (ROWS == 8) {
    WGMMA(64, "%32", "%33, %34, p, 1, 1, %35, %36", "r"(adds), "l"(a), "l"(b), "n"(+A), "n"(+B));
  } else {
    WGMMA(128, "%64", "%65, %66, p, 1, 1, %67, %68", "r"(adds), "l"(a), "l"(b), "n"(+A), "n"(+B));
  }
}

template <DType HALF, Lie B, int ROWS>
INLINE void wgmma(float (&d)[ROWS][4], const uint32_t (&a)[4], uint64_t b, int adds) {
  if constexpr (ROWS == 8) {
    WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, p, 1, 1, %38",
          "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+B));
  } else {
    WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, p, 1, 1, %70",
          "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+B));
  }
}
// clang-format on

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int N>
INLINE void pin(Sums<N> &sums) {
  EACH_SUM(n, i, N) asm volatile("" : "+f"(sums.value[n][i])::"memory");
}

template <int K>
INLINE void pin(Halves<K> &halves) {
  EACH_SUM(k, i, K / 2) asm volatile("" : "+r"(halves.word[k][i])::"memory");
}

// Starts sums = a b, or with `adds`, sums += a b.
template <DType HALF, int K, Lie A, Lie B, int N>
INLINE void multiply(Sums<N> &sums, Tile a, Tile b, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < K; k += 16) {
    wgmma<HALF, A, B>(sums.value, describe(a, A, k), describe(b, B, k), adds || k > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <DType HALF, Lie B, int K, int N>
INLINE void multiply(Sums<N> &sums, Halves<K> &a, Tile b, bool adds) {
  pin(sums), pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < K; k += 16) {
    wgmma<HALF, B>(sums.value, a.word[k / 16], describe(b, B, k), adds || k > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `PENDING` products. Name the results that are then ready.
template <int PENDING = 0, typename... Results>
INLINE void finish(Results &...results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(results), ...);
}

#else

// clang-format off
#define MMA(type, d, b) \
  PTX("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"((b)[0]), "r"((b)[1]))
// clang-format on

template <DType HALF, Lie B, int N>
INLINE void multiply_slice(Sums<N> &sums, const uint32_t (&a)[4], Tile b, int k) {
  UNROLL for (int n = 0; n < N; n += 16) {
    uint32_t right[4];
    load_square<B, false>(right, b, n, k);
    UNROLL for (int i = 0; i < 2; i++) {
      if (HALF == BFLOAT16) MMA("bf16", sums.value[n / 8 + i], right + 2 * i);
      if (HALF == FLOAT16) MMA("f16", sums.value[n / 8 + i], right + 2 * i);
    }
  }
}

template <DType HALF, int K, Lie A, Lie B, int N>
INLINE void multiply(Sums<N> &sums, Tile a, Tile b, bool adds) {
  if (!adds) sums = {};
  UNROLL for (int k = 0; k < K; k += 16) {
    uint32_t left[4];
    load_square<A, true>(left, a, threadIdx.x % GROUP / WARP * 16, k);
    multiply_slice<HALF, B>(sums, left, b, k);
  }
}

template <DType HALF, Lie B, int K, int N>
INLINE void multiply(Sums<N> &sums, Halves<K> &a, Tile b, bool adds) {
  if (!adds) sums = {};
  UNROLL for (int k = 0; k < K; k += 16) multiply_slice<HALF, B>(sums, a.word[k / 16], b, k);
}

template <typename Registers>
INLINE void pin(Registers &) {}

template <int PENDING = 0, typename... Results>
INLINE void finish(Results &...) {}

#endif

// Writes a group's result to rows `stride` bytes apart, by way of a tile that is no longer in use.
// With `is_aligned`, the rows are whole packs.
template <DType HALF, int N>
INLINE void store_sums(const Sums<N> &sums, Tile tile, char *to, int64_t stride, int rows,
                       int columns, bool is_aligned = true) {
  Halves<N> halves = to_halves<HALF>(sums);
  int lane = threadIdx.x % WARP, top = threadIdx.x % GROUP / WARP * 16;
#if HOPPER
  UNROLL for (int n = 0; n < N; n += 16) {
    const uint32_t *words = halves.word[n / 16];
    PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
            tile.at(top + lane % 16, n + lane / 16 * 8)),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
#else
  UNROLL for (int i = 0; i < N / 4; i++) {
    uint32_t at = tile.at(my_row() + i % 2 * 8, i / 2 * 8 + my_column());
    shared_at<uint32_t>(at) = halves.word[i / 4][i % 4];
  }
#endif
  __syncwarp();
  if (!is_aligned) {
    for (int row = top; row < min(top + 16, rows); row++) {
      UNROLL for (int x = 0; x < N; x += WARP) {
        if (x + lane >= columns) break;
        ((uint16_t *)(to + row * stride))[x + lane] = shared_at<uint16_t>(tile.at(row, x + lane));
      }
    }
    return;
  }
  constexpr int STEP = WARP * 8 / N;  // the rows that a warp writes at once
  int row = top + lane / (N / 8), column = lane % (N / 8) * 8;
  uint4 packs[16 / STEP];
  UNROLL for (int y = 0; y < 16; y += STEP) {
    packs[y / STEP] = shared_at<uint4>(tile.at(row + y, column));
  }
  to += row * stride + 2 * column;
  int rest = column < columns ? rows - row : 0;
  UNROLL for (int y = 0; y < 16; y += STEP, to += STEP * stride) {
    if (y < rest) *(uint4 *)to = packs[y / STEP];
  }
}
