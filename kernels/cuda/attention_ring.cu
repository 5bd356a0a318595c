// Starts attention's kernels for Hopper.
#include "cuda/attention.cuh"
#include "device/attention_ring.cuh"
#include <stdlib.h>

namespace {

template <typename Pass>
__global__ void __launch_bounds__(3 * GROUP, 1) attend_on_ring(const __grid_constant__ Attention job) {
#if HOPPER
  run_on_ring<Pass>(job);
#endif
}

int variant(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

// `rows` are those of the side that blocks own, and `bytes` what a head has on the other.
template <template <typename, int> class Pass, int V>
Error start_ring(const Launch *launch, Attention &job, int heads, int rows, int64_t bytes) {
  int tiles = ceil_div(rows, 2 * SQUARE), processors = gpu_of(launch->device).processors;
  int64_t pairs = (int64_t)heads * ceil_div(tiles, 2);
  job.schedule = schedule_of(heads, tiles, bytes);
  job.schedule.in_pairs = tiles > 1 && pairs >= 0.9 * round_up(pairs, processors);
  if (variant("V_SNAKE")) job.schedule.in_pairs = false;
  Grid grid = {smaller((int64_t)heads * tiles, processors), 3 * GROUP, 0, {.starts_early = true}};
  auto start_as = [&](auto pass) {
    grid.shared = decltype(pass)::Slots::BYTES;
    return start(launch, attend_on_ring<decltype(pass)>, grid, job);
  };
  constexpr DType HALF = BFLOAT16;
  if (job.width <= 64) return start_as(Pass<Form<HALF, 64, NEVER, NEVER, false>, V>());
  return start_as(Pass<Form<HALF, 128, NEVER, NEVER, false>, V>());
}

}  // namespace

bool takes_ring(const Launch *launch) {
  const double *attr = launch->attr;
  return launch->in[0]->dtype == BFLOAT16 && !variant("V_OLD") && gpu_of(launch->device).capability == 90 && is_plain(launch) && attr[ATTENTION_DROPOUT] == 0 &&
         (float)attr[ATTENTION_SCALE] > 0;
}

Error ring_forward(const Launch *launch, Attention &job) {
  int v = getenv("V_F") ? variant("V_F") : job.width <= 64 ? 4 : 2;
#define F(n) v == n ? start_ring<RingForward, n> :
  auto f = F(0) F(1) F(3) F(4) F(5) F(8) F(9) F(10) F(12) F(13) start_ring<RingForward, 2>;
  return f(launch, job, job.B * job.H, job.T, (int64_t)4 * job.S * job.width);
}

Error ring_backward(const Launch *launch, Attention &job) {
  int64_t row_bytes = 4 * job.width;
  TRY(describe(launch, ATTENTION_OUT, job.result));
  auto q = start_ring<RingForQueries, 0>;
  if (variant("V_Q") >= 0) TRY(q(launch, job, job.B * job.H, job.T, job.S * row_bytes));
  int v = variant("V_K");
  if (v < 0) return nullptr;
  auto k = start_ring<RingForKeys, 0>;
  return k(launch, job, job.B * job.G, job.S, job.H / job.G * job.T * row_bytes);
}
