// Attention of one query for each head, to the used part of a cache.
#include <inttypes.h>

#include "cpu/attention.h"
#include "cpu/maths.h"

static int64_t step_scratch(const Launch *launch) {
  const int64_t *k = launch->in[ATTENTION_K]->shape, *v = launch->in[ATTENTION_V]->shape;
  return 3 * larger(k[3], v[3]) + k[2];
}

static int64_t step_cost(const Launch *launch) {
  return launch->in[ATTENTION_K]->shape[2] * launch->in[ATTENTION_K]->shape[3];
}

// One query at a time, straight from the cache.
static void step_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *q = launch->in[ATTENTION_Q], *k = launch->in[ATTENTION_K];
  const Array *v = launch->in[ATTENTION_V], *mask = launch->in[STEP_MASK];
  int64_t H = q->shape[1], D = q->shape[3], E = v->shape[3], width = larger(D, E);
  int64_t n = *(const int64_t *)launch->in[STEP_LENGTH]->data;
  real *x = scratch_of(launch, part, step_scratch(launch)), *row = x + width, *y = row + width;
  real *p = y + width;
  for (int64_t item = begin; item < end; item++) {
    int64_t batch = item / H, head = item % H, group = head / (H / k->shape[1]);
    tile_read(x, head_row(q, batch, head, 0), q->dtype, 1, D);
    for (int64_t j = 0; j < n; j++) {
      const real *key = tile_load(row, head_row(k, batch, group, j), k->dtype, 1, D);
      bool is_hidden = mask && !head_row(mask, batch, head, 0)[j * mask->stride[3]];
      p[j] = is_hidden ? -INFINITY : (real)(launch->attr[0] * dot(x, key, D));
    }
    real top = max_of(p, n, -INFINITY);
    double sum = exponentials(p, p, top == -INFINITY ? 0 : top, n);
    real share = sum == 0 ? 0 : (real)(1 / sum);
    memset(y, 0, (size_t)E * sizeof *y);
    for (int64_t j = 0; j < n; j++) {
      const real *value = tile_load(row, head_row(v, batch, group, j), v->dtype, 1, E);
      real weight = p[j] * share;
#pragma omp simd
      for (int64_t i = 0; i < E; i++) y[i] += weight * value[i];
    }
    tile_write(head_row(launch->out, batch, head, 0), launch->out->dtype, 1, y, E);
  }
}

static size_t step_workspace(const Launch *launch) {
  int64_t heads = launch->out->shape[0] * launch->out->shape[1];
  return scratch_bytes(parallel_parts(heads, step_cost(launch)), step_scratch(launch));
}

static Error attention_step(const Launch *launch) {
  int64_t length = *(const int64_t *)launch->in[STEP_LENGTH]->data;
  int64_t keys = launch->in[ATTENTION_K]->shape[2];
  if (length < 0 || length > keys) {
    return fail("length %" PRId64 " is outside 0..%" PRId64, length, keys);
  }
  parallel_for(launch->out->shape[0] * launch->out->shape[1], step_cost(launch), step_heads,
               launch);
  return NULL;
}

const Kernel BUILT(attention_step_kernels)[] = {
    {"attention_step", attention_step, step_workspace},
    {0},
};
