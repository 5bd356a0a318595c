// Kernels that are compiled at run time.
#pragma once

#include "cuda/launch.cuh"

// See `compile` in core/backend.h.
Error compile_kernels(Device device, const char *source, int count, const char *const *names,
                      int *functions);
