// An epilogue of the GEMM template that turns logits into odds; see compile/passes/odds.lua.
#pragma once

#include "device/gemm.cuh"

template <typename Template>
struct Odds;

template <int ROWS, int WIDTH, int DEPTH>
struct Odds<Gemm<bfloat16, ROWS, WIDTH, 1, DEPTH, 0, false>> {
  using Template = Gemm<bfloat16, ROWS, WIDTH, 1, DEPTH, 0, false>;
  using Pack = Stored<bfloat16, 8>;
  // GROUP threads share a row of a tile, and the consumers take ROWS_AT_ONCE of them.
  static constexpr int N = 8, GROUP = 8, PACKS = Template::SPAN / N / GROUP;
  static constexpr int ROWS_AT_ONCE = Template::CONSUMERS / GROUP;
  static constexpr uint32_t NO_CHANCE = 0xff80;  // -inf
  // Odds can add up to this in each thread, and leave float32 room for what multiplies them.
  static constexpr float LONGEST = 0x1p40F;

  char *odds, *sums;
  const char *references, *targets;
  char *raised, *needs_repair;

  // Integers of one sign are in the order of the floats that have their bits, or in the opposite.
  static INLINE void raise(float *to, float x) {
    if (!(x > *(volatile float *)to)) return;
    if (__float_as_int(x) >= 0) atomicMax((int *)to, __float_as_int(x));
    if (__float_as_int(x) < 0) atomicMin((uint32_t *)to, __float_as_uint(x));
  }

  // `down` is the row's place in the tile.
  INLINE void take_row(const Template &gemm, int down, int row, int left, float reference) const {
    const int thread = threadIdx.x % GROUP;
    auto is_inside = [&](int p) {
      return WIDTH % Template::SPAN == 0 || left + (p * GROUP + thread) * N < WIDTH;
    };
    Pack logits[PACKS];
    EACH_PACK {
      logits[p] = gemm.read_chunk(down, p * GROUP + thread);
      if (!is_inside(p))
        UNROLL for (uint32_t &word : logits[p].words.at) word = NO_CHANCE * 0x10001;
    }
    float parts[PACKS];
    char *to = odds + 2 * ((int64_t)row * WIDTH + left + thread * N);
    EACH_PACK {
      float lanes[N];
      EACH_LANE lanes[lane] = Ops<float, 20>::exponential(logits[p][lane] - reference);
      parts[p] = lanes[0];
      EACH_LANE if (lane > 0) parts[p] += lanes[lane];
      Pack::of(lanes).store(to, p * GROUP * N, row < ROWS && is_inside(p));
    }
    float sum = parts[0];
    EACH_PACK if (p > 0) sum += parts[p];
    if (!(sum <= LONGEST) && row < ROWS) {
      float top = -INFINITY;
      EACH top = fmaxf(top, logits[p][lane]);
      raise((float *)raised + row, top);
      ((int *)needs_repair)[row / (2 * Template::HEIGHT)] = 1;
      ((int *)needs_repair)[Template::DOWN] = 1;
    }
    sum = across_warp<GROUP>(sum, Join_add());
    int64_t at = (int64_t)row * Template::ACROSS + left / Template::SPAN;
    store_one<float32>(sums, at, sum, row < ROWS && thread == 0);
  }

  // A group's threads each look up two of its rows, while the tile is being made.
  INLINE void take(const Template &gemm, int turn, int band, int left) const {
    const int first = (threadIdx.x - Template::MULTIPLIERS) / GROUP, top = band * Template::HEIGHT;
    auto down_at = [&](int i) { return first + (i * GROUP + threadIdx.x % GROUP) * ROWS_AT_ONCE; };
    float reference[2];
    int64_t target[2];
    UNROLL for (int i = 0; i < 2; i++) {
      int row = min(top + (int)down_at(i), ROWS - 1);
      reference[i] = ((const float *)references)[row];
      target[i] = ((const int64_t *)targets)[row];
    }
    gemm.tile_made().await(turn);
    UNROLL for (int i = 0; i < 2; i++) {
      uint32_t column = (int)target[i] - left;
      if (down_at(i) < Template::HEIGHT && column < Template::SPAN) {
        uint32_t at = gemm.chunk_at(down_at(i), column / N) + column % N * 2;
        *(unsigned short *)__cvta_shared_to_generic(at) = NO_CHANCE;
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int i = 0, down = first; down < Template::HEIGHT; i++, down += ROWS_AT_ONCE) {
      float mine = __shfl_sync(~0U, i < GROUP ? reference[0] : reference[1], i % GROUP, GROUP);
      take_row(gemm, down, top + down, left, mine);
    }
    gemm.give_back();
  }

  INLINE void make(const TensorMap &a, const TensorMap &b, const char *bias, bool has_bias,
                   bool is_repair) const {
    Template gemm;
    if (is_repair) gemm.is_wanted = (const int *)needs_repair;
    gemm.run(a, b, bias, has_bias,
             [&](int turn, int band, int left) { take(gemm, turn, band, left); });
  }
};
