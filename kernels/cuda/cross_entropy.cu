// Cross-entropy from logits, with a team for each row and no tensor of probabilities.
#include "cuda/cross_entropy.cuh"

namespace {

// Small teams keep several rows in flight on each processor, at different stages.
enum { HELD = 4, TEAM = 256 };

template <typename A>
__global__ void __launch_bounds__(TEAM, 4)
    score_rows(const __grid_constant__ Job job, typename A::real *losses, void *stats) {
  int64_t row = team_row();
  Line<A, A::AHEAD> x = {A::typed(job.logits[row])};
  Sweeps<A, A::AHEAD> sweep(row < job.rows ? job.width : 0);
  sweep.fetch(x);
  auto found = score(job, row, job.target(row), x, sweep, losses);
  if (row < job.rows && threadIdx.x == 0) ((decltype(found) *)stats)[row] = found;
}

// The largest team keeps as much of a row in registers as can be.
template <typename A>
__global__ void __launch_bounds__(LARGEST_TEAM, 1)
    score_and_differentiate(const __grid_constant__ Job job, typename A::real *losses,
                            const typename A::real *factor, const typename A::real *upstream,
                            char *out) {
  int64_t row = team_row();
  Line<A, A::AHEAD> x = {A::typed(job.logits[row])};
  Sweeps<A, A::AHEAD> sweep(row < job.rows ? job.width : 0);
  sweep.fetch(x);
  int64_t target = job.target(row);
  auto g = upstream[job.reduction == EACH_LOSS && row < job.rows ? row : 0] * *factor;
  auto stats = score(job, row, target, x, sweep, losses);
  __syncwarp();  // the target's logit has been read, and may be overwritten
  write_slopes(job, target >= 0, target, stats, g, x, sweep,
               out + row * job.width * dtype_size(x.row.dtype));
}

// A team does one piece of a row, since no piece depends on another.
template <typename A>
__global__ void __launch_bounds__(TEAM, 4)
    differentiate(const __grid_constant__ Job job, Divider pieces, const typename A::real *stats,
                  const typename A::real *upstream, char *out) {
  using real = typename A::real;
  int64_t row = team_row(), length = blockDim.x * HELD * A::N, first = pieces.split(row) * length;
  if (row >= job.rows) return;
  Line<A, HELD> x = {A::typed(job.logits[row])};
  int size = dtype_size(x.row.dtype);
  x.row.data += first * size;
  Sweeps<A, HELD> sweep(smaller(length, job.width - first));
  sweep.fetch(x);
  real g = upstream[job.reduction == EACH_LOSS ? row : 0] * stats[2 * job.rows];
  Pack<real, 2> found = ((const Pack<real, 2> *)stats)[row];
  int64_t target = job.target(row);
  write_slopes(job, target >= 0, target - first, found, g, x, sweep,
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
    Grid grid = teams_for(job.rows, job.width / access.N, access.AHEAD, TEAM);
    TRY(start(launch, score_rows<decltype(access)>, grid, job, losses, stats));
    return start(launch, total_losses<real>, {1, LARGEST_TEAM}, job, losses, stats + 2 * job.rows,
                 out);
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
                 launch->out->data);
  });
}

// The factor and a 0, then the losses.
size_t both_workspace(const Launch *launch) { return 16 + loss_workspace(launch); }

Error cross_entropy_both(const Launch *launch) {
  Job job(launch);
  return with_typed_access(launch, rows_fit(launch->in[0]), [&](auto access) {
    using real = typename decltype(access)::real;
    real *out = (real *)launch->out->data, *factor = (real *)launch->workspace;
    real *losses = job.reduction == EACH_LOSS ? out : factor + 2;
    TRY(start(launch, total_losses<real>, {1, LARGEST_TEAM}, job, nullptr, factor, nullptr));
    TRY(start(launch, score_and_differentiate<decltype(access)>,
              teams_for(job.rows, job.width / access.N, access.AHEAD), job, losses, factor,
              (const real *)launch->in[2]->data, launch->out[1].data));
    return start(launch, total_losses<real>, {1, LARGEST_TEAM}, job, losses, nullptr, out);
  });
}

}  // namespace

extern const Kernel cross_entropy_kernels[] = {
    {"cross_entropy", cross_entropy, loss_workspace},
    {"cross_entropy_backward", cross_entropy_backward},
    {"cross_entropy_both", cross_entropy_both, both_workspace},
    {}};
