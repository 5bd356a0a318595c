// Starts the kernel of device/attention_step.cuh: the instance that `compile` made for a launch, or
// else a built one, which gives each query a block.
#include "cuda/jit.cuh"
#include "cuda/pack.cuh"
#include "device/attention_step.cuh"

namespace {

enum { WIDEST = WARP * WIDE, BUILT_WARPS = 8 };
enum {
  UNPARTED = 32768
};  // elements of keys, which a block reads in the time that parts take to join

Strided strided(const Array *a) {
  Strided rows = {a ? a->data : nullptr};
  for (int d = 0; a && d < 4; d++) rows.stride[d] = stride_back(a, 4 - d) * dtype_size(a->dtype);
  return rows;
}

// The hole of a built instance.
struct StoredHeads {
  Strided q, k, v;
  DType dtype;
  int width;

  INLINE void copy(const char *from, float *to) const {
    for (int i = threadIdx.x % WARP; i < width; i += WARP) to[i] = read_float(from, dtype, i);
  }

  INLINE void query(int b, int h, float *to) const { copy(q.at(b, h), to); }
  INLINE void key(int b, int h, float *to) const { copy(k.at(b, h), to); }
  INLINE void value(int b, int h, float *to) const { copy(v.at(b, h), to); }
};

template <DType STORED, int WIDTH>
__global__ void __launch_bounds__(BUILT_WARPS *WARP)
    attend(const __grid_constant__ Step job, const __grid_constant__ StoredHeads hole) {
  using Warp = PlainWarp<STORED != FLOAT32, STORED, WIDTH, 1>;
  StepBlock<Warp, BUILT_WARPS, MAY_HAVE_PAGES | MAY_CHANGE_SCORES>::run(job, hole);
}

int padded_width(const Launch *launch) {
  return larger(power_of_two_above(launch->out->shape[3], WIDEST), 64);
}

template <DType STORED>
auto attend_for(int width) {
  return width == 64    ? attend<STORED, 64>
         : width == 128 ? attend<STORED, 128>
                        : attend<STORED, 256>;
}

const Array *operand(const Launch *launch, int i) {
  return i <= STEP_MASK || launch->variant == APPENDING_STEP ? launch->in[i] : nullptr;
}

// How the keys are shared out.
struct Shares {
  int64_t units, most_keys;
  int cluster = 1, parts = 1, unparted;

  explicit Shares(const Launch *launch) {
    const Gpu &gpu = gpu_of(launch->device);
    const Array *pages = operand(launch, STEP_PAGES), *out = launch->out;
    int heads = launch->attrs > STEP_CODE ? (int)launch->attr[STEP_HEADS] : 1;
    units = out->shape[0] * out->shape[1] / heads;
    most_keys = pages ? pages->shape[1] * PAGE_KEYS : launch->in[ATTENTION_K]->shape[2];
    while (gpu.capability >= 90 && cluster < LARGEST_CLUSTER &&
           units * cluster * 2 <= gpu.processors) {
      cluster *= 2;
    }
    unparted = UNPARTED * cluster / padded_width(launch);
    double window = launch->attr[STEP_WINDOW];
    if (units <= TICKETS && most_keys > unparted && (window == 0 || window > unparted)) {
      parts = larger(smaller(2 * gpu.processors / (units * cluster), MOST_PARTS), 1);
    }
  }
};

size_t partial_bytes(const Launch *launch) {
  const Array *out = launch->out;
  return out->shape[0] * out->shape[1] * Shares(launch).parts * (2 + padded_width(launch)) * 4;
}

// The partial mixtures, and then tickets for a launch that brings none.
size_t step_workspace(const Launch *launch) {
  Shares shares(launch);
  return shares.parts > 1 ? partial_bytes(launch) + shares.units * sizeof(unsigned) : 0;
}

Step job_of(const Launch *launch, const Shares &shares) {
  const Array *keys = launch->in[ATTENTION_K], *lengths = launch->in[STEP_LENGTH];
  const Array *pages = operand(launch, STEP_PAGES), *out = launch->out;
  Step job = {strided(keys), strided(launch->in[ATTENTION_V]), strided(launch->in[STEP_MASK]),
              strided(out), (const int64_t *)lengths->data};
  if (pages) {
    job.pages = (const int64_t *)pages->data, job.length_stride = stride_back(lengths, 1);
    job.pages_stride[0] = stride_back(pages, 2), job.pages_stride[1] = stride_back(pages, 1);
  }
  job.H = out->shape[1], job.sharers = job.H / keys->shape[1], job.width = out->shape[3];
  job.most_keys = shares.most_keys, job.cache_pages = keys->shape[2] / PAGE_KEYS;
  job.window = (int)fmin(launch->attr[STEP_WINDOW], job.most_keys);
  job.cluster = shares.cluster, job.parts = shares.parts, job.unparted = shares.unparted;
  job.appends = launch->variant == APPENDING_STEP, job.flag = error_flag_of(launch);
  job.scale = (float)(launch->attr[STEP_SCALE] * M_LOG2E);
  job.softcap = (float)(launch->attr[STEP_SOFTCAP] * M_LOG2E);
  job.partials = (float *)launch->workspace;
  return job;
}

Error attention_step(const Launch *launch) {
  const Array *out = launch->out, *tickets = operand(launch, STEP_TICKETS);
  if (launch->compute != FLOAT32 || out->shape[3] % WIDE != 0 || out->shape[3] > WIDEST ||
      launch->in[ATTENTION_K]->shape[3] != out->shape[3]) {
    return fail("the kernel needs one head size of 8, 16, ... or 256, and no float64");
  }
  Shares shares(launch);
  Step job = job_of(launch, shares);
  if (larger(job.keys.stride[2], job.values.stride[2]) > INT32_MAX) {
    return fail("the keys and values must lie under 2 GiB apart");
  }
  if (job.parts > 1) {
    job.tickets = (unsigned *)(tickets ? tickets->data : launch->workspace + partial_bytes(launch));
    if (!tickets) TRY(clear_bytes(launch, job.tickets, shares.units * sizeof(unsigned)));
  }
  Grid grid = {shares.units * job.parts * job.cluster, BUILT_WARPS * WARP, 0, {true, job.cluster}};
  if (launch->attrs > STEP_CODE) {
    int threads = WARP * (int)launch->attr[STEP_WARPS];
    return start_template(launch, STEP_CODE, 0, grid.blocks, threads, 0, &job, grid.manner);
  }
  StoredHeads hole = {strided(launch->in[ATTENTION_Q]), strided(operand(launch, STEP_NEW_KEY)),
                      strided(operand(launch, STEP_NEW_VALUE)), out->dtype, job.width};
  auto choose = out->dtype == FLOAT32   ? attend_for<FLOAT32>
                : out->dtype == FLOAT16 ? attend_for<FLOAT16>
                                        : attend_for<BFLOAT16>;
  return start(launch, choose(padded_width(launch)), grid, job, hole);
}

}  // namespace

extern const Kernel attention_step_kernels[] = {{"attention_step", attention_step, step_workspace},
                                                {}};
