// Matrices in float8, as src/ops/float8.h defines them.
#include <cuda_fp8.h>

#include "cuda/matmul.cuh"
#include "cuda/row_group.cuh"
#include "device/early.cuh"

extern "C" {
#include "ops/float8.h"
}

namespace {

// Before sm_89 the conversions are long, and unrolled copies of them take long to compile.
#if __CUDA_ARCH__ >= 890
#define CONVERSION INLINE
#else
#define CONVERSION __device__ __noinline__
#endif

// Two values in 16 bits, the first in the low ones. They must be in range.
CONVERSION uint32_t encode_bytes(DType dtype, float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                  dtype == FLOAT8_E4M3 ? __NV_E4M3 : __NV_E5M2);
}

CONVERSION float2 decode_bytes(DType dtype, uint32_t bits) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)bits,
                                                   dtype == FLOAT8_E4M3 ? __NV_E4M3 : __NV_E5M2));
}

// Sizes are compared as bits, among which NaN is the largest.
INLINE uint32_t size_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

INLINE float row_group_largest(uint32_t bits) {
  return __uint_as_float(
      row_group_join(bits, 0U, [](uint32_t a, uint32_t b) { return max(a, b); }));
}

enum { HELD = 4 };  // packs, by a thread

template <typename A>
__global__ void __launch_bounds__(LARGEST_ROW_GROUP, 1)
    round_rows(RowFinder from, Span out, float *units, int64_t rows, int64_t width) {
  int64_t row = own_row();
  Line<A, HELD> x = {A::typed(from[row])};
  Sweeps<A, HELD> sweep(row < rows ? width : 0);
  uint32_t largest = 0;
  sweep(
      [&](int64_t, typename A::Values v) {
        UNROLL for (float each : v.value) largest = max(largest, size_bits(each));
      },
      x);
  float unit = float8_unit(row_group_largest(largest), out.dtype), inverse = 1 / unit;
  if (row < rows && threadIdx.x == 0) units[row] = unit;
  sweep(
      [&](int64_t at, typename A::Values v) {
        char *to = out.data + row * width + at;
        auto pair = [&](int i) {
          return encode_bytes(out.dtype, v[i] * inverse, v[(i + 1) % A::N] * inverse);
        };
        if constexpr (A::N == 1) {
          *to = (char)pair(0);
        } else {
          *(uint2 *)to = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
        }
      },
      x);
}

Error float8_round(const Launch *launch) {
  const Array *x = launch->in[0];
  bool fits = rows_fit(x) && (uintptr_t)launch->out[0].data % WIDE == 0;
  auto run = [&](auto access) {
    return start(launch, round_rows<decltype(access)>,
                 row_groups_for(x->shape[0], x->shape[1] / access.N, HELD), RowFinder(x),
                 span_of(launch->out), (float *)launch->out[1].data, x->shape[0], x->shape[1]);
  };
  if (!fits) return run(Access<float, 1>());
  if (x->dtype == FLOAT32) return run(Access<float, WIDE, FLOAT32>());
  return with_half(x->dtype,
                   [&](auto half) { return run(Access<float, WIDE, decltype(half)::value>()); });
}

// A thread transposes a square in its registers, and a warp has 8 squares down and 4 across: it
// reads pairs of sectors and writes whole cache lines.
enum { SIDE = FLOAT8_MULTIPLE, DOWN = 8, ACROSS = WARP / DOWN, RESIDENT = 2 };

struct Transposition {
  const char *from;
  const float *units;
  char *to;
  float *new_units;
  int64_t rows, columns, pitch, patches;  // a patch is a warp's squares
  Divider patches_across;
};

struct Square {
  Words<SIDE / 4> line[SIDE];
  int64_t row, column;

  INLINE bool is_inside(const Transposition &job) const {
    return row < job.rows && column < job.columns;
  }

  // Patches go from first to last, since a generated kernel leaves its first rows in the cache.
  INLINE void fetch(const Transposition &job, int64_t patch) {
    int lane = threadIdx.x % WARP;
    column = (job.patches_across.split(patch) * ACROSS + lane % ACROSS) * SIDE;
    row = (patch * DOWN + lane / ACROSS) * SIDE;
    UNROLL for (int i = 0; i < SIDE; i++) {
      line[i] = {};
      if (row + i < job.rows && column < job.columns)
        line[i] = *(const Words<SIDE / 4> *)(job.from + (row + i) * job.columns + column);
    }
  }

  template <DType T>
  INLINE void store(const Transposition &job, float inverse) const {
    float factor[SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) factor[i] =
        job.units[smaller(row + i, job.rows - 1)] * inverse;
    UNROLL for (int j = 0; j < SIDE; j += 2) {
      Words<SIDE / 4> left = {}, right = {};
      UNROLL for (int i = 0; i < SIDE; i += 2) {
        float2 a = decode_bytes(T, line[i].word[j / 4] >> j % 4 * 8);
        float2 b = decode_bytes(T, line[i + 1].word[j / 4] >> j % 4 * 8);
        left.word[i / 4] |= encode_bytes(T, a.x * factor[i], b.x * factor[i + 1]) << i % 4 * 8;
        right.word[i / 4] |= encode_bytes(T, a.y * factor[i], b.y * factor[i + 1]) << i % 4 * 8;
      }
      *(Words<SIDE / 4> *)(job.to + (column + j) * job.pitch + row) = left;
      *(Words<SIDE / 4> *)(job.to + (column + j + 1) * job.pitch + row) = right;
    }
  }
};

// Every block reads all the units, so there are no more blocks than fit on the card at once.
template <DType T>
__global__ void __launch_bounds__(BLOCK, RESIDENT)
    transpose_squares(const __grid_constant__ Transposition job) {
  admit_next();
  await_earlier();
  int64_t patch = (blockIdx.x * BLOCK + threadIdx.x) / WARP;
  Square square;
  square.fetch(job, patch);
  uint32_t largest = 0;
  _Pragma("unroll 8") for (int64_t i = threadIdx.x; i < job.rows / 4; i += BLOCK) {
    uint4 four = ((const uint4 *)job.units)[i];
    largest = max(max(largest, max(four.x, four.y)), max(four.z, four.w));
  }
  if (threadIdx.x < job.rows % 4)
    largest = max(largest, size_bits(job.units[job.rows - 1 - threadIdx.x]));
  float unit = row_group_largest(largest), inverse = 1 / unit;
  EACH_ITEM(i, job.columns) job.new_units[i] = unit;
  while (patch < job.patches) {
    if (square.is_inside(job)) square.store<T>(job, inverse);
    patch += gridDim.x * (BLOCK / WARP);
    square.fetch(job, patch);
  }
}

Error float8_transpose(const Launch *launch) {
  const Array *x = launch->in[0], *out = launch->out;
  if (((uintptr_t)x->data | (uintptr_t)launch->in[1]->data | (uintptr_t)out->data) % 16 != 0) {
    return fail("the values and the units must start at multiples of 16 bytes");
  }
  int64_t across = ceil_div(x->shape[1], ACROSS * SIDE);
  int64_t patches = across * ceil_div(x->shape[0], DOWN * SIDE);
  Transposition job = {x->data,        (const float *)launch->in[1]->data,
                       out->data,      (float *)out[1].data,
                       x->shape[0],    x->shape[1],
                       out->shape[1],  patches,
                       Divider(across)};
  int64_t blocks = ceil_div(patches, BLOCK / WARP);
  int64_t turns = ceil_div(blocks, RESIDENT * gpu_of(launch->device).processors);
  return start(
      launch,
      x->dtype == FLOAT8_E4M3 ? transpose_squares<FLOAT8_E4M3> : transpose_squares<FLOAT8_E5M2>,
      {ceil_div(blocks, turns), BLOCK, 0, {true}}, job);
}

__global__ void widen(Span values, const float *units, uint32_t *out, int64_t pairs,
                      Divider pairs_a_unit) {
  EACH_ITEM(i, pairs) {
    float2 pair = decode_bytes(values.dtype,
                               (uint8_t)values.data[2 * i] | (uint8_t)values.data[2 * i + 1] << 8);
    float unit = units[pairs_a_unit.quotient(i)];
    out[i] = encode_pair(BFLOAT16, pair.x * unit, pair.y * unit);
  }
}

size_t scaled_workspace(const Launch *launch) {
  if (multiplies_float8(launch)) return matmul_workspace(launch);
  Widened w;
  widened_init(&w, launch);
  return w.bytes + matmul_workspace(&w.matmul);
}

Error scaled_linear(const Launch *launch) {
  if (multiplies_float8(launch)) return matmul(launch);
  Widened w;
  widened_init(&w, launch);
  for (int i = SCALED_A; i <= SCALED_B; i++) {
    int64_t pairs = array_count(w.in[i]) / 2;
    TRY(start(launch, widen, grid_for(pairs), span_of(launch->in[i]),
              (const float *)launch->in[SCALED_A_UNITS + i]->data, (uint32_t *)w.in[i]->data, pairs,
              Divider(pairs / launch->in[SCALED_A_UNITS + i]->shape[0])));
  }
  return matmul(&w.matmul);
}

}  // namespace

extern const Kernel float8_kernels[] = {{"float8_round", float8_round},
                                        {"float8_transpose", float8_transpose},
                                        {"scaled_linear", scaled_linear, scaled_workspace},
                                        {}};
