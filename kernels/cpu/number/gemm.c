#include "cpu/gemm.h"

#include "cpu/blas.h"

Error gemm_open(void) { return IS_WHOLE || USES_PANELS ? NULL : blas_open(); }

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

enum { STREAMS = 8 };

// With so few rows the time goes to reading b, which the others first copy into panels. Several
// of its columns are read at once, from places far apart, to keep the memory busy.
static void gemm_dots(int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b, bool add,
                      real *c, int64_t c_row) {
  int64_t apart = ceil_div(n, STREAMS);
  for (int64_t first = 0; first < apart; first++) {
    const real *w[STREAMS];
    for (int s = 0; s < STREAMS; s++) w[s] = b.data + smaller(first + s * apart, n - 1) * b.column;
    for (int64_t i = 0; i < m; i++) {
      const real *x = a.data + i * a.row;
      real s0 = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0, s7 = 0;
#pragma omp simd reduction(+ : s0, s1, s2, s3, s4, s5, s6, s7)
      for (int64_t p = 0; p < k; p++) {
        s0 += x[p] * w[0][p], s1 += x[p] * w[1][p], s2 += x[p] * w[2][p], s3 += x[p] * w[3][p];
        s4 += x[p] * w[4][p], s5 += x[p] * w[5][p], s6 += x[p] * w[6][p], s7 += x[p] * w[7][p];
      }
      real sums[STREAMS] = {s0, s1, s2, s3, s4, s5, s6, s7}, *y = c + i * c_row;
      for (int64_t s = 0, j = first; j < n; s++, j += apart) {
        y[j] = scale * sums[s] + (add ? y[j] : 0);
      }
    }
  }
}

static void gemm_blas(int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b, bool add,
                      real *c, int64_t c_row) {
  bool a_plain = a.column == 1 && a.row >= k, b_plain = b.column == 1 && b.row >= n;
  int a_form = a_plain ? BLAS_PLAIN : BLAS_TRANSPOSED, a_stride = (int)(a_plain ? a.row : a.column);
  int b_form = b_plain ? BLAS_PLAIN : BLAS_TRANSPOSED, b_stride = (int)(b_plain ? b.row : b.column);
  _Generic(scale, float
           : blas.sgemm, default
           : blas.dgemm)(BLAS_ROW_MAJOR, a_form, b_form, (int)m, (int)n, (int)k, scale,
                         (const void *)a.data, a_stride, (const void *)b.data, b_stride, add,
                         (void *)c, (int)c_row);
}

void gemm(Multiplier with, int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b,
          bool add, real *c, int64_t c_row) {
  bool takes_dots = gemm_takes_dots(with.has_few_rows, a.column, b.row);
  if (USES_PANELS && !takes_dots) return gemm_panels(with, m, n, k, scale, a, b, add, c, c_row);
  for (int64_t i = 0; with.bias && !add && i < m; i++) {
    memcpy(c + i * c_row, with.bias, (size_t)n * sizeof *c);
  }
  if (IS_WHOLE) {
    gemm_loops(m, n, k, a, b, add || with.bias, c, c_row);
  } else {
    (takes_dots ? gemm_dots : gemm_blas)(m, n, k, scale, a, b, add || with.bias, c, c_row);
  }
  epilogue_apply(with.epilogue, c, m, n);
}
