// Attention's backward pass.
#include "device/attention_backward.cuh"

#include "cuda/attention.cuh"

static size_t note_bytes(const Launch *launch) {
  return is_plain(launch) ? NOTE_BYTES<NoMask> : NOTE_BYTES<StoredMask>;
}

size_t attention_backward_workspace(const Launch *launch) {
  const int64_t *q = launch->in[ATTENTION_Q]->shape;
  return q[0] * q[1] * round_up(q[2], SQUARE) * note_bytes(launch);
}

Error attention_backward(const Launch *launch) {
  const Array *out = launch->out;
  Attention job;
  TRY(open_job(launch, job));
  job.y = heads_of(launch->in[ATTENTION_OUT]);
  TRY(describe(launch, ATTENTION_UPSTREAM, job.upstream));
  job.dq = heads_of(&out[0]), job.dk = heads_of(&out[1]), job.dv = heads_of(&out[2]);
  job.lse = (float *)launch->in[ATTENTION_LSE]->data, job.notes = launch->workspace;
  if (takes_ring(launch, job)) return ring_backward(launch, job);
  if (job.masking == LEARNED_MASK) {
    job.dmask = (float *)out[3].data;
    TRY(clear_bytes(launch, job.dmask, array_count(&out[3]) * sizeof(float)));
  }
  int64_t row_bytes = 4 * job.width;
  job.schedule = schedule_of(job.B * job.H, job.down, job.S * row_bytes);
  TRY(start_pass<ForQueries>(launch, job, 0, GROUP, 0));
  job.schedule = schedule_of(job.B * job.G, job.across, job.H / job.G * job.T * row_bytes);
  return start_pass<ForKeys>(launch, job, 1, GROUP, 2 * SQUARE * note_bytes(launch));
}
