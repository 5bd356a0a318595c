// Matrix products: through cuBLASLt, or through neap's own kernels where it has none or they are
// asked for. cuBLASLt is column-major, so it is given the transposed product: b first, then a.
#include <cublasLt.h>

#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cuda/gemm.cuh"
#include "cuda/graph.cuh"
#include "cuda/matmul.cuh"

extern "C" {
#include "ops/float8.h"
}

namespace {

constexpr size_t MOST_WORKSPACE = 32 << 20, MOST_PLANS = 4096, MOST_CHOICES = 16,
                 UNIT_ALIGNMENT = 16;

// Tensor cores add up float8 products in about 14 bits. To this depth, that errs about as much as
// rounding the sum to bfloat16 does, so it is not worth the time to move partial sums to float32.
constexpr int64_t DEEPEST_FAST_SUM = 16384;

// All that a plan depends on. It has no padding, and is compared as bytes.
struct Problem {
  int64_t device, dtype, out_dtype, uses_tf32, has_row_units, is_timed, batch, k;
  struct Operand {
    int64_t dtype, size, stride, batch, is_k_across, alignment;
  } a, b;
  int64_t bias_alignment, out_alignment;

  std::string_view bytes() const { return {(const char *)this, sizeof *this}; }
  bool operator==(const Problem &other) const { return bytes() == other.bytes(); }
  size_t operator()(const Problem &p) const { return std::hash<std::string_view>()(p.bytes()); }
};

struct Plan {
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  std::vector<cublasLtMatmulHeuristicResult_t> choices;  // one, unless they have yet to be timed
  size_t workspace;
};

int64_t alignment_of(const void *data, int64_t batch_bytes) {
  uintptr_t bits = (uintptr_t)data | batch_bytes | 256;
  return bits & -bits;
}

Problem problem_of(const Launch *launch, const Gemm &gemm) {
  auto operand = [&](const Factor &f, int i) {
    int64_t alignment = alignment_of(f.data, f.batch * dtype_size(gemm.dtype));
    return Problem::Operand{launch->in[i]->dtype, f.size,   f.stride, f.batch,
                            f.is_k_across,        alignment};
  };
  int64_t out_bytes = gemm.a.size * gemm.b.size * dtype_size(gemm.out.dtype);
  return {launch->device,
          gemm.dtype,
          gemm.out.dtype,
          gemm.dtype == FLOAT32 && launch->matmul & ALLOW_TF32,
          dtype_is_float8(gemm.dtype) && !has_lone_units(launch),
          launch->matmul & TIMES_ALGORITHMS && !gemm.accumulates,
          gemm.batch,
          gemm.k,
          operand(gemm.a, 0),
          operand(gemm.b, 1),
          gemm.bias.data ? alignment_of(gemm.bias.data, 0) : 0,
          alignment_of(gemm.out.data, gemm.batch > 1 ? out_bytes : 0)};
}

cublasLtHandle_t handle_of(Device device) {
  static cublasLtHandle_t handles[MAX_DEVICES];
  static std::once_flag made[MAX_DEVICES];
  stream_of(device, 0);
  std::call_once(made[device], [&] { cublasLtCreate(&handles[device]); });
  return handles[device];
}

cudaDataType type_of(int64_t dtype) {
  if (dtype_is_half((DType)dtype)) return dtype == BFLOAT16 ? CUDA_R_16BF : CUDA_R_16F;
  if (dtype_is_float8((DType)dtype)) return dtype == FLOAT8_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return dtype == FLOAT64 ? CUDA_R_64F : CUDA_R_32F;
}

template <typename Set, typename Target, typename Name, typename Value>
void set(Set setter, Target *target, Name name, Value value) {
  setter(target, name, &value, sizeof value);
}

void describe(cublasLtMatrixLayout_t layout, const Problem &p, int64_t dtype, int64_t across,
              int64_t down, int64_t stride, int64_t batch) {
  cublasLtMatrixLayoutInit(layout, type_of(dtype), across, down, stride);
  if (p.batch == 1) return;
  set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, (int)p.batch);
  set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch);
}

void describe(cublasLtMatrixLayout_t layout, const Problem &p, const Problem::Operand &x) {
  describe(layout, p, x.dtype, x.is_k_across ? p.k : x.size, x.is_k_across ? x.size : p.k, x.stride,
           x.batch);
}

Plan make_plan(const Problem &p) {
  Plan plan = {};
  cublasComputeType_t compute = p.dtype == FLOAT64 ? CUBLAS_COMPUTE_64F
                                : p.uses_tf32      ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                   : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDescInit(&plan.product, compute, type_of(dtype_compute((DType)p.dtype)));
  auto attribute = [&](auto name, auto value) {
    set(cublasLtMatmulDescSetAttribute, &plan.product, name, value);
  };
  attribute(CUBLASLT_MATMUL_DESC_TRANSA, p.b.is_k_across ? CUBLAS_OP_T : CUBLAS_OP_N);
  attribute(CUBLASLT_MATMUL_DESC_TRANSB, p.a.is_k_across ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (p.bias_alignment) {
    attribute(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    attribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias_alignment);  // read for its alignment
  }
  if (p.has_row_units) {
    attribute(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    attribute(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
  }
  if (dtype_is_float8((DType)p.dtype)) {
    attribute(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, UNIT_ALIGNMENT);
    attribute(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, UNIT_ALIGNMENT);
    attribute(CUBLASLT_MATMUL_DESC_FAST_ACCUM,
              (int8_t)(p.out_dtype == BFLOAT16 && p.k <= DEEPEST_FAST_SUM));
  }
  describe(&plan.a, p, p.a);
  describe(&plan.b, p, p.b);
  describe(&plan.out, p, p.out_dtype, p.b.size, p.a.size, p.b.size, p.a.size * p.b.size);

  cublasLtMatmulPreferenceOpaque_t wishes;
  cublasLtMatmulPreferenceInit(&wishes);
  auto wish = [&](auto name, auto value) {
    set(cublasLtMatmulPreferenceSetAttribute, &wishes, name, value);
  };
  uint32_t out_alignment = smaller(p.out_alignment, p.bias_alignment ? p.bias_alignment : 256);
  wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE);
  if (dtype_is_half((DType)p.out_dtype)) {  // partial sums must not be rounded to it
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)p.b.alignment);
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)p.a.alignment);
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
  int found = 0;
  plan.choices.resize(p.is_timed ? MOST_CHOICES : 1);
  cublasLtMatmulAlgoGetHeuristic(handle_of(p.device), &plan.product, &plan.b, &plan.a, &plan.out,
                                 &plan.out, &wishes, plan.choices.size(), plan.choices.data(),
                                 &found);
  plan.choices.resize(found);
  for (const auto &choice : plan.choices)
    plan.workspace = larger(plan.workspace, choice.workspaceSize);
  return plan;
}

// Null if the product is for our own kernels.
Plan *plan_of(const Launch *launch, const Gemm &gemm) {
  if (launch->matmul & OWN_GEMM || launch->compute == INT64 || gemm.k == 0) return nullptr;
  if (is_vector_gemm(gemm)) return nullptr;
  // With unaligned rows, cuBLASLt's kernels are slower than ours, if ours can fill the card.
  bool is_aligned =
      gemm.a.is_aligned(gemm.dtype) && gemm.b.is_aligned(gemm.dtype) && gemm.b.size % WIDE == 0;
  if (!is_aligned && has_tensor_cores(launch) && smaller(gemm.a.size, gemm.b.size) >= GEMM_SIDE &&
      gemm.blocks() >= 2 * gpu_of(launch->device).processors) {
    return nullptr;
  }
  thread_local std::unordered_map<Problem, Plan, Problem> plans;
  Problem problem = problem_of(launch, gemm);
  auto known = plans.find(problem);
  if (known == plans.end()) {
    if (plans.size() == MOST_PLANS) plans.clear();
    known = plans.emplace(problem, make_plan(problem)).first;
  }
  return known->second.choices.empty() ? nullptr : &known->second;
}

cublasStatus_t multiply(const Launch *launch, const Gemm &gemm, Plan &plan, size_t choice) {
  double wide[] = {gemm.scale, (double)gemm.accumulates};
  float narrow[] = {(float)gemm.scale, (float)gemm.accumulates};
  auto factor = [&](int i) { return gemm.dtype == FLOAT64 ? (void *)&wide[i] : &narrow[i]; };
  return cublasLtMatmul(handle_of(launch->device), &plan.product, factor(0), gemm.b.data, &plan.b,
                        gemm.a.data, &plan.a, factor(1), gemm.out.data, &plan.out, gemm.out.data,
                        &plan.out, &plan.choices[choice].algo, launch->workspace,
                        plan.choices[choice].workspaceSize,
                        stream_of(launch->device, launch->stream));
}

void keep_fastest(const Launch *launch, const Gemm &gemm, Plan &plan) {
  double operations = 2.0 * gemm.batch * gemm.a.size * gemm.b.size * gemm.k;
  int runs = (int)fmin(ceil(3e11 / operations), 16);
  auto run = [&](size_t choice) { return !multiply(launch, gemm, plan, choice); };
  plan.choices = {plan.choices[fastest_of(launch, plan.choices.size(), runs, run)]};
}

}  // namespace

// cuBLASLt takes a unit for each row on Hopper alone.
bool multiplies_float8(const Launch *launch) {
  auto at = [&](int i) { return (uintptr_t)launch->in[i]->data; };
  return gpu_of(launch->device).capability == 90 &&
         (at(SCALED_A_UNITS) | at(SCALED_B_UNITS)) % UNIT_ALIGNMENT == 0 &&
         plan_of(launch, Gemm(launch));
}

size_t matmul_workspace(const Launch *launch) {
  if (const Plan *plan = plan_of(launch, Gemm(launch))) return plan->workspace;
  return has_tensor_cores(launch) ? half_gemm_workspace(Gemm(launch)) : 0;
}

Error matmul(const Launch *launch) {
  Gemm gemm(launch);
  if (is_vector_gemm(gemm)) return vector_gemm(launch);
  Plan *plan = plan_of(launch, gemm);
  if (!plan && has_tensor_cores(launch)) return half_gemm(launch, gemm, launch->workspace);
  if (!plan) return plain_gemm(launch, gemm);
  auto point = [&](auto name, int i) {
    set(cublasLtMatmulDescSetAttribute, &plan->product, name, launch->in[i]->data);
  };
  bool is_scaled = dtype_is_float8(gemm.dtype);
  if (gemm.bias.data) point(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 2);
  if (is_scaled) point(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, SCALED_B_UNITS);
  if (is_scaled) point(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, SCALED_A_UNITS);
  if (plan->choices.size() > 1 && !is_capturing(launch)) keep_fastest(launch, gemm, *plan);
  cublasStatus_t status = multiply(launch, gemm, *plan, 0);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED && !is_scaled) return plain_gemm(launch, gemm);
  return status ? fail("cuBLASLt: %s", cublasLtGetStatusString(status)) : nullptr;
}

extern const Kernel matmul_kernels[] = {{"matmul", matmul, matmul_workspace}, {}};
