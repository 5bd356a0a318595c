// The uses of a table are sorted by row, so that each row's sum has a fixed order, and each row is
// written once. The list is cut into pieces, so that many threads share the sum of a common id.
#include "cuda/row_sums.cuh"

#include "cuda/lines.cuh"
#include "cuda/row_group.cuh"

namespace {

// An id above its position. A bad id counts as 0.
using Use = uint64_t;
enum { SORTED_RUN = 1024, MERGED = 4, PIECE = 16, MOST_AT_TOP = 256 };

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

// Each use finds its place by counting the lower ones in the neighbouring runs, all at once.
__global__ void merge_runs(const Use *from, Use *to, int64_t count, int64_t run) {
  EACH_ITEM(i, count) {
    int64_t place = i & ~((MERGED - 1) * run);
    int lower[MERGED] = {};
    Use mine = from[i];
    for (int64_t step = run; step > 0; step /= 2) {
      UNROLL for (int k = 1; k < MERGED; k++) {
        int64_t at = ((i & -run) ^ k * run) + lower[k] + step - 1;
        bool is_inside = lower[k] + step <= run && at < count;
        if (from[is_inside ? at : i] < mine) lower[k] += (int)step;
      }
    }
    UNROLL for (int k = 1; k < MERGED; k++) place += lower[k];
    to[place] = mine;
  }
}

// Where an id's uses lie in the list. Most ids have few, so the first ones' positions are here too.
struct alignas(16) Range {
  int begin, end, position[2];
};

__global__ void find_ranges(const Use *uses, int64_t count, Range *ranges) {
  EACH_ITEM(i, count) {
    uint32_t id = id_of(uses[i]);
    if (i == 0 || id_of(uses[i - 1]) != id) {
      ranges[id].begin = i;
      UNROLL for (int k = 0; k < 2; k++) ranges[id].position[k] = uses[smaller(i + k, count - 1)];
    }
    if (i + 1 == count || id_of(uses[i + 1]) != id) ranges[id].end = i + 1;
  }
}

// A piece that carries on the id of the one before has a partial: the sum of its uses of that id.
// Every PIECEth partial then takes in those up to the next such, and so on, as a tree, until those
// that are `top` apart are few.
struct Sums {
  RowFinder source;
  Span out;
  const char *start;
  const Use *uses;
  const Range *ranges;
  void *partials;
  int64_t count, width;
  int pieces, top;
  Divider packs;
};

// Adds the rows at position(0) to position(count - 1), for a count up to AHEAD.
template <typename A, int AHEAD, typename Position>
INLINE void add_rows(typename A::Values &sum, const Sums &job, int64_t table, int64_t at, int count,
                     Position position) {
  DType dtype = A::typed(job.out).dtype;
  Fetched<typename A::real, A::N> fetched[AHEAD];
  UNROLL for (int k = 0; k < AHEAD; k++) {
    if (k < count) fetched[k].fetch(job.source[table * job.count + position(k)].data, dtype, at);
  }
  UNROLL for (int k = 0; k < AHEAD; k++) {
    if (k >= count) break;
    auto pack = fetched[k].decode(dtype);
    UNROLL for (int j = 0; j < A::N; j++) sum[j] += pack[j];
  }
}

template <typename A, int AHEAD>
INLINE void add_uses(typename A::Values &sum, const Sums &job, int64_t table, int64_t at,
                     int64_t begin, int64_t end) {
#pragma unroll 1
  for (int64_t i = begin; i < end; i += AHEAD) {
    auto position = [&](int k) { return (uint32_t)job.uses[i + k]; };
    add_rows<A, AHEAD>(sum, job, table, at, (int)(end - i), position);
  }
}

// Adds the partials `stride` apart from `piece` to `last`, and returns the next.
template <typename A, int AHEAD>
INLINE int add_partials(typename A::Values &sum, const Sums &job, int64_t table, int64_t at,
                        int piece, int last, int stride) {
  using real = typename A::real;
#pragma unroll AHEAD
  for (; piece <= last; piece += stride) {
    int64_t place = (table * job.pieces + piece) * job.width + at;
    auto pack = load<real, A::N>(job.partials, DTYPE<real>, place);
    UNROLL for (int j = 0; j < A::N; j++) sum[j] += pack[j];
  }
  return piece;
}

// One level of the tree: the partials that are `stride` apart, of which a table has `nodes`.
template <typename A>
__global__ void sum_level(const __grid_constant__ Sums job, int stride, Divider nodes,
                          int64_t items) {
  EACH_ITEM(item, items) {
    int64_t table = item, at = job.packs.split(table) * A::N;
    int piece = (int)nodes.split(table) * stride, first = piece * PIECE;
    Range range = job.ranges[id_of(job.uses[first])];
    if (range.begin == first) continue;
    typename A::Values sum = {};
    if (stride == 1) {
      add_uses<A, 4>(sum, job, table, at, first, smaller((int64_t)first + PIECE, range.end));
    } else {
      int last = min(piece + stride - 1, (range.end - 1) / PIECE);
      add_partials<A, 4>(sum, job, table, at, piece, last, stride / PIECE);
    }
    store(job.partials, DTYPE<typename A::real>, (table * job.pieces + piece) * job.width + at,
          sum);
  }
}

template <typename A>
__global__ void __launch_bounds__(BLOCK, A::N > WIDE ? 3 : 4)
    sum_table(const __grid_constant__ Sums job, Divider rows, int64_t items) {
  DType dtype = A::typed(job.out).dtype;
  EACH_ITEM(item, items) {
    int64_t table = item, at = job.packs.split(table) * A::N;
    Range range = job.ranges[rows.split(table) + 1];
    if (job.ranges[0].end > 0) range = {};
    bool is_unused = range.begin == range.end;
    if (is_unused && job.start == job.out.data) continue;
    Fetched<typename A::real, A::N> before;
    if (job.start) before.fetch(job.start, dtype, item * A::N);
    int piece = range.begin / PIECE + 1, last = (range.end - 1) / PIECE;
    int64_t end = smaller((int64_t)piece * PIECE, range.end);
    typename A::Values sum = {};
    auto position = [&](int k) { return range.position[k]; };
    add_rows<A, 2>(sum, job, table, at, (int)(end - range.begin), position);
    if (job.start) {
      auto pack = before.decode(dtype);
      UNROLL for (int j = 0; j < A::N; j++) sum[j] = is_unused ? pack[j] : sum[j] + pack[j];
    }
    add_uses<A, 2>(sum, job, table, at, (int64_t)range.begin + 2, end);
    for (int stride = 1; piece <= last; stride *= PIECE) {
      int stop = stride == job.top ? last : min(last, (piece - 1) | (stride * PIECE - 1));
      piece = add_partials<A, 2>(sum, job, table, at, piece, stop, stride);
    }
    store(job.out.data, dtype, item * A::N, sum);
  }
}

// The workspace holds two lists, the ranges and the partial sums.
size_t list_bytes(const RowSums &sums) { return round_up(sums.lines.length * sizeof(Use), 16); }
size_t range_bytes(const RowSums &sums) { return (sums.rows + 1) * sizeof(Range); }

Error sort_uses(const Launch *launch, const RowSums &sums, Range *ranges, const Use **sorted) {
  int64_t count = sums.lines.length;
  Use *uses = (Use *)launch->workspace, *spare = (Use *)(launch->workspace + list_bytes(sums));
  TRY(clear_bytes(launch, ranges, range_bytes(sums)));
  TRY(start(launch, sort_runs, {ceil_div(count, SORTED_RUN), SORTED_RUN}, span_of(sums.ids), count,
            sums.rows, uses, error_flag_of(launch)));
  for (int64_t run = SORTED_RUN; run < count; run *= MERGED) {
    TRY(start(launch, merge_runs, grid_for(count), uses, spare, count, run));
    std::swap(uses, spare);
  }
  *sorted = uses;
  return start(launch, find_ranges, grid_for(count), uses, count, ranges);
}

template <typename A>
Error sum_all(const Launch *launch, const RowSums &sums, Sums job) {
  int64_t packs = sums.lines.outer * (job.width / A::N);
  job.packs = Divider(job.width / A::N);
  for (job.top = 1;; job.top *= PIECE) {
    int64_t nodes = ceil_div(job.pieces, job.top), items = packs * nodes;
    TRY(start(launch, sum_level<A>, grid_for(items), job, job.top, Divider(nodes), items));
    if (nodes <= MOST_AT_TOP) break;
  }
  return start(launch, sum_table<A>, grid_for(packs * sums.rows), job, Divider(sums.rows),
               packs * sums.rows);
}

}  // namespace

size_t row_sums_workspace(const Launch *launch, const RowSums &sums) {
  int64_t partials = sums.lines.outer * ceil_div(sums.lines.length, PIECE) * sums.lines.inner;
  return 2 * list_bytes(sums) + range_bytes(sums) + partials * dtype_size(launch->compute);
}

Error sum_rows(const Launch *launch, const RowSums &sums) {
  char *ranges = launch->workspace + 2 * list_bytes(sums);
  DType dtype = sums.source.dtype;
  Sums job = {RowFinder(&sums.source),
              {sums.out, dtype},
              sums.start,
              nullptr,
              (Range *)ranges,
              ranges + range_bytes(sums),
              sums.lines.length,
              sums.lines.inner,
              (int)ceil_div(sums.lines.length, PIECE)};
  TRY(sort_uses(launch, sums, (Range *)ranges, &job.uses));
  auto run = [&](auto access) { return sum_all<decltype(access)>(launch, sums, job); };
  bool fits = rows_fit(&sums.source) && packs_fit(sums.out, dtype) && packs_fit(sums.start, dtype);
  // A thread has 32 bytes of a row, so that enough loads are in flight.
  if (fits && dtype == FLOAT32) return run(Access<float, WIDE, FLOAT32>());
  if (fits && dtype == BFLOAT16 && job.width % (2 * WIDE) == 0) {
    return run(Access<float, 2 * WIDE, BFLOAT16>());
  }
  return with_access(launch, fits, run);
}
