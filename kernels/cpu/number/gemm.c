#include "cpu/gemm.h"

#include "cpu/blas.h"

Error gemm_open(void) { return IS_WHOLE ? NULL : blas_open(); }

static void gemm_loops(int64_t m, int64_t n, int64_t k, Operand a, Operand b, bool add, real *c,
                       int64_t c_row) {
  for (int64_t i = 0; i < m; i++, c += c_row) {
    if (!add) memset(c, 0, (size_t)n * sizeof *c);
    for (int64_t p = 0; p < k; p++) {
      real x = a.data[i * a.row + p * a.column];
      for (int64_t j = 0; j < n; j++) c[j] += x * b.data[p * b.row + j * b.column];
    }
  }
}

void gemm(int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b, bool add, real *c,
          int64_t c_row) {
  if (IS_WHOLE) {
    gemm_loops(m, n, k, a, b, add, c, c_row);
    return;
  }
  bool a_plain = a.column == 1 && a.row >= k, b_plain = b.column == 1 && b.row >= n;
  int a_form = a_plain ? BLAS_PLAIN : BLAS_TRANSPOSED, a_stride = (int)(a_plain ? a.row : a.column);
  int b_form = b_plain ? BLAS_PLAIN : BLAS_TRANSPOSED, b_stride = (int)(b_plain ? b.row : b.column);
  _Generic(scale, float
           : blas.sgemm, default
           : blas.dgemm)(BLAS_ROW_MAJOR, a_form, b_form, (int)m, (int)n, (int)k, scale,
                         (const void *)a.data, a_stride, (const void *)b.data, b_stride, add,
                         (void *)c, (int)c_row);
}
