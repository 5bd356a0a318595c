// Kernels never trap. One that finds bad data raises the device's error flag and skips the element.
// The next read from the device fails, and optimizer steps until then do nothing.
#pragma once

#include "core/fault.h"

// The first fault since the host last looked. It lies in host memory that the device can write.
struct Report {
  Fault fault;
  int64_t value, limit;
  const char *op;
};

struct ErrorFlag {
  int *raised;
  Report *report;
  const char *op;

  __device__ void raise(Fault fault, int64_t value = 0, int64_t limit = 0) const {
    if (atomicCAS(raised, 0, 1) == 0) *report = {fault, value, limit, op};
  }

  // Whether `id` is in 1..limit. Raises if not.
  __device__ bool admits(int64_t id, int64_t limit) const {
    if (id < 1 || id > limit) raise(BAD_INDEX, id, limit);
    return id >= 1 && id <= limit;
  }
};
