// A half-precision grouped GEMM on Hopper. A block stays on its SM and makes tiles of two squares,
// side by side. One warp asks TMA for slices, also those of the next tile; two groups multiply
// them.
#include "cuda/gemm.cuh"
#include "cuda/jit.cuh"
#include "device/barrier.cuh"
#include "device/mma.cuh"

namespace {

enum { BOX = PANEL, BOX_BYTES = BOX * ROW_BYTES, WIDTH = 2 * GEMM_SIDE };
enum { LEFT_BOXES = GEMM_SIDE / BOX, BOXES = LEFT_BOXES + WIDTH / BOX };
enum { STAGES = 4, STAGE_BYTES = BOXES * BOX_BYTES, SPARE_BYTES = 2 * BOX_BYTES };
enum { MULTIPLIERS = 2 * GROUP, THREADS = MULTIPLIERS + WARP };
enum {
  BARRIERS_AT = STAGES * STAGE_BYTES + 2 * SPARE_BYTES,
  SHARED_BYTES = BARRIERS_AT + 16 * STAGES
};

struct Job {
  CUtensorMap a, b;
  const Share *shares;
  Span out;
  int m, n, k;
  int across, tiles_a_share, tiles;
};

#if HOPPER

// Where a tile starts in the operands, and what remains from there.
struct Work {
  int item, row, column, first_k, rows, depth;
};

template <bool CUTS_ROWS, typename Visit>
INLINE void each_tile(const Job &job, Visit visit) {
  for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    Share share = job.shares[tile / job.tiles_a_share];
    int count = __shfl_sync(~0U, share.count, 0);  // tells the compiler that all threads agree
    int row = tile % job.tiles_a_share / job.across * GEMM_SIDE, column = tile % job.across * WIDTH;
    if (CUTS_ROWS && count > 0) visit(Work{share.item, share.first, column, 0, count, job.k});
    if (!CUTS_ROWS) visit(Work{share.item, row, column, share.first, job.m - row, count});
  }
}

// The slices pass through a ring of stages. Each has a barrier that says it is filled, and one that
// says it is emptied.
struct Ring {
  uint32_t start = shared_start(), turn = 0;

  INLINE uint32_t stage() const { return start + turn % STAGES * STAGE_BYTES; }
  INLINE Barrier filled(uint32_t at) const { return {start + BARRIERS_AT + at % STAGES * 16}; }
  INLINE Barrier emptied(uint32_t at) const { return {filled(at).at + 8}; }

  INLINE void open() const {
    if (threadIdx.x < STAGES) {
      filled(threadIdx.x).init(1), emptied(threadIdx.x).init(MULTIPLIERS / WARP);
      PTX("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
  }

  INLINE void release_last() const {
    if (threadIdx.x % WARP) return;
    emptied(turn - 1).arrive();
  }
};

// A lane asks for each box.
template <Lie A, Lie B>
INLINE void fetch(const Job &job, Ring &ring, Work work) {
  int box = threadIdx.x % WARP;
  bool is_left = box < LEFT_BOXES, is_across = (is_left ? A : B) == K_ACROSS;
  int line = is_left ? work.row + box * BOX : work.column + (box - LEFT_BOXES) * BOX;
  int item = is_left || A == K_DOWN ? 0 : work.item;
  for (int done = 0; done < work.depth; done += BOX, ring.turn++) {
    Barrier filled = ring.filled(ring.turn);
    int k = work.first_k + done;
    ring.emptied(ring.turn).await(ring.turn / STAGES - 1);
    if (box == 0) filled.expect(STAGE_BYTES);
    __syncwarp();
    if (box < BOXES) {
      PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(ring.stage() + box * BOX_BYTES),
          "l"(is_left ? &job.a : &job.b), "r"(is_across ? k : line), "r"(is_across ? line : k),
          "r"(item), "r"(filled.at)
          : "memory");
    }
  }
}

// A group's last slice goes on into the next group's rows, which must not count even if NaN.
INLINE void clear_rows_from(uint32_t stage, int first) {
  for (int at = first * ROW_BYTES + threadIdx.x * 16; at < BOX_BYTES; at += MULTIPLIERS * 16) {
    UNROLL for (int box = 0; box < BOXES; box++)
        shared_at<uint4>(stage + box * BOX_BYTES + at) = {};
  }
  PTX("fence.proxy.async.shared::cta; bar.sync 1, %0;" ::"n"(+MULTIPLIERS) : "memory");
}

template <DType HALF, Lie A, Lie B>
INLINE void make_tile(const Job &job, Ring &ring, Work work, int group) {
  Sums<GEMM_SIDE> sums[2] = {};
  pin(sums[0]), pin(sums[1]);
  for (int done = 0; done < work.depth; done += BOX, ring.turn++) {
    ring.filled(ring.turn).await(ring.turn / STAGES);
    if (A == K_DOWN && work.depth - done < BOX) clear_rows_from(ring.stage(), work.depth - done);
    Tile slice = {ring.stage(), BOX_BYTES};
    UNROLL for (int i = 0; i < 2; i++) {
      multiply<HALF, BOX, A, B>(sums[i], slice.from_panel(group),
                                slice.from_panel(LEFT_BOXES * (1 + i)), true);
    }
    finish<2>();
    if (done > 0) ring.release_last();
  }
  finish(sums[0], sums[1]);
  if (work.depth > 0) ring.release_last();
  int top = group * GROUP_ROWS;
  int64_t row = (A == K_DOWN ? (int64_t)work.item * job.m : 0) + work.row + top;
  Tile spare = {ring.start + STAGES * STAGE_BYTES + group * SPARE_BYTES, BOX_BYTES};
  UNROLL for (int i = 0; i < 2; i++) {
    int column = work.column + i * GEMM_SIDE, rows = work.rows - top, columns = job.n - column;
    int64_t corner = row * job.n + column;
    if (A == K_DOWN && job.out.dtype == FLOAT32) {
      float *mine = (float *)job.out.data + corner + (int64_t)my_row() * job.n + my_column();
      EACH_SUM(n, j, GEMM_SIDE) {
        if (j % 2 || my_row() + j * 4 >= rows || 8 * n >= columns) continue;
        *(float2 *)(mine + (int64_t)j * 4 * job.n + 8 * n) = {sums[i].value[n][j],
                                                              sums[i].value[n][j | 1]};
      }
    } else {
      store_sums<HALF>(sums[i], spare, job.out.data + 2 * corner, 2 * (int64_t)job.n, rows,
                       columns);
      __syncwarp();
    }
  }
}

#endif

template <DType HALF, Lie A, Lie B>
__global__ void __launch_bounds__(THREADS, 1) multiply_tiles(const __grid_constant__ Job job) {
#if HOPPER
  Ring ring;
  ring.open();
  int group = __shfl_sync(~0U, threadIdx.x / GROUP, 0);
  if (group < 2) {
    each_tile<A == K_ACROSS>(job,
                             [&](Work work) { make_tile<HALF, A, B>(job, ring, work, group); });
  } else {
    each_tile<A == K_ACROSS>(job, [&](Work work) { fetch<A, B>(job, ring, work); });
  }
#endif
}

Error map_of(const Gemm &gemm, const Factor &f, CUtensorMap *map) {
  cuuint64_t width = f.is_k_across ? gemm.k : f.size, height = f.is_k_across ? f.size : gemm.k;
  cuuint64_t sizes[] = {width, height, f.batch ? (cuuint64_t)gemm.batch : 1};
  cuuint64_t strides[] = {2 * (cuuint64_t)f.stride, 2 * (f.batch ? f.batch : height * f.stride)};
  return describe_to_tma(f.data, 3, sizes, strides, map);
}

int64_t tiles_of(const Gemm &gemm) {
  return gemm.blocks() / gemm.squares_across * ceil_div(gemm.b.size, WIDTH);
}

}  // namespace

bool is_hopper_grouped(const Launch *launch, const Gemm &gemm) {
  const Factor &b = gemm.b;
  bool is_stacked =
      !gemm.cuts_rows || gemm.batch == 1 || b.batch >= b.stride * (b.is_k_across ? b.size : gemm.k);
  return has_wgmma(launch) && has_tensor_cores(launch) && gemm.a.is_aligned(gemm.dtype) &&
         b.is_aligned(gemm.dtype) && is_stacked && gemm.k > 0 && b.size > GEMM_SIDE &&
         b.size % WIDE == 0 && (uintptr_t)gemm.out.data % 16 == 0 &&
         tiles_of(gemm) < INT32_MAX / 2 &&
         larger(gemm.k, larger(gemm.a.size, b.size)) < INT32_MAX / 2;
}

Error hopper_grouped(const Launch *launch, const Gemm &gemm) {
  int across = (int)ceil_div(gemm.b.size, WIDTH);
  Job job = {{},
             {},
             gemm.shares,
             gemm.out,
             (int)gemm.a.size,
             (int)gemm.b.size,
             (int)gemm.k,
             across,
             across * (gemm.cuts_rows ? 1 : gemm.squares_down),
             (int)tiles_of(gemm)};
  TRY(map_of(gemm, gemm.a, &job.a));
  TRY(map_of(gemm, gemm.b, &job.b));
  Grid grid = {smaller(job.tiles, gpu_of(launch->device).processors), THREADS, SHARED_BYTES};
  return with_half(gemm.dtype, [&](auto half) {
    constexpr DType HALF = decltype(half)::value;
    auto kernel = !gemm.cuts_rows      ? multiply_tiles<HALF, K_DOWN, K_DOWN>
                  : gemm.b.is_k_across ? multiply_tiles<HALF, K_ACROSS, K_ACROSS>
                                       : multiply_tiles<HALF, K_ACROSS, K_DOWN>;
    return start(launch, kernel, grid, job);
  });
}
