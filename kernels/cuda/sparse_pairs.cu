// The product of two sparse matrices: its pattern, and its values. Neither needs scratch memory.
#include "cuda/pack.cuh"

extern "C" {
#include "ops/sparse.h"
}

namespace {

enum { WARPS = BLOCK / 32, NONE = INT32_MAX };

// The first place in [begin, end) of a sorted list that holds `id` or more.
INLINE int first_from(const int *ids, int begin, int end, int id) {
  while (begin < end) {
    int middle = begin + (end - begin) / 2;
    ids[middle] < id ? begin = middle + 1 : end = middle;
  }
  return begin;
}

INLINE int warp_least(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0U, x);
#else
  for (int distance = 16; distance; distance /= 2) x = min(x, exchange(x, distance));
  return x;
#endif
}

// The sum over this lane and those before it.
INLINE int running_sum(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    int earlier = __shfl_up_sync(~0U, x, distance);
    if (threadIdx.x % 32 >= distance) x += earlier;
  }
  return x;
}

INLINE int warp_total(int x) { return __shfl_sync(~0U, running_sum(x), 31); }

// Without `starts`, only the counts are found.
struct Union {
  Pattern a, b;
  const int *starts;
  int *counts, *rows, *columns;

  // The row of b that an entry of a multiplies.
  INLINE int2 range(int entry) const {
    int row = a.columns[entry] - 1;
    return {row_start(&b, row), row_start(&b, row + 1)};
  }

  INLINE void put(int at, int row, int column) const { rows[at] = row + 1, columns[at] = column; }
};

enum { MOST_MERGED = 1024 };

// A warp merges up to 32 short rows of b, one to a lane. Returns false if the row is not such.
INLINE bool merge_row(const Union &job, int row) {
  int lane = threadIdx.x % 32, begin = row_start(&job.a, row), end = row_start(&job.a, row + 1);
  if (end - begin > 32) return false;
  int2 own = begin + lane < end ? job.range(begin + lane) : int2{};
  if (warp_total(min(own.y - own.x, MOST_MERGED + 1)) > MOST_MERGED) return false;
  auto take = [&] { return own.x < own.y ? job.b.columns[own.x++] : (int)NONE; };
  int head = take(), next = take(), count = 0, kept = 0;
  int first = job.starts ? job.starts[row] - 1 : 0;
  for (int least; (least = warp_least(head)) != NONE;) {
    if (head == least) head = next, next = take();
    if (count++ % 32 == lane) kept = least;
    if (job.starts && count % 32 == 0) job.put(first + count - 32 + lane, row, kept);
  }
  if (job.starts && lane < count % 32) job.put(first + count / 32 * 32 + lane, row, kept);
  if (!job.starts && lane == 0) job.counts[row] = count;
  return true;
}

enum { WORDS = 4096, WINDOW = 32 * WORDS, MOST_ALONE = 32 };

// A block marks the columns of a longer row, a window of them at a time.
struct Marks {
  unsigned words[WORDS];
  int2 shared_out[BLOCK];  // rows of b that are too long for one thread
  int sharing, next_low, totals[WARPS];
};

// Marks the columns from `low` on, and leaves the first past the window in `next_low`.
INLINE void mark_window(const Union &job, int row, int low, Marks &marks) {
  int past = NONE;
  auto mark = [&](int at, int end, int step) {
    for (; at < end; at += step) {
      int bit = job.b.columns[at] - low;
      if (bit >= WINDOW) return void(past = min(past, low + bit));
      atomicOr(&marks.words[bit / 32], 1U << bit % 32);
    }
  };
  int end = row_start(&job.a, row + 1);
  for (int begin = row_start(&job.a, row); begin < end; begin += BLOCK) {
    if (threadIdx.x == 0) marks.sharing = 0;
    __syncthreads();
    int2 own = begin + (int)threadIdx.x < end ? job.range(begin + threadIdx.x) : int2{};
    if (low > 1) own.x = first_from(job.b.columns, own.x, own.y, low);
    if (own.y - own.x > MOST_ALONE) {
      marks.shared_out[atomicAdd(&marks.sharing, 1)] = own;
    } else {
      mark(own.x, own.y, 1);
    }
    __syncthreads();
    for (int i = 0; i < marks.sharing; i++) {
      mark(marks.shared_out[i].x + threadIdx.x, marks.shared_out[i].y, BLOCK);
    }
    __syncthreads();
  }
  if (past != NONE) atomicMin(&marks.next_low, past);
}

// Writes the marked columns from place `first` on, if asked to, and returns how many there are.
INLINE int list_window(const Union &job, int row, int low, int first, Marks &marks) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = 0, total = 0;
  int begin = warp * (WORDS / WARPS) + lane, end = (warp + 1) * (WORDS / WARPS);
  for (int i = begin; i < end; i += 32) own += __popc(marks.words[i]);
  own = warp_total(own);
  if (lane == 0) marks.totals[warp] = own;
  __syncthreads();
  for (int i = 0; i < WARPS; i++) {
    total += marks.totals[i];
    if (i < warp) first += marks.totals[i];
  }
  for (int i = begin; job.starts && own && i < end; i += 32) {
    unsigned word = marks.words[i];
    int sum = running_sum(__popc(word)), at = first + sum - __popc(word);
    for (; word; word &= word - 1) job.put(at++, row, low + 32 * i + __ffs(word) - 1);
    first += __shfl_sync(~0U, sum, 31);
  }
  return total;
}

INLINE void mark_row(const Union &job, int row, Marks &marks) {
  int count = 0, first = job.starts ? job.starts[row] - 1 : 0;
  for (int low = 1; low != NONE; low = marks.next_low) {
    __syncthreads();
    for (int i = threadIdx.x; i < WORDS; i += BLOCK) marks.words[i] = 0;
    if (threadIdx.x == 0) marks.next_low = NONE;
    mark_window(job, row, low, marks);
    count += list_window(job, row, low, first + count, marks);
  }
  if (!job.starts && threadIdx.x == 0) job.counts[row] = count;
}

// A block's rows are far apart, since long ones tend to be neighbours.
__global__ void __launch_bounds__(BLOCK) unite_rows(Union job) {
  __shared__ Marks marks;
  __shared__ bool is_left[WARPS];
  int row = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  bool is_done = row >= job.a.height || merge_row(job, row);
  if (threadIdx.x % 32 == 0) is_left[threadIdx.x / 32] = !is_done;
  __syncthreads();
  for (int warp = 0; warp < WARPS; warp++) {
    if (is_left[warp]) mark_row(job, warp * gridDim.x + blockIdx.x, marks);
  }
}

Error unite(const Launch *launch) {
  Union job = {pattern_at(launch, 0), pattern_at(launch, 3)};
  if (launch->outputs == 1) {
    job.counts = (int *)launch->out->data;
  } else {
    job.starts = (int *)launch->in[6]->data;
    job.rows = (int *)launch->out[0].data, job.columns = (int *)launch->out[1].data;
  }
  return start(launch, unite_rows, {ceil_div(job.a.height, WARPS)}, job);
}

enum { PIECE = 256 };  // entries of the result that one warp makes

template <typename real>
struct Piece {
  int columns[PIECE];
  real sums[PIECE];
};

// Lanes that have the same place add to it in their own order.
template <typename real>
INLINE void add_in_turn(real *sums, int place, real term) {
  int lane = threadIdx.x % 32;
  int turn = __popc(__match_any_sync(~0U, place < 0 ? ~lane : place) & ((1U << lane) - 1));
  do {
    if (turn-- == 0 && place >= 0) sums[place] += term;
    __syncwarp();
  } while (__any_sync(~0U, turn >= 0));
}

enum { MOST_WALKED = 32 };

// Adds one row's products to places [begin, end) of a piece. Each lane walks a row of b, unless
// that is long, when they all do.
template <typename real>
INLINE void add_row(const Union &job, const real *a, const real *b, int row, Piece<real> &piece,
                    int begin, int end) {
  int lane = threadIdx.x % 32, past = row_start(&job.a, row + 1);
  auto place_of = [&](int at) {
    int column = job.b.columns[at], place = first_from(piece.columns, begin, end - 1, column);
    return piece.columns[place] == column ? place : -1;
  };
  for (int entry = row_start(&job.a, row) + lane; entry - lane < past; entry += 32) {
    int2 own = entry < past ? job.range(entry) : int2{};
    real factor = entry < past ? a[entry] : 0;
    own.x = first_from(job.b.columns, own.x, own.y, piece.columns[begin]);
    own.y = first_from(job.b.columns, own.x, own.y, piece.columns[end - 1] + 1);
    bool is_long = own.y - own.x > MOST_WALKED;
    for (unsigned left = __ballot_sync(~0U, is_long); left; left &= left - 1) {
      int owner = __ffs(left) - 1, to = __shfl_sync(~0U, own.y, owner);
      real shared = __shfl_sync(~0U, factor, owner);
      for (int at = __shfl_sync(~0U, own.x, owner) + lane; at < to; at += 32) {
        int place = place_of(at);
        if (place >= 0) piece.sums[place] += shared * b[at];
      }
      __syncwarp();
    }
    for (int at = is_long ? own.y : own.x; __any_sync(~0U, at < own.y); at++) {
      add_in_turn(piece.sums, at < own.y ? place_of(at) : -1, at < own.y ? factor * b[at] : 0);
    }
  }
}

template <typename real>
__global__ void __launch_bounds__(BLOCK)
    sum_pieces(Union job, Pattern c, const real *a, const real *b, real *out, int64_t batch,
               Divider pieces) {
  __shared__ Piece<real> all[WARPS];
  Piece<real> &piece = all[threadIdx.x / 32];
  int64_t matrix = (int64_t)blockIdx.x * WARPS + threadIdx.x / 32;
  int lane = threadIdx.x % 32, first = pieces.split(matrix) * PIECE;
  if (matrix >= batch) return;
  int count = min(PIECE, c.count - first);
  for (int i = lane; i < count; i += 32) piece.columns[i] = c.columns[first + i], piece.sums[i] = 0;
  __syncwarp();
  for (int begin = 0, end; begin < count; begin = end) {
    int row = c.rows[first + begin] - 1;
    end = min(row_start(&c, row + 1) - first, count);
    add_row(job, a + matrix * job.a.count, b + matrix * job.b.count, row, piece, begin, end);
  }
  for (int i = lane; i < count; i += 32) out[matrix * c.count + first + i] = piece.sums[i];
}

Error masked_mm(const Launch *launch) {
  Pattern c = pattern_at(launch, 6);
  int64_t batch = array_count(launch->out) / larger(c.count, 1), pieces = ceil_div(c.count, PIECE);
  return with_real(launch, [&](auto zero) {
    using real = decltype(zero);
    return start(launch, sum_pieces<real>, {ceil_div(batch * pieces, WARPS)},
                 {pattern_at(launch, 0), pattern_at(launch, 3)}, c, (real *)launch->in[9]->data,
                 (real *)launch->in[10]->data, (real *)launch->out->data, batch, Divider(pieces));
  });
}

}  // namespace

extern const Kernel sparse_pairs_kernels[] = {
    {"product_counts", unite}, {"product_pattern", unite}, {"masked_mm", masked_mm}, {}};
