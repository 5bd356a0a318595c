// Starts the kernels of device/attention*.cuh: the instance that `compile` made for a launch, or
// else a built one. Those are plain, plain with dropout, and one that reads all else from its
// arguments.
#pragma once

#include "cuda/jit.cuh"
#include "cuda/pack.cuh"
#include "device/scores.cuh"

struct StoredMask {
  static constexpr Use HIDES = MAYBE, ADDS = MAYBE;
  const char *data;
  int64_t stride[4];  // in bytes
  DType dtype;

  explicit StoredMask(const Array *a) : data(a ? a->data : nullptr), dtype(a ? a->dtype : BOOL) {
    for (int d = 0; d < 4; d++) stride[d] = a ? stride_back(a, 4 - d) * dtype_size(dtype) : 0;
  }

  INLINE const char *at(int b, int h, int query, int key) const {
    return data + b * stride[0] + h * stride[1] + query * stride[2] + key * stride[3];
  }

  INLINE bool shows(int b, int h, int query, int key) const { return *at(b, h, query, key); }

  // It has no branch, since a kernel has many copies of it.
  INLINE float addend(int b, int h, int query, int key) const {
    const uint16_t *halves = (const uint16_t *)at(b, h, query, key);
    uint32_t low = halves[0], high = halves[dtype == FLOAT32];
    float wide = __uint_as_float(high << 16 | (dtype == FLOAT32 ? low : 0));
    return dtype == FLOAT16 ? decode_pair(FLOAT16, low).x : wide;
  }
};

static inline Heads heads_of(const Array *a) {
  return {a->data, 2 * a->stride[0], 2 * a->stride[1], 2 * a->stride[2]};
}

static inline Error describe(const Launch *launch, int input, Source &source) {
  const Array *a = launch->in[input];
  source = {heads_of(a), {}, (int)a->shape[2], (int)a->shape[3]};
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, launch->device - 1);
  if (major != 9) return nullptr;
  cuuint64_t sizes[4], strides[4];
  for (int d = 0; d < 4; d++)
    sizes[d] = size_back(a, d + 1), strides[d] = 2 * stride_back(a, d + 1);
  return describe_to_tma(a->data, 4, sizes, strides + 1, (CUtensorMap *)&source.map);
}

// The part of a job that `attention_squares` has too.
static inline Attention visibility_of(const Launch *launch, const Array *documents,
                                      const Array *squares) {
  Attention job = {};
  job.T = (int)launch->attr[ATTENTION_QUERIES], job.S = (int)launch->attr[ATTENTION_KEYS];
  job.down = ceil_div(job.T, SQUARE), job.across = ceil_div(job.S, SQUARE);
  job.band = attention_band(launch->attr);
  job.masking = (int)launch->attr[ATTENTION_MASKING];
  if (documents) {
    job.documents = (const int64_t *)documents->data;
    job.document_row = stride_back(documents, 2), job.document_step = stride_back(documents, 1);
  }
  if (squares) {
    job.squares = (uint8_t *)squares->data;
    job.squares_batch = stride_back(squares, 4), job.squares_head = stride_back(squares, 3);
  }
  return job;
}

static inline Error open_job(const Launch *launch, Attention &job) {
  const Array *const *in = launch->in;
  const double *attr = launch->attr, p = attr[ATTENTION_DROPOUT];
  job = visibility_of(launch, in[ATTENTION_DOCUMENTS], in[ATTENTION_SQUARES]);
  job.B = in[ATTENTION_Q]->shape[0], job.H = in[ATTENTION_Q]->shape[1];
  job.G = in[ATTENTION_K]->shape[1], job.width = in[ATTENTION_Q]->shape[3];
  job.scale = (float)attr[ATTENTION_SCALE], job.softcap = (float)attr[ATTENTION_SOFTCAP];
  job.key = p > 0 ? in[ATTENTION_KEY]->data : nullptr, job.draw = (uint64_t)attr[ATTENTION_DRAW];
  job.threshold = attention_threshold(p), job.gain = p < 1 ? 1 / (1 - p) : 0;
  if (!dtype_is_half(in[ATTENTION_Q]->dtype) || job.width % 8 != 0 || job.width > 256 ||
      in[ATTENTION_V]->shape[3] != job.width || gpu_of(launch->device).capability < 80) {
    return fail("the kernel needs sm_80, half precision, and one head size of 8, 16, ... or 256");
  }
  stream_of(launch->device, launch->stream);
  TRY(describe(launch, ATTENTION_Q, job.q));
  TRY(describe(launch, ATTENTION_K, job.k));
  return describe(launch, ATTENTION_V, job.v);
}

static inline Schedule schedule_of(int heads, int64_t tiles, int64_t bytes_a_head) {
  int64_t sections = ceil_div(heads, larger((24 << 20) / bytes_a_head, 1));
  return {heads, (int)tiles, (int)ceil_div(heads, sections)};
}

static inline bool is_plain(const Launch *launch) {
  return !launch->in[ATTENTION_SQUARES] && launch->attr[ATTENTION_WINDOW] == 0 &&
         launch->attr[ATTENTION_SOFTCAP] == 0 && launch->in[ATTENTION_Q]->shape[3] <= 128;
}

template <typename Pass, typename Mask>
__global__ void __launch_bounds__(Pass::THREADS, Pass::RESIDENT)
    attend(const __grid_constant__ Attention job, const __grid_constant__ Mask mask) {
  Pass::run(job, mask);
}

template <template <typename, typename> class Pass, DType HALF, int D>
const void *built_kernel(const Launch *launch) {
  if constexpr (D <= 128) {
    if (is_plain(launch) && launch->attr[ATTENTION_DROPOUT] > 0)
      return (const void *)attend<Pass<Form<HALF, D, ALWAYS, NEVER, false>, NoMask>, NoMask>;
    if (is_plain(launch))
      return (const void *)attend<Pass<Form<HALF, D, NEVER, NEVER, false>, NoMask>, NoMask>;
  }
  return (const void *)attend<Pass<Form<HALF, D, MAYBE, MAYBE, true>, StoredMask>, StoredMask>;
}

// A block has six tiles of shared memory, a barrier, and `more` bytes. `entry` is as for
// `start_template`.
template <template <typename, typename> class Pass>
Error start_pass(const Launch *launch, Attention &job, int entry, int threads, size_t more) {
  DType dtype = launch->in[ATTENTION_Q]->dtype;
  int D = job.width <= 64 ? 64 : job.width <= 128 ? 128 : 256;
  dim3 blocks(job.schedule.heads * job.schedule.tiles, D > 128 ? 2 : 1);
  size_t shared = 6 * (SQUARE * D * 2) + 16 + more;
  if (launch->attrs > ATTENTION_CODE)
    return start_template(launch, ATTENTION_CODE, entry, blocks, threads, shared, &job);
  StoredMask mask(launch->in[ATTENTION_MASK]);
  void *arguments[] = {&job, &mask};
  return with_half(dtype, [&](auto half) {
    constexpr DType HALF = decltype(half)::value;
    auto choose = D == 64    ? built_kernel<Pass, HALF, 64>
                  : D == 128 ? built_kernel<Pass, HALF, 128>
                             : built_kernel<Pass, HALF, 256>;
    return start_kernel(launch, choose(launch), blocks, threads, shared, {}, arguments);
  });
}

// The kernels of device/attention_ring.cuh.
bool takes_ring(const Launch *launch, const Attention &job);
Error ring_forward(const Launch *launch, Attention &job);
Error ring_backward(const Launch *launch, Attention &job);

size_t attention_backward_workspace(const Launch *launch);
Error attention_backward(const Launch *launch);
