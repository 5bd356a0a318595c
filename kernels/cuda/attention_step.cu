// Attention of one query for each head to a cache whose length is on the device. Such a step only
// reads, so it needs no tensor cores: a block takes one query and a stretch of keys, and a row
// group each key. Where queries are too few to fill the GPU, a cluster of blocks shares each
// stretch.
#include "cuda/maths.cuh"
#include "device/early.cuh"
#include "ops/attention.h"

namespace {

// Blocks are small, so that they find room beside the kernels that are still running.
enum { THREADS = 256, WIDEST = WARP * WIDE, AHEAD = 4, CLUSTER = 8, KEYS_A_BLOCK = 256 };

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
  const int64_t *length;
  DType dtype;
  int H, sharers, S, width, parts, cluster;
  float scale;
  Mixture *partials;
  ErrorFlag flag;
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

INLINE void write_out(char *out, DType dtype, Pack<float, 3> mixed) {
  write_float(out, dtype, threadIdx.x, mixed[1] == 0 ? 0 : mixed[2] / mixed[1]);
}

INLINE int64_t length_of(const Job &job) {
  int64_t length = *job.length;
  return length == 0 || job.flag.admits(length, job.S) ? length : 0;
}

INLINE void prefetch(const char *data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

// Where a cluster's blocks send their mixtures: the first block's shared memory. A barrier there
// counts the bytes, so the senders need no fence and do not wait.
struct Inbox {
  uint64_t barrier;
  Mixture of_block[CLUSTER];

#if __CUDA_ARCH__ >= 900
  static INLINE uint32_t address(const void *at) { return __cvta_generic_to_shared(at); }

  INLINE void open(int width) {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)),
          "r"(CLUSTER * (2 + width) * 4)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  INLINE void send(float &to, float x) {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, 0;"
        "mapa.shared::cluster.u32 barrier, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [barrier];}" ::"r"(
            address(&to)),
        "r"(address(&barrier)), "f"(x)
        : "memory");
  }

  INLINE void await() {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
        "@!done bra again;}" ::"r"(address(&barrier))
        : "memory");
  }
#else
  INLINE void open(int) {}
  INLINE void send(float &, float) {}
  INLINE void await() {}
#endif
};

// A row group has SIZE threads.
template <DType STORED, int SIZE>
__global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Job job) {
  constexpr int ROW_GROUPS = THREADS / SIZE, STEP = 2 + SIZE * WIDE;
  __shared__ float of_row_group[ROW_GROUPS][STEP];
  __shared__ Inbox inbox;
  int part = blockIdx.x / job.cluster, rank = blockIdx.x % job.cluster;
  int query = part / job.parts, b = query / job.H, h = query % job.H;
  int row_group = threadIdx.x / SIZE, at = threadIdx.x % SIZE * WIDE;
  int apart = ROW_GROUPS * job.cluster, stretch = KEYS_A_BLOCK * job.cluster;
  int64_t start = part % job.parts * (int64_t)stretch, first = start + rank * ROW_GROUPS;
  const char *key_rows = job.k.at(b, h / job.sharers, row_group) + at * dtype_size(STORED);
  const char *value_rows = job.v.at(b, h / job.sharers, row_group) + at * dtype_size(STORED);
  const char *mask = job.mask.data ? job.mask.at(b, h, 0) : nullptr;
  const char *query_row = job.q.at(b, h, 0);
  char *out = (char *)job.out.at(b, h, 0);
  admit_next();
  if (job.cluster > 1) inbox.open(job.width);
  UNROLL for (int n = 0; n < AHEAD; n++) {
    int64_t j = first + n * apart;
    if (start > 0 || j + row_group >= job.S || at >= job.width) break;
    prefetch(key_rows + j * job.k.stride[2]);
    prefetch(value_rows + j * job.v.stride[2]);
  }
  await_earlier();
  Pack<float, WIDE> q = {}, value = {};
  if (at < job.width) q = load<float, WIDE>(query_row, STORED, at);
  int64_t end = smaller(start + stretch, length_of(job));
  float top = -INFINITY, sum = 0;
  for (; first < end; first += AHEAD * apart) {
    Fetched<float, WIDE> keys[AHEAD] = {}, values[AHEAD] = {};
    bool is_seen[AHEAD];
    UNROLL for (int n = 0; n < AHEAD; n++) {
      int64_t j = first + n * apart;
      is_seen[n] = j + row_group < end && (!mask || mask[(j + row_group) * job.mask.stride[3]]);
      if (!is_seen[n] || at >= job.width) continue;
      keys[n].fetch(key_rows + j * job.k.stride[2], STORED, 0);
      values[n].fetch(value_rows + j * job.v.stride[2], STORED, 0);
    }
    float scores[AHEAD] = {}, before = top;
    UNROLL for (int n = 0; n < AHEAD; n++) {
      auto k = keys[n].decode(STORED);
      UNROLL for (int i = 0; i < WIDE; i++) scores[n] += q[i] * k[i];
      UNROLL for (int gap = 1; gap < SIZE; gap *= 2) scores[n] += exchange(scores[n], gap);
      scores[n] = is_seen[n] ? scores[n] * job.scale : -INFINITY;
      top = fmaxf(top, scores[n]);
    }
    float shift = top == -INFINITY ? 0 : top, shrink = share_of(before - shift);
    sum *= shrink;
    UNROLL for (int i = 0; i < WIDE; i++) value[i] *= shrink;
    UNROLL for (int n = 0; n < AHEAD; n++) {
      auto v = values[n].decode(STORED);
      float weight = share_of(scores[n] - shift);
      sum += weight;
      UNROLL for (int i = 0; i < WIDE; i++) value[i] += weight * v[i];
    }
  }
  if (at == 0) of_row_group[row_group][0] = top, of_row_group[row_group][1] = sum;
  UNROLL for (int i = 0; i < WIDE; i++) of_row_group[row_group][2 + at + i] = value[i];
  __syncthreads();
  if (threadIdx.x >= job.width) return;
  Pack<float, 3> mixed = mix(of_row_group[0], ROW_GROUPS, STEP, threadIdx.x);
  if (job.cluster > 1) {
    Mixture &mine = inbox.of_block[rank];
    if (threadIdx.x == 0) inbox.send(mine.top, mixed[0]), inbox.send(mine.sum, mixed[1]);
    inbox.send(mine.value[threadIdx.x], mixed[2]);
    if (rank > 0) return;
    inbox.await();
    mixed = mix(&inbox.of_block[0].top, CLUSTER, sizeof(Mixture) / sizeof(float), threadIdx.x);
  }
  if (job.parts == 1) return write_out(out, STORED, mixed);
  Mixture &partial = job.partials[part];
  if (threadIdx.x == 0) partial.top = mixed[0], partial.sum = mixed[1];
  partial.value[threadIdx.x] = mixed[2];
}

template <DType STORED>
auto attend_for(int width) {
  return width <= 8 * WIDE    ? attend<STORED, 8>
         : width <= 16 * WIDE ? attend<STORED, 16>
                              : attend<STORED, 32>;
}

__global__ void join_parts(const __grid_constant__ Job job) {
  admit_next();
  await_earlier();
  const float *first = &job.partials[(int64_t)blockIdx.x * job.parts].top;
  char *out = (char *)job.out.at(blockIdx.x / job.H, blockIdx.x % job.H, 0);
  write_out(out, job.dtype, mix(first, job.parts, sizeof(Mixture) / sizeof(float), threadIdx.x));
}

int64_t queries_of(const Launch *launch) {
  return array_count(launch->out) / launch->out->shape[3];
}

int cluster_of(const Launch *launch) {
  const Gpu &gpu = gpu_of(launch->device);
  return gpu.capability >= 90 && queries_of(launch) < gpu.processors ? CLUSTER : 1;
}

int parts_of(const Launch *launch) {
  return ceil_div(launch->in[1]->shape[2], KEYS_A_BLOCK * cluster_of(launch));
}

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
             (const int64_t *)launch->in[STEP_LENGTH]->data,
             q->dtype};
  job.H = q->shape[1], job.sharers = job.H / k->shape[1];
  job.S = k->shape[2], job.width = q->shape[3], job.parts = parts_of(launch);
  job.cluster = cluster_of(launch);
  job.scale = (float)launch->attr[0];
  job.partials = (Mixture *)launch->workspace, job.flag = error_flag_of(launch);
  Grid grid = {queries_of(launch) * job.parts * job.cluster, THREADS, 0, {true, job.cluster}};
  auto kernel = q->dtype == FLOAT32   ? attend_for<FLOAT32>(job.width)
                : q->dtype == FLOAT16 ? attend_for<FLOAT16>(job.width)
                                      : attend_for<BFLOAT16>(job.width);
  TRY(start(launch, kernel, grid, job));
  if (job.parts == 1) return nullptr;
  return start(launch, join_parts, {queries_of(launch), dim3(job.width), 0, {true}}, job);
}

}  // namespace

extern const Kernel attention_step_kernels[] = {{"attention_step", attention_step, partial_bytes},
                                                {}};
