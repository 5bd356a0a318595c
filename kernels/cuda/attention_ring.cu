// Starts the kernels of device/attention_ring.cuh.
#include "device/attention_ring.cuh"

#include "cuda/attention.cuh"

namespace {

template <typename Pass>
__global__ void __launch_bounds__(RING_THREADS, 1)
    attend_on_ring(const __grid_constant__ Attention job) {
#if HOPPER
  run_on_ring<Pass>(job);
#endif
}

// `rows` are those of the side that blocks own, and `bytes` what a head has on the other.
template <template <typename> class Pass>
Error start_ring(const Launch *launch, Attention &job, int heads, int rows, int64_t bytes) {
  int tiles = ceil_div(rows, 2 * SQUARE), processors = gpu_of(launch->device).processors;
  int64_t pairs = (int64_t)heads * ceil_div(tiles, 2);
  job.schedule = schedule_of(heads, tiles, bytes);
  job.schedule.in_pairs = tiles > 1 && pairs >= 0.9 * round_up(pairs, processors);
  Grid grid = {smaller((int64_t)heads * tiles, processors), RING_THREADS, 0, {true}};
  auto start_as = [&](auto pass) {
    grid.shared = decltype(pass)::Slots::BYTES;
    return start(launch, attend_on_ring<decltype(pass)>, grid, job);
  };
  return with_half(launch->in[ATTENTION_Q]->dtype, [&](auto half) {
    constexpr DType HALF = decltype(half)::value;
    if (job.width <= 64) return start_as(Pass<Form<HALF, 64, NEVER, NEVER, false>>());
    return start_as(Pass<Form<HALF, 128, NEVER, NEVER, false>>());
  });
}

}  // namespace

// With few queries or keys, half of each tile would be empty.
bool takes_ring(const Launch *launch, const Attention &job) {
  return has_wgmma(launch) && is_plain(launch) && !job.key && job.scale > 0 &&
         smaller(job.T, job.S) > SQUARE;
}

Error ring_forward(const Launch *launch, Attention &job) {
  return start_ring<RingForward>(launch, job, job.B * job.H, job.T, (int64_t)4 * job.S * job.width);
}

Error ring_backward(const Launch *launch, Attention &job) {
  int64_t row_bytes = 4 * job.width, sharers = job.H / job.G;
  TRY(describe(launch, ATTENTION_OUT, job.result));
  TRY(start_ring<RingForQueries>(launch, job, job.B * job.H, job.T, job.S * row_bytes));
  return start_ring<RingForKeys>(launch, job, job.B * job.G, job.S, sharers * job.T * row_bytes);
}
