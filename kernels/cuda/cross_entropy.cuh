// The parts of cross-entropy that its kernels share. A launch's first inputs are the logits and the
// targets.
#pragma once

#include "cuda/normaliser.cuh"
#include "ops/variants.h"

namespace {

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

// Gives the team its row's largest logit and the log of its sum of exponentials beyond that.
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
  normaliser.join_team();
  if (smoothing > 0) total = team_sum(total);
  real top = normaliser.top, rest = log(normaliser.sum), gap = top - chosen;
  if (smoothing > 0) gap = (1 - smoothing) * gap + smoothing * (top - total / job.width);
  if (row < job.rows && threadIdx.x == 0) losses[row] = target < 0 ? 0 : gap + rest;
  return target < 0 ? Pack<real, 2>() : Pack<real, 2>{{top, rest}};
}

// `x` and `out` begin at the same column, from which `target` counts.
template <typename A, int K, typename real = typename A::real>
INLINE void write_slopes(const Job &job, bool is_counted, int64_t target, Pack<real, 2> stats,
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

// One block. With no losses, it finds only the factor that the reduction gives each.
template <typename real>
__global__ void __launch_bounds__(LARGEST_TEAM)
    total_losses(const __grid_constant__ Job job, const real *losses, real *factor, real *out) {
  Pack<double, 2> sums = {};
  int64_t rows = job.reduction == EACH_LOSS ? 0 : job.rows;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < rows; row += LARGEST_TEAM) {
    if (losses) sums[0] += losses[row];
    int64_t id = job.targets.dtype == INT64
                     ? ((const int64_t *)job.targets.data)[row]
                     : read_integer(job.targets.data, job.targets.dtype, row);
    sums[1] += (double)id != job.ignore;
  }
  sums = team_sum(sums);
  if (threadIdx.x != 0) return;
  double share = job.reduction == MEAN_LOSS ? 1 / fmax(sums[1], 1.0) : 1;
  if (factor) *(Pack<real, 2> *)factor = {{(real)share, 0}};
  if (losses && job.reduction != EACH_LOSS) *out = (real)(sums[0] * share);
}

}  // namespace
