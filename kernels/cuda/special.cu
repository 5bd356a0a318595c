// Special functions, and draws with parameters: a thread for each element.
#include "cuda/launch.cuh"
// These two follow the core's headers, which launch.cuh gives C linkage.
#include "ops/special.h"
#include "ops/variates.h"

namespace {

template <int ROW>
__global__ void __launch_bounds__(BLOCK) evaluate(Special job, int64_t count) {
  EACH_ITEM(i, count) job.out[i] = special_at(ROW, &job, i);
}

#define KERNEL(name, inputs, attrs, value) evaluate<SPECIAL_##name>,

Error special(const Launch *launch) {
  static void (*const kernels[])(Special, int64_t) = {SPECIAL_OPS(KERNEL)};
  int64_t count = array_count(launch->out);
  return start(launch, kernels[launch->variant], grid_for(count), special_of(launch), count);
}

__global__ void __launch_bounds__(BLOCK)
    draw_variates(double *out, int64_t count, const void *key, uint64_t number, int kind,
                  const double *a, const double *b) {
  Draw draw = draw_open(key, number);
  EACH_ITEM(i, count) out[i] = variate_at(kind, draw, a, b, i);
}

Error variate(const Launch *launch) {
  int64_t count = array_count(launch->out);
  return start(launch, draw_variates, grid_for(count), (double *)launch->out->data, count,
               launch->in[0]->data, (uint64_t)launch->attr[0], launch->variant,
               (const double *)launch->in[1]->data,
               (const double *)launch->in[launch->inputs - 1]->data);
}

}  // namespace

extern const Kernel special_kernels[] = {{"special", special}, {"variate", variate}, {}};
