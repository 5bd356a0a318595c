// A GEMM as its kernels see it: `batch` products of [m, k] by [k, n], written to a
// contiguous [batch, m, n].
#pragma once

#include "core/backend.h"

// Either `column` is 1 and `row` spans a row, or the other way round.
typedef struct Matrix {
  char *data;
  int64_t row, column, batch;  // strides
} Matrix;

typedef struct Product {
  int64_t batch, m, n, k;
  Matrix a, b;
} Product;

enum { PLAIN_B, TRANSPOSED_B };  // the variants

// Finds the one stride that steps through the first `end` dimensions of `out` in `a`, which
// broadcasts to them; `missing` is how many fewer dimensions `a` has.
static inline bool one_stride(const Array *a, const Array *out, int end, int missing,
                              int64_t *stride) {
  int64_t covered = 1;
  *stride = 0;
  for (int d = end - 1; d >= 0; d--) {
    if (out->shape[d] == 1) continue;
    int64_t step = d < missing || a->shape[d - missing] == 1 ? 0 : a->stride[d - missing];
    if (covered == 1) *stride = step;
    if (step != *stride * covered) return false;
    covered *= out->shape[d];
  }
  return true;
}

// Settles the strides of dimensions of size 1, and says whether a BLAS can read the matrix.
static inline bool matrix_fits(Matrix *x, int64_t rows, int64_t columns) {
  if ((columns == 1 || x->column == 1) && (rows == 1 || x->row >= columns)) {
    x->column = 1;
    if (rows == 1) x->row = larger(columns, 1);
    return x->row <= INT32_MAX;
  }
  if (rows != 1 && x->row != 1) return false;
  x->row = 1;
  return x->column >= rows && x->column <= INT32_MAX;
}

// Returns a bit for each of a and b that must first be made contiguous.
static inline unsigned product_plan(Product *p, const Array *a, const Array *b, int variant,
                                    const Array *out) {
  int k_back = variant == TRANSPOSED_B ? 1 : 2;
  Matrix left = {a->data, stride_back(a, 2), stride_back(a, 1), 0};
  Matrix right = {b->data, stride_back(b, k_back), stride_back(b, 3 - k_back), 0};
  p->k = size_back(a, 1);
  p->n = size_back(out, 1);
  p->m = size_back(out, 2);
  p->batch = 1;
  for (int d = 0; d < out->ndim - 2; d++) p->batch *= out->shape[d];
  bool a_fits = true, b_fits = true;
  if (b->ndim == 2) {  // one tall GEMM in place of a batch
    a_fits = one_stride(a, out, out->ndim - 1, 0, &left.row);
    p->m *= p->batch;
    p->batch = 1;
  } else {
    a_fits = one_stride(a, out, out->ndim - 2, out->ndim - a->ndim, &left.batch);
    b_fits = one_stride(b, out, out->ndim - 2, out->ndim - b->ndim, &right.batch);
  }
  a_fits = matrix_fits(&left, p->m, p->k) && a_fits;
  b_fits = matrix_fits(&right, p->k, p->n) && b_fits;
  p->a = left;
  p->b = right;
  return (a_fits ? 0U : 1U) | (b_fits ? 0U : 2U);
}

static inline Product product_of(const Launch *launch) {
  Product p;
  product_plan(&p, launch->in[0], launch->in[1], launch->variant, launch->out);
  return p;
}
