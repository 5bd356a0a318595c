// A warp's arithmetic in the GEMV template; see device/gemv.cuh.
#pragma once

#include "device/weights.cuh"

#if __CUDA_ARCH__ >= 800
#define HAS_MMA true
#else
#define HAS_MMA false
#endif

enum { WARP_COLUMNS = 4 * RUN };

// Each four lanes share the rows `my_line() + 8 r` of 128 columns, and a lane has four packs of 8:
// one run of a quantised row, or every fourth pack of floats.
INLINE int my_line() { return threadIdx.x % WARP / 4; }

// A lane's place in those columns. F is the matrix's format, and `width` the columns that it has
// from there on, or WARP_COLUMNS if all are.
template <typename F>
struct Lane {
  uint32_t first;  // of the warp's columns, in a slice
  int width;

  static INLINE uint32_t within(int pack) {
    return 8 * (F::VALUES > 1 ? threadIdx.x % 4 * 4 + pack : 4 * pack + threadIdx.x % 4);
  }
  INLINE uint32_t column(int pack) const { return first + within(pack); }
  INLINE bool has(int pack) const { return width >= WARP_COLUMNS || within(pack) < width; }
  INLINE Run run(const char *row) const { return has(0) ? run_at<F::ID>(row, column(0)) : Run{}; }

  INLINE void read_values(const char *row, float (&values)[RUN]) const {
    if constexpr (F::VALUES > 1) {
      Run mine = run(row);
      UNROLL for (int i = 0; i < RUN; i++) values[i] = value_of<F::ID>(mine, i);
    } else {
      UNROLL for (int p = 0; p < 4; p++) {
        if (has(p)) read_floats<F::ID>(row + column(p) * F::BYTES, values + 8 * p);
      }
    }
  }

  // Of a row in half precision; zeros unless it `is_wanted`.
  INLINE void read_halves(const char *row, bool is_wanted, uint32_t (&pairs)[RUN / 2]) const {
    UNROLL for (int p = 0; p < 4; p++) {
      uint32_t words[4] = {};
      if (is_wanted && has(p)) read_words<16>(row + column(p) * 2, words);
      UNROLL for (int i = 0; i < 4; i++) pairs[4 * p + i] = words[i];
    }
  }

  template <DType HALF>
  INLINE void read_pairs(const char *row, uint32_t (&pairs)[RUN / 2]) const {
    if constexpr (F::ID == (HALF == FLOAT16 ? TYPE_f16 : TYPE_bf16)) {
      read_halves(row, true, pairs);
    } else if constexpr (F::VALUES > 1) {
      pairs_of<F::ID, HALF>(run(row), pairs);
    } else {
      float values[RUN] = {};
      read_values(row, values);
      UNROLL for (int i = 0; i < RUN; i += 2) pairs[i / 2] =
          encode_pair(HALF, values[i], values[i + 1]);
    }
  }
};

// Rows in shared or global memory.
struct Lines {
  const char *first;
  int64_t apart;

  INLINE const char *operator[](int n) const { return first + n * apart; }
};

// Adds the products of four columns of each lane. `a` and `b` are of two rows, 8 apart.
template <DType HALF>
INLINE void mma(float (&sums)[4], const uint32_t *a, const uint32_t *b, const uint32_t *x) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(b[0]), "r"(a[1]), "r"(b[1]), "r"(x[0]), "r"(x[1]))
  if constexpr (HALF == FLOAT16)
    MMA("f16");
  else
    MMA("bf16");
#undef MMA
}

// The rows of the matrix are mma's 16, and the vectors its 8. Two chains of sums take turns where
// one would leave the tensor core waiting.
template <DType HALF, int ROWS, int LINES>
struct MatrixSums {
  static constexpr int TILES = (LINES + 1) / 2, OCTETS = (ROWS + 7) / 8,
                       CHAINS = TILES * OCTETS > 1 ? 1 : 2;
  float sums[CHAINS][TILES][OCTETS][4] = {};

  template <typename F>
  INLINE void add(Lane<F> lane, Lines rows, Lines vectors, int count) {
    uint32_t x[OCTETS][RUN / 2];
    UNROLL for (int n = 0; n < OCTETS; n++) {
      lane.read_halves(vectors[8 * n + my_line()], 8 * n + my_line() < count, x[n]);
    }
    UNROLL for (int r = 0; r < LINES; r += 2) {
      uint32_t upper[RUN / 2], lower[RUN / 2] = {};
      lane.template read_pairs<HALF>(rows[r], upper);
      if (r + 1 < LINES) lane.template read_pairs<HALF>(rows[r + 1], lower);
      UNROLL for (int i = 0; i < RUN / 2; i += 2) UNROLL for (int n = 0; n < OCTETS; n++) {
        mma<HALF>(sums[i / 2 % CHAINS][r / 2][n], upper + i, lower + i, x[n] + i);
      }
    }
  }

  INLINE void write(float (&to)[ROWS][8 * LINES]) const {
    UNROLL for (int r = 0; r < LINES; r++) UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
      int n = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, at = r % 2 * 2 + i % 2;
      float sum = sums[0][r / 2][i / 2][at];
      if (CHAINS > 1) sum += sums[CHAINS - 1][r / 2][i / 2][at];
      if (n < ROWS) to[n][8 * r + my_line()] = sum;
    }
  }
};

// Each lane sums its own columns, in float32.
template <int X, int ROWS, int LINES>
struct LaneSums {
  float sums[LINES][ROWS] = {};

  template <typename F>
  INLINE void add(Lane<F> lane, Lines rows, Lines vectors, int count) {
    UNROLL for (int r = 0; r < LINES; r++) {
      float values[RUN] = {};
      lane.read_values(rows[r], values);
      UNROLL for (int n = 0; n < ROWS; n++) UNROLL for (int p = 0; p < 4; p++) {
        float x[8] = {};
        if (n < count && lane.has(p))
          read_floats<X>(vectors[n] + lane.column(p) * Format<X>::BYTES, x);
        UNROLL for (int i = 0; i < 8; i++) sums[r][n] += values[8 * p + i] * x[i];
      }
    }
  }

  INLINE void write(float (&to)[ROWS][8 * LINES]) const {
    UNROLL for (int r = 0; r < LINES; r++) UNROLL for (int n = 0; n < ROWS; n++) {
      float sum = sums[r][n] + __shfl_xor_sync(~0U, sums[r][n], 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (threadIdx.x % 4 == 0) to[n][8 * r + my_line()] = sum;
    }
  }
};

// One or two vectors leave mma columns to spare. Column 2 t + n holds vector n only at the run of
// lane t of each four, which is the lane that gets its sums. So the integers are multiplied as they
// are, and each run is scaled once.
template <DType HALF, int X, int ROWS, int LINES>
struct RunSums : LaneSums<X, ROWS, LINES> {
  template <typename F>
  INLINE void add(Lane<F> lane, Lines rows, Lines vectors, int count) {
    constexpr int GROUPS = RUN / F::GROUP_VALUES, EACH_GROUP = RUN / 2 / GROUPS;
    constexpr uint32_t ONES[] = {Halving<HALF>::ONES, Halving<HALF>::ONES};
    uint32_t x[RUN / 2];
    lane.read_halves(vectors[my_line() % 2],
                     my_line() / 2 == threadIdx.x % 4 && my_line() % 2 < count, x);
    float of_x[GROUPS][4] = {};
    UNROLL for (int i = 0; i < RUN / 2; i += 2) mma<HALF>(of_x[i / EACH_GROUP], ONES, ONES, x + i);
    UNROLL for (int r = 0; r < LINES; r += 2) {
      Run runs[] = {lane.run(rows[r]), r + 1 < LINES ? lane.run(rows[r + 1]) : Run{}};
      float dots[GROUPS][4] = {};
      UNROLL for (int i = 0; i < RUN / 2; i += 2) {
        uint32_t upper[] = {raised<HALF>(runs[0], i), raised<HALF>(runs[0], i + 1)};
        uint32_t lower[] = {raised<HALF>(runs[1], i), raised<HALF>(runs[1], i + 1)};
        mma<HALF>(dots[i / EACH_GROUP], upper, lower, x + i);
      }
      UNROLL for (int g = 0; g < GROUPS; g++) UNROLL for (int i = 0; i < 4; i++) {
        if (r + i / 2 >= LINES || i % 2 >= ROWS) continue;
        float &sum = this->sums[r + i / 2][i % 2], total = of_x[g][i % 2];
        sum += runs[i / 2].scale[g] * (dots[g][i] - (Halving<HALF>::RISE + F::ZERO) * total);
        if (!F::ZERO) sum -= runs[i / 2].minimum[g] * total;
      }
    }
  }
};

// The sums for vectors of type X, and a matrix with any of TYPES.
template <int X, unsigned TYPES, int ROWS, int LINES>
INLINE auto sums_for() {
  constexpr DType HALF = X == TYPE_f16 ? FLOAT16 : BFLOAT16;
  constexpr bool ARE_SHORT =
      TYPES >> TYPE_f32 == 0 && (HALF == FLOAT16 || !(TYPES >> TYPE_q8_0 & 1));
  if constexpr (X == TYPE_f32 || !HAS_MMA) {
    return LaneSums<X, ROWS, LINES>();
  } else if constexpr (ARE_SHORT && ROWS <= 2) {
    return RunSums<HALF, X, ROWS, LINES>();
  } else {
    return MatrixSums<HALF, ROWS, LINES>();
  }
}
