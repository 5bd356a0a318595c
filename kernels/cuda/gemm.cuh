// neap's own matrix products. A block makes a square of the result.
#pragma once

#include "cuda/pack.cuh"

extern "C" {
#include "ops/matmul.h"
}

enum { GEMM_SIDE = 128 };

// One operand, as `size` lines along the summed dimension.
struct Factor {
  char *data;
  int64_t size, stride, batch;  // `stride` is of the dimension whose stride is not 1
  bool is_k_across;             // the summed dimension has stride 1

  bool is_aligned(DType dtype) const {
    return ((uintptr_t)data | (stride | batch) * dtype_size(dtype)) % 16 == 0;
  }

  INLINE int64_t offset(int64_t item, int64_t line, int64_t k) const {
    return item * batch + (is_k_across ? line * stride + k : k * stride + line);
  }
};

// Part of a grouped GEMM: some rows of an item, or its stretch of the summed dimension.
struct alignas(16) Share {
  int item, first, count;
};

// A block's work. The sizes are what remains from its corner on, so they may pass its edges.
struct Square {
  int64_t a, b, out;  // where it starts in each, in elements
  int column, rows, columns, depth;
};

struct Gemm {
  Factor a, b;
  DType dtype;
  Span bias, out;
  int64_t batch, k;
  double scale;
  bool accumulates;  // only into the compute type
  int squares_down, squares_across;

  // Of a grouped GEMM: with `cuts_rows`, one for each square down, and otherwise for each item.
  const Share *shares = nullptr;
  bool cuts_rows = false;

  Gemm(const Launch *launch, const Product &p) {
    a = {p.a.data, p.m, p.a.column == 1 ? p.a.row : p.a.column, p.a.batch, p.a.column == 1};
    b = {p.b.data, p.n, p.b.column == 1 ? p.b.row : p.b.column, p.b.batch, p.b.column != 1};
    dtype = launch->in[0]->dtype;
    bias = {};
    out = span_of(launch->out);
    batch = p.batch;
    k = p.k;
    scale = 1;
    accumulates = launch->accumulates;
    squares_down = ceil_div(p.m, GEMM_SIDE);
    squares_across = ceil_div(p.n, GEMM_SIDE);
  }

  explicit Gemm(const Launch *launch) : Gemm(launch, product_of(launch)) {
    bias = span_of(launch->in[2]);
    scale = launch->attr[0];
  }

  int64_t blocks() const { return (cuts_rows ? 1 : batch) * squares_down * squares_across; }

  // Blocks go down bands of squares, so that those that run together share their operands.
  INLINE Square find_square() const {
    constexpr unsigned BAND = 16;
    unsigned squares = squares_down * squares_across, place = blockIdx.x % squares;
    unsigned top = place / (BAND * squares_across) * BAND, height = min(BAND, squares_down - top);
    place -= top * squares_across;
    int item = blockIdx.x / squares, down = top + place % height, first_k = 0, depth = k;
    int64_t row = (int64_t)down * GEMM_SIDE, rows = a.size - row, out_row = item * a.size + row;
    if (shares && cuts_rows) {
      Share share = shares[down];
      item = share.item, out_row = row = share.first, rows = share.count;
    } else if (shares) {
      Share share = shares[item];
      item = share.item, first_k = share.first, depth = share.count, out_row = item * a.size + row;
    }
    int column = place / height * GEMM_SIDE;
    return {a.offset(item, row, first_k),
            b.offset(item, column, first_k),
            out_row * b.size + column,
            column,
            (int)rows,
            (int)(b.size - column),
            depth};
  }
};

// Calls `run` with how each operand lies, as constants.
template <typename Run>
Error with_layouts(const Gemm &gemm, Run run) {
  auto with_a = [&](auto b) {
    return gemm.a.is_k_across ? run(std::true_type(), b) : run(std::false_type(), b);
  };
  return gemm.b.is_k_across ? with_a(std::true_type()) : with_a(std::false_type());
}

// Any dtype, on the ordinary cores.
Error plain_gemm(const Launch *launch, const Gemm &gemm);

// Half precision, on the tensor cores of sm_80 and later.
static inline bool has_tensor_cores(const Launch *launch) {
  return dtype_is_half(launch->in[0]->dtype) && gpu_of(launch->device).capability >= 80;
}

size_t half_gemm_workspace(const Gemm &gemm);
Error half_gemm(const Launch *launch, Gemm gemm, char *workspace);

// Grouped, in half precision with aligned rows, on Hopper.
bool is_hopper_grouped(const Launch *launch, const Gemm &gemm);
Error hopper_grouped(const Launch *launch, const Gemm &gemm);

// One row of half precision by many, as in decoding.
bool is_vector_gemm(const Gemm &gemm);
Error vector_gemm(const Launch *launch);
