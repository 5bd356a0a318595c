// What the kernels that work along a dimension share.
#pragma once

#include "cuda/launch.cuh"
#include "ops/lines.h"

// Calls `run` with a value of a type that has this many bytes.
template <typename Run>
Error with_word(int bytes, Run run) {
  switch (bytes) {
    case 16: return run(uint4());
    case 8: return run(uint64_t());
    case 4: return run(uint32_t());
    case 2: return run(uint16_t());
    default: return run(uint8_t());
  }
}

// Long sums and products are kept in double, or for integers in uint64_t, which wraps.
template <typename Run>
auto with_wide(const Launch *launch, Run run) {
  return launch->compute == INT64 ? run(uint64_t()) : run(double());
}

__device__ inline void read_wide(const void *data, DType dtype, int64_t i, double &x) {
  x = read_double(data, dtype, i);
}

__device__ inline void read_wide(const void *data, DType dtype, int64_t i, uint64_t &x) {
  x = (uint64_t)read_integer(data, dtype, i);
}

__device__ inline void write_wide(void *data, DType dtype, int64_t i, double x) {
  write_double(data, dtype, i, x);
}

__device__ inline void write_wide(void *data, DType dtype, int64_t i, uint64_t x) {
  write_integer(data, dtype, i, (int64_t)x);
}

// NaN wins, and integers are signed.
__device__ inline double greater(double a, double b) { return a > b || a != a ? a : b; }
__device__ inline uint64_t greater(uint64_t a, uint64_t b) {
  return (int64_t)a > (int64_t)b ? a : b;
}

// A power of two, from `least` up, that cuts a line into no more chunks than each has elements.
static inline int64_t balanced_chunk(int64_t length, int64_t least) {
  int64_t chunk = least;
  while (chunk * chunk < length) chunk *= 2;
  return chunk;
}

// An element's `order_key`, and its position in its line, from 0.
struct alignas(16) Entry {
  uint64_t key;
  int64_t place;
};

size_t sort_bytes(Lines lines);

// Sorts each line of a contiguous array, stably, in the first `sort_bytes` of the workspace. The
// first `keep` entries of line n are then at *sorted + n * lines.length.
Error sort_lines(const Launch *launch, const Array *x, Lines lines, bool descending, int64_t keep,
                 const Entry **sorted);
