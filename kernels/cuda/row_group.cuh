// Kernels that work a row at a time. A row belongs to a row group: the threads of a block that
// share threadIdx.y. A row group is part of a warp for a short row, and up to a whole block for a
// long one. Each thread keeps K packs in registers, so a row that fits there is read once.
#pragma once

#include "cuda/pack.cuh"

enum { LARGEST_ROW_GROUP = 1024 };

// Rows, with their divisions prepared.
struct RowFinder {
  char *data;
  DType dtype;
  bool is_flat;
  Divider size[2];
  int64_t stride[3];  // in bytes

  explicit RowFinder(const Array *a) {
    Rows rows = rows_of(a);
    data = rows.data;
    dtype = rows.dtype;
    is_flat = rows.count <= rows.size[0];
    for (int i = 0; i < 2 && !is_flat; i++) size[i] = Divider(rows.size[i]);
    for (int i = 0; i < 3; i++) stride[i] = rows.stride[i] * dtype_size(dtype);
  }

  INLINE Span operator[](int64_t row) const {
    if (is_flat) return {data + row * stride[0], dtype};
    int64_t offset = size[0].split(row) * stride[0];
    offset += size[1].split(row) * stride[1];
    return {data + offset + row * stride[2], dtype};
  }
};

// Whether every row of `a` is whole, aligned packs.
static inline bool rows_fit(const Array *a) {
  if (!a) return true;
  bool fits = packs_fit(a) && size_back(a, 1) % WIDE == 0;
  for (int back = 2; back <= a->ndim; back++) fits = fits && stride_back(a, back) % WIDE == 0;
  return fits;
}

// A row group for each of `rows` rows, in which a thread has up to `each` of a row's `packs`.
static inline Grid row_groups_for(int64_t rows, int64_t packs, int each,
                                  int largest = LARGEST_ROW_GROUP, int block = 128) {
  int64_t wanted = ceil_div(packs, each);
  int size = wanted <= WARP ? power_of_two_above(wanted, WARP)
                            : (int)smaller(round_up(wanted, WARP), largest);
  int row_groups = (int)larger(block / size, 1);
  return {ceil_div(rows, row_groups), dim3(size, row_groups)};
}

// It passes the end in a row group with no work, which must still take part in every join.
INLINE int64_t own_row() { return (int64_t)blockIdx.x * blockDim.y + threadIdx.y; }

// Gives each thread the join of its row group's values, in a fixed order. `join` must commute, and
// the whole block must call this.
template <typename T, typename Join>
INLINE T row_group_join(T x, T nothing, Join join) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    if (distance >= blockDim.x) return x;
    x = join(x, exchange(x, distance));
  }
  if (blockDim.x <= WARP) return x;
  __shared__ T of_warp[LARGEST_ROW_GROUP / WARP];
  unsigned warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.y * warps + threadIdx.x / WARP] = x;
  __syncthreads();
  const T *mine = of_warp + threadIdx.y * warps;
  if (warps == 2) return join(mine[0], mine[1]);
  x = lane < warps ? mine[lane] : nothing;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) x = join(x, exchange(x, distance));
  return x;
}

template <typename real>
INLINE real row_group_sum(real x) {
  return row_group_join(x, real(0), [](real a, real b) { return a + b; });
}

template <typename real, int N>
INLINE Pack<real, N> row_group_sum(Pack<real, N> x) {
  return row_group_join(x, Pack<real, N>::of(0), [](Pack<real, N> a, Pack<real, N> b) {
    UNROLL for (int i = 0; i < N; i++) a[i] += b[i];
    return a;
  });
}

// Whether `flag` holds for any of the row groups that must take the same branches.
INLINE bool any_row_group(bool flag) {
  if (blockDim.x <= WARP) return __any_sync(~0U, flag);
  return blockDim.y == 1 ? flag : __syncthreads_or(flag);
}

// A thread's share of one row.
template <typename A, int K>
struct Line {
  Span row;
  Fetched<typename A::real, A::N> held[K];
};

// Passes over rows of one width. Passes alternate in direction, so each starts on what is still
// in registers and goes on to what is most likely in cache.
template <typename A, int K>
struct Sweeps {
  int64_t width;  // 0 for a row group with no work
  int64_t first = threadIdx.x * A::N;
  bool is_loaded = false, is_forward = true;

  INLINE explicit Sweeps(int64_t width) : width(width) {}

  INLINE int step() const { return blockDim.x * A::N; }
  INLINE int count() const { return (int)smaller(width - first, K * step()); }

  // Starts the loads of the next pass. It does that itself if they have not begun.
  template <typename... Lines>
  INLINE void fetch(Lines &...lines) {
    UNROLL for (int k = 0; k < K; k++) {
      if (is_loaded || k * step() >= count()) break;
      (lines.held[k].fetch(lines.row.data, lines.row.dtype, first + k * step()), ...);
    }
    is_loaded = true;
  }

  // Calls visit(place, one pack of each line) on this thread's share. Every pass takes the same
  // lines.
  template <typename Visit, typename... Lines>
  INLINE void operator()(Visit visit, Lines &...lines) {
    for (;;) {
      fetch(lines...);
      UNROLL for (int k = 0; k < K; k++) {
        if (k * step() >= count()) break;
        (lines.held[k].keep_encoded(lines.row.dtype), ...);
        visit(first + k * step(), lines.held[k].decode(lines.row.dtype)...);
      }
      int64_t next = is_forward ? first + K * step() : first - K * step();
      is_loaded = next < 0 || next >= width;
      if (is_loaded) break;
      first = next;
    }
    is_forward = !is_forward;
  }
};

template <int K>
using Count = std::integral_constant<int, K>;

// Calls run(access, packs a thread holds, grid) for a kernel with a row group for each row of `a`.
// A thread holds four packs, or `HALF_PACKS` of a half-precision dtype.
template <int HALF_PACKS, typename Run>
Error with_row_groups(const Launch *launch, const Array *a, bool fits, int largest, Run run) {
  Rows rows = rows_of(a);
  return with_typed_access(launch, fits, [&](auto access) {
    int64_t packs = rows.width / access.N;
    if constexpr (access.N == WIDE) {
      if (packs <= 4)
        return run(access, Count<1>(), row_groups_for(rows.count, packs, 1, largest, BLOCK));
    }
    constexpr int K = access.IS_HALF ? HALF_PACKS : 4;
    return run(access, Count<K>(), row_groups_for(rows.count, packs, K, largest));
  });
}
