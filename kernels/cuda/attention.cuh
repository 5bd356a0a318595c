// What attention's three kernels share. Each walks over squares of 64 queries by 64 keys, and
// keeps a square's scores in registers. A head of up to D features is padded to D with zeros.
//   q [B, H, T, D]    k and v [B, G, S, D]
#pragma once

#include "cuda/maths.cuh"
#include "cuda/mma.cuh"
#include "ops/attention.h"
#include "ops/random.h"

enum { SQUARE = 64 };

struct Heads {
  char *data;
  int64_t batch, head, row;  // strides in bytes

  INLINE char *at(int b, int h, int i) const { return data + b * batch + h * head + i * row; }
};

static inline Heads heads_of(const Array *a) {
  return {a->data, 2 * a->stride[0], 2 * a->stride[1], 2 * a->stride[2]};
}

// Deals out the blocks, one for each tile of each head. Heads go in sections whose data fits in
// cache, and in a section the tiles with the most work go first.
struct Schedule {
  int heads, tiles, section;

  Schedule(int64_t heads, int64_t tiles, int64_t bytes_a_head) : heads(heads), tiles(tiles) {
    section = ceil_div(heads, ceil_div(heads, larger((24 << 20) / bytes_a_head, 1)));
  }

  int64_t blocks() const { return (int64_t)heads * tiles; }

  INLINE void find(int &head, int &rank) const {
    int first = blockIdx.x / (section * tiles) * section, place = blockIdx.x - first * tiles;
    int size = min(section, heads - first);
    head = first + place % size;
    rank = place / size;
  }
};

struct Attention {
  Heads q, k, v;
  int B, H, G, T, S, width;
  int reach;  // query i sees the keys up to i + reach
  float scale;
  const void *key;
  uint64_t draw;
  uint32_t threshold;
  float gain;

  explicit Attention(const Launch *launch) {
    const Array *const *in = launch->in;
    const double *attr = launch->attr;
    q = heads_of(in[ATTENTION_Q]), k = heads_of(in[ATTENTION_K]), v = heads_of(in[ATTENTION_V]);
    B = in[ATTENTION_Q]->shape[0], H = in[ATTENTION_Q]->shape[1], T = in[ATTENTION_Q]->shape[2];
    G = in[ATTENTION_K]->shape[1], S = in[ATTENTION_K]->shape[2];
    width = in[ATTENTION_Q]->shape[3];
    reach = attr[ATTENTION_CAUSAL] != 0 ? S - T : S;
    scale = (float)attr[ATTENTION_SCALE];
    key = in[ATTENTION_KEY] ? in[ATTENTION_KEY]->data : nullptr;
    draw = (uint64_t)attr[ATTENTION_DRAW];
    threshold = attention_threshold(attr[ATTENTION_DROPOUT]);
    gain = attr[ATTENTION_DROPOUT] < 1 ? 1 / (1 - attr[ATTENTION_DROPOUT]) : 0;
  }

  INLINE int last_key(int query) const { return min(S - 1, query + reach); }

  // Starts to fill two tiles with the keys and the values from `first` on.
  template <int D, int THREADS>
  INLINE void fill_keys(Tile keys, Tile values, int b, int g, int first) const {
    fill<SQUARE, D, THREADS>(keys, k.at(b, g, first), k.row, S - first, width);
    fill<SQUARE, D, THREADS>(values, v.at(b, g, first), v.row, S - first, width);
  }
};

// Calls visit(n, i, whether dropout keeps it) on this thread's share of a square, whose rows are
// queries, or with `BY_KEY`, keys. See `attention_tile` for the layout of the random bits.
template <bool BY_KEY, typename Visit>
INLINE void each_kept(const Attention &job, Draw draw, int head, int query, int key, Visit visit) {
  int mine = threadIdx.x % GROUP / WARP * 16;
  uint64_t first = attention_tile(head, job.T, job.S, query + !BY_KEY * mine, key + BY_KEY * mine);
  uint64_t step = BY_KEY ? attention_tile(0, job.T, job.S, 16, 0) : WARP;
  UNROLL for (int tile = 0; tile < SQUARE / 16; tile++) {
    Bits128 bits = philox(draw, first + tile * step + threadIdx.x % WARP);
    UNROLL for (int w = 0; w < 4; w++) {
      uint32_t word = bits.word[w];
      if (BY_KEY) PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      int n = 2 * tile + (BY_KEY ? w % 2 : w / 2), i = 2 * (BY_KEY ? w / 2 : w % 2);
      visit(n, i, (word & 0xffff) >= job.threshold);
      visit(n, i + 1, word >> 16 >= job.threshold);
    }
  }
}

// The four threads that share a row.
INLINE float row_sum(float x) {
  x += exchange(x, 1);
  return x + exchange(x, 2);
}

template <DType HALF_, int D_, bool DROPS_>
struct Form {
  static constexpr DType HALF = HALF_;
  static constexpr int D = D_, TILE_BYTES = SQUARE * D_ * 2;
  static constexpr bool DROPS = DROPS_;
};

// Calls `run` with the form of kernel that the launch needs.
template <typename Run>
Error with_form(const Launch *launch, Run run) {
  const Array *q = launch->in[ATTENTION_Q];
  int64_t width = q->shape[3];
  if (!dtype_is_half(q->dtype) || width % 8 != 0 || width > 128 ||
      launch->in[ATTENTION_V]->shape[3] != width || gpu_of(launch->device).capability < 80) {
    return fail("the kernel needs sm_80, half precision, and one head size of 8, 16, ... or 128");
  }
  bool drops = launch->attr[ATTENTION_DROPOUT] > 0;
  return with_half(q->dtype, [&](auto half) {
    constexpr DType HALF = decltype(half)::value;
    if (width <= 64) return drops ? run(Form<HALF, 64, true>()) : run(Form<HALF, 64, false>());
    return drops ? run(Form<HALF, 128, true>()) : run(Form<HALF, 128, false>());
  });
}

size_t attention_backward_workspace(const Launch *launch);
Error attention_backward(const Launch *launch);
