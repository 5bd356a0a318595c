// The built instances of the GEMV template, which read their sizes and types from their arguments.
#include "cuda/gemm_vector.cuh"

#include "cuda/gemm.cuh"

namespace {

enum { WARPS = 4, MOST_STAGES = 4, STAGE_ROOM = 36 << 10, MOST_PASSES = 4 };
enum { THREADS = (WARPS + 1) * WARP };

// What a block takes. With no tensor cores it is little, which keeps the code short.
struct Band {
  int vectors, height;

  __host__ __device__ constexpr Band(int type, int capability)
      : vectors(type != TYPE_f32 && capability >= 80 ? 16 : 4), height(vectors > 4 ? 16 : 8) {}
};

// The types of matrices for vectors of one: those of blocks, and its own.
__host__ __device__ constexpr unsigned types_for(int type) {
  return ((1U << TYPE_f32) - 1) | 1U << type;
}

template <int X>
__global__ void __launch_bounds__(THREADS, 3)
    multiply(const __grid_constant__ VectorGemm job, Sizes sizes) {
#ifdef __CUDA_ARCH__
  constexpr Band BAND(X, __CUDA_ARCH__ / 10);
  constexpr int ROWS = BAND.vectors, HEIGHT = BAND.height;
  extern __shared__ __align__(128) char shared[];
  int part = 0, first = blockIdx.y * ROWS;
  while (part + 1 < job.parts && blockIdx.x >= job.part[part + 1].first_block) part++;
  sizes.count = min(sizes.count - first, ROWS);
  Results out = job.out;
  out.data += first * out.length * (out.type == TYPE_f32 ? 4 : 2);
  admit_next();
  Gemv<X, types_for(X), ROWS, HEIGHT, WARPS, 1, 1> gemv(job.part[part], sizes, shared);
  if (!gemv.start(false)) return;
  await_earlier();
  gemv.run({job.vectors + first * job.apart, job.apart}, out);
#endif
}

VectorGemm job_of(const Gemm &gemm) {
  int type = float_type(gemm.dtype), size = dtype_size(gemm.dtype);
  VectorGemm job = {gemm.a.data, gemm.a.stride * size, gemm.a.size, gemm.k, type};
  job.out = {gemm.out.data, gemm.bias.data,    float_type(gemm.out.dtype),
             gemm.b.size,   (float)gemm.scale, gemm.accumulates};
  job.part[job.parts++] = {gemm.b.data, gemm.b.stride * size, type, (int)gemm.b.size};
  return job;
}

}  // namespace

bool VectorGemm::fits(const Launch *launch) const {
  bool all = count <= MOST_PASSES * Band(type, gpu_of(launch->device).capability).vectors &&
             depth % WIDE == 0 && depth < 1 << 28 && out.length < 1 << 30;
  uint64_t low_bits = (uintptr_t)vectors | apart;
  for (int i = 0; i < parts; i++) {
    all = all && types_for(type) >> part[i].type & 1;
    if (weight_types[part[i].type].values == 1)
      low_bits |= (uintptr_t)part[i].data | part[i].stride;
  }
  return all && low_bits % 16 == 0;
}

Error VectorGemm::start(const Launch *launch) {
  auto [rows, height] = Band(type, gpu_of(launch->device).capability);
  int blocks = 0, widest = 0;
  for (Part *m = part; m < part + parts; m++) {
    const WeightType &format = weight_types[m->type];
    m->first_block = blocks, blocks += m->blocks = ceil_div(m->rows, height);
    widest = larger(widest, WARPS * WARP_COLUMNS / format.values * format.bytes);
  }
  Sizes sizes = {(int)count, (int)depth, 0, height * (widest + ROW_SLACK)};
  sizes.stages = smaller(STAGE_ROOM / sizes.stage_bytes, MOST_STAGES);
  size_t shared = BARRIER_BYTES + sizes.stages * sizes.stage_bytes + 4 * WARPS * rows * height;
  auto kernel = type == TYPE_f32   ? multiply<TYPE_f32>
                : type == TYPE_f16 ? multiply<TYPE_f16>
                                   : multiply<TYPE_bf16>;
  void *arguments[] = {this, &sizes};
  return start_kernel(launch, (const void *)kernel, dim3(blocks, ceil_div(count, rows)), THREADS,
                      shared, {true}, arguments);
}

bool is_vector_gemm(const Gemm &gemm) {
  return gemm.batch == 1 && gemm.a.size == 1 && gemm.a.is_k_across && gemm.b.is_k_across &&
         dtype_is_half(gemm.dtype) && gemm.k >= 256 && gemm.k % WIDE == 0 && gemm.k < 1 << 28 &&
         gemm.a.is_aligned(gemm.dtype) && gemm.b.is_aligned(gemm.dtype) && gemm.b.size >= 256 &&
         gemm.b.size < 1 << 30;
}

Error vector_gemm(const Launch *launch) { return job_of(Gemm(launch)).start(launch); }
