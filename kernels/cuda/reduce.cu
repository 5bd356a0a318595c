// Reductions. A long one is cut into chunks whose results are reduced in turn, in a fixed order.
#include "cuda/reduce.cuh"
#include "cuda/row_group.cuh"

extern "C" {
#include "ops/reduce.h"
}

namespace {

// One stage: [outer, length, inner] becomes [outer, chunks, inner].
struct Stage {
  Fold fold;
  Reduction plan;
  int64_t chunk;
  Span from, to;               // `to` is absent in the last stage of a search
  const int64_t *from_places;  // of a search: where each value was found, after the first stage
  int64_t *to_places;
  double divisor;
  Divider chunks, tiles;
  bool takes_root;
};

// What a sum or a product has seen so far.
template <typename real, bool MULTIPLIES>
struct Total {
  real value;

  static INLINE Total nothing(Fold) { return {MULTIPLIES}; }
  static INLINE Total of(const Stage &, real x, int64_t, int64_t) { return {x}; }

  static INLINE Total join(Fold, Total a, Total b) {
    return {MULTIPLIES ? a.value * b.value : a.value + b.value};
  }

  INLINE void write(const Stage &stage, int64_t at) const {
    write_as(stage.to.data, stage.to.dtype, at,
             stage.divisor == 1 ? value : value / (real)stage.divisor);
  }
};

// A sum in float64: of the values' squares in the first stage, and of its results in later ones.
template <bool SQUARES_EACH>
struct Squares {
  double value;

  static INLINE Squares nothing(Fold) { return {0}; }

  static INLINE Squares of(const Stage &, double x, int64_t, int64_t) {
    return {SQUARES_EACH ? x * x : x};
  }

  static INLINE Squares join(Fold, Squares a, Squares b) { return {a.value + b.value}; }

  INLINE void write(const Stage &stage, int64_t at) const {
    write_as(stage.to.data, stage.to.dtype, at, stage.takes_root ? sqrt(value) : value);
  }
};

// The extreme so far, and its place from 1. NaN wins, and so does the first of equals.
template <typename real>
struct Best {
  real value;
  int64_t place;

  static INLINE Best nothing(Fold) { return {0, 0}; }

  static INLINE Best of(const Stage &stage, real x, int64_t place, int64_t at) {
    return {x, stage.from_places ? stage.from_places[at] : place + 1};
  }

  static INLINE Best join(Fold fold, Best a, Best b) {
    if (a.place == 0 || b.place == 0) return a.place ? a : b;
    bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    if (a.value == b.value || (a_is_nan && b_is_nan)) return a.place < b.place ? a : b;
    bool a_leads = fold == MAX || fold == ARGMAX ? a.value > b.value : a.value < b.value;
    return a_is_nan || a_leads ? a : b;
  }

  INLINE void write(const Stage &stage, int64_t at) const {
    if (stage.to.data) write_as(stage.to.data, stage.to.dtype, at, value);
    if (stage.to_places) stage.to_places[at] = place;
  }
};

// inner is 1: a row group for each chunk.
template <typename A, typename Seen>
__global__ void __launch_bounds__(BLOCK) along_rows(const __grid_constant__ Stage stage) {
  int64_t items = stage.plan.outer * stage.chunks.by;
  auto join = [&](Seen a, Seen b) { return Seen::join(stage.fold, a, b); };
  int64_t item = own_row();
  int64_t row = item, first = stage.chunks.split(row) * stage.chunk;
  int64_t start = row * stage.plan.length + first;
  Line<A, 4> x = {A::typed(stage.from)};
  x.row.data += start * dtype_size(x.row.dtype);
  Sweeps<A, 4> sweep(item < items ? smaller(stage.chunk, stage.plan.length - first) : 0);
  Seen seen = Seen::nothing(stage.fold);
  sweep(
      [&](int64_t at, typename A::Values pack) {
        UNROLL for (int i = 0; i < A::N; i++) {
          seen = join(seen, Seen::of(stage, pack[i], first + at + i, start + at + i));
        }
      },
      x);
  seen = row_group_join(seen, Seen::nothing(stage.fold), join);
  if (item < items && threadIdx.x == 0) seen.write(stage, item);
}

// A block for each chunk of a tile of columns: threadIdx.x picks a pack, and threadIdx.y the rows.
template <typename A, typename Seen>
__global__ void __launch_bounds__(BLOCK, A::IS_HALF ? 4 : 2)
    down_columns(const __grid_constant__ Stage stage) {
  constexpr int N = A::N, AHEAD = A::AHEAD;
  Span from = A::typed(stage.from);
  __shared__ Seen shared[N][BLOCK];
  int64_t slot = blockIdx.x, inner = stage.plan.inner;
  int64_t tile = stage.tiles.split(slot) * blockDim.x * N, column = tile + threadIdx.x * N;
  int64_t outer = slot, first = stage.chunks.split(outer) * stage.chunk;
  int64_t end = column < inner ? smaller(first + stage.chunk, stage.plan.length) : 0;
  int64_t start = outer * stage.plan.length * inner + column;
  Seen seen[N];
  UNROLL for (Seen &each : seen) each = Seen::nothing(stage.fold);
  for (int64_t top = first + threadIdx.y; top < end; top += AHEAD * blockDim.y) {
    Fetched<typename A::real, N> fetched[AHEAD];
    UNROLL for (int k = 0; k < AHEAD; k++) {
      int64_t row = top + k * blockDim.y;
      if (row < end) fetched[k].fetch(from.data, from.dtype, start + row * inner);
    }
    UNROLL for (int k = 0; k < AHEAD; k++) {
      int64_t row = top + k * blockDim.y;
      if (row >= end) break;
      auto pack = fetched[k].decode(from.dtype);
      UNROLL for (int i = 0; i < N; i++) {
        Seen next = Seen::of(stage, pack[i], row, start + row * inner + i);
        seen[i] = Seen::join(stage.fold, seen[i], next);
      }
    }
  }
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  UNROLL for (int i = 0; i < N; i++) shared[i][thread] = seen[i];
  __syncthreads();
  for (int c = thread; c < blockDim.x * N && tile + c < inner; c += BLOCK) {
    Seen all = shared[c % N][c / N];
    for (int y = 1; y < blockDim.y; y++) {
      all = Seen::join(stage.fold, all, shared[c % N][y * blockDim.x + c / N]);
    }
    all.write(stage, slot * inner + tile + c);
  }
}

bool is_search(Fold fold) { return fold >= MAX; }

// Long enough to be worth a second stage, and short enough to keep every processor busy.
int64_t chunk_of(Reduction plan) {
  if (plan.inner == 1) return 32768;
  int64_t rows_at_once = BLOCK / power_of_two_above(ceil_div(plan.inner, WIDE), WARP);
  bool is_large = plan.outer * plan.length * plan.inner >= 1 << 26;
  if (plan.length <= 1024 && (is_large || plan.inner * plan.outer >= 64)) return 1024;
  return rows_at_once * (is_large ? 64 : 16);
}

template <typename A, typename Seen>
Error run_as(const Launch *launch, Stage stage) {
  Reduction plan = stage.plan;
  int64_t items = plan.outer * stage.chunks.by, length = smaller(stage.chunk, plan.length);
  if (plan.inner == 1) {
    return start(launch, along_rows<A, Seen>, row_groups_for(items, length / A::N, 4, BLOCK),
                 stage);
  }
  int64_t packs = plan.inner / A::N, processors = gpu_of(launch->device).processors;
  int across = power_of_two_above(packs, BLOCK);
  while (across > WARP && BLOCK / across * 4 < length) across /= 2;
  while (across > 4 && BLOCK / across * 4 < length &&
         items * ceil_div(packs, across) < processors) {
    across /= 2;
  }
  stage.tiles = Divider(ceil_div(packs, across));
  return start(launch, down_columns<A, Seen>,
               {items * stage.tiles.by, dim3(across, BLOCK / across)}, stage);
}

Error run(const Launch *launch, Stage stage) {
  int64_t width = stage.plan.inner == 1 ? stage.plan.length : stage.plan.inner;
  bool fits = packs_fit(stage.from.data, stage.from.dtype) && width % WIDE == 0;
  if (fold_squares(stage.fold)) {
    if (stage.from.data != launch->in[0]->data) {
      return run_as<Access<double, 1>, Squares<false>>(launch, stage);
    }
    if (stage.from.dtype == FLOAT64) return run_as<Access<double, 1>, Squares<true>>(launch, stage);
    return fits ? run_as<Access<float, WIDE>, Squares<true>>(launch, stage)
                : run_as<Access<float, 1>, Squares<true>>(launch, stage);
  }
  if (stage.fold <= MEAN && fits && stage.from.dtype == BFLOAT16 && launch->compute == FLOAT32) {
    return run_as<Access<float, WIDE, BFLOAT16>, Total<float, false>>(launch, stage);
  }
  return with_access(launch, fits && stage.fold != PRODUCT, [&](auto access) {
    using A = decltype(access);
    using real = typename A::real;
    if (is_search(stage.fold)) return run_as<A, Best<real>>(launch, stage);
    if (stage.fold == PRODUCT) return run_as<Access<real, 1>, Total<real, true>>(launch, stage);
    return run_as<A, Total<real, false>>(launch, stage);
  });
}

// Room for a stage's values, and as much again for their places.
size_t stage_bytes(Reduction next) {
  return round_up(next.outer * next.length * next.inner * 8, 16);
}

size_t reduce_workspace(const Launch *launch) {
  size_t bytes = 0;
  for (Reduction plan = reduction_of(launch); plan.length > chunk_of(plan);) {
    plan.length = ceil_div(plan.length, chunk_of(plan));
    bytes += stage_bytes(plan) * (1 + is_search((Fold)launch->variant));
  }
  return bytes;
}

Error reduce(const Launch *launch) {
  Fold fold = (Fold)launch->variant;
  Reduction plan = reduction_of(launch);
  double divisor = fold == MEAN ? (double)plan.length : 1;
  Span from = span_of(launch->in[0]);
  int64_t *places = nullptr;
  char *free = launch->workspace;
  while (plan.length > chunk_of(plan)) {
    Stage stage = {fold, plan, chunk_of(plan), from, {free, launch->compute}, places, nullptr, 1};
    plan.length = ceil_div(plan.length, stage.chunk);
    stage.chunks = Divider(plan.length);
    free += stage_bytes(plan);
    if (is_search(fold)) {
      places = stage.to_places = (int64_t *)free;
      free += stage_bytes(plan);
    }
    TRY(run(launch, stage));
    from = stage.to;
  }
  Stage last = {fold, plan, plan.length, from, span_of(launch->out), places, nullptr, divisor};
  last.takes_root = fold == NORM;
  if (fold >= ARGMAX) {
    last.to = {};
    last.to_places = (int64_t *)launch->out->data;
  }
  return run(launch, last);
}

}  // namespace

Error sum_rows(const Launch *launch, const void *from, int64_t rows, int64_t width, Span to) {
  Span source = {(char *)from, launch->compute};
  return run(launch, {SUM, {1, rows, width}, rows, source, to, nullptr, nullptr, 1});
}

extern const Kernel reduce_kernels[] = {
    {"reduce", reduce, reduce_workspace}, {"squares", reduce, reduce_workspace}, {}};
