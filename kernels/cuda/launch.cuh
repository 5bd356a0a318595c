// What every CUDA kernel needs: its device, a way to start, and a way to report bad data.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

extern "C" {
#include "core/backend.h"
#include "core/element.h"
}

#include "device/either.cuh"
#include "device/error_flag.cuh"

struct Gpu {
  int processors;
  int capability;  // that the built kernels were compiled for, which may be below the card's
  ErrorFlag flag;
};

const Gpu &gpu_of(Device device);

// Also makes the device this thread's current one.
cudaStream_t stream_of(Device device, int stream);

static inline ErrorFlag error_flag_of(const Launch *launch) {
  ErrorFlag flag = gpu_of(launch->device).flag;
  flag.op = launch->name;
  return flag;
}

Error cuda_error(cudaError_t status);  // NULL for success

enum { BLOCK = 256 };

// What Hopper and later cards add to a launch.
struct Manner {
  bool starts_early = false;  // see device/early.cuh
  int cluster = 1;            // blocks that run together and see each other's shared memory
};

struct Grid {
  int64_t blocks;
  dim3 threads = BLOCK;
  size_t shared = 0;  // dynamic shared memory, in bytes
  Manner manner = {};
};

// A grid with a thread for each of `count` items, or as many as a grid can have; see `EACH_ITEM`.
static inline Grid grid_for(int64_t count) { return {smaller(ceil_div(count, BLOCK), INT32_MAX)}; }

#define EACH_ITEM(i, count)                                                     \
  for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
       i += (int64_t)gridDim.x * blockDim.x)

Error start_kernel(const Launch *launch, const void *kernel, dim3 blocks, dim3 threads,
                   size_t shared, Manner manner, void **arguments);

template <typename T>
struct Exactly {
  using type = T;
};

// Queues a kernel on the launch's stream. An empty grid does nothing.
template <typename... Parameters>
Error start(const Launch *launch, void (*kernel)(Parameters...), Grid grid,
            typename Exactly<Parameters>::type... arguments) {
  void *addresses[] = {(void *)&arguments...};
  if (grid.blocks > INT32_MAX) return fail("the tensors are too large for one launch");
  return start_kernel(launch, (const void *)kernel, grid.blocks, grid.threads, grid.shared,
                      grid.manner, addresses);
}

Error clear_bytes(const Launch *launch, void *data, size_t bytes);

// Calls `run` with a zero of the launch's compute type, which must be a float one.
template <typename Run>
auto with_real(const Launch *launch, Run run) {
  return launch->compute == FLOAT64 ? run(double()) : run(float());
}

// The same, for all three compute types.
template <typename Run>
auto with_number(const Launch *launch, Run run) {
  return launch->compute == INT64 ? run(int64_t()) : with_real(launch, run);
}

// Divides numbers under 2^63 by a fixed one with a multiplication and a shift.
struct Divider {
  int64_t by = 1;
  uint64_t magic = 0;
  int shift = 0;

  Divider() = default;
  explicit Divider(int64_t divisor) : by(larger(divisor, 1)) {
    while (((int64_t)1 << shift) < by) shift++;
    magic = (uint64_t)(((unsigned __int128)(((uint64_t)1 << shift) - by) << 64) / by + 1);
  }

  __device__ int64_t quotient(int64_t n) const {
    return (int64_t)((__umul64hi(n, magic) + n) >> shift);
  }

  // Returns n % by, and leaves the quotient in n.
  __device__ int64_t split(int64_t &n) const {
    int64_t whole = quotient(n), rest = n - whole * by;
    n = whole;
    return rest;
  }
};

static inline int power_of_two_above(int64_t n, int most) {
  int power = 1;
  while (power < n && power < most) power *= 2;
  return power;
}
