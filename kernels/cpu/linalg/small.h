// The methods of `Small`, over a `Scalar` that is real or complex. They compute in double
// precision. A `Square` is a list of columns.
#include <math.h>

#define INLINE static inline __attribute__((always_inline))

typedef Scalar Square[SMALL][SMALL];

INLINE double squared(Scalar x) {
  double real = real_part(x) * real_part(x);
  return PARTS == 1 ? real : real + imaginary_part(x) * imaginary_part(x);
}

INLINE double rough_size(Scalar x) {
  return PARTS == 1 ? fabs(real_part(x)) : fabs(real_part(x)) + fabs(imaginary_part(x));
}

INLINE void load_column(Scalar *to, const Matrices *m, const char *data, int64_t j, int rows) {
  const int64_t first = j * m->column * PARTS, step = m->row * PARTS;
  const double *twice = (const double *)data + first;
  const float *single = (const float *)data + first;
  if (dtype_real(m->dtype) == FLOAT64) {
    for (int i = 0; i < rows; i++) to[i] = from_parts(twice[i * step], twice[i * step + 1]);
  } else {
    for (int i = 0; i < rows; i++)
      to[i] = from_parts((double)single[i * step], (double)single[i * step + 1]);
  }
}

// Outputs have no gaps between their columns.
INLINE void store_column(DType dtype, char *data, int64_t j, const Scalar *from, int rows) {
  for (int i = 0; i < rows; i++) {
    set_part(data, dtype, (j * rows + i) * PARTS, real_part(from[i]));
    if (PARTS == 2) set_part(data, dtype, (j * rows + i) * 2 + 1, imaginary_part(from[i]));
  }
}

INLINE void load(Square to, const Matrices *m, int64_t index, int rows, int columns) {
  const char *data = matrix_at(m, index);
  for (int j = 0; j < columns; j++) load_column(to[j], m, data, j, rows);
}

INLINE void store(const Matrices *m, int64_t index, Square from, int rows, int columns) {
  char *data = matrix_at(m, index);
  for (int j = 0; j < columns; j++) store_column(m->dtype, data, j, from[j], rows);
}

INLINE void exchange(Scalar *x, int i, int j) {
  Scalar moved = x[i];
  x[i] = x[j];
  x[j] = moved;
}

static Verdict lu(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  int m = (int)job->a.rows, n = (int)job->a.columns;
  Square a;
  int32_t *pivots = (int32_t *)matrix_at(job->out + 1, index);
  int zero = 0;
  double total = 0;
  load(a, &job->a, index, m, n);
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < m; i++) total += rough_size(a[j][i]);
  }
  for (int j = 0; isnan(total) && j < n; j++) {
    for (int i = 0; i < m; i++) a[j][i] = from_parts(total, total);
  }
  for (int k = 0; k < m && k < n; k++) {
    int best = k;
    double most = rough_size(a[k][k]);
    for (int i = k + 1; i < m; i++) {
      double size = rough_size(a[k][i]);
      best += (i - best) * (size > most);
      most = size > most ? size : most;
    }
    pivots[k] = best + 1;
    for (int j = 0; j < n; j++) exchange(a[j], k, best);
    if (most == 0 && !zero) zero = k + 1;
    for (int i = k + 1; i < m && most != 0; i++) {
      a[k][i] /= a[k][k];
      for (int j = k + 1; j < n; j++) a[j][i] -= a[k][i] * a[j][k];
    }
  }
  store(job->out, index, a, m, n);
  return (Verdict){zero && job->launch->variant == LU_REGULAR ? SINGULAR : NO_FAULT, zero};
}

// Replaces x by its solution with one triangle of a, or of a's adjoint.
INLINE void substitute(Scalar *x, Square a, int n, bool is_upper, bool is_unit, bool is_adjoint) {
  for (int step = 0; step < n; step++) {
    int i = is_upper ? n - 1 - step : step;
    for (int done = 0; done < step; done++) {
      int j = is_upper ? n - 1 - done : done;
      x[i] -= (is_adjoint ? conjugate(a[i][j]) : a[j][i]) * x[j];
    }
    if (!is_unit) x[i] /= is_adjoint ? conjugate(a[i][i]) : a[i][i];
  }
}

INLINE Verdict check_diagonal(Square a, int n) {
  for (int i = 0; i < n; i++) {
    if (a[i][i] == 0) return (Verdict){SINGULAR, i + 1};
  }
  return FINE;
}

static Verdict lu_solve(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  int n = (int)job->a.rows;
  Square lu;
  const int32_t *pivots = (const int32_t *)matrix_at(&job->pivots, index);
  bool is_adjoint = job->launch->attr[0] != 0;
  load(lu, &job->a, index, n, n);
  for (int i = 0; i < n; i++) {
    if (pivots[i] < 1 || pivots[i] > n) return (Verdict){BAD_INDEX, pivots[i]};
  }
  for (int64_t j = 0; j < job->out[0].columns; j++) {
    Scalar x[SMALL];
    for (int i = 0; i < n; i++) x[i] = i == j;
    if (job->b.data) load_column(x, &job->b, matrix_at(&job->b, index), j, n);
    if (is_adjoint) {
      substitute(x, lu, n, false, false, true);
      substitute(x, lu, n, true, true, true);
      for (int i = n - 1; i >= 0; i--) exchange(x, i, pivots[i] - 1);
    } else {
      for (int i = 0; i < n; i++) exchange(x, i, pivots[i] - 1);
      substitute(x, lu, n, false, true, false);
      substitute(x, lu, n, true, false, false);
    }
    store_column(job->a.dtype, matrix_at(job->out, index), j, x, n);
  }
  return check_diagonal(lu, n);
}

static Verdict solve_triangular(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  Square a;
  int n = (int)job->a.rows;
  bool is_upper = job->launch->attr[0] != 0, is_unit = job->launch->attr[1] != 0;
  load(a, &job->a, index, n, n);
  for (int64_t j = 0; j < job->b.columns; j++) {
    Scalar x[SMALL];
    load_column(x, &job->b, matrix_at(&job->b, index), j, n);
    substitute(x, a, n, is_upper, is_unit, false);
    store_column(job->a.dtype, matrix_at(job->out, index), j, x, n);
  }
  return is_unit ? FINE : check_diagonal(a, n);
}

// Reads the lower triangle, and mirrors it.
INLINE void load_hermitian(Square a, const Job *job, int64_t index, int n) {
  load(a, &job->a, index, n, n);
  for (int j = 0; j < n; j++) {
    a[j][j] = real_part(a[j][j]);
    for (int i = 0; i < j; i++) a[j][i] = conjugate(a[i][j]);
  }
}

// The largest part of any element, or NaN if one is not finite.
INLINE double largest_part(Square a, int m, int n) {
  double most = 0, poison = 0;
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < m; i++) {
      double real = fabs(real_part(a[j][i])), imaginary = fabs(imaginary_part(a[j][i]));
      most = real > most ? real : most;
      most = imaginary > most ? imaginary : most;
      poison += real * 0 + imaginary * 0;
    }
  }
  return most + poison;
}

static Verdict cholesky(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  Square a;
  int n = (int)job->a.rows;
  load_hermitian(a, job, index, n);
  if (isnan(largest_part(a, n, n))) return (Verdict){NOT_FINITE};
  for (int j = 0; j < n; j++) {
    for (int k = 0; k < j; k++) {
      for (int i = j; i < n; i++) a[j][i] -= a[k][i] * conjugate(a[k][j]);
      a[j][k] = 0;
    }
    if (!(real_part(a[j][j]) > 0)) return (Verdict){INDEFINITE, j + 1};
    double root = sqrt(real_part(a[j][j]));
    a[j][j] = root;
    for (int i = j + 1; i < n; i++) a[j][i] /= root;
  }
  store(job->out, index, a, n, n);
  return FINE;
}

#include "cpu/linalg/jacobi.h"

// Real matrices of 3 x 3 and 4 x 4, as in geometry, get loops that are written out.
#define DEFINE_SIZED(name)                                                     \
  static Verdict name(const Job *job, int64_t index, char *scratch) {          \
    (void)scratch;                                                             \
    int m = (int)job->a.rows, n = (int)job->a.columns;                         \
    if (m > SMALL || n > SMALL) __builtin_unreachable();                       \
    if (PARTS == 1 && m == 3 && n == 3) return name##_sized(job, index, 3, 3); \
    if (PARTS == 1 && m == 4 && n == 4) return name##_sized(job, index, 4, 4); \
    return name##_sized(job, index, m, n);                                     \
  }

DEFINE_SIZED(eigh)
DEFINE_SIZED(svd)

const Small SMALL_METHODS = {lu, lu_solve, solve_triangular, cholesky, eigh, svd};
