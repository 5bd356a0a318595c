// A vector by a matrix whose rows run along the summed dimension. That is one read of the matrix,
// with a row group for each row.
#include "cuda/gemm.cuh"
#include "cuda/row_group.cuh"

namespace {

enum { HELD = 4, LARGEST = 256 };

template <typename A>
__global__ void __launch_bounds__(LARGEST) multiply_rows(const __grid_constant__ Gemm gemm) {
  int64_t row = own_row();
  Line<A, HELD> x = {A::typed({gemm.a.data})}, weights = {A::typed({gemm.b.data})};
  weights.row.data += row * gemm.b.stride * dtype_size(x.row.dtype);
  Sweeps<A, HELD> sweep(row < gemm.b.size ? gemm.k : 0);
  float sum = 0;
  sweep([&](int64_t, typename A::Values w,
            typename A::Values v) { UNROLL for (int i = 0; i < WIDE; i++) sum += w[i] * v[i]; },
        weights, x);
  sum = row_group_sum(sum) * (float)gemm.scale;
  if (row >= gemm.b.size || threadIdx.x != 0) return;
  if (gemm.bias.data) sum += read_float(gemm.bias.data, x.row.dtype, row);
  write_float(gemm.out.data, gemm.out.dtype, row, sum);
}

}  // namespace

bool is_vector_gemm(const Gemm &gemm) {
  return gemm.batch == 1 && gemm.a.size == 1 && gemm.a.is_k_across && gemm.b.is_k_across &&
         dtype_is_half(gemm.dtype) && !gemm.accumulates && gemm.k % WIDE == 0 &&
         gemm.a.is_aligned(gemm.dtype) && gemm.b.is_aligned(gemm.dtype) && gemm.b.size >= 256;
}

Error vector_gemm(const Launch *launch) {
  Gemm gemm(launch);
  auto kernel = gemm.dtype == FLOAT16 ? multiply_rows<Access<float, WIDE, FLOAT16>>
                                      : multiply_rows<Access<float, WIDE, BFLOAT16>>;
  return start(launch, kernel, row_groups_for(gemm.b.size, gemm.k / WIDE, HELD, LARGEST), gemm);
}
