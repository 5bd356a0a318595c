// A warp's share of a decoding step: HEADS queries attend to one tile of neighbouring keys after
// another. A tile waits in registers, and `seen` has a bit for each of its keys that counts. Scores
// are in units of log2.
#pragma once

#include "device/either.cuh"

// WIDE elements as they are stored.
template <bool IS_HALF, DType HALF>
struct alignas(16) Piece {
  uint32_t word[IS_HALF ? WIDE / 2 : WIDE];

  INLINE float operator[](int i) const {
    if (!IS_HALF) return __uint_as_float(word[i]);
    float2 pair = decode_pair(HALF, word[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  static INLINE Piece of(const float *x) {
    Piece piece;
    UNROLL for (int i = 0; i < (int)sizeof piece / 4; i++) {
      piece.word[i] = IS_HALF ? encode_pair(HALF, x[2 * i], x[2 * i + 1]) : __float_as_uint(x[i]);
    }
    return piece;
  }

  static INLINE void write_one(char *to, int i, float x) {
    if (IS_HALF) ((uint16_t *)to)[i] = encode_pair(HALF, x, x);
    if (!IS_HALF) ((float *)to)[i] = x;
  }
};

INLINE int lane_number() { return threadIdx.x % WARP; }

// What to subtract from scores whose highest is `top`.
INLINE float shift_for(float top) { return top == -INFINITY ? 0 : top; }

// For any dtype and card. A row group has each key, and a thread WIDE of its features.
template <bool IS_HALF, DType HALF, int ROW, int QUERIES>
struct PlainWarp {
  using Stored = Piece<IS_HALF, HALF>;
  static constexpr int WIDTH = ROW, HEADS = QUERIES, AHEAD = 4, SCORES = AHEAD * HEADS;
  static constexpr int GROUP = WIDTH / WIDE, TILE = WARP / GROUP * AHEAD;

  Stored keys[AHEAD], values[AHEAD];
  float q[HEADS][WIDE], top[HEADS], sum[HEADS] = {}, value[HEADS][WIDE] = {};

  // Each calls `visit(piece, key, which piece of the key)` for those that this thread holds.
  template <typename Visit>
  INLINE void each_key(Visit visit) {
    UNROLL for (int n = 0; n < AHEAD; n++) visit(keys[n], key_of(n), lane_number() % GROUP);
  }

  template <typename Visit>
  INLINE void each_value(Visit visit) {
    UNROLL for (int n = 0; n < AHEAD; n++) visit(values[n], key_of(n), lane_number() % GROUP);
  }

  static INLINE int key_of(int score) {
    return score % AHEAD * (WARP / GROUP) + lane_number() / GROUP;
  }

  INLINE void start(const Stored (*queries)[WIDTH / WIDE]) {
    UNROLL for (int head = 0; head < HEADS; head++) {
      Stored piece = queries[head][lane_number() % GROUP];
      UNROLL for (int i = 0; i < WIDE; i++) q[head][i] = piece[i];
      top[head] = -INFINITY;
    }
  }

  INLINE void score(float (&scores)[SCORES]) const {
    UNROLL for (int s = 0; s < SCORES; s++) {
      scores[s] = 0;
      UNROLL for (int i = 0; i < WIDE; i++) scores[s] += q[s / AHEAD][i] * keys[s % AHEAD][i];
      UNROLL for (int gap = 1; gap < GROUP; gap *= 2) {
        scores[s] += __shfl_xor_sync(~0U, scores[s], gap);
      }
    }
  }

  INLINE void mix(const float (&scores)[SCORES]) {
    UNROLL for (int head = 0; head < HEADS; head++) {
      float best = top[head];
      UNROLL for (int n = 0; n < AHEAD; n++) best = fmaxf(best, scores[head * AHEAD + n]);
      UNROLL for (int gap = GROUP; gap < WARP; gap *= 2) {
        best = fmaxf(best, __shfl_xor_sync(~0U, best, gap));
      }
      float shrink = power_of_two(top[head] - shift_for(best));
      top[head] = best, sum[head] *= shrink;
      UNROLL for (float &each : value[head]) each *= shrink;
      UNROLL for (int n = 0; n < AHEAD; n++) {
        float weight = power_of_two(scores[head * AHEAD + n] - shift_for(best));
        sum[head] += weight;
        UNROLL for (int i = 0; i < WIDE; i++) value[head][i] += weight * values[n][i];
      }
    }
  }

  INLINE void finish(float (&mixtures)[HEADS][2 + WIDTH]) {
    UNROLL for (int head = 0; head < HEADS; head++) {
      UNROLL for (int gap = GROUP; gap < WARP; gap *= 2) {
        sum[head] += __shfl_xor_sync(~0U, sum[head], gap);
        UNROLL for (float &each : value[head]) each += __shfl_xor_sync(~0U, each, gap);
      }
      if (lane_number() == 0) mixtures[head][0] = top[head], mixtures[head][1] = sum[head];
      UNROLL for (int i = 0; i < WIDE; i++) {
        if (lane_number() < GROUP) mixtures[head][2 + lane_number() * WIDE + i] = value[head][i];
      }
    }
  }
};

// On the tensor cores, with a quarter of the instructions. Scores are q kᵀ, with a row for each
// head, and lie just as the right operand of vᵀ pᵀ must. Features are summed in any order that q
// and k share, so each thread loads whole pieces.
template <DType HALF, int ROW, int QUERIES>
struct MatrixWarp {
  using Stored = Piece<true, HALF>;
  static constexpr int WIDTH = ROW, HEADS = QUERIES, TILE = 16, SCORES = 4;
  static_assert(HEADS <= 8, "the columns of a product");

  Stored q[WIDTH / 32], keys[2][WIDTH / 32], values[SCORES][WIDTH / 64];
  float top = -INFINITY, sum = 0;  // of head `line()`
  float value[WIDTH / 16][4] = {};

  static INLINE int line() { return lane_number() / 4; }
  static INLINE int quad() { return lane_number() % 4; }
  static INLINE int key_of(int score) { return score / 2 * 8 + 2 * quad() + score % 2; }

  template <typename Visit>
  INLINE void each_key(Visit visit) {
    UNROLL for (int n = 0; n < 2; n++) {
      UNROLL for (int c = 0; c < WIDTH / 32; c++) visit(keys[n][c], 8 * n + line(), 4 * c + quad());
    }
  }

  template <typename Visit>
  INLINE void each_value(Visit visit) {
    UNROLL for (int n = 0; n < SCORES; n++) {
      UNROLL for (int c = 0; c < WIDTH / 64; c++) visit(values[n][c], key_of(n), 8 * c + line());
    }
  }

  static INLINE void multiply(float (&d)[4], const uint32_t (&a)[4], const uint32_t *b) {
#define STEP_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (HALF == FLOAT16) STEP_MMA("f16");
    if constexpr (HALF == BFLOAT16) STEP_MMA("bf16");
  }

  // The spare rows repeat the last head.
  INLINE void start(const Stored (*queries)[WIDTH / WIDE]) {
    UNROLL for (int c = 0; c < WIDTH / 32; c++) q[c] =
        queries[min(line(), HEADS - 1)][4 * c + quad()];
  }

  // The upper rows of a product take a piece's first half, and the lower rows its second.
  INLINE void score(float (&scores)[SCORES]) const {
    UNROLL for (int n = 0; n < 2; n++) {
      float first[4] = {}, second[4] = {};
      UNROLL for (int c = 0; c < WIDTH / 32; c++) {
        const uint32_t left[] = {q[c].word[0], q[c].word[2], q[c].word[1], q[c].word[3]};
        multiply(first, left, keys[n][c].word), multiply(second, left, keys[n][c].word + 2);
      }
      scores[2 * n] = first[0] + second[2], scores[2 * n + 1] = first[1] + second[3];
    }
  }

  // A thread's sums are for two neighbouring features, and for heads 2 quad() and the next.
  INLINE void mix(const float (&scores)[SCORES]) {
    float best = top, weights[SCORES];
    UNROLL for (float each : scores) best = fmaxf(best, each);
    UNROLL for (int gap = 1; gap < 4; gap *= 2) best = fmaxf(best, __shfl_xor_sync(~0U, best, gap));
    float shrink = power_of_two(top - shift_for(best));
    float shrinks[] = {__shfl_sync(~0U, shrink, 8 * quad()),
                       __shfl_sync(~0U, shrink, 8 * quad() + 4)};
    top = best, sum *= shrink;
    UNROLL for (int n = 0; n < SCORES; n++) sum += weights[n] =
        power_of_two(scores[n] - shift_for(best));
    const uint32_t right[] = {encode_pair(HALF, weights[0], weights[1]),
                              encode_pair(HALF, weights[2], weights[3])};
    UNROLL for (int m = 0; m < WIDTH / 16; m++) {
      uint32_t left[4];
      UNROLL for (int i = 0; i < 4; i++) {
        left[i] = __byte_perm(values[i / 2 * 2][m / 4].word[m % 4],
                              values[i / 2 * 2 + 1][m / 4].word[m % 4], i % 2 ? 0x7632 : 0x5410);
        value[m][i] *= shrinks[i % 2];
      }
      multiply(value[m], left, right);
    }
  }

  INLINE void finish(float (&mixtures)[HEADS][2 + WIDTH]) {
    UNROLL for (int gap = 1; gap < 4; gap *= 2) sum += __shfl_xor_sync(~0U, sum, gap);
    if (quad() == 0 && line() < HEADS) *(float2 *)mixtures[line()] = {top, sum};
    UNROLL for (int i = 0; i < 2; i++) {
      if (2 * quad() + i >= HEADS) continue;
      float2 *to = (float2 *)(mixtures[2 * quad() + i] + 2 + WIDE * line());
      UNROLL for (int m = 0; m < WIDTH / 16; m++)
          to[m / 4 * 32 + m % 4] = {value[m][i], value[m][2 + i]};
    }
  }
};
