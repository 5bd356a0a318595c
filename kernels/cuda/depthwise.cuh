// Depthwise convolutions whose window is SIZE by SIZE, in one plane. A thread has a pack of
// channels of a tile of pixels, which share most of what they read.
#pragma once

#include "cuda/pixels.cuh"

// The operands of the kernels here, and of the direct ones in convolution.cu.
struct ConvolutionJob {
  Span stops, places, weight;  // a weight that is being made is one for each band
  Window w;
  int64_t channels, width;  // of the places, and of the stops
  int64_t inputs, outputs;  // of a group
  int64_t filter, tap;      // the weight's strides
  int64_t bands, weights;
  Pixels pixels;  // or tiles
};

enum { TILE_THREADS = 128, TILE_BLOCKS = 4, TILE_WIDTH = 4 };  // so many blocks fit on an SM

template <typename real, int N>
INLINE void add_product(Pack<real, N> &sum, const Pack<real, N> &a, const Pack<real, N> &b) {
  UNROLL for (int i = 0; i < N; i++) sum[i] += a[i] * b[i];
}

// A pack of each pixel of one plane of a volume, seen from a corner, with zeros all round.
template <typename A>
struct Plane {
  static constexpr int BYTES = A::IS_HALF ? 2 : 4;
  char *corner;
  int top, left, height, width, across, down;  // the last two are strides, in bytes

  INLINE Plane(char *data, int64_t start, int top, int left, int height, int width, int channels)
      : top(top),
        left(left),
        height(height),
        width(width),
        across(channels * BYTES),
        down(width * across) {
    corner = data + start * BYTES + (int64_t)top * down + (int64_t)left * across;
  }

  INLINE bool has(int y, int x) const {
    return ((unsigned)(top + y) < (unsigned)height) & ((unsigned)(left + x) < (unsigned)width);
  }

  INLINE char *at(int y, int x) const { return corner + (int64_t)y * down + (int64_t)x * across; }

  INLINE typename A::Values operator()(int y, int x) const {
    Fetched<float, A::N> fetched = {};
    if (has(y, x)) fetched.fetch(at(y, x), A::typed({}).dtype, 0);
    return fetched.decode(A::typed({}).dtype);
  }
};

template <typename A>
INLINE Plane<A> plane_of(const ConvolutionJob &job, bool of_places, const Spot &spot, int top,
                         int left) {
  const Window &w = job.w;
  int64_t start =
      line_start(&w, spot.sample, spot.z, 0, of_places) * job.channels + spot.pack * A::N;
  return {(of_places ? job.places : job.stops).data,
          start,
          top,
          left,
          axis_length(&w.y, of_places),
          axis_length(&w.x, of_places),
          (int)job.channels};
}

template <int HEIGHT, int WIDTH, typename A>
struct Held {
  typename A::Values at[HEIGHT][WIDTH];

  INLINE explicit Held(const Plane<A> &plane) {
    UNROLL for (int i = 0; i < HEIGHT * WIDTH; i++) at[i / WIDTH][i % WIDTH] =
        plane(i / WIDTH, i % WIDTH);
  }
};

// One axis of a tile that is LENGTH long. A tile of places starts where the first tap of a stop
// does.
template <int LENGTH, int SIZE, int STRIDE, bool OF_PLACES>
struct Side {
  static constexpr int BEHIND = (SIZE - 1) / STRIDE;
  static constexpr int READS =
      OF_PLACES ? (LENGTH - 1) / STRIDE + BEHIND + 1 : (LENGTH - 1) * STRIDE + SIZE;
  int own, read;  // where it starts, and where what it reads does

  INLINE Side(int tile, int padding)
      : own(tile * LENGTH - (OF_PLACES ? padding % STRIDE : 0)),
        read(OF_PLACES ? (own + padding) / STRIDE - BEHIND : own * STRIDE - padding) {}

  // The tap that joins a pixel of the tile to one that it reads, or -1.
  static INLINE int tap(int pixel, int source) {
    int tap = OF_PLACES ? pixel - (source - BEHIND) * STRIDE : source - pixel * STRIDE;
    return tap < SIZE ? tap : -1;
  }
};

// Calls visit(y, x, i, j, seen) wherever tap (i, j) joins pixel (y, x) of a tile to one of `from`.
template <int HEIGHT, typename Rows, typename Columns, typename A, typename Visit>
INLINE void each_product(const Plane<A> &from, Visit visit) {
  UNROLL for (int row = 0; row < Rows::READS; row++) {
    UNROLL for (int column = 0; column < Columns::READS; column++) {
      typename A::Values seen = from(row, column);
      UNROLL for (int y = 0; y < HEIGHT; y++) {
        UNROLL for (int x = 0; x < TILE_WIDTH; x++) {
          int i = Rows::tap(y, row), j = Columns::tap(x, column);
          if (i >= 0 && j >= 0) visit(y, x, i, j, seen);
        }
      }
    }
  }
}

template <typename A, int HEIGHT, int SIZE, int STRIDE, bool TO_PLACE>
__global__ void __launch_bounds__(TILE_THREADS, SIZE == 3 ? TILE_BLOCKS : 2)
    convolve_tiles(const __grid_constant__ ConvolutionJob job) {
  using Rows = Side<HEIGHT, SIZE, STRIDE, TO_PLACE>;
  using Columns = Side<TILE_WIDTH, SIZE, STRIDE, TO_PLACE>;
  int64_t item = (int64_t)blockIdx.x * TILE_THREADS + threadIdx.x;
  if (item >= job.pixels.items) return;
  Spot spot = job.pixels.spot(item);
  Rows rows(spot.y, job.w.y.padding);
  Columns columns(spot.x, job.w.x.padding);
  typename A::Values sums[HEIGHT][TILE_WIDTH] = {};
  Held<SIZE, SIZE, A> weight(
      {job.weight.data, spot.pack * A::N, 0, 0, SIZE, SIZE, (int)job.channels});
  auto from = plane_of<A>(job, !TO_PLACE, spot, rows.read, columns.read);
  each_product<HEIGHT, Rows, Columns>(from, [&](int y, int x, int i, int j, const auto &seen) {
    add_product(sums[y][x], seen, weight.at[i][j]);
  });
  auto to = plane_of<A>(job, TO_PLACE, spot, rows.own, columns.own);
  UNROLL for (int y = 0; y < HEIGHT; y++) {
    UNROLL for (int x = 0; x < TILE_WIDTH; x++) {
      if (to.has(y, x)) store(to.at(y, x), A::typed({}).dtype, 0, sums[y][x]);
    }
  }
}

// The weight's gradient. A thread has LINES lines of taps, and one band's tiles of stops.
template <typename A, int HEIGHT, int LINES, int SIZE, int STRIDE>
__global__ void __launch_bounds__(TILE_THREADS, TILE_BLOCKS)
    sum_tiles(const __grid_constant__ ConvolutionJob job) {
  using Rows = Side<HEIGHT, LINES, STRIDE, false>;
  using Columns = Side<TILE_WIDTH, SIZE, STRIDE, false>;
  int item = blockIdx.x * TILE_THREADS + threadIdx.x, packs = (int)job.channels / A::N;
  int share = item / packs, band = share / (SIZE / LINES), line = share % (SIZE / LINES) * LINES;
  if (band >= job.bands) return;
  typename A::Values sums[LINES][SIZE] = {};
  for (int64_t tile = band; tile < job.pixels.items; tile += job.bands) {
    Spot spot = job.pixels.spot(tile);
    spot.pack = item - share * packs;
    Rows rows(spot.y, job.w.y.padding);
    Columns columns(spot.x, job.w.x.padding);
    Held<HEIGHT, TILE_WIDTH, A> upstream(plane_of<A>(job, false, spot, rows.own, columns.own));
    auto from = plane_of<A>(job, true, spot, rows.read + line, columns.read);
    each_product<HEIGHT, Rows, Columns>(from, [&](int y, int x, int i, int j, const auto &seen) {
      add_product(sums[i][j], seen, upstream.at[y][x]);
    });
  }
  UNROLL for (int i = 0; i < LINES * SIZE; i++) {
    int64_t at = ((int64_t)share * (LINES * SIZE - 1) + i) * job.channels + (int64_t)item * A::N;
    store(job.weight.data, FLOAT32, at, sums[i / SIZE][i % SIZE]);
  }
}
