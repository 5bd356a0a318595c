// Attention's forward pass, and the map of its squares.
#include "device/attention.cuh"

#include "cuda/attention.cuh"

namespace {

__global__ void classify(const __grid_constant__ Attention job,
                         const __grid_constant__ StoredMask mask) {
  find_squares(job, mask);
}

Error attention_squares(const Launch *launch) {
  Attention job = visibility_of(launch, launch->in[SQUARES_DOCUMENTS], launch->out);
  job.B = launch->out->shape[0], job.H = launch->out->shape[1];
  Grid grid = {ceil_div(array_count(launch->out), BLOCK / WARP)};
  if (launch->attrs > ATTENTION_CODE)
    return start_template(launch, ATTENTION_CODE, 0, grid.blocks, BLOCK, 0, &job);
  return start(launch, classify, grid, job, StoredMask(launch->in[SQUARES_MASK]));
}

Error attention(const Launch *launch) {
  Attention job;
  TRY(open_job(launch, job));
  job.y = heads_of(launch->out), job.lse = (float *)launch->out[1].data;
  if (takes_ring(launch, job)) return ring_forward(launch, job);
  job.schedule = schedule_of(job.B * job.H, ceil_div(job.down, 2), (int64_t)4 * job.S * job.width);
  return start_pass<Forward>(launch, job, 0, 2 * GROUP, 0);
}

}  // namespace

extern const Kernel attention_kernels[] = {
    {"attention_squares", attention_squares},
    {"attention", attention},
    {"attention_backward", attention_backward, attention_backward_workspace},
    {}};
