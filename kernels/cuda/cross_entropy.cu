// Cross-entropy from logits, with a row group for each row and no tensor of probabilities.
#include "cuda/normaliser.cuh"
#include "ops/variants.h"

namespace {

struct Job {
  RowFinder logits;
  Span targets;
  int64_t rows, width;
  double ignore, smoothing;
  int reduction;
  ErrorFlag flag;

  explicit Job(const Launch *launch)
      : logits(launch->in[0]),
        targets(span_of(launch->in[1])),
        rows(array_count(launch->in[1])),
        width(size_back(launch->in[0], 1)),
        ignore(launch->attr[LOSS_IGNORE]),
        smoothing(launch->attr[LOSS_SMOOTHING]),
        reduction((int)launch->attr[LOSS_REDUCTION]),
        flag(error_flag_of(launch)) {}

  // The row's class from 0, or -1 if it is left out.
  INLINE int64_t target(int64_t row) const {
    if (row >= rows) return -1;
    int64_t id = read_integer(targets.data, targets.dtype, row);
    return (double)id != ignore && flag.admits(id, width) ? id - 1 : -1;
  }
};

// Gives the row group its row's largest logit and the log of its sum of exponentials beyond that.
template <typename A, int K, typename real = typename A::real>
INLINE Pack<real, 2> score(const Job &job, int64_t row, int64_t target, Line<A, K> &x,
                           Sweeps<A, K> &sweep, real *losses) {
  Normaliser<real> normaliser;
  real total = 0, smoothing = (real)job.smoothing;
  real chosen = target < 0 || threadIdx.x != 0 ? 0 : read_as<real>(x.row.data, x.row.dtype, target);
  sweep(
      [&](int64_t, typename A::Values v) {
        normaliser.add(v);
        if (smoothing > 0) {
          UNROLL for (real each : v.value) total += each;
        }
      },
      x);
  normaliser.join_row_group();
  if (smoothing > 0) total = row_group_sum(total);
  real top = normaliser.top, rest = log(normaliser.sum), gap = top - chosen;
  if (smoothing > 0) gap = (1 - smoothing) * gap + smoothing * (top - total / job.width);
  if (row < job.rows && threadIdx.x == 0) losses[row] = target < 0 ? 0 : gap + rest;
  return target < 0 ? Pack<real, 2>() : Pack<real, 2>{{top, rest}};
}

// `x` and `out` begin at the same column, from which `target` counts.
template <typename A, int K, typename real = typename A::real>
INLINE void write_gradient(const Job &job, bool is_counted, int64_t target, Pack<real, 2> stats,
                           real g, Line<A, K> &x, Sweeps<A, K> &sweep, char *out) {
  real smoothing = (real)job.smoothing, spread = smoothing > 0 ? smoothing / job.width * g : 0;
  sweep(
      [&](int64_t at, typename A::Values v) {
        UNROLL for (real &each : v.value) each = share_of(each - stats[0] - stats[1]) * g - spread;
        uint64_t place = target - at;
        if (place < A::N) {
          UNROLL for (int i = 0; i < A::N; i++) v[i] -= i == place ? (1 - smoothing) * g : 0;
        }
        if (!is_counted) v = {};
        store(out, x.row.dtype, at, v);
      },
      x);
}

// One block.
template <typename real>
__global__ void __launch_bounds__(LARGEST_ROW_GROUP)
    total_losses(const __grid_constant__ Job job, const real *losses, real *factor, real *out) {
  Pack<double, 2> sums = {};
  int64_t rows = job.reduction == EACH_LOSS ? 0 : job.rows;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < rows; row += LARGEST_ROW_GROUP) {
    sums[0] += losses[row];
    int64_t id = job.targets.dtype == INT64
                     ? ((const int64_t *)job.targets.data)[row]
                     : read_integer(job.targets.data, job.targets.dtype, row);
    sums[1] += (double)id != job.ignore;
  }
  sums = row_group_sum(sums);
  if (threadIdx.x != 0) return;
  double share = job.reduction == MEAN_LOSS ? 1 / fmax(sums[1], 1.0) : 1;
  *(Pack<real, 2> *)factor = {{(real)share, 0}};
  if (job.reduction != EACH_LOSS) *out = (real)(sums[0] * share);
}

// Small row groups keep several rows in flight on each processor, at different stages.
enum { HELD = 4, ROW_GROUP = 256 };

template <typename A>
__global__ void __launch_bounds__(ROW_GROUP, 4)
    score_rows(const __grid_constant__ Job job, typename A::real *losses, void *stats) {
  int64_t row = own_row();
  Line<A, A::AHEAD> x = {A::typed(job.logits[row])};
  Sweeps<A, A::AHEAD> sweep(row < job.rows ? job.width : 0);
  sweep.fetch(x);
  auto found = score(job, row, job.target(row), x, sweep, losses);
  if (row < job.rows && threadIdx.x == 0) ((decltype(found) *)stats)[row] = found;
}

// A row group does one piece of a row, since no piece depends on another.
template <typename A>
__global__ void __launch_bounds__(ROW_GROUP, 4)
    differentiate(const __grid_constant__ Job job, Divider pieces, const typename A::real *stats,
                  const typename A::real *upstream, char *out) {
  using real = typename A::real;
  int64_t row = own_row(), length = blockDim.x * HELD * A::N, first = pieces.split(row) * length;
  if (row >= job.rows) return;
  Line<A, HELD> x = {A::typed(job.logits[row])};
  int size = dtype_size(x.row.dtype);
  x.row.data += first * size;
  Sweeps<A, HELD> sweep(smaller(length, job.width - first));
  sweep.fetch(x);
  real g = upstream[job.reduction == EACH_LOSS ? row : 0] * stats[2 * job.rows];
  Pack<real, 2> found = ((const Pack<real, 2> *)stats)[row];
  int64_t target = job.target(row);
  write_gradient(job, target >= 0 && g != 0, target - first, found, g, x, sweep,
                 out + (row * job.width + first) * size);
}

size_t loss_workspace(const Launch *launch) {
  bool is_reduced = launch->attr[LOSS_REDUCTION] != EACH_LOSS;
  return is_reduced * array_count(launch->in[1]) * dtype_size(launch->compute);
}

Error cross_entropy(const Launch *launch) {
  Job job(launch);
  return with_typed_access(launch, rows_fit(launch->in[0]), [&](auto access) {
    using real = typename decltype(access)::real;
    real *out = (real *)launch->out->data, *stats = (real *)launch->out[1].data;
    real *losses = job.reduction == EACH_LOSS ? out : (real *)launch->workspace;
    Grid grid = row_groups_for(job.rows, job.width / access.N, access.AHEAD, ROW_GROUP);
    TRY(start(launch, score_rows<decltype(access)>, grid, job, losses, stats));
    return start(launch, total_losses<real>, {1, LARGEST_ROW_GROUP}, job, losses,
                 stats + 2 * job.rows, out);
  });
}

Error cross_entropy_backward(const Launch *launch) {
  Job job(launch);
  return with_typed_access(launch, rows_fit(launch->in[0]), [&](auto access) {
    using real = typename decltype(access)::real;
    int64_t packs = job.width / access.N, pieces = ceil_div(packs, ROW_GROUP / 2 * HELD);
    Grid grid = row_groups_for(job.rows * pieces, packs, HELD, ROW_GROUP / 2);
    return start(launch, differentiate<decltype(access)>, grid, job, Divider(pieces),
                 (const real *)launch->in[2]->data, (const real *)launch->in[3]->data,
                 launch->out->data);
  });
}

}  // namespace

extern const Kernel cross_entropy_kernels[] = {{"cross_entropy", cross_entropy, loss_workspace},
                                               {"cross_entropy_backward", cross_entropy_backward},
                                               {}};
