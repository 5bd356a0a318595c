// Singular values of real matrices: Golub and Kahan's reduction to a bidiagonal, then the implicit
// QR method, or divide and conquer. See reflectors.h. Step t of the reduction takes the tth row and
// column from the end.
#include "cpu/linalg/kernels.h"
#include "cpu/reflectors.h"

typedef struct Bidiagonal {
  double *d, *e;               // e[t] is to the right of d[t]
  real *left_tau, *right_tau;  // by column, as the reflectors are
  Columns u, v;
} Bidiagonal;

// Reflects columns from the left. Their last elements are the row that the right reflector is made
// of, and their weights in the sum; but the last column has a weight of 1 in that reflector.
INLINE void pass_columns(const Pass *p, real *sum, int first, int count) {
  const real *v = p->v, *w = p->w;
  real *x[4], along[4], weight[4];
  Vector dots[4] = {{0}};
#pragma GCC unroll 4
  for (int s = 0; s < count; s++) x[s] = column_of(p->a, first + s), along[s] = p->old_v[first + s];
  for (int i = 0; i <= p->rows; i += LANES) {
    Vector v_i = AT(v + i), w_i = AT(w + i);
#pragma GCC unroll 4
    for (int s = 0; s < count; s++) dots[s] += (AT(x[s] + i) -= w_i * along[s]) * v_i;
  }
#pragma GCC unroll 4
  for (int s = 0, j = first; s < count; s++, j++) {
    along[s] = lane_sum(dots[s]) * p->tau;
    p->row[j] = x[s][p->rows] - along[s];
    weight[s] = j < p->columns - 1 ? p->row[j] : 0;
  }
  for (int i = 0; i < p->rows; i += LANES) {
    Vector v_i = AT(v + i), total = AT(sum + i);
#pragma GCC unroll 4
    for (int s = 0; s < count; s++) total += (AT(x[s] + i) -= v_i * along[s]) * weight[s];
    AT(sum + i) = total;
  }
}

DEFINE_PASS(pass, 4)

// Leaves the left reflectors in the columns of a, and the right ones in `rows`. `spare` has
// 1 + MOST_SHARES columns of zeros.
static void reduce(Bidiagonal *b, Columns a, Columns rows, int m, int n, Columns spare) {
  real *w = spare.data;
  Pass p = {a, {column_of(spare, 1), spare.pitch}, .old_v = rows.data, .w = w};
  for (int t = 0; t < n; t++) {
    int k = n - 1 - t, above = m - 1 - t;
    real *v = column_of(a, k), old_k = p.old_v[k];
    for (int i = 0; i <= above; i += LANES) AT(v + i) -= AT(w + i) * old_k;
    b->d[t] = make_reflector(v, above + 1, a.pitch, &b->left_tau[k]);
    if (k == 0) break;
    p.v = v, p.tau = b->left_tau[k], p.row = column_of(rows, k), p.rows = above, p.columns = k;
    run_pass(&p, pass, above * k);
    b->e[t] = make_reflector(p.row, k, rows.pitch, &b->right_tau[k]);
    real tau = b->right_tau[k], scale = tau == 0 ? 0 : (real)(1 / b->e[t]);
    for (int i = 0; i < above; i += LANES)
      AT(w + i) = tau * AT(column_of(a, k - 1) + i) - scale * AT(w + i);
    p.old_v = p.row;
  }
}

static void multiply_reflectors(Bidiagonal *b, Columns a, Columns rows, int m, int n, int wanted) {
  for (int t = 0; t < wanted; t++) column_of(b->u, t)[m - 1 - t] = 1;
  for (int t = n - 1; t >= 0; t--) {
    int k = n - 1 - t;
    column_of(b->v, t)[k] = 1;
    reflect_columns(b->u, t, wanted, column_of(a, k), m - t, b->left_tau[k]);
    if (k > 0) reflect_columns(b->v, t + 1, n, column_of(rows, k), k, b->right_tau[k]);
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

static int64_t work_of(int64_t n, bool has_vectors) { return n * (has_vectors ? 3 * n + 4 : 4); }

// In the order of the columns of a, the bidiagonal is the transpose of the one that LAPACK takes.
static bool divide(Bidiagonal *b, Columns a, Columns rows, const Job *job, char *scratch) {
  int m = (int)job->a.rows, n = (int)job->a.columns, wanted = (int)job->out[1].columns, info = 0;
  real *d = (real *)take(&scratch, COMPUTE, 2 * (int64_t)n), *e = d + n;
  char *integers = take(&scratch, INT32, 8 * (int64_t)n);
  Columns u = {b->u.data + m - n, a.pitch};
  for (int k = 0; k < n; k++)
    d[k] = (real)b->d[n - 1 - k], e[k] = k < n - 1 ? (real)b->e[n - 2 - k] : 0;
  LAPACK(bdsdc, COMPUTE, "U", b->u.pitch ? "I" : "N", &n, d, e, b->v.data, INT(rows.pitch), u.data,
         INT(u.pitch), scratch, integers, scratch, integers, &info);
  for (int t = 0; t < n; t++) b->d[t] = d[t];
  if (!b->u.pitch) return info == 0;
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < j; i++) {
      real moved = column_of(u, j)[i];
      column_of(u, j)[i] = column_of(u, i)[j];
      column_of(u, i)[j] = moved;
    }
  }
  for (int t = n; t < wanted; t++) column_of(b->u, t)[t - n] = 1;
  Columns right = {column_of(rows, 1), rows.pitch};
  reflect_in_blocks((Product){a, b->u, b->left_tau, n, m - n + 1, wanted, (real *)scratch});
  reflect_in_blocks((Product){right, b->v, b->right_tau + 1, n - 1, 1, n, (real *)scratch});
  return info == 0;
}

static void store(const Job *job, int64_t index, const Bidiagonal *b, double unit) {
  int m = (int)job->a.rows, n = (int)job->a.columns;
  double *keys = b->e;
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
  int m = (int)job->a.rows, n = (int)job->a.columns;
  Bidiagonal b = {(double *)take(&scratch, FLOAT64, 2 * (int64_t)n)};
  b.left_tau = (real *)take(&scratch, COMPUTE, 2 * (int64_t)n);
  b.e = b.d + n, b.right_tau = b.left_tau + n;
  Columns a = take_zeros(&scratch, m, n), rows = take_zeros(&scratch, n, n);
  pack_columns((char *)a.data, a.pitch, &job->a, index);
  double unit = normalise(a, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  reduce(&b, a, rows, m, n, take_zeros(&scratch, m, 1 + MOST_SHARES));
  b.u = b.v = (Columns){a.data, 0};
  if (job->launch->outputs > 1) {
    b.v = take_zeros(&scratch, n, n);
    b.u = take_zeros(&scratch, m, job->out[1].columns);
    if (job->is_own) multiply_reflectors(&b, a, rows, m, n, (int)job->out[1].columns);
  }
  if (!(job->is_own ? diagonalise(&b, n) : divide(&b, a, rows, job, scratch)))
    return (Verdict){NOT_CONVERGED};
  store(job, index, &b, unit);
  return FINE;
}

static Error plan_svd(Job *job) {
  find_singular(job);
  int64_t m = job->a.rows, n = job->a.columns;
  bool has_vectors = job->launch->outputs > 1;
  bool is_tall = m > MOST_ROTATED && m >= 2 * n;  // LAPACK then starts with a QR factorisation
  if (job->a.dtype != COMPUTE || m < SMALLEST || m > LARGEST || is_tall) return plan_any_svd(job);
  job->is_own = m <= MOST_ROTATED;
  job->uses_pool = true;
  job->method = svd_one;
  reserve(job, FLOAT64, 2 * n);
  reserve(job, COMPUTE, 2 * n);
  reserve_columns(job, m, n);
  reserve_columns(job, n, n);
  reserve_columns(job, m, 1 + MOST_SHARES);
  reserve_columns(job, n, has_vectors ? n : 0);
  reserve_columns(job, m, has_vectors ? job->out[1].columns : 0);
  if (job->is_own) return NULL;
  reserve(job, COMPUTE, 2 * n);
  reserve(job, INT32, 8 * n);
  reserve(job, COMPUTE, work_of(n, has_vectors));
  return NULL;
}

BATCH_KERNEL(svd)

const Kernel BUILT(singular_kernels)[] = {{"svd", svd, svd_workspace}, {0}};
