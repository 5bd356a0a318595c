// The GEMV template: up to 16 vectors by a matrix, of floats or quantised, whose rows run along the
// summed dimension. Both nvcc and NVRTC read this.
//
// A block takes bands of HEIGHT rows, and each band in slices of 128 columns for each warp. Slices
// are copied to a ring of stages in shared memory. That needs no registers and nothing from earlier
// kernels, so it starts while they still run.
#pragma once

#include "device/barrier.cuh"
#include "device/early.cuh"
#include "device/weights.cuh"
#ifdef __CUDACC_RTC__
#include "device/reduce.cuh"  // for prologues
#endif

#if __CUDA_ARCH__ >= 800
#define HAS_MMA true
#else
#define HAS_MMA false
#endif
#ifndef BULK
#define BULK (__CUDA_ARCH__ >= 900)
#endif
#ifndef MARK
#define MARK(n)
#endif

// A part of the weight, and the blocks that share it.
struct Part {
  const char *data;
  int64_t stride;  // in bytes
  int type, rows;
  int place, interleaved;  // of its rows in a result; see ops/quantized.h
  int first_block, blocks;
};

// Shared memory holds the barriers, the stages, `spare` bytes for the caller, and the warps' sums.
// Those take 4 · WARPS · ROWS · HEIGHT bytes, or twice that if a block has several bands.
struct Sizes {
  int count, depth;         // of the vectors
  int stages, stage_bytes;  // HEIGHT rows of the widest slice, each with ROW_SLACK more
  int spare;
};

enum { BARRIER_BYTES = 128, ROW_SLACK = 64, WARP_COLUMNS = 4 * RUN };

// Where the results go, as `scale` · product + bias, and with `accumulates` plus what was there.
struct Results {
  char *data;
  const char *bias;  // of the vectors' type, or null
  int type;
  int64_t length;
  float scale;
  bool accumulates;
};

INLINE float read_one(const char *data, int type, int64_t i) {
  if (type == TYPE_f32) return ((const float *)data)[i];
  return decode_pair(type == TYPE_f16 ? FLOAT16 : BFLOAT16, ((const uint16_t *)data)[i]).x;
}

INLINE void write_one(char *data, int type, int64_t i, float x) {
  if (type == TYPE_f32) ((float *)data)[i] = x;
  if (type != TYPE_f32) ((uint16_t *)data)[i] = encode_pair(type == TYPE_f16 ? FLOAT16 : BFLOAT16, x, 0);
}

// A warp's products for one band. Each four lanes share the rows `line() + 8 r` of a slice, and a
// lane has four packs of 8 columns: one run of a quantised row, or every fourth pack of floats.
template <int X, int ROWS, int HEIGHT>
struct WarpSums {
  static constexpr bool USES_MMA = X != TYPE_f32 && HAS_MMA;
  static constexpr DType HALF = X == TYPE_f16 ? FLOAT16 : BFLOAT16;
  static constexpr int LINES = HEIGHT / 8, OCTETS = (ROWS + 7) / 8;

  // By mma, sums[r][2 n + i] is for vector 8 n + 2 (lane % 4) + i. Otherwise there is one for each.
  float sums[LINES + LINES % 2][USES_MMA ? 2 * OCTETS : ROWS] = {};

  static INLINE int line() { return threadIdx.x % WARP / 4; }

  template <typename F>
  static INLINE uint32_t column_of(int pack) {
    uint32_t quad = threadIdx.x % 4, within = F::VALUES > 1 ? 4 * quad + pack : 4 * pack + quad;
    return threadIdx.x / WARP * WARP_COLUMNS + 8 * within;
  }

  template <typename F, typename Has>
  static INLINE void read_values(const char *row, Has has, float (&values)[RUN]) {
    if constexpr (F::VALUES > 1) {
      Run run = has(0) ? run_at<F::ID>(row, column_of<F>(0)) : Run{};
      UNROLL for (int i = 0; i < RUN; i++) values[i] = value_of<F::ID>(run, i);
    } else {
      UNROLL for (int p = 0; p < 4; p++) {
        if (has(p)) read_floats<F::ID>(row + column_of<F>(p) * F::BYTES, values + 8 * p);
      }
    }
  }

  // Packs of the vectors' own type, placed as F's are.
  template <typename F, typename Has>
  static INLINE void read_packs(const char *row, Has has, uint32_t (&pairs)[RUN / 2]) {
    UNROLL for (int p = 0; p < 4; p++) {
      uint32_t words[4] = {};
      if (has(p)) read_words<16>(row + column_of<F>(p) * 2, words);
      UNROLL for (int i = 0; i < 4; i++) pairs[4 * p + i] = words[i];
    }
  }

  template <typename F, typename Has>
  static INLINE void read_pairs(const char *row, Has has, uint32_t (&pairs)[RUN / 2]) {
    if constexpr (F::ID == X) {
      read_packs<F>(row, has, pairs);
    } else if constexpr (F::VALUES > 1) {
      pairs_of<F::ID, HALF>(has(0) ? run_at<F::ID>(row, column_of<F>(0)) : Run{}, pairs);
    } else {
      float values[RUN] = {};
      read_values<F>(row, has, values);
      UNROLL for (int i = 0; i < RUN; i += 2) pairs[i / 2] = encode_pair(HALF, values[i], values[i + 1]);
    }
  }

  static INLINE void mma(float *upper, float *lower, const uint32_t *a, const uint32_t *b, const uint32_t *x) {
#define MMA(type)                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                    \
      : "r"(a[0]), "r"(b[0]), "r"(a[1]), "r"(b[1]), "r"(x[0]), "r"(x[1]))
    if constexpr (HALF == FLOAT16) MMA("f16"); else MMA("bf16");
#undef MMA
  }

  // Adds a slice. `row(r)` is where this lane's rth row of it lies, `vector(n)` where the same
  // columns of a vector do, and `has(pack)` whether the matrix is that wide.
  template <typename F, typename Row, typename Vector, typename Has>
  INLINE void add(int count, Row row, Vector vector, Has has) {
    if constexpr (USES_MMA) {
      uint32_t x[OCTETS][RUN / 2];
      UNROLL for (int n = 0; n < OCTETS; n++) {
        auto is_wanted = [&](int p) { return 8 * n + line() < count && has(p); };
        read_packs<F>(vector(8 * n + line()), is_wanted, x[n]);
      }
      UNROLL for (int r = 0; r < LINES; r += 2) {
        uint32_t upper[RUN / 2], lower[RUN / 2] = {};
        read_pairs<F>(row(r), has, upper);
        if (r + 1 < LINES) read_pairs<F>(row(r + 1), has, lower);
        UNROLL for (int i = 0; i < RUN / 2; i += 2) {
          UNROLL for (int n = 0; n < OCTETS; n++) {
            mma(sums[r] + 2 * n, sums[r + 1] + 2 * n, upper + i, lower + i, x[n] + i);
          }
        }
      }
    } else {
      UNROLL for (int r = 0; r < LINES; r++) {
        float values[RUN] = {};
        read_values<F>(row(r), has, values);
        UNROLL for (int n = 0; n < ROWS; n++) UNROLL for (int p = 0; p < 4; p++) {
          float x[8] = {};
          if (n < count && has(p)) read_floats<X>(vector(n) + column_of<F>(p) * Format<X>::BYTES, x);
          UNROLL for (int i = 0; i < 8; i++) sums[r][n] += values[8 * p + i] * x[i];
        }
      }
    }
  }

  INLINE void write(float (&to)[ROWS][HEIGHT]) {
    UNROLL for (int r = 0; r < LINES; r++) UNROLL for (int i = 0; i < sizeof sums[0] / 4; i++) {
      float sum = sums[r][i];
      int n = USES_MMA ? i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2 : i;
      if (!USES_MMA) sum += __shfl_xor_sync(~0U, sum, 1), sum += __shfl_xor_sync(~0U, sum, 2);
      if (USES_MMA ? n < ROWS : threadIdx.x % 4 == 0) to[n][8 * r + line()] = sum;
    }
  }
};

// X is the type of the vectors, and TYPES has a bit for each that the matrix may have.
template <int X, unsigned TYPES, int ROWS, int HEIGHT, int WARPS>
struct Gemv {
  static constexpr int THREADS = WARPS * WARP, COLUMNS = WARPS * WARP_COLUMNS;
  static_assert(COLUMNS % 256 == 0 && HEIGHT <= THREADS, "slices are whole blocks");

  struct Cursor {
    int top, slice = 0, stage = 0, turn = 0;
  };

  const Part m;
  const Sizes sizes;
  char *const memory;
  int row_bytes, slice_bytes, pitch;
  Cursor fetched;

  INLINE Gemv(const Part &matrix, const Sizes &sizes, char *shared)
      : m(matrix), sizes(sizes), memory(shared), fetched{((int)blockIdx.x - m.first_block) * HEIGHT} {
    with_type<TYPES>(m.type, [&](auto f) {
      using F = decltype(f);
      row_bytes = sizes.depth / F::VALUES * F::BYTES, slice_bytes = COLUMNS / F::VALUES * F::BYTES;
      // Rows then start in different banks, and have room to start anywhere in 16 bytes.
      pitch = F::BYTES == 2 ? slice_bytes + 64 : (slice_bytes + 14 + 31) / 32 * 32 + 16;
    });
#if BULK
    if (threadIdx.x < sizes.stages) barrier(threadIdx.x).init(HEIGHT);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
#endif
  }

  INLINE Barrier barrier(int n) const { return {(uint32_t)__cvta_generic_to_shared(memory) + 8 * n}; }
  INLINE char *stage(int n) const { return memory + BARRIER_BYTES + n * sizes.stage_bytes; }
  INLINE char *spare() const { return stage(sizes.stages); }
  INLINE int slices() const { return (sizes.depth + COLUMNS - 1) / COLUMNS; }

  INLINE void advance(Cursor &at) const {
    if (++at.slice == slices()) at.slice = 0, at.top += m.blocks * HEIGHT;
    if (++at.stage == sizes.stages) at.stage = 0, at.turn++;
  }

  // The last row stands in for those past it.
  INLINE const char *source(const Cursor &at, int r) const {
    return m.data + min(at.top + r, m.rows - 1) * m.stride + at.slice * slice_bytes;
  }

  // Copies the aligned 16 bytes that hold any of a row's slice. The matrix is read once, so it must
  // not drive anything else out of the cache.
  INLINE void copy_row(int r) {
    const char *from = source(fetched, r);
    int skew = (uint64_t)from % 16;
    int bytes = (skew + min(slice_bytes, row_bytes - fetched.slice * slice_bytes) + 15) & -16;
    char *to = stage(fetched.stage) + r * pitch;
#if BULK
    barrier(fetched.stage).expect(bytes);
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy;}" ::"r"((uint32_t)__cvta_generic_to_shared(to)),
        "l"(from - skew), "r"(bytes), "r"(barrier(fetched.stage).at)
        : "memory");
#else
    for (int i = threadIdx.x % WARP * 16; i < bytes; i += WARP * 16) {
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                       (uint32_t)__cvta_generic_to_shared(to + i)),
                   "l"(from - skew + i)
                   : "memory");
#else
      *(uint4 *)(to + i) = *(const uint4 *)(from - skew + i);
#endif
    }
#endif
  }

  INLINE void fetch_next() {
#if BULK
    int r = threadIdx.x % WARP * WARPS + threadIdx.x / WARP;
    if (r < HEIGHT && fetched.top < m.rows) copy_row(r);
    __syncwarp();
#else
    for (int r = threadIdx.x / WARP; r < HEIGHT && fetched.top < m.rows; r += WARPS) copy_row(r);
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
#endif
    advance(fetched);
  }

  INLINE void await(const Cursor &at) const {
#if BULK
    barrier(at.stage).await(at.turn);
#else
#if __CUDA_ARCH__ >= 800
    if (sizes.stages > 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (sizes.stages == 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
    __syncthreads();
#endif
  }

  INLINE void fill() {
    _Pragma("unroll 1") for (int n = 0; n < sizes.stages; n++) fetch_next();
  }

  INLINE void multiply(WarpSums<X, ROWS, HEIGHT> &sums, const Cursor &at, const char *vectors, int64_t apart) const {
    int first = at.slice * COLUMNS;
    if (sizes.depth % COLUMNS && first + threadIdx.x / WARP * WARP_COLUMNS >= sizes.depth) return;
    with_type<TYPES>(m.type, [&](auto f) {
      using F = decltype(f);
      auto row = [&](int r) {
        r = 8 * r + sums.line();
        int skew = F::ALIGNMENT < 16 ? (uint64_t)source(at, r) % 16 : 0;
        return stage(at.stage) + r * pitch + skew;
      };
      auto vector = [&](int n) { return vectors + n * apart + first * Format<X>::BYTES; };
      auto has = [&](int pack) {
        return F::VALUES >= WARP_COLUMNS || sizes.depth % WARP_COLUMNS == 0 ||
               first + sums.template column_of<F>(pack) < sizes.depth;
      };
      sums.template add<F>(sizes.count, row, vector, has);
    });
  }

  INLINE int place_of(int row) const {
    if (!m.interleaved) return m.place + row;
    int within = row % m.interleaved;
    return m.place + row - within + within % 2 * (m.interleaved / 2) + within / 2;
  }

  // Follows `fill`. The vectors are `apart` bytes from each other, in shared or global memory.
  INLINE void run(const char *vectors, int64_t apart, const Results &out) {
    constexpr int ITEMS = (ROWS * HEIGHT + THREADS - 1) / THREADS;
    auto of_warp = (float(*)[WARPS][ROWS][HEIGHT])(spare() + sizes.spare);
    Cursor at = {((int)blockIdx.x - m.first_block) * HEIGHT};
    _Pragma("unroll 1") for (int side = 0; at.top < m.rows; side ^= 1) {
      int top = at.top;
      auto each_result = [&](auto visit) {
        UNROLL for (int i = 0; i < ITEMS; i++) {
          int item = threadIdx.x + i * THREADS, n = item / HEIGHT, r = item % HEIGHT;
          if (n < sizes.count && top + r < m.rows) visit(i, n, r, place_of(top + r));
        }
      };
      float bias[ITEMS] = {}, old[ITEMS] = {};
      each_result([&](int i, int n, int, int place) {
        if (out.bias) bias[i] = read_one(out.bias, X, place);
        if (out.accumulates) old[i] = read_one(out.data, out.type, n * out.length + place);
      });
      WarpSums<X, ROWS, HEIGHT> sums;
      _Pragma("unroll 1") for (int left = slices(); left > 0; left--) {
        await(at);
        MARK(3);
        multiply(sums, at, vectors, apart);
        if (left == 1) sums.write(of_warp[side][threadIdx.x / WARP]);
        if (left == 1 || fetched.top < m.rows) __syncthreads();
        fetch_next();
        advance(at);
      }
      each_result([&](int i, int n, int r, int place) {
        float total = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) total += of_warp[side][warp][n][r];
        write_one(out.data, out.type, n * out.length + place, total * out.scale + bias[i] + old[i]);
      });
    }
  }
};
