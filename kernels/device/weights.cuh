// Decoders of quantised weights, in registers. Both nvcc and NVRTC read this.
#pragma once

#include "device/either.cuh"
#include "ops/weight_types.h"

enum { RUN = 32 };

// Neighbouring values of a row. Each half's bytes stand for scale · (byte - ZERO) - minimum.
struct Run {
  uint32_t bytes[RUN / 4];
  float scale[2], minimum[2];
};

template <int TYPE>
struct Format;

#define BLOCK_FORMAT(name, values, bytes, group, low, high, has_minimum, ...)                      \
  template <>                                                                                      \
  struct Format<TYPE_##name> {                                                                     \
    static constexpr int VALUES = values, BYTES = bytes, ALIGNMENT = (bytes | 16) & -(bytes | 16); \
    static constexpr int GROUP_VALUES = group;                                                     \
    static constexpr int ZERO = high > 63 ? 128 : -(low), CENTRE = low ? ZERO : (high + 1) / 2;    \
  };
#define FLOAT_FORMAT(name, dtype, bytes)                            \
  template <>                                                       \
  struct Format<TYPE_##name> {                                      \
    static constexpr int VALUES = 1, BYTES = bytes, ALIGNMENT = 16; \
  };
BLOCK_TYPES(BLOCK_FORMAT)
FLOAT_TYPES(FLOAT_FORMAT)

template <int TYPE>
struct Typed : Format<TYPE> {
  static constexpr int ID = TYPE;
};

// Calls `run` with a type as a constant. TYPES has a bit for each that it may be.
template <unsigned TYPES, int TYPE = 0, typename Call>
INLINE void with_type(int type, Call run) {
  if constexpr (TYPES >> TYPE == 1) {
    run(Typed<TYPE>());
  } else {
    if constexpr (TYPES >> TYPE & 1) {
      if (type == TYPE) return run(Typed<TYPE>());
    }
    with_type<TYPES, TYPE + 1>(type, run);
  }
}

// Reads words from an address that is a multiple of ALIGNMENT, each without its lowest `skip` bits,
// which are under 8. What comes in at the top is not defined.
template <int ALIGNMENT, int COUNT>
INLINE void read_words(const char *at, uint32_t (&words)[COUNT], int skip = 0) {
  if constexpr (ALIGNMENT == 16) {
    UNROLL for (int i = 0; i < COUNT; i += 4) {
      uint4 four = ((const uint4 *)at)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
    UNROLL for (uint32_t &word : words) word >>= skip;
  } else {
    uint32_t odd = ALIGNMENT == 2 ? (uint64_t)at & 2 : 0, whole[COUNT + 1];
    UNROLL for (int i = 0; i <= COUNT; i++) {
      whole[i] = i < COUNT || odd ? ((const uint32_t *)(at - odd))[i] : 0;
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
      words[i] = __funnelshift_r(whole[i], whole[i + 1], 8 * odd + skip);
    }
  }
}

INLINE float read_half(const char *at) { return decode_pair(FLOAT16, *(const uint16_t *)at).x; }

// Adds BITS bits of each of 32 bytes, from bit `from`, at bit TO of the run's.
template <int ALIGNMENT, int BITS, int TO>
INLINE void add_bits(Run &run, const char *at, int from) {
  uint32_t words[8];
  read_words<ALIGNMENT>(at, words, from);
  UNROLL for (int i = 0; i < 8; i++) {
    run.bytes[i] += (words[i] & 0x01010101U * ((1 << BITS) - 1)) * (1 << TO);
  }
}

// A block of 32: its scale, perhaps a negated minimum, perhaps the fifth bits, and the other four.
template <int ALIGNMENT, bool HAS_MINIMUM, bool HAS_FIFTH>
INLINE Run short_block(const char *block) {
  float scale = read_half(block), minimum = HAS_MINIMUM ? -read_half(block + 2) : 0;
  Run run = {{}, {scale, scale}, {minimum, minimum}};
  uint32_t words[HAS_FIFTH + 4];
  read_words<ALIGNMENT>(block + (HAS_MINIMUM ? 4 : 2), words);
  UNROLL for (int i = 0; i < 8; i++) {
    run.bytes[i] = words[HAS_FIFTH + i % 4] >> i / 4 * 4 & 0x0f0f0f0f;
    if (HAS_FIFTH) run.bytes[i] |= (words[0] >> 4 * i & 15) * 0x02040810 & 0x10101010;
  }
  return run;
}

// A block of 256 that starts with two float16, and eight scales and minimums of 6 bits.
template <bool HAS_FIFTH>
INLINE Run long_block(const char *block, int n) {
  uint4 head = *(const uint4 *)block;
  uint32_t first = __byte_perm(head.y, head.z, 0x400 + n % 4 * 0x101);  // in bytes 0 and 2
  uint32_t last = head.w >> n % 4 * 8;
  uint32_t both =
      n < 4 ? first & 0x3f003f : (first >> 2 & 0x300030) | ((last & 0xff) * 0x1001 & 0xf000f);
  float2 units = decode_pair(FLOAT16, head.x);
  float scale = units.x * (float)(both & 0xffff), minimum = units.y * (float)(both >> 16);
  Run run = {{}, {scale, scale}, {minimum, minimum}};
  add_bits<16, 4, 0>(run, block + (HAS_FIFTH ? 48 : 16) + n / 2 * 32, n % 2 * 4);
  if (HAS_FIFTH) add_bits<16, 1, 4>(run, block + 16, n);
  return run;
}

// Run n of a block.
template <int TYPE>
INLINE Run decode_run(const char *block, int n) {
  if constexpr (TYPE == TYPE_q4_0) return short_block<2, false, false>(block);
  if constexpr (TYPE == TYPE_q4_1) return short_block<4, true, false>(block);
  if constexpr (TYPE == TYPE_q5_0) return short_block<2, false, true>(block);
  if constexpr (TYPE == TYPE_q5_1) return short_block<4, true, true>(block);
  if constexpr (TYPE == TYPE_q4_k) return long_block<false>(block, n);
  if constexpr (TYPE == TYPE_q5_k) return long_block<true>(block, n);
  Run run = {};
  if constexpr (TYPE == TYPE_q8_0) {
    run.scale[0] = run.scale[1] = read_half(block);
    read_words<2>(block + 2, run.bytes);
    UNROLL for (uint32_t &word : run.bytes) word ^= 0x80808080;
  }
  if constexpr (TYPE == TYPE_q6_k) {
    char2 scales = ((const char2 *)(block + 192))[n];
    float unit = read_half(block + 208);
    run.scale[0] = unit * (float)scales.x, run.scale[1] = unit * (float)scales.y;
    add_bits<2, 4, 0>(run, block + n / 4 * 64 + n % 2 * 32, n % 4 / 2 * 4);
    add_bits<2, 2, 4>(run, block + 128 + n / 4 * 32, n % 4 * 2);
  }
  return run;
}

// The run that starts at a column of a row.
template <int TYPE>
INLINE Run run_at(const char *row, uint32_t column) {
  using F = Format<TYPE>;
  return decode_run<TYPE>(row + column / F::VALUES * F::BYTES, column % F::VALUES / RUN);
}

// Value i, exactly as the CPU has it: the product is exact, so only the subtraction rounds.
template <int TYPE>
INLINE float value_of(const Run &run, int i) {
  float shifted = __uint_as_float(__byte_perm(0x4b000000, run.bytes[i / 4], 0x3004 + i % 4));
  return run.scale[i / 16] * (shifted - (0x1p23F + Format<TYPE>::ZERO)) - run.minimum[i / 16];
}

// Eight floats of a type, from an aligned address.
template <int TYPE>
INLINE void read_floats(const char *at, float *values) {
  uint32_t words[2 * Format<TYPE>::BYTES];
  read_words<16>(at, words);
  UNROLL for (int i = 0; i < 8; i++) {
    if constexpr (TYPE == TYPE_f32) {
      values[i] = __uint_as_float(words[i]);
    } else {
      float2 pair = decode_pair(TYPE == TYPE_f16 ? FLOAT16 : BFLOAT16, words[i / 2]);
      values[i] = i % 2 ? pair.y : pair.x;
    }
  }
}

template <DType HALF>
INLINE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  if (HALF == FLOAT16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if (HALF == BFLOAT16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// RISE is the number whose last place is 1, so that a byte can be its low bits: 7 of them in
// bfloat16.
template <DType HALF>
struct Halving {
  static constexpr int RISE = HALF == FLOAT16 ? 1024 : 128;
  static constexpr uint32_t RISE_BITS = HALF == FLOAT16 ? 0x6400 : 0x4300;
  static constexpr uint32_t ONES = HALF == FLOAT16 ? 0x3c003c00 : 0x3f803f80;
};

// Pair i of a run's bytes, each plus RISE.
template <DType HALF>
INLINE uint32_t raised(const Run &run, int i) {
  return __byte_perm(Halving<HALF>::RISE_BITS, run.bytes[i / 2], i % 2 ? 0x1716 : 0x1514);
}

// A run's values, two at a time. Bytes count from the middle of their range, so that the terms that
// are rounded are small.
template <int TYPE, DType HALF>
INLINE void pairs_of(const Run &run, uint32_t (&pairs)[RUN / 2]) {
  using F = Format<TYPE>;
  constexpr uint32_t LESS = (0x8000 + Halving<HALF>::RISE_BITS + F::CENTRE) * 0x10001;
  UNROLL for (int i = 0; i < RUN / 2; i++) {
    if constexpr (F::ZERO >= Halving<HALF>::RISE) {
      pairs[i] = encode_pair(HALF, value_of<TYPE>(run, 2 * i), value_of<TYPE>(run, 2 * i + 1));
    } else {
      float scale = run.scale[i / 8], middle = F::ZERO ? 0 : scale * F::CENTRE - run.minimum[i / 8];
      uint32_t whole = pair_fma<HALF>(raised<HALF>(run, i), Halving<HALF>::ONES, LESS);
      pairs[i] =
          pair_fma<HALF>(whole, encode_pair(HALF, scale, scale), encode_pair(HALF, middle, middle));
    }
  }
}
