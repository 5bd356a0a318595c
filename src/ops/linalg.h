// What the kernels of factorisations share. Their results are column-major, as LAPACK's are.
#pragma once

#include "core/backend.h"

enum { LU_ANY, LU_REGULAR };  // whether a zero pivot is a fault
enum { QR_FACTORS, QR_REFLECTORS };

// Evenly spaced matrices. Vectors are matrices of one column.
typedef struct Matrices {
  char *data;
  DType dtype;
  int64_t count, rows, columns;
  int64_t step, row, column;  // strides, in elements
} Matrices;

// Sees the last `rank` dimensions of `a`, 0 to 2 of them, as a matrix, and the rest as a batch.
// `step` is -1 if that is not evenly spaced.
static inline Matrices matrices_of(const Array *a, int rank) {
  Matrices m = {a->data, a->dtype, 1, 1, 1, 0, 1, 1};
  int lead = a->ndim - rank;
  if (rank > 0) m.rows = a->shape[lead], m.row = a->stride[lead];
  if (rank > 1) m.columns = a->shape[lead + 1], m.column = a->stride[lead + 1];
  for (int d = lead - 1; d >= 0; d--) {
    if (a->shape[d] == 1) continue;
    m.step = m.count == 1 ? a->stride[d] : a->stride[d] == m.step * m.count ? m.step : -1;
    m.count *= a->shape[d];
  }
  return m;
}

// Column-major matrices with no gaps.
static inline Matrices packed_matrices(char *data, DType dtype, int64_t count, int64_t rows,
                                       int64_t columns) {
  Matrices m = {data, dtype, count, rows, columns, rows * columns, 1, rows};
  return m;
}

static inline Matrices matrices_transposed(Matrices m) {
  Matrices turned = {m.data, m.dtype, m.count, m.columns, m.rows, m.step, m.column, m.row};
  return turned;
}

// Whether BLAS can read the matrices where they lie, with `leading_size` between columns.
static inline bool is_column_major(const Matrices *m) {
  return (m->rows <= 1 || m->row == 1) &&
         (m->columns <= 1 || (m->column >= m->rows && m->column <= INT32_MAX));
}

static inline int leading_size(const Matrices *m) {
  return (int)(m->columns > 1 ? m->column : m->rows);
}

ANYWHERE char *matrix_at(const Matrices *m, int64_t index) {
  return m->data + index * m->step * dtype_size(m->dtype);
}

// OpenBLAS and cuBLAS multiply by the reciprocal of a pivot, which overflows for one of this size.
// The rounding errors in a matrix of low rank can shrink that far.
ANYWHERE bool is_subnormal(double size, DType dtype) {
  return size != 0 && size < (dtype_real(dtype) == FLOAT32 ? 0x1p-126 : 0x1p-1022);
}

// How a fault names a matrix: from 1, or 0 where there is no batch.
static inline int64_t first_place(const Launch *launch) { return launch->in[0]->ndim > 2; }

// The operands of an SVD. A wide matrix is factorised as its transpose, which swaps the factors.
typedef struct Singular {
  Matrices a;  // has no fewer rows than columns
  Matrices left, values, right;
  bool has_vectors;
} Singular;

static inline Singular singular_of(const Launch *launch) {
  Matrices a = matrices_of(launch->in[0], 2), values = matrices_of(launch->out, 1);
  Singular s = {a, a, values, a, launch->outputs == 3};
  if (s.has_vectors) s.left = matrices_of(launch->out + 1, 2);
  if (s.has_vectors) s.right = matrices_of(launch->out + 2, 2);
  if (a.rows >= a.columns) return s;
  Singular turned = {matrices_transposed(a), matrices_transposed(s.right), values,
                     matrices_transposed(s.left), s.has_vectors};
  return turned;
}

// The first of the pivots of an LDL factorisation that would lead outside the matrix, or -1. Those
// of a 2 x 2 block are both negative.
ANYWHERE int64_t bad_ldl_pivot(const int32_t *pivots, int64_t n) {
  bool is_half_done = false;
  for (int64_t i = 0; i < n; i++) {
    int64_t pivot = pivots[i];
    if (pivot == 0 || pivot > n || pivot < -n || (is_half_done && pivot > 0)) return i;
    is_half_done = pivot < 0 && !is_half_done;
  }
  return is_half_done ? n - 1 : -1;
}
