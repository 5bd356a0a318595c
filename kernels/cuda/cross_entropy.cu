// Cross-entropy from logits, with a team for each row and no tensor of probabilities.
#include "cuda/normaliser.cuh"
#include "ops/variants.h"

namespace {

// Small teams keep several rows in flight on each processor, at different stages.
enum { HELD = 4, TEAM = 256 };

struct Job {
  RowFinder logits;
  Span targets;
  int64_t rows, width;
  double ignore, smoothing;
  int reduction;
  Alarm alarm;

  explicit Job(const Launch *launch)
      : logits(launch->in[0]),
        targets(span_of(launch->in[1])),
        rows(array_count(launch->in[1])),
        width(size_back(launch->in[0], 1)),
        ignore(launch->attr[LOSS_IGNORE]),
        smoothing(launch->attr[LOSS_SMOOTHING]),
        reduction((int)launch->attr[LOSS_REDUCTION]),
        alarm(alarm_of(launch)) {}

  // The row's class from 0, or -1 if it is left out.
  INLINE int64_t target(int64_t row) const {
    if (row >= rows) return -1;
    int64_t id = read_integer(targets.data, targets.dtype, row);
    return (double)id != ignore && alarm.admits(id, width) ? id - 1 : -1;
  }
};

template <typename A>
__global__ void __launch_bounds__(TEAM, 4)
    score_rows(const __grid_constant__ Job job, typename A::real *losses, void *stats) {
  using real = typename A::real;
  EACH_ROW(row, job.rows) {
    int64_t target = job.target(row);
    Line<A, A::AHEAD> x = {A::typed(job.logits[row])};
    Sweeps<A, A::AHEAD> sweep(target < 0 ? 0 : job.width);
    Normaliser<real> normaliser;
    real total = 0, smoothing = (real)job.smoothing;
    sweep(
        [&](int64_t, typename A::Values v) {
          normaliser.add(v);
          if (smoothing > 0) {
            UNROLL for (real each : v.value) total += each;
          }
        },
        x);
    normaliser.join_team();
    if (smoothing > 0) total = team_sum(total);
    if (row >= job.rows || threadIdx.x != 0) continue;
    real top = 0, rest = 0, gap = 0;
    if (target >= 0) {
      top = normaliser.top;
      rest = log(normaliser.sum);
      gap = top - read_as<real>(x.row.data, x.row.dtype, target);
      if (smoothing > 0) gap = (1 - smoothing) * gap + smoothing * (top - total / job.width);
    }
    losses[row] = gap + rest;
    ((Pack<real, 2> *)stats)[row] = {{top, rest}};
  }
}

// One block.
template <typename real>
__global__ void __launch_bounds__(LARGEST_TEAM)
    total_losses(const __grid_constant__ Job job, const real *losses, real *stats, real *out) {
  Pack<double, 2> sums = {};
  for (int64_t row = threadIdx.x; job.reduction != EACH_LOSS && row < job.rows; row += blockDim.x) {
    sums[0] += losses[row];
    sums[1] += job.target(row) >= 0;
  }
  sums = team_sum(sums);
  if (threadIdx.x != 0) return;
  double factor = job.reduction == MEAN_LOSS ? 1 / fmax(sums[1], 1.0) : 1;
  stats[2 * job.rows] = (real)factor;
  stats[2 * job.rows + 1] = 0;
  if (job.reduction != EACH_LOSS) *out = (real)(sums[0] * factor);
}

// A team does one piece of a row, since no piece depends on another.
template <typename A>
__global__ void __launch_bounds__(TEAM, 4)
    differentiate(const __grid_constant__ Job job, Divider pieces, const typename A::real *stats,
                  const typename A::real *upstream, Span out) {
  using real = typename A::real;
  EACH_ROW(item, job.rows * pieces.by) {
    int64_t row = item, length = blockDim.x * HELD * A::N, first = pieces.split(row) * length;
    if (row >= job.rows) continue;
    Line<A, HELD> x = {A::typed(job.logits[row])};
    x.row.data += first * dtype_size(x.row.dtype);
    Sweeps<A, HELD> sweep(smaller(length, job.width - first));
    sweep.fetch(x);
    int64_t target = job.target(row);
    real g = upstream[job.reduction == EACH_LOSS ? row : 0] * stats[2 * job.rows];
    real top = stats[2 * row], rest = stats[2 * row + 1], smoothing = (real)job.smoothing;
    real spread = smoothing > 0 ? smoothing / job.width : 0;
    sweep(
        [&](int64_t at, typename A::Values v) {
          UNROLL for (real &each : v.value) each = (share_of(each - top - rest) - spread) * g;
          uint64_t place = target - first - at;
          if (place < A::N) {
            UNROLL for (int i = 0; i < A::N; i++) v[i] -= i == place ? (1 - smoothing) * g : 0;
          }
          if (target < 0) v = {};
          store(out.data, x.row.dtype, row * job.width + first + at, v);
        },
        x);
  }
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
    Grid grid = teams_for(job.rows, job.width / access.N, access.AHEAD, TEAM);
    TRY(start(launch, score_rows<decltype(access)>, grid, job, losses, stats));
    return start(launch, total_losses<real>, {1, LARGEST_TEAM}, job, losses, stats, out);
  });
}

Error cross_entropy_backward(const Launch *launch) {
  Job job(launch);
  return with_typed_access(launch, rows_fit(launch->in[0]), [&](auto access) {
    using real = typename decltype(access)::real;
    int64_t packs = job.width / access.N, pieces = ceil_div(packs, TEAM / 2 * HELD);
    Grid grid = teams_for(job.rows * pieces, packs, HELD, TEAM / 2);
    return start(launch, differentiate<decltype(access)>, grid, job, Divider(pieces),
                 (const real *)launch->in[2]->data, (const real *)launch->in[3]->data,
                 span_of(launch->out));
  });
}

}  // namespace

extern const Kernel cross_entropy_kernels[] = {{"cross_entropy", cross_entropy, loss_workspace},
                                               {"cross_entropy_backward", cross_entropy_backward},
                                               {}};
