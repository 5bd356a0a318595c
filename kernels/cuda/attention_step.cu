// Attention of one query for each head to a cache whose length is on the device. Such a step only
// reads, so it needs no tensor cores: a block takes one query and a stretch of keys, and a team
// each key.
#include "cuda/maths.cuh"
#include "ops/attention.h"

namespace {

enum { THREADS = 512, WIDEST = WARP * WIDE, STRETCH = 512 };

// [B, H, 1 or S, ...], in bytes. A size of 1 has a stride of 0.
struct Strided {
  const char *data;
  int64_t stride[4];

  explicit Strided(const Array *a) : data(a ? a->data : nullptr), stride() {
    for (int d = 0; a && d < 4; d++) stride[d] = stride_back(a, 4 - d) * dtype_size(a->dtype);
  }

  INLINE const char *at(int64_t b, int64_t h, int64_t i) const {
    return data + b * stride[0] + h * stride[1] + i * stride[2];
  }
};

// The values of some keys, weighed by e^(score - top), and the sum of those weights.
struct Mixture {
  float top, sum, value[WIDEST];
};

struct Job {
  Strided q, k, v, mask, out;
  Span length;
  DType dtype;
  int H, sharers, S, width, parts;
  float scale;
  Mixture *partials;
  Alarm alarm;
};

// Feature `x` of the mixture of `count` others, each of which is `step` floats after the last.
INLINE Pack<float, 3> mix(const float *first, int count, int step, int x) {
  float top = -INFINITY, sum = 0, value = 0;
#pragma unroll 16
  for (int i = 0; i < count; i++) top = fmaxf(top, first[i * step]);
#pragma unroll 16
  for (int i = 0; i < count; i++) {
    float share = share_of(first[i * step] - (top == -INFINITY ? 0 : top));
    sum += share * first[i * step + 1];
    value += share * first[i * step + 2 + x];
  }
  return {{top, sum, value}};
}

INLINE void write_out(const Job &job, int query, Pack<float, 3> mixed) {
  char *out = (char *)job.out.at(query / job.H, query % job.H, 0);
  write_float(out, job.dtype, threadIdx.x, mixed[1] == 0 ? 0 : mixed[2] / mixed[1]);
}

INLINE int64_t length_of(const Job &job) {
  int64_t length = read_integer(job.length.data, job.length.dtype, 0);
  return length == 0 || job.alarm.admits(length, job.S) ? length : 0;
}

template <typename A>
__global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Job job, int size) {
  extern __shared__ float of_team[];  // as Mixtures of `size` packs
  int query = blockIdx.x / job.parts, b = query / job.H, h = query % job.H;
  int team = threadIdx.x / size, teams = THREADS / size, at = threadIdx.x % size * WIDE;
  constexpr int AHEAD = A::AHEAD;
  DType dtype = A::typed({}).dtype;
  typename A::Values q = {}, value = {};
  if (at < job.width) q = load<float, WIDE>(job.q.at(b, h, 0), dtype, at);
  const char *mask = job.mask.data ? job.mask.at(b, h, 0) : nullptr;
  int64_t begin = blockIdx.x % job.parts * (int64_t)STRETCH;
  int64_t end = smaller(begin + STRETCH, length_of(job));
  float top = -INFINITY, sum = 0;
  for (int64_t first = begin; first < end; first += AHEAD * teams) {
    Fetched<float, WIDE> keys[AHEAD] = {}, values[AHEAD] = {};
    bool is_seen[AHEAD];
    UNROLL for (int n = 0; n < AHEAD; n++) {
      int64_t j = first + n * teams + team;
      is_seen[n] = j < end && (!mask || mask[j * job.mask.stride[3]]);
      if (!is_seen[n] || at >= job.width) continue;
      keys[n].fetch(job.k.at(b, h / job.sharers, j), dtype, at);
      values[n].fetch(job.v.at(b, h / job.sharers, j), dtype, at);
    }
    UNROLL for (int n = 0; n < AHEAD; n++) {
      if (first + n * teams >= end) break;
      auto k = keys[n].decode(dtype), v = values[n].decode(dtype);
      float score = 0, before = top;
      UNROLL for (int i = 0; i < WIDE; i++) score += q[i] * k[i];
      for (int distance = 1; distance < size; distance *= 2) score += exchange(score, distance);
      score = is_seen[n] ? score * job.scale : -INFINITY;
      top = fmaxf(top, score);
      float shift = top == -INFINITY ? 0 : top;
      float shrink = share_of(before - shift), weight = share_of(score - shift);
      sum = sum * shrink + weight;
      UNROLL for (int i = 0; i < WIDE; i++) value[i] = value[i] * shrink + weight * v[i];
    }
  }
  int step = 2 + size * WIDE;
  float *mine = of_team + team * step;
  if (at == 0) mine[0] = top, mine[1] = sum;
  UNROLL for (int i = 0; i < WIDE; i++) mine[2 + at + i] = value[i];
  __syncthreads();
  if (threadIdx.x >= job.width) return;
  Pack<float, 3> mixed = mix(of_team, teams, step, threadIdx.x);
  if (job.parts == 1) return write_out(job, query, mixed);
  Mixture &partial = job.partials[blockIdx.x];
  if (threadIdx.x == 0) partial.top = mixed[0], partial.sum = mixed[1];
  partial.value[threadIdx.x] = mixed[2];
}

__global__ void join_parts(const __grid_constant__ Job job) {
  const float *first = &job.partials[(int64_t)blockIdx.x * job.parts].top;
  write_out(job, blockIdx.x, mix(first, job.parts, sizeof(Mixture) / sizeof(float), threadIdx.x));
}

int64_t queries_of(const Launch *launch) {
  return array_count(launch->out) / launch->out->shape[3];
}
int parts_of(const Launch *launch) { return ceil_div(launch->in[1]->shape[2], STRETCH); }

size_t partial_bytes(const Launch *launch) {
  return parts_of(launch) == 1 ? 0 : queries_of(launch) * parts_of(launch) * sizeof(Mixture);
}

Error attention_step(const Launch *launch) {
  const Array *q = launch->in[0], *k = launch->in[1];
  if (launch->compute != FLOAT32 || q->shape[3] % WIDE != 0 || q->shape[3] > WIDEST ||
      launch->out->shape[3] != q->shape[3]) {
    return fail("the kernel needs one head size of 8, 16, ... or 256, and no float64");
  }
  Job job = {Strided(q),
             Strided(k),
             Strided(launch->in[2]),
             Strided(launch->in[STEP_MASK]),
             Strided(launch->out),
             span_of(launch->in[STEP_LENGTH]),
             q->dtype};
  job.H = q->shape[1], job.sharers = job.H / k->shape[1];
  job.S = k->shape[2], job.width = q->shape[3], job.parts = parts_of(launch);
  job.scale = (float)launch->attr[0];
  job.partials = (Mixture *)launch->workspace, job.alarm = alarm_of(launch);
  int size = power_of_two_above(job.width / WIDE, WARP);
  Grid grid = {queries_of(launch) * job.parts, THREADS,
               THREADS / size * (2 + size * WIDE) * sizeof(float)};
  auto kernel = q->dtype == FLOAT32   ? attend<Access<float, WIDE, FLOAT32>>
                : q->dtype == FLOAT16 ? attend<Access<float, WIDE, FLOAT16>>
                                      : attend<Access<float, WIDE, BFLOAT16>>;
  TRY(start(launch, kernel, grid, job, size));
  return job.parts == 1 ? nullptr
                        : start(launch, join_parts, {queries_of(launch), dim3(job.width)}, job);
}

}  // namespace

extern const Kernel attention_step_kernels[] = {{"attention_step", attention_step, partial_bytes},
                                                {}};
