// Transposing copies, a square at a time through shared memory, so that reads and writes are both
// of neighbouring elements.
#include "cuda/pack.cuh"
#include "cuda/transpose.cuh"

namespace {

enum { SIDE = 64 };

// The source is `rows` runs of `columns` neighbours, and the target the other way round.
struct Job {
  Span from, to;
  int64_t rows, columns, from_stride, to_stride;
  Divider row_squares, column_squares;
  Walk batch;
};

template <typename A>
__global__ void __launch_bounds__(BLOCK) turn_squares(const __grid_constant__ Job job) {
  using real = typename A::real;
  constexpr int N = A::N, ACROSS = SIDE / N, DOWN = BLOCK / ACROSS, TURNS = SIDE / DOWN;
  __shared__ real square[SIDE][SIDE + 1];
  int64_t item = blockIdx.x;
  int64_t row = job.row_squares.split(item) * SIDE, column = job.column_squares.split(item) * SIDE;
  int64_t from = row * job.from_stride + column, to = column * job.to_stride + row;
  if (item > 0) {
    from += walk_offset(&job.batch, 1, item);
    to += walk_offset(&job.batch, 0, item);
  }
  int rows = (int)smaller(SIDE, job.rows - row), columns = (int)smaller(SIDE, job.columns - column);
  int x = threadIdx.x % ACROSS * N, top = threadIdx.x / ACROSS;
  Fetched<real, N> fetched[TURNS];
  UNROLL for (int turn = 0, y = top; turn < TURNS; turn++, y += DOWN) {
    if (y >= rows || x >= columns) break;
    fetched[turn].fetch(job.from.data, job.from.dtype, from + y * job.from_stride + x);
  }
  UNROLL for (int turn = 0, y = top; turn < TURNS; turn++, y += DOWN) {
    if (y >= rows || x >= columns) break;
    Pack<real, N> pack = fetched[turn].decode(job.from.dtype);
    UNROLL for (int i = 0; i < N; i++) square[y][x + i] = pack[i];
  }
  __syncthreads();
  for (int y = top; y < columns && x < rows; y += DOWN) {
    Pack<real, N> pack;
    UNROLL for (int i = 0; i < N; i++) pack[i] = square[x + i][y];
    store(job.to.data, job.to.dtype, to + y * job.to_stride + x, pack);
  }
}

// The dimension along which the source runs, or 0 if there is none worth a square.
int source_dim(const Walk &walk) {
  for (int d = 1; d < walk.ndim; d++) {
    if (walk.stride[1][d] == 1 && walk.shape[d] >= SIDE / 4) return d;
  }
  return 0;
}

}  // namespace

bool is_transposition(const Launch *launch, const Walk &walk) {
  return launch->in[0] && walk.stride[0][0] == 1 && walk.stride[1][0] > 1 &&
         walk.shape[0] >= SIDE / 4 && source_dim(walk) > 0;
}

Error transpose(const Launch *launch, const Walk &walk) {
  int along = source_dim(walk);
  Job job = {span_of(launch->in[0]), span_of(launch->out), walk.shape[0],
             walk.shape[along],      walk.stride[1][0],    walk.stride[0][along]};
  job.row_squares = Divider(ceil_div(job.rows, SIDE));
  job.column_squares = Divider(ceil_div(job.columns, SIDE));
  job.batch = walk;
  job.batch.shape[0] = job.batch.shape[along] = 1;
  int64_t squares = job.row_squares.by * job.column_squares.by;
  bool fits = packs_fit(launch->in[0]) && packs_fit(launch->out) && job.rows % WIDE == 0 &&
              job.columns % WIDE == 0;
  for (int d = 0; d < walk.ndim; d++) {
    squares *= job.batch.shape[d];
    fits = fits && (d == 0 || walk.stride[0][d] % WIDE == 0) &&
           (d == along || walk.stride[1][d] % WIDE == 0);
  }
  return with_access(launch, fits, [&](auto access) {
    return start(launch, turn_squares<decltype(access)>, {squares}, job);
  });
}
