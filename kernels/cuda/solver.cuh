// cuSOLVER and cuBLAS, opened on first use, and the copies that lay matrices out for them.
#pragma once

#include <vector>

#include "cuda/launch.cuh"

extern "C" {
#include "ops/linalg.h"
}

// The values of the libraries' enumerations.
enum { PLAIN, TRANSPOSED, ADJOINT };
enum { LOWER, UPPER };

enum Library { CUSOLVER, CUBLAS };

struct Copy {
  enum { ALL, LOWER_HALF, UPPER_HALF } keeps = ALL;  // the rest becomes 0
  bool needs_finite = false;                         // else it is a fault, and becomes 0
  bool conjugates = false;
  int *nan_marks = nullptr;     // set for each matrix that has a NaN
  const int *counts = nullptr;  // only matrices whose count is above `turn` are copied
  int turn = 0;
};

// One launch. Its function is run twice: first it only takes its workspace, and so measures it.
struct Job {
  const Launch *launch;
  Matrices a;  // the first input
  bool is_measuring;
  size_t used = 0;

  template <typename T = char>
  T *take(int64_t count, int size = sizeof(T)) {
    size_t offset = used;
    used += round_up(count * size, 256);
    return (T *)((uintptr_t)launch->workspace + offset);
  }

  char *take_elements(int64_t count) { return take(count, dtype_size(a.dtype)); }

  Matrices take_matrices(int64_t count, int64_t rows, int64_t columns) {
    return packed_matrices(take_elements(count * rows * columns), a.dtype, count, rows, columns);
  }

  // Calls a function whose first parameter is the library's handle. A "?" in its name stands for
  // the letter of the dtype. The arguments must have the exact types of its parameters.
  template <typename... Arguments>
  Error call(Library library, const char *name, Arguments... arguments) {
    void *function = nullptr, *handle = nullptr;
    TRY(find(library, name, &function, &handle));
    return check(library, name, ((int (*)(void *, Arguments...))function)(handle, arguments...));
  }

  Error find(Library library, const char *name, void **function, void **handle);
  Error check(Library library, const char *name, int status);

  // The settings of cuSOLVER's Jacobi methods.
  Error svd_settings(void **settings);
  Error eigh_settings(void **settings);

  // With no data, `from` is the identity. It may be larger than `to`.
  Error copy(Matrices to, Matrices from, Copy how = {});
  Error point(void **pointers, Matrices matrices);

  // Raises the fault for the matrices whose `info` is not 0.
  Error report(const int *info, Fault fault);

  // Waits for the stream.
  Error read(std::vector<int> &values, const int *from, int64_t count);

  bool is_complex() const { return dtype_is_complex(a.dtype); }
};

using Method = Error (*)(Job &job);

size_t measure_job(const Launch *launch, Method method);
Error run_job(const Launch *launch, Method method);

template <Method method>
constexpr Kernel solver_kernel(const char *name) {
  return {name, [](const Launch *launch) { return run_job(launch, method); },
          [](const Launch *launch) { return measure_job(launch, method); }};
}

// The batched routines have a block or more for each matrix, in grids of a limited height.
enum { LARGEST_GROUP = 65535 };

// Calls `run(first, count)` for each group of a batch.
template <typename Run>
Error in_groups(int64_t count, int64_t most, Run run) {
  for (int64_t first = 0; first < count; first += most)
    TRY(run(first, (int)smaller(most, count - first)));
  return nullptr;
}

static inline cudaDataType library_type(DType dtype) {
  if (dtype_is_complex(dtype)) return dtype == COMPLEX64 ? CUDA_C_32F : CUDA_C_64F;
  return dtype == FLOAT32 ? CUDA_R_32F : CUDA_R_64F;
}

// A factor for cuBLAS, in any of its types.
union alignas(16) Factor {
  float single[2];
  double twice[2];

  Factor(DType dtype, double value) : twice{value, 0} {
    if (dtype_real(dtype) == FLOAT32) single[0] = (float)value, single[1] = 0;
  }
};

inline __device__ double2 element_at(const Matrices &m, int64_t index, int64_t i, int64_t j) {
  int64_t at = index * m.step + i * m.row + j * m.column;
  const float *single = (const float *)m.data;
  const double *twice = (const double *)m.data;
  switch (m.dtype) {
    case FLOAT32: return {single[at], 0};
    case FLOAT64: return {twice[at], 0};
    case COMPLEX64: return {single[2 * at], single[2 * at + 1]};
    default: return {twice[2 * at], twice[2 * at + 1]};
  }
}

inline __device__ void set_element(const Matrices &m, int64_t index, int64_t i, int64_t j,
                                   double2 x) {
  int64_t at = index * m.step + i * m.row + j * m.column;
  switch (m.dtype) {
    case FLOAT32: ((float *)m.data)[at] = (float)x.x; break;
    case FLOAT64: ((double *)m.data)[at] = x.x; break;
    case COMPLEX64: ((float2 *)m.data)[at] = {(float)x.x, (float)x.y}; break;
    default: ((double2 *)m.data)[at] = x;
  }
}
