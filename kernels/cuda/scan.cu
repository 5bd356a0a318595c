// Running sums, products and maxima. Lines are cut into chunks, each taken by a row group: a warp
// where a line's elements lie close together, and otherwise one thread. A first pass totals the
// chunks; in the second, each row group folds the totals before its chunk, and goes on from there.
#include "cuda/lines.cuh"

namespace {

// What a stretch of a line does to the result before it. Only a recurrence uses `gate`.
template <typename T>
struct Stretch {
  T value, gate;
};

__device__ double lowest(double) { return -INFINITY; }
__device__ uint64_t lowest(uint64_t) { return (uint64_t)INT64_MIN; }

template <typename T>
__device__ Stretch<T> nothing(int variant) {
  if (variant == RUNNING_MAX) return {lowest(T()), T(1)};
  return {variant == CUMPROD ? T(1) : -T(0), T(1)};
}

// The product of a stretch's gates may overflow, which must not turn a 0 before it into NaN.
template <typename T>
__device__ Stretch<T> join(int variant, Stretch<T> first, Stretch<T> then) {
  if (variant == CUMSUM) return {first.value + then.value, T(1)};
  if (variant == CUMPROD) return {first.value * then.value, T(1)};
  if (variant == RUNNING_MAX) return {greater(first.value, then.value), T(1)};
  T carried = first.value == 0 ? T(0) : first.value * then.gate;
  return {carried + then.value, first.gate * then.gate};
}

// Takes in one stretch from each lane of a row group, and gives all that leads up to this lane's
// end.
template <int ROW_GROUP, typename T>
__device__ Stretch<T> advance(int variant, int lane, Stretch<T> &carry, Stretch<T> own) {
  for (int gap = 1; gap < ROW_GROUP; gap *= 2) {
    Stretch<T> before = {__shfl_up_sync(~0U, own.value, gap), T(1)};
    if (variant == RECURRENCE) before.gate = __shfl_up_sync(~0U, own.gate, gap);
    if (lane >= gap) own = join(variant, before, own);
  }
  carry = own = join(variant, carry, own);
  if (ROW_GROUP > 1) {
    carry = {__shfl_sync(~0U, own.value, ROW_GROUP - 1), __shfl_sync(~0U, own.gate, ROW_GROUP - 1)};
  }
  return own;
}

struct Job {
  const char *x, *gate;
  char *out;
  DType from, to;
  Lines lines;
  int variant;
  bool reverse, by_warps;
  int64_t chunk, chunks;
};

// With `totals_only`, fills `totals`, which is [chunks, lines]. Otherwise reads it.
template <int ROW_GROUP, typename T>
__global__ void scan_chunks(Job job, Stretch<T> *totals, bool totals_only) {
  int64_t lines = job.lines.outer * job.lines.inner, length = job.lines.length;
  int64_t step = job.reverse ? -job.lines.inner : job.lines.inner;
  EACH_ITEM(item, lines * job.chunks * ROW_GROUP) {
    int lane = (int)(item % ROW_GROUP);
    int64_t chunk = item / ROW_GROUP / lines, line = item / ROW_GROUP - chunk * lines;
    Stretch<T> carry = nothing<T>(job.variant);
    for (int64_t done = 0; !totals_only && done < chunk; done += ROW_GROUP) {
      int64_t c = done + lane;
      advance<ROW_GROUP>(job.variant, lane, carry,
                         c < chunk ? totals[c * lines + line] : nothing<T>(job.variant));
    }
    int64_t first = line_offset(job.lines, line, job.reverse ? length - 1 : 0);
    int64_t end = smaller(length, (chunk + 1) * job.chunk);
    for (int64_t done = chunk * job.chunk; done < end; done += ROW_GROUP) {
      int64_t i = done + lane, at = first + i * step;
      Stretch<T> own = nothing<T>(job.variant);
      if (i < end) read_wide(job.x, job.from, at, own.value);
      if (job.variant == RECURRENCE && i > 0 && i < end) {
        read_wide(job.gate, job.from, job.reverse ? at - step : at, own.gate);
      }
      own = advance<ROW_GROUP>(job.variant, lane, carry, own);
      if (!totals_only && i < end) write_wide(job.out, job.to, at, own.value);
    }
    if (totals_only && lane == 0) totals[chunk * lines + line] = carry;
  }
}

Job job_of(const Launch *launch) {
  enum { ENOUGH_THREADS = 1 << 17 };
  const Array *x = launch->in[0], *out = launch->out;
  Job job = {x->data,         launch->variant == RECURRENCE ? launch->in[1]->data : nullptr,
             out->data,       x->dtype,
             out->dtype,      lines_along(x, launch_dim(launch)),
             launch->variant, launch->attr[1] != 0};
  job.by_warps = job.lines.inner < 8 && job.lines.length >= WARP / 2;
  int row_group = job.by_warps ? WARP : 1;
  bool is_busy = job.lines.outer * job.lines.inner * row_group >= ENOUGH_THREADS;
  job.chunk =
      is_busy ? job.lines.length : balanced_chunk(job.lines.length, job.by_warps ? 4 * WARP : 32);
  job.chunks = ceil_div(job.lines.length, job.chunk);
  return job;
}

size_t scan_workspace(const Launch *launch) {
  Job job = job_of(launch);
  if (job.chunks == 1) return 0;
  return (size_t)(job.chunks * job.lines.outer * job.lines.inner) * sizeof(Stretch<double>);
}

Error scan(const Launch *launch) {
  Job job = job_of(launch);
  Grid grid = grid_for(job.lines.outer * job.lines.inner * job.chunks * (job.by_warps ? WARP : 1));
  return with_wide(launch, [&](auto zero) -> Error {
    using T = decltype(zero);
    auto kernel = job.by_warps ? scan_chunks<WARP, T> : scan_chunks<1, T>;
    auto *totals = (Stretch<T> *)launch->workspace;
    if (job.chunks > 1) TRY(start(launch, kernel, grid, job, totals, true));
    return start(launch, kernel, grid, job, totals, false);
  });
}

}  // namespace

extern const Kernel scan_kernels[] = {{"scan", scan, scan_workspace}, {}};
