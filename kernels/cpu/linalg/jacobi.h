// Eigenvalues and singular values by Jacobi's rotations. This is a part of small.h.

enum { MOST_SWEEPS = 100 };

// Squares below this, in a matrix whose largest element is near 1, count as 0. Its square is in
// range.
#define NEGLIGIBLE 1e-120

// Pairs p < q with the same p ^ q have no index in common, so their rotations overlap in the
// processor.
#define EACH_PAIR(n)                                       \
  for (int mask = 1; mask < ((n) > 4 ? SMALL : 4); mask++) \
    for (int p = 0, q = mask; p < (n); q = ++p ^ mask)     \
      if (p < q && q < (n))

typedef struct Rotation {
  double cosine, shift;  // `shift` is taken from the first diagonal element and added to the second
  Scalar sine;
} Rotation;

// The smaller of the rotations that make [first, off; conj(off), second] diagonal.
INLINE Rotation rotation(double first, double second, Scalar off) {
  double gap = second - first, four = 4 * squared(off), side = copysign(1, gap);
  double sum = fabs(gap) + sqrt(gap * gap + four), unit = 1 / sqrt(sum * sum + four);
  return (Rotation){sum * unit, side * four / (2 * sum), off * (2 * side * unit)};
}

INLINE void rotate(Scalar *restrict p, Scalar *restrict q, int count, Rotation by) {
  for (int i = 0; i < count; i++) {
    Scalar old = p[i];
    p[i] = by.cosine * old - conjugate(by.sine) * q[i];
    q[i] = by.sine * old + by.cosine * q[i];
  }
}

INLINE void set_identity(Square v, int n) {
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < n; i++) v[j][i] = i == j;
  }
}

// Divides by a power of 2 that brings the largest element near 1, and gives that, or NaN.
INLINE double normalise(Square a, int m, int n) {
  double most = largest_part(a, m, n);
  if (isnan(most)) return most;
  if (most == 0 || (most > 0x1p-16 && most < 0x1p16)) return 1;
  double unit = ldexp(1, ilogb(most));
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < m; i++) a[j][i] /= unit;
  }
  return unit;
}

// The square of the share of its diagonal elements below which one off the diagonal counts as 0.
INLINE double tolerance(const Job *job, int m) {
  return dtype_real(job->a.dtype) == FLOAT32 ? 0x1p-52 : 0x1p-104 * m;
}

// order[i] is where the ith smallest key is.
INLINE void find_order(int *order, const double *keys, int n) {
  for (int j = 0; j < n; j++) {
    int rank = 0;
    for (int i = 0; i < n; i++) rank += i < j ? keys[i] <= keys[j] : keys[i] < keys[j];
    order[rank] = j;
  }
}

INLINE bool sweep_hermitian(Square a, double *values, Square v, int n, double limit) {
  bool has_moved = false;
  EACH_PAIR(n) {
    if (squared(a[q][p]) <= limit * fabs(values[p] * values[q]) + NEGLIGIBLE * NEGLIGIBLE) continue;
    Rotation by = rotation(values[p], values[q], a[q][p]);
    values[p] -= by.shift;
    values[q] += by.shift;
    a[p][q] = a[q][p] = 0;
    rotate(a[p], a[q], n, by);
    rotate(v[p], v[q], n, by);
    for (int i = 0; i < n; i++) {
      a[i][p] = conjugate(a[p][i]);
      a[i][q] = conjugate(a[q][i]);
    }
    has_moved = true;
  }
  return has_moved;
}

INLINE Verdict eigh_sized(const Job *job, int64_t index, int m, int n) {
  Square a, v;
  double values[SMALL];
  int order[SMALL];
  load_hermitian(a, job, index, n);
  double unit = normalise(a, m, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  set_identity(v, n);
  for (int i = 0; i < n; i++) {  // the diagonal is kept apart
    values[i] = real_part(a[i][i]);
    a[i][i] = 0;
  }
  for (int sweeps = 0; sweep_hermitian(a, values, v, n, tolerance(job, 1)); sweeps++) {
    if (sweeps == MOST_SWEEPS) return (Verdict){NOT_CONVERGED};
  }
  find_order(order, values, n);
  for (int j = 0; j < n; j++) {
    set_part(matrix_at(job->out, index), job->a.dtype, j, values[order[j]] * unit);
    if (job->launch->outputs > 1)
      store_column(job->a.dtype, matrix_at(job->out + 1, index), j, v[order[j]], n);
  }
  return FINE;
}

INLINE Scalar dot(const Scalar *x, const Scalar *y, int count) {
  Scalar sum = conjugate(x[0]) * y[0];
  for (int i = 1; i < count; i++) sum += conjugate(x[i]) * y[i];
  return sum;
}

INLINE double squared_length(const Scalar *x, int count) { return real_part(dot(x, x, count)); }

// Hestenes' method turns pairs of columns until all are orthogonal.
INLINE bool sweep_columns(Square a, Square v, int m, int n, double limit) {
  bool has_moved = false;
  EACH_PAIR(n) {
    double first = squared_length(a[p], m), second = squared_length(a[q], m);
    Scalar off = dot(a[p], a[q], m);
    if (squared(off) <= limit * first * second || first < NEGLIGIBLE || second < NEGLIGIBLE)
      continue;
    Rotation by = rotation(first, second, off);
    rotate(a[p], a[q], m, by);
    rotate(v[p], v[q], n, by);
    has_moved = true;
  }
  return has_moved;
}

// Makes column j orthonormal to those before it, from the axis that lies least among them.
static void complete_basis(Square u, int m, int j) {
  int axis = 0;
  double least = INFINITY;
  for (int i = 0; i < m; i++) {
    double share = 0;
    for (int k = 0; k < j; k++) share += squared(u[k][i]);
    if (share < least) least = share, axis = i;
  }
  for (int i = 0; i < m; i++) u[j][i] = i == axis;
  for (int turn = 0; turn < 2 * j; turn++) {
    Scalar along = dot(u[turn % j], u[j], m);
    for (int i = 0; i < m; i++) u[j][i] -= along * u[turn % j][i];
  }
  double length = sqrt(squared_length(u[j], m));
  for (int i = 0; i < m; i++) u[j][i] /= length;
}

INLINE Verdict svd_sized(const Job *job, int64_t index, int m, int n) {
  Square a, v, u, vh;
  double keys[SMALL];
  int order[SMALL];
  load(a, &job->a, index, m, n);
  double unit = normalise(a, m, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  set_identity(v, n);
  for (int sweeps = 0; sweep_columns(a, v, m, n, tolerance(job, m)); sweeps++) {
    if (sweeps == MOST_SWEEPS) return (Verdict){NOT_CONVERGED};
  }
  for (int j = 0; j < n; j++) keys[j] = -squared_length(a[j], m);
  find_order(order, keys, n);
  int rank = 0;
  for (int j = 0; j < n; j++) {
    double square = -keys[order[j]], length = square < NEGLIGIBLE ? 0 : sqrt(square);
    set_part(matrix_at(job->out, index), job->a.dtype, j, length * unit);
    rank += length > 0;
    for (int i = 0; i < m; i++) u[j][i] = a[order[j]][i] / length;
    for (int i = 0; i < n; i++) vh[i][j] = conjugate(v[order[j]][i]);
  }
  if (job->launch->outputs == 1) return FINE;
  for (int j = rank; j < job->out[1].columns; j++) complete_basis(u, m, j);
  store(job->out + 1, index, u, m, (int)job->out[1].columns);
  store(job->out + 2, index, vh, n, n);
  return FINE;
}
