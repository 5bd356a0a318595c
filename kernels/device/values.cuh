// The values of generated kernels: dtypes, packs of elements in memory, and the elementwise ops.
// The files of this folder are the device library, which NVRTC reads.
#pragma once

typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef unsigned uint32_t;

#define INLINE __device__ __forceinline__
#define ANYWHERE static INLINE
#define UNROLL _Pragma("unroll")

#include "core/philox.h"
#include "device/early.cuh"
#include "device/error_flag.cuh"
#include "ops/elementwise.h"

// A thread has PACKS packs of N neighbouring elements of its row. `packs` says which, and never
// goes past the row's end; `valid` says how many lanes of each count.
#define EACH_LANE UNROLL for (int lane = 0; lane < N; lane++)
#define EACH_PACK UNROLL for (int p = 0; p < PACKS; p++)
#define EACH EACH_PACK EACH_LANE

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

template <typename A, typename B>
constexpr bool IS = false;
template <typename A>
constexpr bool IS<A, A> = true;

enum Type {
  float32,
  float64,
  int64,
  float16,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
  int32,
  int16,
  int8,
  uint8,
  boolean
};

template <Type T>
constexpr bool IS_FLOAT8 = T == float8_e4m3 || T == float8_e5m2;

// Two half-precision numbers in a word, the first in the low bits.
template <Type T>
INLINE uint32_t encode_pair(float first, float second) {
  uint32_t word;
#if __CUDA_ARCH__ >= 800
  if (T == float16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  if (T != float16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
#else
  auto round = [](float x, uint32_t bits) {
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  word = round(first, __float_as_uint(first)) | round(second, __float_as_uint(second)) << 16;
  if (T == float16) {
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(first), "f"(second));
  }
#endif
  return word;
}

INLINE float decode_float16(uint32_t bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)bits));
  return wide;
}

// Two float8 numbers in 16 bits, from sm_89 on. The instruction saturates, where a cast must give
// NaN or an infinity, whose codes follow that of the largest number.
template <Type T>
INLINE uint32_t encode_bytes(float first, float second) {
  unsigned short bits;
  if constexpr (T == float8_e4m3) {
    auto checked = [](float x) { return fabsf(x) > 464 ? NAN : x; };
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
        : "=h"(bits)
        : "f"(checked(first)), "f"(checked(second)));
    return bits;
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
    return bits + (fabsf(first) >= 61440 ? 1 : 0) + (fabsf(second) >= 61440 ? 0x100 : 0);
  }
}

template <Type T>
INLINE float decode_byte(uint32_t bits) {
  if constexpr (T == float8_e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"((unsigned short)bits));
  }
  return decode_float16(T == float8_e4m3 ? bits : bits << 8);
}

// Rounds to a dtype as core/element.h does, and gives the type that holds it.
template <Type T, typename V>
INLINE auto cast(V x) {
  if constexpr (T == float32)
    return (float)x;
  else if constexpr (T == float64)
    return (double)x;
  else if constexpr (T == boolean)
    return x != 0 ? 1.0F : 0.0F;
  else if constexpr (T == bfloat16)
    return __uint_as_float(encode_pair<T>(0, (float)x));
  else if constexpr (T == float16)
    return decode_float16(encode_pair<T>((float)x, 0));
  else if constexpr (IS_FLOAT8<T>)
    return decode_byte<T>(encode_bytes<T>((float)x, 0));
  else {
    int64_t whole = x != x ? 0 : (int64_t)x;  // which saturates
    return T == int32   ? (int64_t)(int)whole
           : T == int16 ? (int64_t)(short)whole
           : T == int8  ? (int64_t)(signed char)whole
           : T == uint8 ? (int64_t)(unsigned char)whole
                        : whole;
  }
}

// A rounded sum, difference or product of two bfloat16 values. As floats they have a zero low half,
// so one instruction on pairs gives the float.
template <int ROW>
INLINE float in_bfloat16(float a, float b) {
#if __CUDA_ARCH__ >= 900
  uint32_t x = __float_as_uint(a), y = __float_as_uint(b);
  if (ROW == ROW_add) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  if (ROW == ROW_sub) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  if (ROW == ROW_mul) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return __uint_as_float(x);
#else
  return cast<bfloat16>(ROW == ROW_mul ? __fmul_rn(a, b) : __fadd_rn(a, ROW == ROW_add ? b : -b));
#endif
}

// N elements as they are stored.
template <Type T, int N>
struct Stored {
  static constexpr bool IS_HALF = T == float16 || T == bfloat16;
  static constexpr int SIZE = T == float64 || T == int64   ? 8
                              : T == float32 || T == int32 ? 4
                              : IS_HALF || T == int16      ? 2
                                                           : 1;
  static constexpr int BYTES = N * SIZE;
  struct alignas(BYTES < 4 ? 4 : BYTES < 16 ? BYTES : 16) Words {
    uint32_t at[(BYTES + 3) / 4];
  } words;

  template <typename V>
  static INLINE Stored of(const V *x) {
    Stored stored = {};
    EACH_LANE {
      uint32_t *word = &stored.words.at[lane * SIZE / 4];
      if constexpr (IS_HALF) {
        if (lane % 2 == 0) *word = encode_pair<T>((float)x[lane], (float)x[(lane + 1) % N]);
      } else if constexpr (IS_FLOAT8<T>) {
        if (lane % 2 == 0)
          *word |= encode_bytes<T>((float)x[lane], (float)x[(lane + 1) % N]) << lane % 4 * 8;
      } else if constexpr (T == float32) {
        *word = __float_as_uint((float)x[lane]);
      } else if constexpr (SIZE == 8) {
        uint64_t bits = T == int64 ? cast<int64>(x[lane]) : __double_as_longlong((double)x[lane]);
        word[0] = (uint32_t)bits, word[1] = (uint32_t)(bits >> 32);
      } else {
        uint32_t bits = T == boolean ? x[lane] != 0 : (uint32_t)cast<int64>(x[lane]);
        *word |= (bits & ~0U >> (32 - 8 * SIZE)) << lane * SIZE % 4 * 8;
      }
    }
    return stored;
  }

  INLINE auto operator[](int lane) const {
    const uint32_t *word = &words.at[lane * SIZE / 4];
    [[maybe_unused]] uint32_t bits = *word >> lane * SIZE % 4 * 8;
    if constexpr (T == float32)
      return __uint_as_float(bits);
    else if constexpr (T == float64)
      return __hiloint2double(word[1], word[0]);
    else if constexpr (T == int64)
      return (int64_t)((uint64_t)word[1] << 32 | word[0]);
    else if constexpr (T == bfloat16)
      return __uint_as_float(lane % 2 ? *word & ~0xffff : *word << 16);
    else if constexpr (T == float16)
      return decode_float16(bits);
    else if constexpr (IS_FLOAT8<T>)
      return decode_byte<T>(bits);
    else if constexpr (T == boolean)
      return bits & 0xff ? 1.0F : 0.0F;
    else
      return cast<T>((int64_t)bits);
  }

  template <typename Index>
  INLINE void load(const char *data, Index at) {
    data += (int64_t)at * SIZE;
    if constexpr (BYTES == 1) words.at[0] = *(const unsigned char *)data;
    if constexpr (BYTES == 2) words.at[0] = *(const unsigned short *)data;
    if constexpr (BYTES > 2) words = *(const Words *)data;
  }

  // It is predicated, as a branch would keep the compiler from mixing the work of several rows.
  template <typename Index>
  INLINE void store(char *data, Index at, bool is_wanted) const {
#define STORE(kind, source, ...)                                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." kind " [%1], " source \
               ";}" ::"r"((int)is_wanted),                                                \
               "l"(data + (int64_t)at * SIZE + 4 * i), __VA_ARGS__)
    UNROLL for (int i = 0; i < (BYTES + 3) / 4; i += 4) {
      const uint32_t *word = words.at + i;
      if constexpr (BYTES == 1) STORE("b8", "%2", "r"(word[0]));
      if constexpr (BYTES == 2) STORE("b16", "%2", "r"(word[0]));
      if constexpr (BYTES == 4) STORE("b32", "%2", "r"(word[0]));
      if constexpr (BYTES == 8) STORE("v2.b32", "{%2, %3}", "r"(word[0]), "r"(word[1]));
      if constexpr (BYTES > 8) {
        STORE("v4.b32", "{%2, %3, %4, %5}", "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
      }
    }
  }
};

template <Type T, typename Index, typename V>
INLINE void store_one(char *data, Index at, V x, bool is_wanted) {
  Stored<T, 1>::of(&x).store(data, at, is_wanted);
}

// Stores the first `count` lanes, which unless IS_RAGGED are all or none.
template <bool IS_RAGGED, Type T, int N, typename Index>
INLINE void store_pack(char *data, Index at, const Stored<T, N> &x, int count) {
  x.store(data, at, count == N);
  if (IS_RAGGED && count < N) {
    EACH_LANE store_one<T>(data, at + lane, x[lane], lane < count);
  }
}

// Asks for the cache line at `data`, which is read soon.
INLINE void prefetch(const char *data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

// Divides numbers under 2^31 by a fixed one, with a multiplication and a shift.
INLINE uint32_t divide(uint32_t n, uint32_t multiplier, uint32_t shift) {
  return (__umulhi(n, multiplier) + n) >> shift;
}

// An id, counted from 0, or -1 if it is bad.
template <typename Index>
INLINE int64_t checked(const ErrorFlag &flag, int64_t id, int64_t limit, bool counts) {
  bool is_good = id >= 1 && id <= limit;
  if (counts && !is_good) flag.raise(BAD_INDEX, id, limit);
  return (Index)(is_good ? id - 1 : -1);
}

INLINE uint32_t random_word(Draw draw, uint64_t place) {
  Bits128 bits = philox(draw, place / 4);
  return place & 2   ? place & 1 ? bits.word[3] : bits.word[2]
           : place & 1 ? bits.word[1]
                     : bits.word[0];
}

// The ops of ops/elementwise.h. With BITS, a result need only have that many right.
template <typename real, int BITS = 0>
struct Ops {
  static INLINE real exponential(real x) {
    if constexpr (BITS == 0) {
      return exp(x);
    } else {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634F));
      return x;
    }
  }

  static INLINE real inverse(real x) {
    if constexpr (BITS > 0)
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    else if constexpr (IS<real, float>)
      x = __fdividef(1, x);
    else
      x = 1 / x;
    return x;
  }

  // Abramowitz and Stegun's 7.1.26, whose error is under 1e-7.
  static INLINE float float_normal_cdf(float x) {
    if (BITS == 0) return 0.5F * (1 + erff(x * 0.70710678F));
    float t = inverse(1 + 0.23164189F * fabsf(x));
    float series =
        0.12741479F + t * (-0.14224837F + t * (0.71070687F + t * (-0.72657601F + t * 0.53070271F)));
    float tail = t * series * exponential(-0.5F * x * x);
    return x < 0 ? tail : 1 - tail;
  }

#define FLOAT_NORMAL_CDF float_normal_cdf
#define SCALAR static INLINE
#define WHOLE static INLINE
#include "ops/scalar.h"

#define FUNCTION(name, inputs, rule, on_floats, on_integers)                         \
  static INLINE real op_##name([[maybe_unused]] real a, [[maybe_unused]] real b = 0, \
                               [[maybe_unused]] real c = 0) {                        \
    if constexpr (IS<real, int64_t>)                                                 \
      return (real)(on_integers);                                                    \
    else if constexpr (IS<real, float> && is_special(ROW_##name))                    \
      return special<ROW_##name>(a, b);                                              \
    else                                                                             \
      return (real)(on_floats);                                                      \
  }

  // Sums and products stay apart, so that a value has the same bits in every kernel that makes it.
  static constexpr bool is_special(int row) {
    bool is_ampere = __CUDA_ARCH__ >= 800;
    return row == ROW_add || row == ROW_sub || row == ROW_mul || row == ROW_square ||
           (is_ampere && (row == ROW_maximum || row == ROW_minimum)) ||
           (BITS > 0 && (row == ROW_div || row == ROW_rsqrt)) ||
           (BITS > 0 && (row == ROW_gelu_tanh || row == ROW_gelu_tanh_backward)) ||
           (is_ampere && BITS == 8 && row == ROW_tanh);
  }

  // The sigmoid of `gelu_logit`, in as few instructions as it takes: they limit a GEMM's epilogue.
  static INLINE float gelu_gate(float x) {
    float power = x * fmaf(x * x, -0.10294323957F, -2.30220819814F);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return inverse(1 + power);
  }

  static INLINE float gelu_slope(float x) {
    float s = gelu_gate(x), bell = fmaf(-s, s, s);
    return bell == 0 ? s : fmaf(bell, x * fmaf(x * x, 0.21406444882F, 1.59576912161F), s);
  }

  template <int ROW>
  static INLINE float special(float a, float b) {
    if constexpr (ROW == ROW_add) a = __fadd_rn(a, b);
    if constexpr (ROW == ROW_sub) a = __fsub_rn(a, b);
    if constexpr (ROW == ROW_mul) a = __fmul_rn(a, b);
    if constexpr (ROW == ROW_square) a = __fmul_rn(a, a);
    if constexpr (ROW == ROW_maximum) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (ROW == ROW_minimum) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (ROW == ROW_div) asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (ROW == ROW_gelu_tanh) a = __fmul_rn(a, gelu_gate(a));
    if constexpr (ROW == ROW_gelu_tanh_backward) a = __fmul_rn(a, gelu_slope(b));
    if constexpr (ROW == ROW_rsqrt) a = rsqrtf(a);
    if constexpr (ROW == ROW_tanh) asm("tanh.approx.f32 %0, %0;" : "+f"(a));
    return a;
  }

  ELEMENTWISE_OPS(FUNCTION)
};
