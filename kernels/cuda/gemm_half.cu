// A matrix product on the tensor cores. Two groups each make half of a square, from slices that
// arrive two turns ahead.
#include "cuda/gemm.cuh"
#include "device/mma.cuh"

namespace {

enum { DEPTH = 64, STAGES = 3, THREADS = 2 * GROUP, SLICE_BYTES = 2 * GEMM_SIDE * DEPTH };

template <bool IS_K_ACROSS>
struct Slices {
  static constexpr Lie LIE = IS_K_ACROSS ? K_ACROSS : K_DOWN;
  Tile tile;
  const char *data;
  int64_t stride;
  int lines;

  INLINE Slices(uint32_t start, const Factor &f, int64_t offset, int lines)
      : tile{start, (IS_K_ACROSS ? +GEMM_SIDE : +DEPTH) * ROW_BYTES},
        data(f.data + 2 * offset),
        stride(2 * f.stride),
        lines(lines) {}

  INLINE Tile at(int stage) const { return tile.moved(stage * 2 * SLICE_BYTES); }

  // `depth` is what remains of the summed dimension.
  INLINE void fill_next(int stage, int depth) {
    if (IS_K_ACROSS) fill<GEMM_SIDE, DEPTH, THREADS>(at(stage), data, stride, lines, depth);
    if (!IS_K_ACROSS) fill<DEPTH, GEMM_SIDE, THREADS>(at(stage), data, stride, depth, lines);
    data += DEPTH * (IS_K_ACROSS ? 2 : stride);
  }
};

template <DType HALF>
INLINE void write_out(const Gemm &gemm, Sums<GEMM_SIDE> &sums, Tile spare, int top) {
  Square square = gemm.find_square();
  int rows = square.rows - top, columns = square.columns, column = square.column;
  int64_t corner = square.out + top * gemm.b.size;
  EACH_SUM(n, i, GEMM_SIDE) {
    int x = 8 * n + my_column() + i % 2;
    sums.value[n][i] *= (float)gemm.scale;
    if (!gemm.bias.data || x >= columns) continue;
    sums.value[n][i] += decode_pair(HALF, ((const uint16_t *)gemm.bias.data)[column + x]).x;
  }
  if (gemm.out.dtype == HALF) {
    store_sums<HALF>(sums, spare, gemm.out.data + 2 * corner, 2 * gemm.b.size, rows, columns,
                     gemm.b.size % WIDE == 0 && (uintptr_t)gemm.out.data % 16 == 0);
    return;
  }
  EACH_SUM(n, i, GEMM_SIDE) {
    int x = 8 * n + my_column() + i % 2, y = my_row() + i / 2 * 8;
    if (x >= columns || y >= rows) continue;
    float &out = ((float *)gemm.out.data)[corner + y * gemm.b.size + x];
    out = gemm.accumulates ? out + sums.value[n][i] : sums.value[n][i];
  }
}

template <DType HALF, bool A_ACROSS, bool B_ACROSS>
__global__ void __launch_bounds__(THREADS, HOPPER ? 2 : 1)
    multiply_squares(const __grid_constant__ Gemm gemm) {
  Square square = gemm.find_square();
  if (square.rows <= 0) return;
  int k = __shfl_sync(~0U, square.depth, 0);  // tells the compiler that all threads agree
  Slices<A_ACROSS> a(shared_start(), gemm.a, square.a, square.rows);
  Slices<B_ACROSS> b(shared_start() + SLICE_BYTES, gemm.b, square.b, square.columns);
  auto fill_next = [&](int stage, int depth) {
    if (depth > 0) {
      a.fill_next(stage, depth);
      b.fill_next(stage, depth);
    }
    commit_copies();
  };
  for (int stage = 0; stage < STAGES - 1; stage++) fill_next(stage, k - stage * DEPTH);
  int group = __shfl_sync(~0U, threadIdx.x / GROUP, 0);
  Sums<GEMM_SIDE> sums = {};
  for (int depth = k, stage = 0; depth > 0; depth -= DEPTH, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 2>();
    // Whichever way it lies, the second group's half is the second half of the slice.
    Tile mine = a.at(stage).moved(group * SLICE_BYTES / 2);
    multiply<HALF, DEPTH, a.LIE, b.LIE>(sums, mine, b.at(stage), true);
    fill_next((stage + STAGES - 1) % STAGES, depth - (STAGES - 1) * DEPTH);
    finish(sums);
  }
  await_copies();
  Tile spare = {shared_start() + group * SLICE_BYTES, GROUP_ROWS * ROW_BYTES};
  write_out<HALF>(gemm, sums, spare, group * GROUP_ROWS);
}

// An operand as it is stored.
struct Stored {
  int64_t batch, height, width;

  Stored(const Gemm &gemm, const Factor &f)
      : batch(f.batch ? gemm.batch : 1),
        height(f.is_k_across ? f.size : gemm.k),
        width(f.is_k_across ? gemm.k : f.size) {}

  int64_t pitch() const { return round_up(width, PANEL); }
  int64_t count() const { return batch * height * pitch(); }
};

__global__ void align_rows(Factor from, int64_t width, Divider packs, Divider height, int64_t items,
                           uint4 *to) {
  EACH_ITEM(item, items) {
    int64_t rest = item, x = packs.split(rest) * WIDE, y = height.split(rest);
    const uint16_t *source = (const uint16_t *)from.data + rest * from.batch + y * from.stride + x;
    uint32_t word[WIDE / 2] = {};
    UNROLL for (int i = 0; i < WIDE; i++) {
      if (x + i < width) word[i / 2] |= (uint32_t)source[i] << i % 2 * 16;
    }
    to[item] = {word[0], word[1], word[2], word[3]};
  }
}

size_t copy_bytes(const Gemm &gemm, const Factor &f) {
  return f.is_aligned(gemm.dtype) ? 0 : 2 * Stored(gemm, f).count();
}

// The tensor cores are fed 16 bytes at a time, so an operand whose rows are not aligned is copied.
Error align(const Launch *launch, const Gemm &gemm, Factor &f, char *to) {
  if (copy_bytes(gemm, f) == 0) return nullptr;
  Stored stored(gemm, f);
  int64_t items = stored.count() / WIDE;
  TRY(start(launch, align_rows, grid_for(items), f, stored.width, Divider(stored.pitch() / WIDE),
            Divider(stored.height), items, (uint4 *)to));
  f = {to, f.size, stored.pitch(), f.batch ? stored.height * stored.pitch() : 0, f.is_k_across};
  return nullptr;
}

}  // namespace

size_t half_gemm_workspace(const Gemm &gemm) {
  return copy_bytes(gemm, gemm.a) + copy_bytes(gemm, gemm.b);
}

Error half_gemm(const Launch *launch, Gemm gemm, char *workspace) {
  TRY(align(launch, gemm, gemm.b, workspace + copy_bytes(gemm, gemm.a)));
  TRY(align(launch, gemm, gemm.a, workspace));
  return with_half(gemm.dtype, [&](auto half) {
    constexpr DType HALF = decltype(half)::value;
    return with_layouts(gemm, [&](auto a, auto b) {
      return start(launch, multiply_squares<HALF, decltype(a)::value, decltype(b)::value>,
                   {gemm.blocks(), THREADS, STAGES * 2 * SLICE_BYTES}, gemm);
    });
  });
}
