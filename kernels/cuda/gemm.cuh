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
};

struct Gemm {
  Factor a, b;
  DType dtype;
  Span bias, out;
  int64_t batch, k;
  double scale;
  bool accumulates;  // only into the compute type
  int squares_down, squares_across;

  explicit Gemm(const Launch *launch) {
    Product p = product_of(launch);
    a = {p.a.data, p.m, p.a.column == 1 ? p.a.row : p.a.column, p.a.batch, p.a.column == 1};
    b = {p.b.data, p.n, p.b.column == 1 ? p.b.row : p.b.column, p.b.batch, p.b.column != 1};
    dtype = launch->in[0]->dtype;
    bias = span_of(launch->in[2]);
    out = span_of(launch->out);
    batch = p.batch;
    k = p.k;
    scale = launch->attr[0];
    accumulates = launch->accumulates;
    squares_down = ceil_div(p.m, GEMM_SIDE);
    squares_across = ceil_div(p.n, GEMM_SIDE);
  }

  int64_t blocks() const { return batch * squares_down * squares_across; }

  // Blocks go down bands of squares, so that those that run together share their operands.
  INLINE void find_square(int64_t &item, int64_t &row, int64_t &column) const {
    constexpr unsigned BAND = 16;
    unsigned squares = squares_down * squares_across, place = blockIdx.x % squares;
    unsigned top = place / (BAND * squares_across) * BAND, height = min(BAND, squares_down - top);
    place -= top * squares_across;
    item = blockIdx.x / squares;
    row = (int64_t)(top + place % height) * GEMM_SIDE;
    column = (int64_t)(place / height) * GEMM_SIDE;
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
Error plain_gemm(const Launch *launch);

// Half precision, on the tensor cores of sm_80 and later.
size_t half_gemm_workspace(const Launch *launch);
Error half_gemm(const Launch *launch);

// One row of half precision by many, as in decoding.
bool is_vector_gemm(const Gemm &gemm);
Error vector_gemm(const Launch *launch);
