// Kernels that are compiled at run time.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

// See `compile` in core/backend.h.
Error compile_kernels(Device device, const char *source, int count, const char *const *names,
                      int *functions);

// Starts an instance of a template, whose parameters are `job` and the arguments of its holes. From
// `code` on, the attributes are the number of its first function, and those arguments as a
// generated kernel has them. `entry` counts on from that function.
Error start_template(const Launch *launch, int code, int entry, dim3 blocks, dim3 threads,
                     size_t shared, const void *job, Manner manner = {});

// Later cards can run kernels that were built for Hopper, but lack its matrix instructions.
static inline bool has_wgmma(const Launch *launch) {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, launch->device - 1);
  return major == 9 && gpu_of(launch->device).capability == 90;
}

// Half-precision matrices in boxes of 64 x 64, which arrive as tile.cuh lays them out, with zeros
// past the edges. The 2 to 4 sizes start with the fastest, and the others' strides are in bytes.
Error describe_to_tma(void *data, int ndim, const cuuint64_t *sizes, const cuuint64_t *strides,
                      CUtensorMap *map);
