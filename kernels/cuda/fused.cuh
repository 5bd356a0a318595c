// What the kernels that `compile` writes are made of. NVRTC reads this file, and nvcc never does.
// A kernel's threads form teams of TEAM; a thread has N neighbouring elements of its team's row.
#pragma once

typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned uint32_t;
typedef float real;

#define INLINE __device__ __forceinline__
#define ANYWHERE static INLINE
#define SCALAR static INLINE
#define WHOLE [[maybe_unused]] static INLINE
#define UNROLL _Pragma("unroll")
#define EACH UNROLL for (int i = 0; i < N; i++)

#ifdef FEW_BITS  // the inputs are half precision, so an error of a few parts in a million is lost

INLINE float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634F));
  return x;
}

INLINE float inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#else

INLINE float exponential(float x) { return expf(x); }
INLINE float inverse(float x) { return __fdividef(1, x); }

#endif

#include "core/philox.h"
#include "cuda/early.cuh"
#include "ops/elementwise.h"
#include "ops/scalar.h"

#define FUNCTION(name, inputs, rule, on_floats, on_integers) \
  INLINE float op_##name(float a, float b = 0, float c = 0) { return (float)(on_floats); }
ELEMENTWISE_OPS(FUNCTION)

enum Type { float32, bfloat16, float16, boolean };

template <int N>
struct Pack {
  float value[N];

  INLINE float &operator[](int i) { return value[i]; }
  INLINE float operator[](int i) const { return value[i]; }
};

// Two half-precision numbers in a word, the first in the low bits.
template <Type T>
INLINE uint32_t encode_pair(float first, float second) {
  uint32_t word;
  if (T == float16) {
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(first), "f"(second));
    return word;
  }
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
#else
  auto round = [](float x, uint32_t bits) {
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(first, __float_as_uint(first)) | round(second, __float_as_uint(second)) << 16;
#endif
}

// N elements as they are stored. N is 1, 4 or 8.
template <Type T, int N>
struct Stored {
  static constexpr int SIZE = T == float32 ? 4 : T == boolean ? 1 : 2, BYTES = N * SIZE;
  struct alignas(BYTES < 4 ? 4 : BYTES < 16 ? BYTES : 16) Words {
    uint32_t at[(BYTES + 3) / 4];
  } words;

  INLINE Stored() : words{} {}

  INLINE Stored(const Pack<N> &x) : words{} {
    EACH {
      if (T == float32) words.at[i * SIZE / 4] = __float_as_uint(x[i]);
      if (T == boolean) words.at[i / 4] |= (x[i] != 0 ? 1U : 0U) << i % 4 * 8;
      if (SIZE == 2 && i % 2 == 0) words.at[i * SIZE / 4] = encode_pair<T>(x[i], x[(i + 1) % N]);
    }
  }

  INLINE void load(const char *data, int64_t at) {
    if constexpr (BYTES == 1) words.at[0] = ((const unsigned char *)data)[at];
    if constexpr (BYTES == 2) words.at[0] = ((const unsigned short *)data)[at];
    if constexpr (BYTES > 2) words = *(const Words *)(data + at * SIZE);
  }

  INLINE void store(char *data, int64_t at) const {
    if constexpr (BYTES == 1) ((unsigned char *)data)[at] = words.at[0];
    if constexpr (BYTES == 2) ((unsigned short *)data)[at] = words.at[0];
    if constexpr (BYTES > 2) *(Words *)(data + at * SIZE) = words;
  }

  // One element stands for a whole pack of them.
  INLINE float operator[](int i) const {
    i %= N;
    uint32_t word = words.at[i * SIZE / 4];
    if (T == float32) return __uint_as_float(word);
    if (T == boolean) return word >> i % 4 * 8 & 0xff ? 1 : 0;
    if (T == bfloat16) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)(word >> i % 2 * 16)));
    return wide;
  }
};

// Adds up each of M values across a warp, and gives lane l the sum of value l / (32 / M). Lanes
// swap halves of what they have left, which takes far fewer shuffles than M separate sums.
template <int M>
INLINE float across_lanes(Pack<M> x) {
  UNROLL for (int left = M / 2; left > 0; left /= 2) {
    bool is_upper = threadIdx.x & 32 / M * left;
    UNROLL for (int i = 0; i < left; i++) {
      float kept = is_upper ? x[i + left] : x[i], given = is_upper ? x[i] : x[i + left];
      x[i] = kept + __shfl_xor_sync(~0U, given, 32 / M * left);
    }
  }
  UNROLL for (int distance = 16 / M; distance > 0; distance /= 2) {
    x[0] += __shfl_xor_sync(~0U, x[0], distance);
  }
  return x[0];
}

// Gives every thread of a team the sums of the team's values. A team of several warps has its own
// barrier, and takes turns between two buffers so that one wait is enough.
template <int TEAM, int TEAMS>
struct Team {
  int turn = 0;

  template <int M>
  INLINE void sum(Pack<M> &x) {
    UNROLL for (int distance = 1; distance < TEAM && distance < 32; distance *= 2) {
      UNROLL for (float &each : x.value) each += __shfl_xor_sync(~0U, each, distance);
    }
    if constexpr (TEAM > 32) {
      __shared__ Pack<M> of_warp[2][TEAMS][TEAM / 32];
      Pack<M>(&mine)[TEAM / 32] = of_warp[turn ^= 1][threadIdx.y];
      if (threadIdx.x % 32 == 0) mine[threadIdx.x / 32] = x;
      asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "n"(TEAM) : "memory");
      x = {};
      UNROLL for (const Pack<M> &part : mine) {
        UNROLL for (int m = 0; m < M; m++) x[m] += part[m];
      }
    }
  }

  // Makes x of mean 0, if `centres`, and variance 1, and gives its mean and 1 / deviation.
  template <int N>
  INLINE Pack<2> normalise(Pack<N> &x, bool is_inside, int width, bool centres, float eps) {
    Pack<1> guess = {};
    if (centres) {
      EACH guess[0] += is_inside ? x[i] : 0;
      sum(guess);
      guess[0] *= 1.0F / width;
    }
    // The second sum takes out the first one's rounding, which matters far from zero.
    Pack<2> sums = {};
    EACH {
      x[i] = is_inside ? x[i] - guess[0] : 0;
      sums[0] += centres ? x[i] : 0;
      sums[1] += x[i] * x[i];
    }
    sum(sums);
    float rest = centres ? sums[0] * (1.0F / width) : 0;
    float variance = sums[1] * (1.0F / width) - rest * rest;
    float scale = rsqrtf((variance < 0 ? 0 : variance) + eps);
    EACH x[i] = (x[i] - rest) * scale;
    return {{guess[0] + rest, scale}};
  }

  // Turns the gradient of the normalised values `unit` into that of the values before.
  template <int N>
  INLINE void differentiate(Pack<N> &g, const Pack<N> &unit, bool is_inside, int width,
                            bool centres, float scale) {
    Pack<2> sums = {};
    EACH {
      sums[0] += is_inside && centres ? g[i] : 0;
      sums[1] += is_inside ? g[i] * unit[i] : 0;
    }
    sum(sums);
    float level = centres ? sums[0] * (1.0F / width) : 0, along = sums[1] * (1.0F / width);
    EACH g[i] = (g[i] - level - unit[i] * along) * scale;
  }

  // Adds up a pack from each of the block's teams, and writes the first `count` sums.
  template <int N>
  INLINE void write_sums(const Pack<N> &x, float *to, int count) {
    __shared__ float shared[N][TEAM * TEAMS];
    int thread = threadIdx.y * TEAM + threadIdx.x;
    __syncthreads();
    EACH shared[i][thread] = x[i];
    __syncthreads();
    for (int c = thread; c < TEAM * N && c < count; c += TEAM * TEAMS) {
      float total = 0;
      for (int team = 0; team < TEAMS; team++) total += shared[c % N][team * TEAM + c / N];
      to[c] = total;
    }
  }

  // Rotary positions, for a team that is a row. Each pair is half a row apart.
  template <int N>
  INLINE void turn_pairs(Pack<N> &x, const Stored<float32, N> &cosines,
                         const Stored<float32, N> &sines, bool is_inverse) {
    float sign = (threadIdx.x < TEAM / 2) == is_inverse ? 1 : -1;
    EACH x[i] = x[i] * cosines[i] + __shfl_xor_sync(~0U, x[i], TEAM / 2) * sign * sines[i];
  }
};

// Dropout of the elements from `place` on; see ops/random.h.
template <int N>
INLINE void drop(Pack<N> &x, Draw draw, int64_t place, uint32_t threshold, float gain) {
  UNROLL for (int first = 0; first < N; first += 4) {
    Bits128 bits = philox(draw, (place + first) / 4);
    UNROLL for (int w = 0; w < 4; w++) {
      if (N > 1 || w == place % 4) x[(first + w) % N] *= bits.word[w] >= threshold ? gain : 0;
    }
  }
}
