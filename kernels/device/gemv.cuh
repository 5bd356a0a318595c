// The GEMV template: a few vectors by a matrix whose rows run along the summed dimension. A
// generated prologue makes the vectors.
//
// A block is one row group, and a thread has the same 8 columns of each vector and of a band of the
// matrix's rows. So every block makes the vectors for itself, and they never leave registers.
#pragma once

#include "device/reduce.cuh"

template <Type T, int GROUP, int HEIGHT, int ROWS, int WIDTH, int64_t STRIDE>
struct Band {
  Stored<T, 8> rows[HEIGHT] = {};
  Stored<T, 1> bias = {};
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

  INLINE void multiply(float (&sums)[HEIGHT], const float (&x)[8]) const {
    UNROLL for (int r = 0; r < HEIGHT; r++) {
      sums[r] = 0;
      UNROLL for (int i = 0; i < 8; i++) sums[r] += rows[r][i] * x[i];
    }
  }

  // Gives thread r the block's total for row r. Lanes swap halves of what they have left, which
  // takes far fewer shuffles than separate sums.
  INLINE float add_up(float (&sums)[HEIGHT]) {
    constexpr int SHARERS = 32 / HEIGHT;
    UNROLL for (int left = HEIGHT / 2; left > 0; left /= 2) {
      bool is_upper = threadIdx.x & SHARERS * left;
      UNROLL for (int i = 0; i < left; i++) {
        float kept = is_upper ? sums[i + left] : sums[i],
              given = is_upper ? sums[i] : sums[i + left];
        sums[i] = kept + __shfl_xor_sync(~0U, given, SHARERS * left);
      }
    }
    __shared__ float of_warp[2][GROUP / 32][HEIGHT];
    auto &mine = of_warp[turn ^= 1];
    float sum = across_warp<SHARERS>(sums[0], Join_add()), total = 0;
    if (threadIdx.x % SHARERS == 0) mine[threadIdx.x / 32][threadIdx.x % 32 / SHARERS] = sum;
    __syncthreads();
    UNROLL for (auto &part : mine) total += part[threadIdx.x % HEIGHT];
    return total;
  }
};
