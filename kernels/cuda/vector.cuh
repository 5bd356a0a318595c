// A vector by a matrix whose rows run along the summed dimension, where a fused kernel's arithmetic
// makes the vector. NVRTC reads this file, and nvcc never does.
//
// A block is one team, and a thread has the same 8 columns of the vector and of a band of the
// matrix's rows. So every block makes the vector for itself, and it never leaves registers.
#pragma once

#include "cuda/fused.cuh"

template <Type T, int TEAM, int HEIGHT, int ROWS, int WIDTH, int64_t STRIDE>
struct Band {
  Stored<T, 8> rows[HEIGHT];
  Stored<T, 1> bias;
  int turn = 0;

  // `biases` may be null.
  INLINE void fetch(const char *matrix, const char *biases, int64_t top) {
    UNROLL for (int r = 0; r < HEIGHT; r++) {
      bool is_inside = threadIdx.x * 8 < WIDTH && (ROWS % HEIGHT == 0 || top + r < ROWS);
      if (is_inside) rows[r].load(matrix, (top + r) * STRIDE + threadIdx.x * 8);
    }
    if (biases && has_result(top)) bias.load(biases, top + threadIdx.x);
  }

  static INLINE bool has_result(int64_t top) {
    return threadIdx.x < HEIGHT && top + threadIdx.x < ROWS;
  }

  INLINE Pack<HEIGHT> multiply(const Pack<8> &x) const {
    Pack<HEIGHT> sums = {};
    UNROLL for (int r = 0; r < HEIGHT; r++) {
      UNROLL for (int i = 0; i < 8; i++) sums[r] += rows[r][i] * x[i];
    }
    return sums;
  }

  // Gives thread r the team's total for row r.
  INLINE float add_up(const Pack<HEIGHT> &sums) {
    __shared__ float of_warp[2][TEAM / 32][HEIGHT];
    auto &mine = of_warp[turn ^= 1];
    float sum = across_lanes(sums), total = 0;
    constexpr int SHARERS = 32 / HEIGHT;
    if (threadIdx.x % SHARERS == 0) mine[threadIdx.x / 32][threadIdx.x % 32 / SHARERS] = sum;
    __syncthreads();
    UNROLL for (auto &part : mine) total += part[threadIdx.x % HEIGHT];
    return total;
  }
};
