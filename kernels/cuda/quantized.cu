// Expanding quantised weights, and multiplying by them: a few rows by the GEMV, and many by an
// ordinary GEMM of the expanded weight.
#include "cuda/gemm_vector.cuh"
#include "cuda/pack.cuh"

extern "C" {
#include "ops/matmul.h"
}

extern const Kernel matmul_kernels[];

namespace {

// A thread has a pack of a run, or one float. `head` is as in ops/quantized.h.
template <int TYPE>
__global__ void expand(const char *blocks, Span out, int64_t items, Divider per_row, int64_t head) {
  using F = Format<TYPE>;
  EACH_ITEM(item, items) {
    int64_t from = item;
    if (head) {
      int64_t row = item, at = per_row.split(row), within = row % head, half = head / 2;
      from = (row - within + within % half * 2 + within / half) * per_row.by + at;
    }
    if constexpr (F::VALUES == 1) {
      write_as<float>(out.data, out.dtype, item, read_one(blocks, TYPE, from));
    } else {
      constexpr int PACKS = F::VALUES / WIDE;
      Run run = decode_run<TYPE>(blocks + from / PACKS * F::BYTES, from % PACKS / 4);
      int mine = from % 4;
      Run first = {{}, {mine < 2 ? run.scale[0] : run.scale[1]}, {run.minimum[0]}};
      UNROLL for (int i = 0; i < 8; i++) {
        if (i / 2 == mine) first.bytes[i % 2] = run.bytes[i];
      }
      Pack<float, WIDE> values;
      UNROLL for (int i = 0; i < WIDE; i++) values[i] = value_of<TYPE>(first, i);
      if (out.dtype != FLOAT64 && (uintptr_t)out.data % 16 == 0) {
        store(out.data, out.dtype, item * WIDE, values);
      } else {
        UNROLL for (int i = 0; i < WIDE; i++)
            write_as<float>(out.data, out.dtype, item * WIDE + i, values[i]);
      }
    }
  }
}

Error check_alignment(const char *blocks, const WeightType &type) {
  int alignment = (type.bytes | 16) & -(type.bytes | 16);
  if ((uintptr_t)blocks % alignment == 0) return nullptr;
  return fail("on a GPU, the rows of %s must start at a multiple of %d bytes", type.name,
              alignment);
}

Error expand_rows(const Launch *launch, const Part &m, int64_t count, int64_t width, Span out) {
#define KERNEL(name, ...) expand<TYPE_##name>,
  static constexpr decltype(&expand<0>) kernels[] = {BLOCK_TYPES(KERNEL) FLOAT_TYPES(KERNEL)};
  int each = weight_types[m.type].values == 1 ? 1 : WIDE;
  return start(launch, kernels[m.type], grid_for(count / each), m.data, out, count / each,
               Divider(width / each), m.interleaved);
}

Error dequantize(const Launch *launch) {
  Part m = {launch->in[0]->data, 0, (int)launch->attr[0]};
  TRY(check_alignment(m.data, weight_types[m.type]));
  return expand_rows(launch, m, array_count(launch->out), 1, span_of(launch->out));
}

VectorGemm job_of(const Launch *launch) {
  const Array *x = launch->in[QUANTIZED_X], *bias = launch->in[QUANTIZED_BIAS];
  int64_t depth = size_back(x, 1);
  int type = float_type(x->dtype);
  VectorGemm job = {x->data, depth * (int64_t)dtype_size(x->dtype), array_count(x) / depth, depth,
                    type};
  job.out = {launch->out->data, bias ? bias->data : nullptr, type, 0, 1};
  for (; job.parts < launch->inputs - QUANTIZED_PARTS; job.parts++) {
    const Array *blocks = launch->in[QUANTIZED_PARTS + job.parts];
    const double *attr = launch->attr + job.parts * PART_ATTRS;
    job.part[job.parts] = {blocks->data,          blocks->shape[1],    (int)attr[PART_TYPE],
                           (int)blocks->shape[0], (int)job.out.length, (int)attr[PART_INTERLEAVED]};
    job.out.length += blocks->shape[0];
  }
  return job;
}

// The GEMM by the expanded weight, which lies at the start of the workspace.
struct Expanded {
  Array x, weight, out;
  const Array *in[3];
  double attr[2] = {1, 0};
  size_t bytes;
  Launch launch;

  Expanded(const Launch *whole, const VectorGemm &job) : launch(*whole) {
    DType dtype = whole->out->dtype;
    auto matrix = [&](Array &a, const char *data, int64_t rows, int64_t columns) {
      int64_t shape[] = {rows, columns};
      array_init(&a, dtype, 2, shape);
      a.data = (char *)data;
    };
    matrix(x, job.vectors, job.count, job.depth);
    matrix(weight, whole->workspace, job.out.length, job.depth);
    matrix(out, job.out.data, job.count, job.out.length);
    in[0] = &x, in[1] = &weight, in[2] = whole->in[QUANTIZED_BIAS];
    bytes = round_up(array_count(&weight) * dtype_size(dtype), 512);
    launch.variant = TRANSPOSED_B, launch.inputs = 3, launch.attrs = 2;
    launch.in = in, launch.out = &out, launch.attr = attr;
    launch.workspace = whole->workspace ? whole->workspace + bytes : nullptr;
  }
};

size_t linear_workspace(const Launch *launch) {
  VectorGemm job = job_of(launch);
  if (job.fits(launch)) return 0;
  Expanded gemm(launch, job);
  return gemm.bytes + matmul_kernels->workspace(&gemm.launch);
}

Error quantized_linear(const Launch *launch) {
  VectorGemm job = job_of(launch);
  for (int i = 0; i < job.parts; i++) {
    TRY(check_alignment(job.part[i].data, weight_types[job.part[i].type]));
  }
  if (job.fits(launch)) return job.start(launch);
  Expanded gemm(launch, job);
  for (const Part *m = job.part; m < job.part + job.parts; m++) {
    Span rows = {launch->workspace + m->place * job.apart, launch->out->dtype};
    TRY(expand_rows(launch, *m, m->rows * job.depth, job.depth, rows));
  }
  return matmul_kernels->run(&gemm.launch);
}

}  // namespace

extern const Kernel quantized_kernels[] = {
    {"dequantize", dequantize}, {"quantized_linear", quantized_linear, linear_workspace}, {}};
