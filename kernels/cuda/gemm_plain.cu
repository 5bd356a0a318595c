// A matrix product in which each thread keeps 8 x 8 of the result in registers.
#include "cuda/gemm.cuh"

namespace {

// A thread's rows are two runs of four, half a square apart, and so are its columns.
enum { RUN = 4, HALF_SIDE = GEMM_SIDE / 2, PITCH = GEMM_SIDE + RUN };

template <typename real>
struct alignas(16) Run {
  real value[RUN];
};

template <typename real>
__device__ __noinline__ real convert(const void *data, DType dtype, int64_t at) {
  return read_as<real>(data, dtype, at);
}

template <typename real>
__device__ __noinline__ void convert_back(Span out, int64_t at, real x) {
  write_as(out.data, out.dtype, at, x);
}

// Carries slices of one operand, DEPTH deep, through registers into shared memory as [k][line].
template <typename real, int DEPTH, bool IS_K_ACROSS>
struct Carrier {
  static constexpr int ACROSS = (IS_K_ACROSS ? DEPTH : GEMM_SIDE) / RUN, DOWN = BLOCK / ACROSS;
  static constexpr int RUNS = DEPTH * GEMM_SIDE / RUN / BLOCK;
  const char *data;
  int lines;  // that lie inside the matrix
  Run<real> held[RUNS];

  static INLINE int x() { return threadIdx.x % ACROSS * RUN; }
  static INLINE int y() { return threadIdx.x / ACROSS; }

  INLINE Carrier(const Factor &f, DType dtype, int64_t offset, int lines)
      : lines(min(lines, +GEMM_SIDE)) {
    data = f.data + (offset + y() * f.stride + x()) * dtype_size(dtype);
  }

  // `depth` is what remains of the summed dimension.
  INLINE void fetch(const Factor &f, DType dtype, int size, bool is_aligned, int depth) {
    int width = IS_K_ACROSS ? depth : lines, height = IS_K_ACROSS ? lines : depth;
    bool is_whole = dtype == DTYPE<real> && lines == GEMM_SIDE && depth >= DEPTH;
    UNROLL for (int r = 0; r < RUNS; r++) {
      int64_t at = r * DOWN * f.stride;
      if (is_whole && is_aligned) {
        held[r] = *(const Run<real> *)((const real *)data + at);
      } else if (dtype == DTYPE<real>) {
        UNROLL for (int i = 0; i < RUN; i++) {
          bool is_inside = y() + r * DOWN < height && x() + i < width;
          held[r].value[i] = is_inside ? ((const real *)data)[at + i] : 0;
        }
      }
    }
    if (dtype != DTYPE<real>) {
      UNROLL for (int i = 0; i < RUNS * RUN; i++) {
        bool is_inside = y() + i / RUN * DOWN < height && x() + i % RUN < width;
        int64_t at = i / RUN * DOWN * f.stride + i % RUN;
        held[i / RUN].value[i % RUN] = is_inside ? convert<real>(data, dtype, at) : 0;
      }
    }
    data += (IS_K_ACROSS ? DEPTH : DEPTH * f.stride) * size;
  }

  INLINE void put(real (&slice)[DEPTH][PITCH]) const {
    UNROLL for (int r = 0; r < RUNS; r++) {
      if (IS_K_ACROSS) {
        UNROLL for (int i = 0; i < RUN; i++) slice[x() + i][y() + r * DOWN] = held[r].value[i];
      } else {
        *(Run<real> *)&slice[y() + r * DOWN][x()] = held[r];
      }
    }
  }
};

// With `CONVERTS`, the operands may be of another dtype than `real`.
template <typename real, bool CONVERTS, bool A_ACROSS, bool B_ACROSS>
__global__ void __launch_bounds__(BLOCK, sizeof(real) == 4 && !CONVERTS ? 2 : 1)
    multiply_squares(const __grid_constant__ Gemm gemm, bool a_is_aligned, bool b_is_aligned) {
  constexpr int DEPTH = sizeof(real) == 4 ? 16 : 8;
  __shared__ __align__(16) real left[2][DEPTH][PITCH], right[2][DEPTH][PITCH];
  DType dtype = CONVERTS ? gemm.dtype : DTYPE<real>;
  Square square = gemm.find_square();
  if (square.rows <= 0) return;
  Carrier<real, DEPTH, A_ACROSS> a(gemm.a, dtype, square.a, square.rows);
  Carrier<real, DEPTH, B_ACROSS> b(gemm.b, dtype, square.b, square.columns);
  // A warp covers 4 x 8 runs, so that it reads few different ones.
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, size = dtype_size(dtype);
  int y = (warp / 2 * 4 + lane / 16 * 2 + lane % 2) * RUN, x = (warp % 2 * 8 + lane / 2 % 8) * RUN;
  real sums[2 * RUN][2 * RUN] = {};
  a.fetch(gemm.a, dtype, size, a_is_aligned, square.depth);
  b.fetch(gemm.b, dtype, size, b_is_aligned, square.depth);
  for (int depth = square.depth, stage = 0; depth > 0; depth -= DEPTH, stage ^= 1) {
    a.put(left[stage]);
    b.put(right[stage]);
    __syncthreads();
    a.fetch(gemm.a, dtype, size, a_is_aligned, depth - DEPTH);
    b.fetch(gemm.b, dtype, size, b_is_aligned, depth - DEPTH);
#pragma unroll(CONVERTS ? 1 : DEPTH)
    for (int k = 0; k < DEPTH; k++) {
      Run<real> p[2], q[2];
      UNROLL for (int i = 0; i < 2; i++) {
        p[i] = *(const Run<real> *)&left[stage][k][y + i * HALF_SIDE];
        q[i] = *(const Run<real> *)&right[stage][k][x + i * HALF_SIDE];
      }
      UNROLL for (int i = 0; i < 2 * RUN; i++) {
        UNROLL for (int j = 0; j < 2 * RUN; j++) {
          sums[i][j] += p[i / RUN].value[i % RUN] * q[j / RUN].value[j % RUN];
        }
      }
    }
  }
  square = gemm.find_square();
  UNROLL for (int j = 0; j < 2 * RUN; j++) {
    int n = x + j / RUN * HALF_SIDE + j % RUN;
    if (n >= square.columns) continue;
    real bias = gemm.bias.data ? convert<real>(gemm.bias.data, dtype, square.column + n) : 0;
    UNROLL for (int i = 0; i < 2 * RUN; i++) {
      int m = y + i / RUN * HALF_SIDE + i % RUN;
      if (m >= square.rows) continue;
      real value = sums[i][j] * (real)gemm.scale + bias;
      int64_t at = square.out + m * gemm.b.size + n;
      if (gemm.accumulates) value += ((real *)gemm.out.data)[at];
      if (CONVERTS) {
        convert_back(gemm.out, at, value);
      } else {
        ((real *)gemm.out.data)[at] = value;
      }
    }
  }
}

template <typename real, bool CONVERTS>
Error start_as(const Launch *launch, const Gemm &gemm) {
  return with_layouts(gemm, [&](auto a, auto b) {
    return start(launch, multiply_squares<real, CONVERTS, decltype(a)::value, decltype(b)::value>,
                 {gemm.blocks()}, gemm, gemm.a.is_aligned(gemm.dtype),
                 gemm.b.is_aligned(gemm.dtype));
  });
}

}  // namespace

Error plain_gemm(const Launch *launch, const Gemm &gemm) {
  if (gemm.dtype == FLOAT32) return start_as<float, false>(launch, gemm);
  if (gemm.dtype == FLOAT64) return start_as<double, false>(launch, gemm);
  if (launch->compute == FLOAT32) return start_as<float, true>(launch, gemm);
  return start_as<int64_t, true>(launch, gemm);
}
