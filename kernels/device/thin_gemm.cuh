// The thin GEMM template: a half-precision GEMM of up to 128 rows on Hopper, whose result goes on
// to a generated epilogue, as in one step of a recurrent layer. Such a step is all latency.
//
// A block is one group of four warps. It starts while the kernel before it still runs, and takes
// its piece of b into registers: 64 columns, by one of SPLIT slices of the depth. That is the left
// operand of its products, and leaves its shared memory free for the slice of a. The blocks of a
// cluster have the same columns. Each finishes a share of the rows, and is sent the others' sums.
#pragma once

#include "device/barrier.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"

// Elements of a matrix from a place on. Past `count` of them come zeros.
struct Stretch {
  int row, column, count;
};

// A matrix whose rows, and parts, start at multiples of RUN elements.
template <int RUN>
struct Matrix {
  const char *data;
  int64_t stride;

  INLINE const char *at(Stretch stretch) const {
    return data + (stretch.count > 0 ? 2 * (stretch.row * stride + stretch.column) : 0);
  }

  // Starts to fill ROWS rows of a panel, each place with what find(row, column) gives.
  template <int ROWS, typename Find>
  INLINE void copy_to(Tile panel, Find find) const {
    constexpr int ACROSS = PANEL / RUN, DOWN = GROUP / ACROSS, BATCH = 16;
    int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * RUN;
    if constexpr (RUN == 1) {  // no copy in the background is so short
#pragma unroll 1
      for (int top = row; top < ROWS; top += BATCH * DOWN) {
        uint16_t values[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
          Stretch stretch = find(top + i * DOWN, column);
          values[i] = stretch.count > 0 ? *(const uint16_t *)at(stretch) : 0;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
          shared_at<uint16_t>(panel.at(top + i * DOWN, column)) = values[i];
        }
      }
    } else {
#pragma unroll 8
      for (int top = 0; top < ROWS; top += DOWN) {
        Stretch stretch = find(top + row, column);
        uint32_t to = panel.at(top + row, column), bytes = 2 * max(0, min(RUN, stretch.count));
        if constexpr (RUN == 8) {
          copy_chunk(to, at(stretch), bytes);
        } else {
          PTX("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(at(stretch)),
              "n"(2 * RUN), "r"(bytes)
              : "memory");
        }
      }
    }
  }
};

// The result has PARTS runs of WIDTH columns, and a cluster has the same SPAN columns of each run.
// With B_IS_DOWN, b is stored as [DEPTH, columns], and otherwise as [columns, DEPTH]. A is a
// Matrix, or a TensorMap. codegen/thin_gemm.lua counts the shared memory.
template <Type T, int ROWS, int DEPTH, int WIDTH, int PARTS, int SPAN, int SPLIT, int STAGES,
          bool B_IS_DOWN, typename A>
struct ThinGemm {
  static constexpr int PANELS = (DEPTH + SPLIT * PANEL - 1) / (SPLIT * PANEL);  // of a block
  static constexpr int HEIGHT = ROWS > 64 ? 128 : 64, STAGE_BYTES = HEIGHT * ROW_BYTES;
  static constexpr int OCTETS = (ROWS + 7) / 8, SHARE = (OCTETS + SPLIT - 1) / SPLIT;  // of rows
  static constexpr int OCTET_BYTES = 16 * GROUP, INBOX = STAGES * STAGE_BYTES;
  static constexpr int BARRIERS = INBOX + SPLIT * SHARE * OCTET_BYTES;
  static constexpr bool HAS_TMA = IS<A, TensorMap>;

  const A &a;
  bool fetches;  // this thread
  Halves<PANEL> weights[PANELS];
  Stored<T, 1> bias[2] = {};

  static INLINE int rank() { return blockIdx.x % SPLIT; }
  static INLINE int left() { return blockIdx.x / SPLIT * SPAN; }
  static INLINE int first_row(int rank) { return min(rank * SHARE * 8, ROWS); }
  static INLINE int first_term(int panel) { return (rank() * PANELS + panel) * PANEL; }

  // Where one of the block's 64 columns is in the result, and how many its run has from there on.
  static INLINE int column_of(int x) { return x / SPAN * WIDTH + left() + x % SPAN; }
  static INLINE int rest_of_run(int x) { return x / SPAN < PARTS ? WIDTH - left() - x % SPAN : 0; }

  static INLINE Barrier filled(int panel) { return {shared_start() + BARRIERS + 8 * panel}; }
  static INLINE Barrier delivered() { return filled(PANELS); }
  static INLINE Tile stage(int panel) {
    return {shared_start() + panel % STAGES * STAGE_BYTES, STAGE_BYTES};
  }

  // What a panel of the block's piece of b has, as b is stored.
  static INLINE Stretch weights_at(int panel, int y, int x) {
    int k = first_term(panel) + (B_IS_DOWN ? y : x);
    if (B_IS_DOWN) return {k, column_of(x), k < DEPTH ? rest_of_run(x) : 0};
    return {column_of(y), k, rest_of_run(y) > 0 ? DEPTH - k : 0};
  }

  template <typename B>
  INLINE void take_weights(const B &b) {
    Tile tile = {shared_start(), PANEL * ROW_BYTES};
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++) {
      b.template copy_to<PANEL>(tile.from_panel(panel),
                                [&](int y, int x) { return weights_at(panel, y, x); });
    }
    commit_copies();
    await_copies();
    UNROLL for (int k = 0; k < PANELS * PANEL; k += 16) {
      load_square<B_IS_DOWN ? K_DOWN : K_ACROSS, true>(weights[k / PANEL].word[k % PANEL / 16],
                                                       tile.from_panel(k / PANEL),
                                                       threadIdx.x / WARP * 16, k % PANEL);
    }
    PTX("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  INLINE void fetch(int panel) const {
    if constexpr (HAS_TMA) {
      filled(panel).expect(STAGE_BYTES);
      UNROLL for (int top = 0; top < HEIGHT; top += 64) {
        PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];" ::"r"(stage(panel).from_row(top).start),
            "l"(&a), "r"(first_term(panel)), "r"(top), "r"(filled(panel).at)
            : "memory");
      }
    } else {
      a.template copy_to<ROWS>(stage(panel), [&](int y, int x) -> Stretch {
        int k = first_term(panel) + x;
        return {y, k, y < ROWS ? DEPTH - k : 0};
      });
    }
  }

  // When this returns, earlier kernels have ended and a is on its way. The next kernel starts only
  // then, so it may read at once whatever this one does. With `is_settled`, so may this one read b.
  template <typename B>
  INLINE void start(const B &b, bool is_settled) {
    if (threadIdx.x == 0) {
      UNROLL for (int panel = 0; panel <= PANELS; panel++) filled(panel).init(1);
      delivered().expect((SPLIT - 1) * max(0, min(SHARE, OCTETS - rank() * SHARE)) * OCTET_BYTES);
      PTX("fence.mbarrier_init.release.cluster;" ::: "memory");
      if (HAS_TMA) PTX("prefetch.tensormap [%0];" ::"l"(&a) : "memory");
    }
    __syncwarp();
    if (SPLIT > 1) PTX("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    fetches = !HAS_TMA || __shfl_sync(~0U, threadIdx.x / WARP, 0) == 0 && is_elected();
    if (!is_settled) await_earlier();
    take_weights(b);
    if (SPLIT > 1) PTX("barrier.cluster.wait.aligned;" ::: "memory");
    await_earlier();
    admit_next();
    if (!fetches) return;
    UNROLL for (int panel = 0; panel < STAGES; panel++) {
      fetch(panel);
      if (!HAS_TMA) commit_copies();
    }
  }

  INLINE void take_bias(const char *data) {
    UNROLL for (int i = 0; i < 2; i++) {
      int x = my_row() + 8 * i;
      if (rank() == 0 && rest_of_run(x) > 0) bias[i].load(data, column_of(x));
    }
  }

  // Where a thread's four sums for an octet of rows go. The shuffle is for `result`'s banks.
  static INLINE uint32_t place_of(int sender, int octet, int thread) {
    int shuffle = thread / 32 % 2 * 2 + thread / 64 + thread / 16 % 2 * 4;
    return shared_start() + INBOX + (sender * SHARE + octet) * OCTET_BYTES +
           (thread ^ shuffle) * 16;
  }

  template <bool HAS_BIAS>
  INLINE void send(Sums<HEIGHT> &sums) const {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      float *four = sums.value[octet];
      UNROLL for (int i = 0; HAS_BIAS && i < 4; i++) four[i] += bias[i / 2][0];
      uint32_t to = place_of(rank(), octet % SHARE, threadIdx.x);
      if (octet / SHARE == rank()) {
        shared_at<float4>(to) = {four[0], four[1], four[2], four[3]};
      } else {
        PTX("{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; "
            "mapa.shared::cluster.u32 barrier, %1, %2; "
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
            "[to], {%3, %4, %5, %6}, [barrier];}" ::"r"(to),
            "r"(delivered().at), "r"(octet / SHARE), "f"(four[0]), "f"(four[1]), "f"(four[2]),
            "f"(four[3])
            : "memory");
      }
    }
  }

  // When this returns, the block has all the sums for its rows.
  template <bool HAS_BIAS>
  INLINE void run() {
    Sums<HEIGHT> sums = {};
    __syncwarp();
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
      if (HAS_TMA) filled(panel).await(0);
      if (!HAS_TMA && panel == 0) await_copies<STAGES - 1>();
      if (!HAS_TMA && panel > 0) await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
      multiply<(DType)T, K_ACROSS>(sums, weights[panel], stage(panel), true);
      if (panel > 0 && panel - 1 + STAGES < PANELS) {  // the panel before gives up its stage
        finish<1>();
        __syncthreads();
        if (fetches) fetch(panel - 1 + STAGES);
        __syncwarp();
      }
      if (!HAS_TMA && panel > 0) commit_copies();
    }
    finish(sums);
    send<HAS_BIAS>(sums);
    __syncthreads();
    delivered().await(0);
  }

  // An element of one of the block's rows. `column` counts from `left()`.
  static INLINE float result(int row, int part, int column) {
    uint32_t y = row - first_row(rank()), x = part * SPAN + column;
    uint32_t at =
        place_of(0, y / 8, x / 16 * WARP + x % 8 * 4 + y % 8 / 2) + x / 8 % 2 * 8 + y % 2 * 4;
    float sum = shared_at<float>(at);
    UNROLL for (int i = 1; i < SPLIT; i++) sum += shared_at<float>(at + i * SHARE * OCTET_BYTES);
    return cast<T>(sum);
  }
};
