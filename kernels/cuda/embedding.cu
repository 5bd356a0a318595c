// Rows out of a table, and sums of rows into one.
#include "cuda/row_group.cuh"

namespace {

template <typename Unit>
__global__ void look_up(Span ids, RowFinder table, int64_t rows, Unit *out, int64_t items,
                        Divider per_row, ErrorFlag flag) {
  EACH_ITEM(item, items) {
    int64_t i = item, at = per_row.split(i), id = read_integer(ids.data, ids.dtype, i);
    out[item] = flag.admits(id, rows) ? ((const Unit *)table[id - 1].data)[at] : Unit();
  }
}

template <typename Unit>
Error look_up_by(const Launch *launch) {
  const Array *table = launch->in[1];
  int64_t per_row = table->shape[1] * dtype_size(table->dtype) / sizeof(Unit);
  int64_t items = array_count(launch->in[0]) * per_row;
  return start(launch, look_up<Unit>, grid_for(items), span_of(launch->in[0]), RowFinder(table),
               table->shape[0], (Unit *)launch->out->data, items, Divider(per_row),
               error_flag_of(launch));
}

Error embedding(const Launch *launch) {
  const Array *table = launch->in[1];
  uint64_t low_bits =
      (uintptr_t)table->data | (table->shape[1] | table->stride[0]) * dtype_size(table->dtype);
  if (low_bits % 16 == 0) return look_up_by<uint4>(launch);
  return low_bits % 4 == 0 ? look_up_by<uint32_t>(launch) : look_up_by<uint8_t>(launch);
}

// The backward pass sorts the uses of the table by row, so that each row's sum has a fixed order.
// A use is its id above its position; a bad id counts as 0. The list is cut into pieces, so that
// many threads share the sum of a common id.
using Use = uint64_t;
enum { SORTED_RUN = 1024, PIECE = 16 };

INLINE uint32_t id_of(Use use) { return use >> 32; }

// A bitonic sort of each run, with a thread for each use.
__global__ void __launch_bounds__(SORTED_RUN)
    sort_runs(Span ids, int64_t count, int64_t rows, Use *uses, ErrorFlag flag) {
  __shared__ Use shared[SORTED_RUN];
  int64_t i = (int64_t)blockIdx.x * SORTED_RUN + threadIdx.x;
  Use mine = ~Use(0);
  if (i < count) {
    int64_t id = read_integer(ids.data, ids.dtype, i);
    mine = (flag.admits(id, rows) ? id << 32 : 0) | i;
  }
  for (int length = 2; length <= SORTED_RUN; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      Use other;
      if (distance < WARP) {
        other = exchange(mine, distance);
      } else {
        __syncthreads();
        shared[threadIdx.x] = mine;
        __syncthreads();
        other = shared[threadIdx.x ^ distance];
      }
      bool wants_lower = !(threadIdx.x & length) == !(threadIdx.x & distance);
      if ((other < mine) == wants_lower) mine = other;
    }
  }
  if (i < count) uses[i] = mine;
}

// Each use finds its place by counting the lower ones in the neighbouring run.
__global__ void merge_runs(const Use *from, Use *to, int64_t count, int64_t run) {
  EACH_ITEM(i, count) {
    int64_t other = (i & -run) ^ run, low = other, high = smaller(other + run, count);
    Use mine = from[i];
    while (low < high) {
      int64_t middle = (low + high) / 2;
      if (from[middle] < mine) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    to[(i & ~run) + low - other] = mine;
  }
}

struct Sums {
  RowFinder upstream;
  Span out;
  Use *uses;
  int2 *ranges;    // for each id, where its uses begin and end in the list
  void *partials;  // for each piece, the sum of the uses that carry on the previous piece's id
  int64_t count, width;
  Divider packs;
};

__global__ void find_ranges(const Use *uses, int64_t count, int2 *ranges) {
  EACH_ITEM(i, count) {
    uint32_t id = id_of(uses[i]);
    if (i == 0 || id_of(uses[i - 1]) != id) ranges[id].x = i;
    if (i + 1 == count || id_of(uses[i + 1]) != id) ranges[id].y = i + 1;
  }
}

template <typename A>
INLINE typename A::Values add_uses(const Sums &job, int64_t begin, int64_t end, int64_t at) {
  constexpr int AHEAD = 4;
  typename A::Values sum = {};
  for (int64_t i = begin; i < end; i += AHEAD) {
    Fetched<typename A::real, A::N> fetched[AHEAD];
    UNROLL for (int k = 0; k < AHEAD; k++) {
      if (i + k >= end) break;
      fetched[k].fetch(job.upstream[(uint32_t)job.uses[i + k]].data, job.upstream.dtype, at);
    }
    UNROLL for (int k = 0; k < AHEAD; k++) {
      if (i + k >= end) break;
      auto pack = fetched[k].decode(job.upstream.dtype);
      UNROLL for (int j = 0; j < A::N; j++) sum[j] += pack[j];
    }
  }
  return sum;
}

template <typename A>
__global__ void sum_pieces(const __grid_constant__ Sums job) {
  EACH_ITEM(item, ceil_div(job.count, PIECE) * job.packs.by) {
    int64_t piece = item, at = job.packs.split(piece) * A::N, first = piece * PIECE;
    int2 range = job.ranges[id_of(job.uses[first])];
    if (range.x == first) continue;
    auto sum = add_uses<A>(job, first, smaller(first + PIECE, range.y), at);
    store(job.partials, DTYPE<typename A::real>, piece * job.width + at, sum);
  }
}

template <typename A>
__global__ void sum_table(const __grid_constant__ Sums job, int64_t rows, bool accumulates) {
  using real = typename A::real;
  EACH_ITEM(item, rows * job.packs.by) {
    int64_t row = item, at = job.packs.split(row) * A::N;
    int2 range = job.ranges[row + 1];
    if (accumulates && range.x == range.y) continue;
    int64_t piece = range.x / PIECE + 1;
    auto sum = add_uses<A>(job, range.x, smaller(piece * PIECE, range.y), at);
#pragma unroll 8
    for (int64_t end = ceil_div(range.y, PIECE); piece < end; piece++) {
      auto pack = load<real, A::N>(job.partials, DTYPE<real>, piece * job.width + at);
      UNROLL for (int j = 0; j < A::N; j++) sum[j] += pack[j];
    }
    if (accumulates) {
      auto before = load<real, A::N>(job.out.data, job.out.dtype, row * job.width + at);
      UNROLL for (int j = 0; j < A::N; j++) sum[j] += before[j];
    }
    store(job.out.data, job.out.dtype, row * job.width + at, sum);
  }
}

// The workspace holds two lists, the ranges and the partial sums.
size_t list_bytes(const Launch *launch) { return round_up(array_count(launch->in[0]) * 8, 16); }
size_t range_bytes(const Launch *launch) { return round_up((launch->out->shape[0] + 1) * 8, 16); }

size_t backward_workspace(const Launch *launch) {
  int64_t partials = ceil_div(array_count(launch->in[0]), PIECE) * launch->out->shape[1];
  return 2 * list_bytes(launch) + range_bytes(launch) + partials * dtype_size(launch->compute);
}

Error embedding_backward(const Launch *launch) {
  const Array *ids = launch->in[0], *upstream = launch->in[1];
  int64_t count = array_count(ids), rows = launch->out->shape[0], width = launch->out->shape[1];
  Use *uses = (Use *)launch->workspace, *spare = (Use *)(launch->workspace + list_bytes(launch));
  char *ranges = (char *)spare + list_bytes(launch);
  TRY(start(launch, sort_runs, {ceil_div(count, SORTED_RUN), SORTED_RUN}, span_of(ids), count, rows,
            uses, error_flag_of(launch)));
  for (int64_t run = SORTED_RUN; run < count; run *= 2) {
    TRY(start(launch, merge_runs, grid_for(count), uses, spare, count, run));
    std::swap(uses, spare);
  }
  TRY(clear_bytes(launch, ranges, range_bytes(launch)));
  TRY(start(launch, find_ranges, grid_for(count), uses, count, (int2 *)ranges));
  return with_access(launch, rows_fit(upstream) && packs_fit(launch->out), [&](auto access) {
    using A = decltype(access);
    Sums job = {RowFinder(upstream),
                span_of(launch->out),
                uses,
                (int2 *)ranges,
                ranges + range_bytes(launch),
                count,
                width,
                Divider(width / A::N)};
    TRY(start(launch, sum_pieces<A>, grid_for(ceil_div(count, PIECE) * job.packs.by), job));
    return start(launch, sum_table<A>, grid_for(rows * job.packs.by), job, rows,
                 launch->accumulates);
  });
}

}  // namespace

extern const Kernel embedding_kernels[] = {
    {"embedding", embedding}, {"embedding_backward", embedding_backward, backward_workspace}, {}};
