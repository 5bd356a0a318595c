// Loads and stores of N neighbouring elements whose dtype is known only at run time. One element
// may be of any dtype. Several move in 16-byte accesses, and need `packs_fit`.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

template <typename real>
constexpr DType DTYPE = std::is_same_v<real, float>    ? FLOAT32
                        : std::is_same_v<real, double> ? FLOAT64
                                                       : INT64;

ANYWHERE bool packs_fit(const void *data, DType dtype) {
  return (dtype == FLOAT32 || dtype_is_half(dtype) || dtype == BOOL) && (uintptr_t)data % 16 == 0;
}

static inline bool packs_fit(const Array *a) { return !a || packs_fit(a->data, a->dtype); }

template <typename real>
INLINE real read_as(const void *data, DType dtype, int64_t i) {
  if (dtype == DTYPE<real>) return ((const real *)data)[i];
  if constexpr (DTYPE<real> == FLOAT32) return read_float(data, dtype, i);
  if constexpr (DTYPE<real> == FLOAT64) return read_double(data, dtype, i);
  return dtype_is_float(dtype) ? double_to_integer(read_double(data, dtype, i))
                               : read_integer(data, dtype, i);
}

template <typename real>
INLINE void write_as(void *data, DType dtype, int64_t i, real x) {
  if (dtype == DTYPE<real>) {
    ((real *)data)[i] = x;
  } else if constexpr (DTYPE<real> == FLOAT32) {
    write_float(data, dtype, i, x);
  } else if (DTYPE<real> == FLOAT64 || dtype_is_float(dtype)) {
    write_double(data, dtype, i, (double)x);
  } else {
    write_integer(data, dtype, i, (int64_t)x);
  }
}

template <typename real, int N>
struct Pack {
  real value[N];

  INLINE real &operator[](int i) { return value[i]; }
  INLINE const real &operator[](int i) const { return value[i]; }

  static INLINE Pack of(real x) {
    Pack pack;
    UNROLL for (int i = 0; i < N; i++) pack[i] = x;
    return pack;
  }
};

template <int WORDS>
struct alignas(WORDS < 4 ? 4 * WORDS : 16) Words {
  uint32_t word[WORDS];
};

// A pack as it is stored. Fetching several before decoding any keeps their loads in flight
// together.
template <typename real, int N>
struct Fetched {
  uint32_t word[N];

  template <int WORDS>
  INLINE void read(const char *from) {
    __builtin_assume(__isGlobal(from));
    Words<WORDS> words = *(const Words<WORDS> *)from;
    UNROLL for (int i = 0; i < WORDS; i++) word[i] = words.word[i];
  }

  INLINE void fetch(const void *data, DType dtype, int64_t at) {
    if (dtype == FLOAT32) {
      read<N>((const char *)data + 4 * at);
    } else if (dtype == BOOL) {
      read<N / 4>((const char *)data + at);
    } else {
      read<N / 2>((const char *)data + 2 * at);
    }
  }

  // Keeps the compiler from saving the decoded values too, at a cost in registers.
  INLINE void keep_encoded(DType dtype) {
    UNROLL for (int i = 0; i < N / 2; i++) {
      if (dtype != FLOAT32) asm volatile("" : "+r"(word[i]));
    }
  }

  template <DType HALF>
  INLINE void widen(Pack<real, N> &pack) const {
    UNROLL for (int i = 0; i < N; i += 2) {
      float2 pair = decode_pair(HALF, word[i / 2]);
      pack[i] = pair.x;
      pack[i + 1] = pair.y;
    }
  }

  INLINE Pack<real, N> decode(DType dtype) const {
    Pack<real, N> pack;
    if (dtype == BFLOAT16) {
      widen<BFLOAT16>(pack);
    } else if (dtype == FLOAT32) {
      UNROLL for (int i = 0; i < N; i++) pack[i] = __uint_as_float(word[i]);
    } else if (dtype == FLOAT16) {
      widen<FLOAT16>(pack);
    } else {
      UNROLL for (int i = 0; i < N; i++) pack[i] = word[i / 4] >> i % 4 * 8 & 0xff ? 1 : 0;
    }
    return pack;
  }
};

template <typename real>
struct Fetched<real, 1> {
  real value;

  INLINE void fetch(const void *data, DType dtype, int64_t at) {
    value = read_as<real>(data, dtype, at);
  }

  INLINE void keep_encoded(DType) {}
  INLINE Pack<real, 1> decode(DType) const { return {value}; }
};

template <typename real, int N>
INLINE Pack<real, N> load(const void *data, DType dtype, int64_t at) {
  Fetched<real, N> fetched;
  fetched.fetch(data, dtype, at);
  return fetched.decode(dtype);
}

template <DType HALF, int N>
INLINE void store_halves(void *data, int64_t at, const Pack<float, N> &pack) {
  Words<N / 2> words;
  UNROLL for (int i = 0; i < N; i += 2) words.word[i / 2] = encode_pair(HALF, pack[i], pack[i + 1]);
  *(Words<N / 2> *)((char *)data + 2 * at) = words;
}

template <typename real, int N>
INLINE void store(void *data, DType dtype, int64_t at, const Pack<real, N> &pack) {
  __builtin_assume(__isGlobal(data));
  if constexpr (N == 1) {
    write_as(data, dtype, at, pack[0]);
  } else if (dtype == BFLOAT16) {
    store_halves<BFLOAT16>(data, at, pack);
  } else if (dtype == FLOAT32) {
    Words<N> words;
    UNROLL for (int i = 0; i < N; i++) words.word[i] = __float_as_uint(pack[i]);
    *(Words<N> *)((char *)data + 4 * at) = words;
  } else if (dtype == FLOAT16) {
    store_halves<FLOAT16>(data, at, pack);
  } else {
    Words<N / 4> words = {};
    UNROLL for (int i = 0; i < N; i++) words.word[i / 4] |= (pack[i] != 0 ? 1U : 0U) << i % 4 * 8;
    *(Words<N / 4> *)((char *)data + at) = words;
  }
}

// The value of the lane whose number differs from this one's in the bits of `distance`.
template <typename T>
INLINE T exchange(T x, int distance) {
  uint32_t words[sizeof x / 4];
  memcpy(words, &x, sizeof x);
  UNROLL for (uint32_t &word : words) word = __shfl_xor_sync(~0U, word, distance);
  memcpy(&x, words, sizeof x);
  return x;
}

// A tensor's memory. `data` is null for an absent one.
struct Span {
  char *data;
  DType dtype;
};

static inline Span span_of(const Array *a) { return a ? Span{a->data, a->dtype} : Span{}; }

// How a kernel reads: in which type, how many elements at once, and if known, from which dtype.
template <typename Real, int WIDTH, DType STORED = NO_DTYPE>
struct Access {
  using real = Real;
  static constexpr int N = WIDTH;
  using Values = Pack<Real, WIDTH>;
  static constexpr bool IS_HALF = STORED == BFLOAT16 || STORED == FLOAT16;
  static constexpr int AHEAD = IS_HALF ? 8 : 4;  // the packs that make 128 bytes

  // Tells the compiler the dtype, which spares registers and branches.
  static INLINE Span typed(Span span) {
    return {span.data, STORED == NO_DTYPE ? span.dtype : STORED};
  }
};

// Calls `run` with the widest access that the launch allows. Its compute type must be a float one.
template <typename Run>
auto with_real_access(const Launch *launch, bool fits, Run run) {
  if (launch->compute == FLOAT64) return run(Access<double, 1>());
  return fits ? run(Access<float, WIDE>()) : run(Access<float, 1>());
}

template <typename Run>
auto with_access(const Launch *launch, bool fits, Run run) {
  return launch->compute == INT64 ? run(Access<int64_t, 1>()) : with_real_access(launch, fits, run);
}

// As `with_real_access`, but a wide access also knows the dtype of the first input.
template <typename Run>
auto with_typed_access(const Launch *launch, bool fits, Run run) {
  DType dtype = launch->in[0]->dtype;
  if (launch->compute == FLOAT64) return run(Access<double, 1, FLOAT64>());
  if (!fits) return run(Access<float, 1>());
  if (dtype == FLOAT32) return run(Access<float, WIDE, FLOAT32>());
  return dtype == FLOAT16 ? run(Access<float, WIDE, FLOAT16>())
                          : run(Access<float, WIDE, BFLOAT16>());
}

// Calls `run` with a half-precision dtype as a constant.
template <typename Run>
Error with_half(DType dtype, Run run) {
  if (dtype == BFLOAT16) return run(std::integral_constant<DType, BFLOAT16>());
  return run(std::integral_constant<DType, FLOAT16>());
}
