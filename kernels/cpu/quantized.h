// The kernels of quantized/, which are compiled for each instruction set that has integer dot
// products of its own. They also serve those half-precision GEMMs that they do faster.
#pragma once

#include "core/backend.h"

typedef struct QuantizedKernels {
  const Kernel *rounding;  // quantize and dequantize
  Kernel linear, half_matmul;
  bool (*suits_half)(const Launch *launch);
} QuantizedKernels;

// Both are chosen when the CPU is opened.
extern const QuantizedKernels *quantized_kernels;
extern bool cpu_dots_bfloat16;
