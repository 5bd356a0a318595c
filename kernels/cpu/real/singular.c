// Singular values of real matrices: Golub and Kahan's reduction to a bidiagonal, then the implicit
// QR method. See reflectors.h. Step t of the reduction takes the tth row and column from the end.
#include "cpu/linalg/kernels.h"
#include "cpu/reflectors.h"

typedef struct Bidiagonal {
  double d[LARGEST], e[LARGEST];  // e[t] is to the right of d[t]
  real left_tau[LARGEST], right_tau[LARGEST];
  Columns u, v;
} Bidiagonal;

// Leaves the left reflectors in the columns of a, and the right ones in `rows`.
static void reduce(Bidiagonal *b, Columns a, Columns rows, int m, int n) {
  real *w = column_of(a, n);
  for (int t = 0; t < n; t++) {
    int k = n - 1 - t, above = m - 1 - t;
    b->d[t] = make_reflector(column_of(a, k), above + 1, a.pitch, &b->left_tau[t]);
    if (k == 0) break;
    reflect_columns(a, 0, k, column_of(a, k), above + 1, b->left_tau[t]);
    real *v = column_of(rows, t);
    for (int j = 0; j < k; j++) v[j] = column_of(a, j)[above];
    b->e[t] = make_reflector(v, k, rows.pitch, &b->right_tau[t]);
    if (b->right_tau[t] == 0) continue;
    multiply_block(w, a, above, k, v, b->right_tau[t]);
    for (int j = 0; j < k; j++) {
      real *x = column_of(a, j), v_j = v[j];
      for (int i = 0; i < above; i += LANES) AT(x + i) -= AT(w + i) * v_j;
    }
  }
}

static void multiply_reflectors(Bidiagonal *b, Columns a, Columns rows, int m, int n, int wanted) {
  for (int t = 0; t < wanted; t++) column_of(b->u, t)[m - 1 - t] = 1;
  for (int t = n - 1; t >= 0; t--) {
    int k = n - 1 - t;
    column_of(b->v, t)[k] = 1;
    reflect_columns(b->u, t, wanted, column_of(a, k), m - t, b->left_tau[t]);
    if (k > 0) reflect_columns(b->v, t + 1, n, column_of(rows, t), k, b->right_tau[t]);
  }
}

// The shift is the smaller singular value of the last 2 x 2 block.
static void shifted_sweep(Bidiagonal *b, int low, int high) {
  double *d = b->d, *e = b->e, f = fabs(d[high - 1]), h = fabs(d[high]), g = e[high - 1];
  double shift = 2 * f * h / (sqrt((f + h) * (f + h) + g * g) + sqrt((f - h) * (f - h) + g * g));
  double lead = (fabs(d[low]) - shift) * (fabs(d[low]) + shift) / d[low], bulge = e[low];
  for (int i = low; i < high; i++) {
    Givens right = givens(lead, bulge);
    if (i > low) e[i - 1] = right.length;
    double off = right.cosine * e[i] - right.sine * d[i], next = right.cosine * d[i + 1];
    Givens left = givens(right.cosine * d[i] + right.sine * e[i], right.sine * d[i + 1]);
    d[i] = left.length;
    lead = left.cosine * off + left.sine * next;
    d[i + 1] = left.cosine * next - left.sine * off;
    if (i + 1 < high) bulge = left.sine * e[i + 1], e[i + 1] *= left.cosine;
    rotate(b->v, i, i + 1, right);
    rotate(b->u, i, i + 1, left);
  }
  e[high - 1] = lead;
}

// Demmel and Kahan's sweep subtracts nothing, so it keeps tiny values, and splits off a zero.
static void unshifted_sweep(Bidiagonal *b, int low, int high) {
  double *d = b->d, *e = b->e;
  Givens right = {1}, left = {1};
  for (int i = low; i < high; i++) {
    right = givens(d[i] * right.cosine, e[i]);
    if (i > low) e[i - 1] = left.sine * right.length;
    left = givens(left.cosine * right.length, d[i + 1] * right.sine);
    d[i] = left.length;
    rotate(b->v, i, i + 1, right);
    rotate(b->u, i, i + 1, left);
  }
  e[high - 1] = d[high] * right.cosine * left.sine;
  d[high] *= right.cosine * left.cosine;
}

static void sweep(Bidiagonal *b, int low, int high, bool is_patient) {
  double most = 0, least = INFINITY;
  for (int i = low; i <= high; i++) {
    double size = fabs(b->d[i]), beside = i < high ? fabs(b->e[i]) : 0;
    if (!is_patient && size < EPSILON) size = b->d[i] = 0;
    most = size + beside > most ? size + beside : most;
    least = size < least ? size : least;
  }
  (least <= (is_patient ? EPSILON * most : 0) ? unshifted_sweep : shifted_sweep)(b, low, high);
}

static bool diagonalise(Bidiagonal *b, int n) {
  for (int high = n - 1, sweeps = 0; high > 0;) {
    int low = high;
    while (low > 0 && !is_noise(b->d, b->e, low - 1, sweeps)) low--;
    if (low > 0) b->e[low - 1] = 0;
    if (low < high) sweep(b, low, high, sweeps < PATIENT_SWEEPS);
    sweeps = low < high ? sweeps + 1 : 0;
    high -= low == high;
    if (sweeps == SWEEPS_PER_VALUE * n) return false;
  }
  return true;
}

static void store(const Job *job, int64_t index, const Bidiagonal *b, double unit) {
  int m = (int)job->a.rows, n = (int)job->a.columns;
  double keys[LARGEST];
  for (int t = 0; t < n; t++) keys[t] = -fabs(b->d[t]);
  for (int t = 0; t < (b->u.pitch ? job->out[1].columns : n); t++) {
    int64_t rank = t < n ? rank_of(keys, n, t) : t;
    if (t < n) ((real *)matrix_at(job->out, index))[rank] = (real)(-keys[t] * unit);
    if (!b->u.pitch) continue;
    real *u = (real *)matrix_at(job->out + 1, index), *vh = (real *)matrix_at(job->out + 2, index);
    memcpy(u + rank * m, column_of(b->u, t), sizeof(real) * m);
    for (int64_t i = 0; t < n && i < n; i++)
      vh[i * n + rank] = b->d[t] < 0 ? -column_of(b->v, t)[i] : column_of(b->v, t)[i];
  }
}

static Verdict svd_one(const Job *job, int64_t index, char *scratch) {
  Bidiagonal b;
  int m = (int)job->a.rows, n = (int)job->a.columns;
  Columns a = take_zeros(&scratch, m, n + 1), rows = take_zeros(&scratch, n, n);
  const real *given = (const real *)matrix_at(&job->a, index);
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < m; i++) column_of(a, j)[i] = given[i * job->a.row + j * job->a.column];
  }
  double unit = normalise(a, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  reduce(&b, a, rows, m, n);
  b.u = b.v = (Columns){a.data, 0};
  if (job->launch->outputs > 1) {
    b.v = take_zeros(&scratch, n, n);
    b.u = take_zeros(&scratch, m, job->out[1].columns);
    multiply_reflectors(&b, a, rows, m, n, (int)job->out[1].columns);
  }
  if (!diagonalise(&b, n)) return (Verdict){NOT_CONVERGED};
  store(job, index, &b, unit);
  return FINE;
}

static Error plan_svd(Job *job) {
  find_singular(job);
  int64_t m = job->a.rows, n = job->a.columns;
  if (job->a.dtype != COMPUTE || m < SMALLEST || m > LARGEST) return plan_any_svd(job);
  job->is_own = true;
  job->method = svd_one;
  reserve_columns(job, m, n + 1);
  reserve_columns(job, n, n);
  reserve_columns(job, n, n);
  reserve_columns(job, m, job->out[1].columns);
  return NULL;
}

BATCH_KERNEL(svd)

const Kernel BUILT(singular_kernels)[] = {{"svd", svd, svd_workspace}, {0}};
