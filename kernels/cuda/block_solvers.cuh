// The two methods that neap has its own kernels for. This is a part of factor.cu.
#pragma once

#include <cuComplex.h>

#include "cuda/solver.cuh"

namespace {

enum { WARP = 32 };
constexpr unsigned ALL_LANES = ~0U;

template <typename Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <typename Real>
__device__ double2 widened(Real x) {
  return {x, 0};
}

template <typename Real>
__device__ double2 widened(Complex<Real> x) {
  return {x.re, x.im};
}

template <typename Real>
__device__ void assign(Real &to, double2 x) {
  to = (Real)x.x;
}

template <typename Real>
__device__ void assign(Complex<Real> &to, double2 x) {
  to = {(Real)x.x, (Real)x.y};
}

template <typename Real>
__device__ void operator-=(Complex<Real> &a, Complex<Real> b) {
  a = {a.re - b.re, a.im - b.im};
}

template <typename Real>
__device__ Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <typename Real>
__device__ void operator/=(Complex<Real> &a, Complex<Real> b) {
  assign(a, cuCdiv(widened(a), widened(b)));
}

// One warp finds the pivot of a column, as LAPACK does, and divides the rest by it. It gives the
// pivot's row, or -1 if the column is 0.
template <typename T>
__device__ int eliminate_column(T *column, int k, int rows) {
  double most = -1;
  int best = k;
  for (int i = k + threadIdx.x; i < rows; i += WARP) {
    double2 x = widened(column[i]);
    if (fabs(x.x) + fabs(x.y) > most) most = fabs(x.x) + fabs(x.y), best = i;
  }
  for (int apart = WARP / 2; apart > 0; apart /= 2) {
    double size = __shfl_xor_sync(ALL_LANES, most, apart);
    int row = __shfl_xor_sync(ALL_LANES, best, apart);
    if (size > most || (size == most && row < best)) most = size, best = row;
  }
  if (most == 0) return -1;
  T pivot = column[best], top = column[k];
  __syncwarp();
  for (int i = k + threadIdx.x; i < rows; i += WARP) {
    T x = i == best ? top : column[i];
    x /= pivot;
    column[i] = i == k ? pivot : x;
  }
  return best;
}

struct BlockLu {
  Matrices lu, a;
  int *pivots;
  bool must_be_regular;
  ErrorFlag flag;
  int64_t first;
};

// One block's LU, with a warp for each column in turn. A zero pivot would stop a NaN from
// spreading, and leave a determinant of 0, so a matrix with a NaN gives nothing else.
template <typename T>
__device__ void factor_in(T *columns, const BlockLu &job, int64_t index) {
  __shared__ int chosen;
  int m = (int)job.a.rows, n = (int)job.a.columns, inner = min(m, n), has_nan = false;
  for (int j = threadIdx.y; j < n; j += blockDim.y) {
    for (int i = threadIdx.x; i < m; i += WARP) {
      double2 x = element_at(job.a, index, i, j);
      has_nan |= isnan(x.x) || isnan(x.y);
      assign(columns[j * m + i], x);
    }
  }
  has_nan = __syncthreads_or(has_nan);
  for (int k = 0; k < inner; k++) {
    if (threadIdx.y == 0) {
      int best = has_nan ? k : eliminate_column(columns + k * m, k, m);
      if (threadIdx.x == 0) {
        if (best < 0 && job.must_be_regular) job.flag.raise(SINGULAR, job.first + index, k + 1);
        chosen = max(best, k);
        job.pivots[index * inner + k] = chosen + 1;
      }
    }
    __syncthreads();
    for (int j = threadIdx.y, best = chosen; j < n && !has_nan; j += blockDim.y) {
      if (j == k) continue;
      T *column = columns + j * m, leading = column[best], top = column[k];
      __syncwarp();
      if (threadIdx.x == 0) column[best] = top, column[k] = leading;
      __syncwarp();
      for (int i = k + 1 + threadIdx.x; j > k && i < m; i += WARP)
        column[i] -= columns[k * m + i] * leading;
    }
    __syncthreads();
  }
  for (int j = threadIdx.y; j < n; j += blockDim.y) {
    for (int i = threadIdx.x; i < m; i += WARP)
      set_element(job.lu, index, i, j, has_nan ? double2{NAN, NAN} : widened(columns[j * m + i]));
  }
}

// With no marks, factorises every matrix, in shared memory. Else it does again, in the output,
// those that have either mark.
template <typename T>
__global__ void __launch_bounds__(1024)
    lu_in_blocks(BlockLu job, const int *marks, const int *more_marks) {
  extern __shared__ double2 memory[];
  if (!marks) return factor_in((T *)memory, job, blockIdx.x);
  for (int64_t index = blockIdx.x; index < job.a.count; index += gridDim.x) {
    if (marks[index] || more_marks[index]) factor_in((T *)matrix_at(&job.lu, index), job, index);
  }
}

// One right-hand side of an LDL system, which a warp works on where it lies.
struct LdlSide {
  const Matrices &ld, &x;
  int64_t index, side;
  bool is_hermitian;

  __device__ double2 at(int64_t i) const { return element_at(x, index, i, side); }
  __device__ double2 below(int64_t i, int64_t j) const { return element_at(ld, index, i, j); }
  __device__ double2 above(int64_t i, int64_t j) const {
    return is_hermitian ? cuConj(below(i, j)) : below(i, j);
  }

  // Every lane has read what it needs before one writes.
  __device__ void put(int64_t i, double2 value) const {
    __syncwarp();
    if (threadIdx.x == 0) set_element(x, index, i, side, value);
    __syncwarp();
  }

  __device__ void exchange(int64_t i, int64_t j) const {
    double2 first = at(i), second = at(j);
    put(i, second);
    put(j, first);
  }

  __device__ void eliminate(int64_t k, int64_t from) const {
    for (int64_t i = from + threadIdx.x; i < x.rows; i += WARP)
      set_element(x, index, i, side, cuCsub(at(i), cuCmul(below(i, k), at(k))));
    __syncwarp();
  }

  __device__ void gather(int64_t k, int64_t from) const {
    double2 sum = {0, 0};
    for (int64_t i = from + threadIdx.x; i < x.rows; i += WARP)
      sum = cuCfma(above(i, k), at(i), sum);
    for (int apart = WARP / 2; apart > 0; apart /= 2) {
      sum.x += __shfl_xor_sync(ALL_LANES, sum.x, apart);
      sum.y += __shfl_xor_sync(ALL_LANES, sum.y, apart);
    }
    put(k, cuCsub(at(k), sum));
  }

  // A block's element off the diagonal is its largest, so everything is divided by that first.
  __device__ void divide_by_block(int64_t k) const {
    double2 low = below(k + 1, k), high = above(k + 1, k);
    double2 a = cuCdiv(below(k, k), high), c = cuCdiv(below(k + 1, k + 1), low);
    double2 u = cuCdiv(at(k), high), v = cuCdiv(at(k + 1), low), det = cuCsub(cuCmul(a, c), {1, 0});
    put(k, cuCdiv(cuCsub(cuCmul(c, u), v), det));
    put(k + 1, cuCdiv(cuCsub(cuCmul(a, v), u), det));
  }
};

// Unlike cuSOLVER's sytrs, this takes a batch and Hermitian factors, and needs no workspace.
__global__ void solve_ldl(Matrices x, Matrices ld, Matrices all_pivots, bool is_hermitian,
                          ErrorFlag flag) {
  LdlSide side = {ld, x, blockIdx.x / x.columns, blockIdx.x % x.columns, is_hermitian};
  const int *pivots = (const int *)matrix_at(&all_pivots, side.index);
  int64_t n = x.rows, bad = bad_ldl_pivot(pivots, n);
  if (bad >= 0) return flag.raise(BAD_INDEX, pivots[bad], n);
  for (int64_t k = 0, end; k < n; k = end) {
    end = k + (pivots[k] < 0 ? 2 : 1);
    side.exchange(end - 1, abs(pivots[k]) - 1);
    for (int64_t j = k; j < end; j++) side.eliminate(j, end);
    pivots[k] < 0 ? side.divide_by_block(k) : side.put(k, cuCdiv(side.at(k), side.below(k, k)));
  }
  for (int64_t end = n, k; end > 0; end = k) {
    k = end - (pivots[end - 1] < 0 ? 2 : 1);
    for (int64_t j = k; j < end; j++) side.gather(j, end);
    side.exchange(end - 1, abs(pivots[end - 1]) - 1);
  }
}

}  // namespace
