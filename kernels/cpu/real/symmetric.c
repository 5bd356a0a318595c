// Eigenvalues of real symmetric matrices: Householder's reduction to a tridiagonal, then the
// implicit QL method, or divide and conquer. See reflectors.h.
#include "cpu/linalg/kernels.h"
#include "cpu/reflectors.h"

typedef struct Tridiagonal {
  double *d, *e;  // e[i] joins d[i] and d[i + 1]
  real *tau;
} Tridiagonal;

// Only the upper triangle is kept, with whole squares of LANES along the diagonal.
INLINE void pass_columns(const Pass *p, real *sum, int first, int count) {
  const real *v = p->v, *old_v = p->old_v, *w = p->w;
  real *x[2], v_j[2], old_j[2], w_j[2];
  Vector dots[2] = {{0}}, above[2];
#pragma GCC unroll 4
  for (int s = 0, j = first; s < count; s++, j++)
    x[s] = column_of(p->a, j), v_j[s] = v[j], old_j[s] = old_v[j], w_j[s] = w[j];
  int i = 0;
  do {
    Vector total = AT(sum + i), v_i = AT(v + i), old_i = AT(old_v + i), w_i = AT(w + i);
#pragma GCC unroll 4
    for (int s = 0; s < count; s++) {
      Vector updated = AT(x[s] + i) - old_i * w_j[s] - w_i * old_j[s];
      AT(x[s] + i) = updated;
      total += updated * v_j[s];
      above[s] = dots[s];
      dots[s] += updated * v_i;
    }
    AT(sum + i) = total;
  } while ((i += LANES) <= first);
#pragma GCC unroll 4
  for (int s = 0; s < count; s++) sum[first + s] += lane_sum(above[s]);
}

DEFINE_PASS(pass, 2)

// Leaves the reflectors in the columns of a. `spare` has 1 + MOST_SHARES columns of zeros.
static void reduce(Tridiagonal *t, Columns a, int n, Columns spare) {
  real *w = spare.data;
  Pass p = {a, {column_of(spare, 1), spare.pitch}, .old_v = w, .w = w};
  for (int k = n - 1; k >= 0; k--) {
    real *v = column_of(a, k), w_k = w[k], old_k = p.old_v[k];
    for (int i = 0; i <= k; i += LANES) AT(v + i) -= AT(p.old_v + i) * w_k + AT(w + i) * old_k;
    t->d[k] = v[k];
    if (k == 0) break;
    t->e[k - 1] = make_reflector(v, k, a.pitch, &t->tau[k]);
    p.v = v, p.rows = p.columns = k;
    run_pass(&p, pass, k * k / 2);
    real tau = t->tau[k], along = padded_dot(v, w, k) * tau / 2;
    for (int i = 0; i < k; i += LANES) AT(w + i) = (AT(w + i) - along * AT(v + i)) * tau;
    p.old_v = v;
  }
}

// One step on rows `low` to `high`, with Wilkinson's shift, which chases a bulge upwards.
static void sweep(Tridiagonal *t, Columns vectors, int low, int high) {
  double *d = t->d, *e = t->e, gap = (d[low + 1] - d[low]) / (2 * e[low]), moved = 0;
  double lead = d[high] - d[low] + e[low] / (gap + copysign(sqrt(gap * gap + 1), gap));
  Givens by = {1, 1};
  for (int i = high - 1; i >= low; i--) {
    double kept = by.cosine * e[i], below = d[i + 1] - moved;
    by = givens(lead, by.sine * e[i]);
    double turn = (d[i] - below) * by.sine + 2 * kept * by.cosine;
    moved = by.sine * turn;
    lead = by.cosine * turn - kept;
    d[i + 1] = below + moved;
    e[i + 1] = by.length;
    rotate(vectors, i + 1, i, by);
  }
  d[low] -= moved;
  e[low] = lead;
  e[high] = 0;
}

static bool diagonalise(Tridiagonal *t, Columns vectors, int n) {
  for (int low = 0, sweeps = 0; low < n - 1;) {
    int high = low;
    while (high < n - 1 && !is_noise(t->d, t->e, high, sweeps)) high++;
    if (high > low) sweep(t, vectors, low, high);
    sweeps = high > low ? sweeps + 1 : 0;
    low += high == low;
    if (sweeps == SWEEPS_PER_VALUE * n) return false;
  }
  return true;
}

static int64_t work_of(int64_t n, bool has_vectors) {
  return has_vectors ? n * (n + BLOCK + BLOCK) : 1;
}

static bool divide(Tridiagonal *t, Columns a, Columns vectors, int n, char *scratch) {
  real *d = (real *)take(&scratch, COMPUTE, 2 * (int64_t)n), *e = d + n;
  char *integers = take(&scratch, INT32, 3 + 5 * n);
  int info = 0;
  for (int i = 0; i < n; i++) d[i] = (real)t->d[i], e[i] = i < n - 1 ? (real)t->e[i] : 0;
  LAPACK(stedc, COMPUTE, vectors.pitch ? "I" : "N", &n, d, e, vectors.data, INT(a.pitch), scratch,
         INT(work_of(n, vectors.pitch)), integers, INT(3 + 5 * n), &info);
  for (int i = 0; i < n; i++) t->d[i] = d[i];
  Columns v = {column_of(a, 1), a.pitch};
  if (vectors.pitch)
    reflect_in_blocks((Product){v, vectors, t->tau + 1, n - 1, 1, n, (real *)scratch});
  return info == 0;
}

static Verdict eigh_one(const Job *job, int64_t index, char *scratch) {
  int n = (int)job->a.rows;
  Tridiagonal t = {(double *)take(&scratch, FLOAT64, 2 * (int64_t)n)};
  t.e = t.d + n;
  t.tau = (real *)take(&scratch, COMPUTE, n);
  Columns a = take_zeros(&scratch, n, n), vectors = {a.data, 0};
  const real *given = (const real *)matrix_at(&job->a, index);
  for (int i = 0; i < n; i++) {
    for (int j = 0; j <= i; j++) column_of(a, i)[j] = given[i * job->a.row + j * job->a.column];
    for (int j = i - i % LANES; j < i; j++) column_of(a, j)[i] = column_of(a, i)[j];
  }
  double unit = normalise(a, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  reduce(&t, a, n, take_zeros(&scratch, n, 1 + MOST_SHARES));
  if (job->launch->outputs > 1) vectors = take_zeros(&scratch, n, n);
  for (int k = 0; job->is_own && vectors.pitch && k < n; k++) {
    column_of(vectors, k)[k] = 1;
    if (k > 0) reflect_columns(vectors, 0, k, column_of(a, k), k, t.tau[k]);
  }
  if (!(job->is_own ? diagonalise(&t, vectors, n) : divide(&t, a, vectors, n, scratch)))
    return (Verdict){NOT_CONVERGED};
  for (int j = 0; j < n; j++) {
    int64_t rank = rank_of(t.d, n, j);
    ((real *)matrix_at(job->out, index))[rank] = (real)(t.d[j] * unit);
    if (!vectors.pitch) continue;
    memcpy((real *)matrix_at(job->out + 1, index) + rank * n, column_of(vectors, j),
           sizeof(real) * n);
  }
  return FINE;
}

static Error plan_eigh(Job *job) {
  int64_t n = job->a.rows;
  find_spectrum(job);
  if (job->a.dtype != COMPUTE || n < SMALLEST || n > LARGEST) return plan_any_eigh(job);
  bool has_vectors = job->launch->outputs > 1;
  job->is_own = n <= MOST_ROTATED;
  job->uses_pool = true;
  job->method = eigh_one;
  reserve(job, FLOAT64, 2 * n);
  reserve(job, COMPUTE, n);
  reserve_columns(job, n, n);
  reserve_columns(job, n, 1 + MOST_SHARES);
  reserve_columns(job, n, has_vectors ? n : 0);
  if (job->is_own) return NULL;
  reserve(job, COMPUTE, 2 * n);
  reserve(job, INT32, 3 + 5 * n);
  reserve(job, COMPUTE, work_of(n, has_vectors));
  return NULL;
}

BATCH_KERNEL(eigh)

const Kernel BUILT(symmetric_kernels)[] = {{"eigh", eigh, eigh_workspace}, {0}};
