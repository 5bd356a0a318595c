// A list of deep GEMMs in one launch, as weights' gradients are: both operands have their depth
// down the rows, and the results are float32. Each has too few tiles to fill the card evenly, and
// together they do. A GEMM may also sum the columns of its first operand, and the squares of its
// result.
#pragma once

#include "device/slices.cuh"

template <Type T, int DEPTH, int COUNT, bool HAS_FOLDS>
struct GemmList {
  using Ring = Slices<T, DEPTH, 4, 1, 1>;
  static constexpr int HEIGHT = Ring::HEIGHT, SPAN = 256, BOX = Ring::BOX, N = 8;
  static constexpr int WARPS = Ring::MULTIPLIERS / 32, FOLDERS = HAS_FOLDS ? 2 : 0;  // warps

  TensorMap a[COUNT], b[COUNT];
  float *out[COUNT];
  float *folds[COUNT];     // [bands, rows] of partial sums, or null
  double *squares[COUNT];  // one for each warp of each tile, or null
  int rows[COUNT], columns[COUNT], bands[COUNT], adds[COUNT], ends[COUNT];

  struct Place {
    int which, tile, top, left;
  };

  // Tiles that are made at one time should share the most, so they go along the shorter side.
  template <typename Visit>
  INLINE void each_tile(Visit visit) const {
    for (int at = blockIdx.x / 2, i = 0; at < ends[COUNT - 1]; at += gridDim.x / 2) {
      while (at >= ends[i]) i++;
      int tile = at - (i > 0 ? ends[i - 1] : 0);
      int down = (rows[i] + 2 * HEIGHT - 1) / (2 * HEIGHT), across = (columns[i] + SPAN - 1) / SPAN;
      int y = across <= down ? tile / across : tile % down;
      int x = across <= down ? tile % across : tile / down;
      visit(Place{i, tile, (2 * y + (int)blockIdx.x % 2) * HEIGHT, x * SPAN});
    }
  }

  INLINE void fetch(Ring &ring) const {
    each_tile([&](Place at) {
#pragma unroll 1
      for (int k = 0; k < DEPTH; k += BOX) {
        ring.fetch(a[at.which], b[at.which], k, at.top, [&](int i) { return at.left + i * BOX; });
      }
    });
    ring.finish_fetching();
  }

  // Floats will do, unless the squares come near the ends of their range.
  static INLINE double sum_of_squares(const float (&sums)[128]) {
    float parts[4] = {};
    UNROLL for (int i = 0; i < 128; i++) parts[i % 4] += sums[i] * sums[i];
    float quick = parts[0] + parts[1] + (parts[2] + parts[3]);
    double total = quick;
    if (!(quick > 0x1p-80F && quick < 0x1p120F)) {
      total = 0;
      UNROLL for (float sum : sums) total += (double)sum * sum;
    }
    return across_warp<32>(total, Join_add());
  }

  // Calls visit(sums, line, room) on a thread's two rows of a tile. `line` is their place in the
  // result from `column` on, which has room for so many. A row has two sums in every four.
  template <typename Visit>
  INLINE void each_row(float (&sums)[128], Place at, int column, Visit visit) const {
    UNROLL for (int half = 0; half < 2; half++) {
      int row = at.top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      int width = columns[at.which], room = row < rows[at.which] ? width - at.left - column : 0;
      visit(sums + 2 * half, (char *)(out[at.which] + (int64_t)row * width + at.left + column),
            room);
    }
  }

  static INLINE void add_row(float *sums, const char *line, int room) {
    UNROLL for (int x = 0; x < SPAN; x += 8) {
      Stored<float32, 2> old = {};
      if (x < room) old.load(line, x);
      sums[x / 2] += old[0], sums[x / 2 + 1] += old[1];
    }
  }

  // Neighbours swap pairs of columns, so that each thread has four side by side.
  static INLINE void store_row(const float *sums, char *line, int room) {
    const bool is_odd = threadIdx.x % 2;
    UNROLL for (int x = 0; x < SPAN; x += 16) {
      const float *low = sums + x / 2, *high = low + 4;
      float four[4];
      UNROLL for (int i = 0; i < 2; i++) {
        float got = __shfl_xor_sync(~0U, is_odd ? low[i] : high[i], 1);
        four[i] = is_odd ? got : low[i], four[2 + i] = is_odd ? high[i] : got;
      }
      Stored<float32, 4>::of(four).store(line, x, x < room);
    }
  }

  INLINE void store(float (&sums)[128], Place at) const {
    const int lane = threadIdx.x % 32;
    if (adds[at.which]) each_row(sums, at, lane % 4 * 2, add_row);
    each_row(sums, at, lane % 2 * 8 + lane % 4 / 2 * 4, store_row);
    if (double *to = squares[at.which]) {
      double total = sum_of_squares(sums);
      if (lane == 0) to[(2 * at.tile + blockIdx.x % 2) * WARPS + threadIdx.x / 32] = total;
    }
  }

  // A warp has one box of `a`, and a thread 8 columns of every fourth row. That is slower than the
  // multipliers, so the tiles of a row take turns at the slices, and each has its own bands.
  INLINE void fold(Ring &ring, Place at, int box) const {
    const int chunk = threadIdx.x % 8, first = threadIdx.x % 32 / 8, mine = at.left / SPAN;
    const int sharers = min((columns[at.which] + SPAN - 1) / SPAN, bands[at.which]);
    float sums[N] = {};
#pragma unroll 1
    for (int slice = 0, due = mine < sharers ? mine : -1; slice < Ring::COUNT;
         slice++, ring.next()) {
      ring.filled(ring.stage).await(ring.round);
      if (slice != due) {
        ring.give_back();
        continue;
      }
      Stored<T, N> packs[BOX / 4];
      UNROLL for (int i = 0; i < BOX / 4; i++) {
        int k = first + 4 * i;
        uint32_t from = ring.box_at(box) + k * 2 * BOX + (chunk ^ k % 8) * 16;
        packs[i].words = *(const typename Stored<T, N>::Words *)__cvta_shared_to_generic(from);
      }
      PTX("fence.proxy.async.shared::cta;");  // or TMA could overtake those loads
      ring.give_back();
      float part[N];
      EACH_LANE part[lane] = packs[0][lane];
      UNROLL for (int i = 1; i < BOX / 4; i++) EACH_LANE part[lane] += packs[i][lane];
      EACH_LANE sums[lane] += part[lane];
      due += sharers;
    }
    if (mine >= sharers) return;
    EACH_LANE sums[lane] += __shfl_xor_sync(~0U, sums[lane], 8);
    EACH_LANE sums[lane] += __shfl_xor_sync(~0U, sums[lane], 16);
    const int row = at.top + box * BOX + chunk * N, height = rows[at.which];
    for (int band = mine + first * sharers; band < bands[at.which]; band += 4 * sharers) {
      char *to = (char *)(folds[at.which] + (int64_t)band * height);
      Stored<float32, N>::of(sums).store(to, row, row < height && band == mine);
      Stored<float32, N>{}.store(to, row, row < height && band != mine);
    }
  }

  INLINE void run() const {
    Ring ring(0);
    ring.begin(FOLDERS);
    int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    if (warp < WARPS) {
      each_tile([&](Place at) {
        float sums[128];
        ring.multiply(sums, warp / 4);
        store(sums, at);
      });
    } else if (warp < WARPS + FOLDERS) {
      each_tile([&](Place at) { fold(ring, at, warp - WARPS); });
    } else if (threadIdx.x == blockDim.x - 32) {
      fetch(ring);
    }
  }
};
