// A few vectors by a weight, outside generated kernels; see device/gemv.cuh.
#pragma once

#include "cuda/launch.cuh"
#include "device/gemv.cuh"

extern "C" {
#include "ops/quantized.h"
}

static inline int float_type(DType dtype) {
  return dtype == FLOAT32 ? TYPE_f32 : dtype == FLOAT16 ? TYPE_f16 : TYPE_bf16;
}

struct VectorGemm {
  const char *vectors;
  int64_t apart, count, depth;  // the first in bytes
  int type;
  Results out;
  int parts;
  Part part[MOST_PARTS];  // whose blocks `start` chooses

  bool fits(const Launch *launch) const;
  Error start(const Launch *launch);
};
