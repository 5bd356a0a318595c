// The GEMV template: up to 16 vectors by a matrix, of floats or quantised, whose rows run along the
// summed dimension. Both nvcc and NVRTC read this.
//
// A block takes bands of HEIGHT rows, and each band in slices of STEPS · 128 columns for each warp.
// Slices are copied to a ring of stages in shared memory. That needs no registers and nothing from
// earlier kernels, so it starts while they still run.
#pragma once

#include "device/barrier.cuh"
#include "device/early.cuh"
#include "device/gemv_sums.cuh"
#ifdef __CUDACC_RTC__
#include "device/reduce.cuh"  // for prologues
#endif

#if __CUDA_ARCH__ >= 900
#define HAS_TMA true
#else
#define HAS_TMA false
#endif

// A part of the weight, and the blocks that share it.
struct Part {
  const char *data;
  int64_t stride;  // in bytes
  int type, rows;
  int place, interleaved;  // of its rows in a result; see ops/quantized.h
  int first_block, blocks;
  int64_t twin;  // bytes to the second half, if an epilogue pairs the rows of two
};

// Shared memory holds the barriers, the stages, `spare` bytes for the caller, and the warps' sums.
// Those take 4 · WARPS · ROWS · HEIGHT bytes, or twice that if a block has several bands.
struct Sizes {
  int count, depth;         // of the vectors
  int stages, stage_bytes;  // a stage has HEIGHT rows of the widest slice, each with ROW_SLACK more
  int spare;
};

enum { BARRIER_BYTES = 256, ROW_SLACK = 64 };

// Where the results go, as `scale` · product + bias, and with `accumulates` plus what was there.
struct Results {
  char *data;
  const char *bias;  // of the vectors' type, or null
  int type;
  int64_t length;
  float scale;
  bool accumulates;
};

// Has one warp ask the cache for its block's share of the bytes that a later kernel reads first.
INLINE void prefetch_share(const char *data, uint32_t bytes) {
#if HAS_TMA
  uint32_t each = bytes / (gridDim.x * WARP) / 16 * 16;
  data += (blockIdx.x * WARP + threadIdx.x % WARP) * each;
  if (each)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((uint64_t)data & ~15ULL),
                 "r"(each));
#endif
}

INLINE float read_one(const char *data, int type, int64_t i) {
  if (type == TYPE_f32) return ((const float *)data)[i];
  return decode_pair(type == TYPE_f16 ? FLOAT16 : BFLOAT16, ((const uint16_t *)data)[i]).x;
}

INLINE void write_one(char *data, int type, int64_t i, float x) {
  if (type == TYPE_f32) ((float *)data)[i] = x;
  if (type != TYPE_f32)
    ((uint16_t *)data)[i] = encode_pair(type == TYPE_f16 ? FLOAT16 : BFLOAT16, x, 0);
}

// X is the type of the vectors, and TYPES has a bit for each that the matrix may have. A block has
// one warp more than WARPS, which on Hopper has TMA fill the stages.
template <int X, unsigned TYPES, int ROWS, int HEIGHT, int WARPS, int STEPS, int HALVES>
struct Gemv {
  static constexpr int SPAN = HEIGHT / HALVES;  // a band's rows in each half
  static constexpr int THREADS = WARPS * WARP, COLUMNS = STEPS * WARPS * WARP_COLUMNS;
  static_assert(WARPS % 2 == 0, "a step is whole blocks");

  struct Cursor {
    int top, slice = 0, stage = 0, turn = 0;
  };

  const Part m;
  const Sizes sizes;
  char *const memory;
  int row_bytes, slice_bytes, pitch;
  Cursor fetched;

  INLINE Gemv(const Part &part, const Sizes &sizes, char *shared)
      : m(part), sizes(sizes), memory(shared), fetched{first_top()} {
    with_type<TYPES>(m.type, [&](auto f) {
      using F = decltype(f);
      row_bytes = sizes.depth / F::VALUES * F::BYTES, slice_bytes = COLUMNS / F::VALUES * F::BYTES;
      // Rows then start in different banks, and have room to start anywhere in 16 bytes.
      pitch = F::BYTES == 2 ? slice_bytes + 64 : (slice_bytes + 14 + 31) / 32 * 32 + 16;
    });
  }

  static INLINE uint32_t address(const char *at) { return __cvta_generic_to_shared(at); }
  static INLINE void sync() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

  INLINE Barrier filled(int n) const { return {address(memory) + 16 * n}; }
  INLINE Barrier emptied(int n) const { return {address(memory) + 16 * n + 8}; }
  INLINE char *stage(int n) const { return memory + BARRIER_BYTES + n * sizes.stage_bytes; }
  INLINE char *spare() const { return stage(sizes.stages); }
  INLINE int slices() const { return (sizes.depth + COLUMNS - 1) / COLUMNS; }
  INLINE int first_top() const { return ((int)blockIdx.x - m.first_block) * SPAN; }

  INLINE void advance(Cursor &at) const {
    if (++at.slice == slices()) at.slice = 0, at.top += m.blocks * SPAN;
    if (++at.stage == sizes.stages) at.stage = 0, at.turn++;
  }

  // Calls `copy(to, from, bytes)` for every nth row of the next slice, from the `first`, with the
  // aligned 16 bytes that hold any of it. Rows past the last are left out, and their sums dropped.
  template <typename Copy>
  INLINE void each_row(int first, int n, Copy copy) const {
    int bytes = min(slice_bytes, row_bytes - fetched.slice * slice_bytes);
    int past = min(SPAN, m.rows - fetched.top);
    _Pragma("unroll 1") for (int half = 0; half < HALVES; half++) {
      const char *from =
          m.data + half * m.twin + (fetched.top + first) * m.stride + fetched.slice * slice_bytes;
      char *to = stage(fetched.stage) + half * SPAN * pitch;
      int skew = (uint64_t)from % 16;
      _Pragma("unroll 4") for (int r = first; r < past; r += n, from += n * m.stride) {
        if (m.stride % 16) skew = (uint64_t)from % 16;
        copy(to + r * pitch, from - skew, (skew + bytes + 15) & -16);
      }
    }
  }

#if HAS_TMA
  // The matrix is read once, so it must not drive anything else out of the cache.
  INLINE void fetch_all() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    _Pragma("unroll 1") for (; fetched.top < m.rows; advance(fetched)) {
      int total = 0;
      emptied(fetched.stage).await(fetched.turn - 1);
      each_row(0, 1, [&](char *to, const char *from, int bytes) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%0], [%1], %2, [%3], %4;" ::"r"(address(to)),
            "l"(from), "r"(bytes), "r"(filled(fetched.stage).at), "l"(policy)
            : "memory");
        total += bytes;
      });
      filled(fetched.stage).expect(total);
    }
  }

  // Gives false to the last warp, once its work is done. A matrix `is_fixed` if no kernel that may
  // still run writes it.
  INLINE bool start(bool is_fixed) {
    if (threadIdx.x < sizes.stages) filled(threadIdx.x).init(1), emptied(threadIdx.x).init(WARPS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (__shfl_sync(~0U, threadIdx.x / WARP, 0) < WARPS) return true;
    if (!is_fixed) await_earlier();
    if (is_elected()) fetch_all();
    __syncwarp();
    return false;
  }

  INLINE void await(const Cursor &at) const { filled(at.stage).await(at.turn); }

  INLINE void give_back(const Cursor &at) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // or TMA could overtake the loads
    __syncwarp();
    if (threadIdx.x % WARP == 0) emptied(at.stage).arrive();
  }
#else
  INLINE void fetch_next() {
    each_row(threadIdx.x / WARP, WARPS, [&](char *to, const char *from, int bytes) {
      _Pragma("unroll 1") for (int i = threadIdx.x % WARP * 16; i < bytes; i += WARP * 16) {
#if HAS_MMA
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(to + i)),
                     "l"(from + i)
                     : "memory");
#else
        *(uint4 *)(to + i) = *(const uint4 *)(from + i);
#endif
      }
    });
    if constexpr (HAS_MMA) asm volatile("cp.async.commit_group;" ::: "memory");
    advance(fetched);
  }

  INLINE bool start(bool is_fixed) {
    if (threadIdx.x >= THREADS) return false;
    if (!is_fixed) await_earlier();
    _Pragma("unroll 1") for (int n = 0; n < sizes.stages; n++) fetch_next();
    return true;
  }

  INLINE void await(const Cursor &) const {
    if constexpr (HAS_MMA) {
      if (sizes.stages > 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
      if (sizes.stages == 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
    }
    sync();
  }

  INLINE void give_back(const Cursor &) {
    sync();
    fetch_next();
  }
#endif

  template <typename F, typename Sums>
  INLINE void multiply(Sums &sums, const Cursor &at, Lines vectors) const {
    // Rows that are 8 apart are skewed alike, and so are the halves.
    uint32_t low = (uint64_t)m.data + my_line() * m.stride + at.slice * slice_bytes;
    Lines rows = {stage(at.stage) + my_line() * pitch + (F::ALIGNMENT < 16 ? low % 16 : 0),
                  8 * pitch};
    vectors.first += at.slice * COLUMNS * Format<X>::BYTES;
    UNROLL for (int step = 0; step < STEPS; step++) {
      uint32_t first = (step * WARPS + threadIdx.x / WARP) * WARP_COLUMNS;
      int width = sizes.depth - at.slice * COLUMNS - first;
      if (sizes.depth % COLUMNS && width <= 0) break;
      bool is_whole = F::VALUES >= WARP_COLUMNS || sizes.depth % WARP_COLUMNS == 0;
      sums.add(Lane<F>{first, is_whole ? WARP_COLUMNS : width}, rows, vectors, sizes.count);
    }
  }

  INLINE void sum_band(Cursor &at, Lines vectors, float (&to)[ROWS][HEIGHT]) {
    auto sums = sums_for<X, TYPES, ROWS, HEIGHT / 8>();
    _Pragma("unroll 1") for (int left = slices(); left > 0; left--) {
      await(at);
      with_type<TYPES>(m.type, [&](auto f) { multiply<decltype(f)>(sums, at, vectors); });
      if (m.blocks * SPAN < m.rows || slices() > sizes.stages || !HAS_TMA) give_back(at);
      advance(at);
    }
    sums.write(to);
  }

  INLINE int place_of(int row) const {
    if (!m.interleaved) return m.place + row;
    int within = row % m.interleaved;
    return m.place + row - within + within % 2 * (m.interleaved / 2) + within / 2;
  }

  // Calls `finish(n, place, results)` for each vector and row, with a result for each half.
  template <typename Finish>
  INLINE void run(Lines vectors, const Results &out, Finish finish) {
    constexpr int ITEMS = (ROWS * SPAN + THREADS - 1) / THREADS;
    auto of_warp = (float(*)[WARPS][ROWS][HEIGHT])(spare() + sizes.spare);
    Cursor at = {first_top()};
    _Pragma("unroll 1") for (int side = 0;; side ^= 1) {
      int top = at.top;
      auto each_item = [&](auto visit) {
        UNROLL for (int i = 0; i < ITEMS; i++) {
          uint32_t item = threadIdx.x + i * THREADS, n = item / SPAN, r = item % SPAN;
          if (n < sizes.count && top + r < m.rows) visit(i, n, r, place_of(top + r));
        }
      };
      float bias[ITEMS][HALVES] = {}, old[ITEMS] = {};
      each_item([&](int i, int n, int, int place) {
        UNROLL for (int half = 0; half < HALVES; half++) {
          if (out.bias) bias[i][half] = read_one(out.bias, X, half * m.rows + place);
        }
        if (out.accumulates) old[i] = read_one(out.data, out.type, n * out.length + place);
      });
      sum_band(at, vectors, of_warp[side][threadIdx.x / WARP]);
      sync();
      each_item([&](int i, int n, int r, int place) {
        float results[HALVES];
        UNROLL for (int half = 0; half < HALVES; half++) {
          float totals[2] = {};
          UNROLL for (int w = 0; w < WARPS; w++) totals[w % 2] +=
              of_warp[side][w][n][half * SPAN + r];
          results[half] = (totals[0] + totals[1]) * out.scale + bias[i][half] + old[i];
        }
        finish(n, place, results);
      });
      if (m.blocks * SPAN >= m.rows || at.top >= m.rows) return;
    }
  }

  INLINE void run(Lines vectors, const Results &out) {
    run(vectors, out, [&](int n, int place, const float *results) {
      write_one(out.data, out.type, n * out.length + place, results[0]);
    });
  }
};
