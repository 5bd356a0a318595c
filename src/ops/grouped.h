// GEMMs over groups of rows, whose sizes only the kernel reads. N rows lie in G groups.
#pragma once

#include "ops/matmul.h"

enum {
  GROUPED_ROWS,   // x [N, K], weights [G, K, M] → [N, M]: a group's rows by its matrix
  GROUPED_DEPTH,  // x [N, K], y [N, M] → [G, K, M]: a group's xᵀ·y
};

// The last two dimensions of `a`. Says whether a BLAS can read them.
static inline bool read_matrix(const Array *a, Matrix *x) {
  Matrix plain = {a->data, stride_back(a, 2), stride_back(a, 1), stride_back(a, 3)};
  *x = plain;
  return matrix_fits(x, size_back(a, 2), size_back(a, 1));
}
