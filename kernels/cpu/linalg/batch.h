// Runs a factorisation over a batch: on neap's pool, or for a few large matrices on OpenBLAS's.
#pragma once

#include "ops/linalg.h"

// What became of one matrix. `detail` is the limit in `fault_message`.
typedef struct Verdict {
  Fault fault;
  int64_t detail;
} Verdict;

#define FINE ((Verdict){NO_FAULT, 0})

typedef struct Job Job;
typedef Verdict (*Method)(const Job *job, int64_t index, char *scratch);

struct Job {
  const Launch *launch;
  Matrices a, pivots, b, out[3];
  Method method;
  bool is_own;     // the method is neap's, and needs no library
  bool uses_pool;  // the method shares out one matrix itself, if the pool is free
  double flops;    // for each matrix
  size_t scratch;  // bytes for each thread
  int work;        // LAPACK's LWORK
};

static inline void reserve(Job *job, DType dtype, int64_t count) {
  job->scratch += (size_t)round_up(count * dtype_size(dtype), 64);
}

// Takes the parts of scratch in the order in which they were reserved.
static inline char *take(char **scratch, DType dtype, int64_t count) {
  char *part = *scratch;
  *scratch += round_up(count * dtype_size(dtype), 64);
  return part;
}

typedef Error (*Planner)(Job *job);

size_t batch_workspace(const Launch *launch, Planner plan);
Error batch_run(const Launch *launch, Planner plan);

// Defines `name` and `name_workspace` from `plan_name`.
#define BATCH_KERNEL(name)                                                           \
  static Error name(const Launch *launch) { return batch_run(launch, plan_##name); } \
  static size_t name##_workspace(const Launch *launch) {                             \
    return batch_workspace(launch, plan_##name);                                     \
  }

// Copies a matrix to where its columns start `pitch` elements apart.
void pack_columns(char *to, int64_t pitch, const Matrices *from, int64_t index);

static inline void pack_matrix(char *to, const Matrices *from, int64_t index) {
  pack_columns(to, from->rows, from, index);
}

void clear_upper(char *square, DType dtype, int64_t n);
bool all_finite(const char *data, DType dtype, int64_t count);
bool any_nan(const char *data, DType dtype, int64_t count);

// These count in real numbers, of which a complex one has two.
static inline int parts_of(DType dtype) { return dtype_is_complex(dtype) ? 2 : 1; }

static inline double part_at(const char *data, DType dtype, int64_t i) {
  return dtype_real(dtype) == FLOAT64 ? ((const double *)data)[i] : ((const float *)data)[i];
}

static inline void set_part(char *data, DType dtype, int64_t i, double value) {
  if (dtype_real(dtype) == FLOAT64) {
    ((double *)data)[i] = value;
  } else {
    ((float *)data)[i] = (float)value;
  }
}

// neap's own methods for matrices so small that a call to LAPACK costs more than the arithmetic.
enum { SMALL = 8 };

typedef struct Small {
  Method lu, lu_solve, solve_triangular, cholesky, eigh, svd;
} Small;

extern const Small small_real, small_complex;

// The small methods, if they take the job's matrices.
static inline const Small *small_methods(Job *job) {
  job->is_own = job->a.rows <= SMALL && job->a.columns <= SMALL;
  return !job->is_own ? NULL : dtype_is_complex(job->a.dtype) ? &small_complex : &small_real;
}
