// rms_norm and layer_norm, with a row group for each row.
#include "cuda/reduce.cuh"
#include "cuda/row_group.cuh"
#include "ops/variants.h"

namespace {

enum { NORM_ROW_GROUP = 512 };  // at most

template <typename A>
INLINE typename A::Values vector_at(Span vector, int64_t at, float otherwise) {
  if (!vector.data) return A::Values::of(otherwise);
  return load<typename A::real, A::N>(vector.data, vector.dtype, at);
}

struct Forward {
  RowFinder x;
  Span weight, bias, out;
  void *stats;
  int64_t rows, width;
  double eps, share;  // 1 / width
  bool centres;
};

// V is how the weight and the bias are read.
template <typename A, typename V, int K>
__global__ void __maxnreg__(96) normalise(const __grid_constant__ Forward job) {
  using real = typename A::real;
  using Values = typename A::Values;
  int64_t row = own_row();
  Line<A, K> x = {A::typed(job.x[row])};
  Sweeps<A, K> sweep(row < job.rows ? job.width : 0);
  // The mean is `guess + rest`. A row far from zero is measured again, from its rough mean.
  real guess = 0, rest = 0, variance = 0;
#pragma unroll 1
  for (int attempt = 0; attempt < 2; attempt++) {
    Pack<real, 2> sums = {};
    guess = rest;
    sweep(
        [&](int64_t, Values v) {
          UNROLL for (real each : v.value) {
            sums[0] += each - guess;
            sums[1] += (each - guess) * (each - guess);
          }
        },
        x);
    sums = row_group_sum(sums);
    rest = job.centres ? sums[0] * (real)job.share : 0;
    variance = sums[1] * (real)job.share - rest * rest;
    if (!job.centres || !any_row_group(!(rest * rest <= variance) || isinf(variance))) break;
  }
  real scale = rsqrt((variance < 0 ? 0 : variance) + (real)job.eps);
  sweep(
      [&](int64_t at, Values v) {
        Fetched<real, A::N> weight, bias;
        if (job.weight.data) weight.fetch(job.weight.data, V::typed(job.weight).dtype, at);
        if (job.bias.data) bias.fetch(job.bias.data, V::typed(job.bias).dtype, at);
        UNROLL for (real &each : v.value) each = (each - guess - rest) * scale;
        if (job.weight.data) {
          Values w = weight.decode(V::typed(job.weight).dtype);
          UNROLL for (int i = 0; i < A::N; i++) v[i] *= w[i];
        }
        if (job.bias.data) {
          Values b = bias.decode(V::typed(job.bias).dtype);
          UNROLL for (int i = 0; i < A::N; i++) v[i] += b[i];
        }
        store(job.out.data, x.row.dtype, row * job.width + at, v);
      },
      x);
  if (row < job.rows && threadIdx.x == 0) {
    ((Pack<real, 2> *)job.stats)[row] = {{guess + rest, scale}};
  }
}

Error norm(const Launch *launch) {
  const Array *x = launch->in[0], *weight = launch->in[1];
  bool centres = launch->variant == LAYER_NORM;
  const Array *bias = centres ? launch->in[2] : nullptr;
  Rows rows = rows_of(x);
  Forward job = {RowFinder(x),           span_of(weight), span_of(bias), span_of(launch->out),
                 launch->out[1].data,    rows.count,      rows.width,    launch->attr[0],
                 1 / (double)rows.width, centres};
  DType dtype = weight ? weight->dtype : bias ? bias->dtype : x->dtype;
  bool fits = rows_fit(x) && packs_fit(weight) && packs_fit(bias) &&
              (!bias || bias->dtype == dtype) && (dtype == x->dtype || dtype == FLOAT32);
  return with_row_groups<8>(
      launch, x, fits, NORM_ROW_GROUP, [&](auto access, auto held, Grid grid) {
        using A = decltype(access);
        constexpr int K = decltype(held)::value;
        if constexpr (A::N == 1) {
          return start(launch, normalise<A, Access<typename A::real, 1>, K>, grid, job);
        } else {
          return start(
              launch,
              dtype == FLOAT32 ? normalise<A, Access<float, WIDE, FLOAT32>, K> : normalise<A, A, K>,
              grid, job);
        }
      });
}

enum { BACKWARD_REGISTERS = 80 };

struct Backward {
  RowFinder x, upstream;
  Span weight, out;
  const void *stats;
  void *partials;  // [blocks, 2, width], or null if the weight and the bias need no gradient
  int64_t rows, width;
  double share;
  bool centres;
};

// Adds up one pack from each of the block's row groups, into `to`.
template <typename real, int N>
INLINE void join_row_groups(Pack<real, N> pack, real *to, int64_t width) {
  __shared__ real shared[N][NORM_ROW_GROUP];
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
  UNROLL for (int i = 0; i < N; i++) shared[i][thread] = pack[i];
  __syncthreads();
  for (int c = thread; c < width; c += blockDim.x * blockDim.y) {
    real total = 0;
    for (int row_group = 0; row_group < blockDim.y; row_group++)
      total += shared[c % N][row_group * blockDim.x + c / N];
    to[c] = total;
  }
}

// A thread keeps to the same columns in every row, so it also adds up their gradients: in
// registers if it has one pack, and otherwise in its block's partial sums, which start at zero.
template <typename A>
__global__ void __maxnreg__(BACKWARD_REGISTERS)
    differentiate(const __grid_constant__ Backward job) {
  using real = typename A::real;
  using Values = typename A::Values;
  bool is_narrow = job.width <= blockDim.x * A::N;
  real *partials = (real *)job.partials + blockIdx.x * 2 * job.width;
  Values dweight = {}, dbias = {};
  for (int64_t row = own_row(); row - threadIdx.y < job.rows; row += gridDim.x * blockDim.y) {
    Line<A, 1> x = {A::typed(job.x[row])}, upstream = {job.upstream[row]};
    Sweeps<A, 1> sweep(row < job.rows ? job.width : 0);
    Pack<real, 2> stats = ((const Pack<real, 2> *)job.stats)[row < job.rows ? row : 0], sums = {};
    sweep(
        [&](int64_t at, Values v, Values g) {
          Values weight = vector_at<A>(job.weight, at, 1);
          UNROLL for (int i = 0; i < A::N; i++) {
            real unit = (v[i] - stats[0]) * stats[1];
            sums[0] += g[i] * weight[i];
            sums[1] += g[i] * weight[i] * unit;
            dweight[i] += g[i] * unit;
            dbias[i] += g[i];
          }
          if (is_narrow || !job.partials) return;
          UNROLL for (int i = 0; i < A::N; i++) {
            partials[at + i] += dweight[i];
            partials[job.width + at + i] += dbias[i];
          }
          dweight = dbias = {};
        },
        x, upstream);
    sums = row_group_sum(sums);
    real level = job.centres ? sums[0] * (real)job.share : 0, along = sums[1] * (real)job.share;
    sweep(
        [&](int64_t at, Values v, Values g) {
          Values weight = vector_at<A>(job.weight, at, 1);
          UNROLL for (int i = 0; i < A::N; i++) {
            v[i] = (g[i] * weight[i] - level - (v[i] - stats[0]) * stats[1] * along) * stats[1];
          }
          store(job.out.data, x.row.dtype, row * job.width + at, v);
        },
        x, upstream);
  }
  if (!is_narrow || !job.partials) return;
  join_row_groups(dweight, partials, job.width);
  join_row_groups(dbias, partials + job.width, job.width);
}

bool backward_fits(const Launch *launch) {
  return launch->compute == FLOAT32 && rows_fit(launch->in[0]) && rows_fit(launch->in[1]) &&
         packs_fit(launch->in[2]);
}

Grid backward_grid(const Launch *launch) {
  Rows rows = rows_of(launch->in[0]);
  int64_t packs = rows.width / (backward_fits(launch) ? WIDE : 1);
  Grid grid = row_groups_for(rows.count, packs, 1, NORM_ROW_GROUP, BLOCK);
  int64_t resident = (64 << 10) / BACKWARD_REGISTERS / (grid.threads.x * grid.threads.y);
  grid.blocks = smaller(grid.blocks, resident * gpu_of(launch->device).processors);
  return grid;
}

size_t backward_workspace(const Launch *launch) {
  return backward_grid(launch).blocks * array_count(&launch->out[1]) * dtype_size(launch->compute);
}

Error norm_backward(const Launch *launch) {
  Rows rows = rows_of(launch->in[0]);
  Backward job = {RowFinder(launch->in[0]),
                  RowFinder(launch->in[1]),
                  span_of(launch->in[2]),
                  span_of(launch->out),
                  launch->in[3]->data,
                  launch->workspace,
                  rows.count,
                  rows.width,
                  1 / (double)rows.width,
                  launch->variant == LAYER_NORM};
  Grid grid = backward_grid(launch);
  TRY(with_typed_access(launch, backward_fits(launch), [&](auto access) {
    if (job.partials && job.width > grid.threads.x * access.N) {
      TRY(clear_bytes(launch, job.partials, backward_workspace(launch)));
    }
    return start(launch, differentiate<decltype(access)>, grid, job);
  }));
  if (array_count(&launch->out[1]) == 0) return nullptr;
  return sum_rows(launch, job.partials, grid.blocks, 2 * job.width, span_of(&launch->out[1]));
}

}  // namespace

extern const Kernel norm_kernels[] = {
    {"norm", norm}, {"norm_backward", norm_backward, backward_workspace}, {}};
