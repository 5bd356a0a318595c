// Eigenvalues of real symmetric matrices: Householder's reduction to a tridiagonal, then the
// implicit QL method. See reflectors.h.
#include "cpu/linalg/kernels.h"
#include "cpu/reflectors.h"

typedef struct Tridiagonal {
  double d[LARGEST], e[LARGEST];  // e[i] joins d[i] and d[i + 1]
  real tau[LARGEST];
} Tridiagonal;

// Leaves the reflectors in the columns of a.
static void reduce(Tridiagonal *t, Columns a, int n, real *w) {
  for (int k = n - 1; k > 0; k--) {
    real *v = column_of(a, k);
    t->d[k] = v[k];
    t->e[k - 1] = make_reflector(v, k, a.pitch, &t->tau[k]);
    if (t->tau[k] == 0) continue;
    multiply_block(w, a, k, k, v, t->tau[k]);
    real along = padded_dot(v, w, k) * t->tau[k] / 2;
    for (int i = 0; i < k; i += LANES) AT(w + i) -= along * AT(v + i);
    for (int j = 0; j < k; j++) {
      real *x = column_of(a, j), w_j = w[j], v_j = v[j];
      for (int i = 0; i < k; i += LANES) AT(x + i) -= AT(v + i) * w_j + AT(w + i) * v_j;
    }
  }
  t->d[0] = a.data[0];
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

static Verdict eigh_one(const Job *job, int64_t index, char *scratch) {
  Tridiagonal t;
  int n = (int)job->a.rows;
  Columns a = take_zeros(&scratch, n, n + 1), vectors = {a.data, 0};
  const real *given = (const real *)matrix_at(&job->a, index);
  for (int i = 0; i < n; i++) {
    for (int j = 0; j <= i; j++)
      column_of(a, i)[j] = column_of(a, j)[i] = given[i * job->a.row + j * job->a.column];
  }
  double unit = normalise(a, n);
  if (isnan(unit)) return (Verdict){NOT_FINITE};
  reduce(&t, a, n, column_of(a, n));
  if (job->launch->outputs > 1) vectors = take_zeros(&scratch, n, n);
  for (int k = 0; vectors.pitch && k < n; k++) {
    column_of(vectors, k)[k] = 1;
    if (k > 0) reflect_columns(vectors, 0, k, column_of(a, k), k, t.tau[k]);
  }
  if (!diagonalise(&t, vectors, n)) return (Verdict){NOT_CONVERGED};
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
  job->is_own = true;
  job->method = eigh_one;
  reserve_columns(job, n, n + 1);
  reserve_columns(job, n, n);
  return NULL;
}

BATCH_KERNEL(eigh)

const Kernel BUILT(symmetric_kernels)[] = {{"eigh", eigh, eigh_workspace}, {0}};
