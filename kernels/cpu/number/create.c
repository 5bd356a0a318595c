// Evenly spaced values.
#include "cpu/tile.h"

static void ramp_range(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  for (int64_t i = begin; i < end; i++) {
    write_double(launch->out->data, launch->out->dtype, i,
                 __builtin_fma(launch->attr[1], (double)i, launch->attr[0]));
  }
}

static Error ramp(const Launch *launch) {
  parallel_for(array_count(launch->out), 4, ramp_range, launch);
  return NULL;
}

const Kernel BUILT(create_kernels)[] = {{"ramp", ramp}, {0}};
