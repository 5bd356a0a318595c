// Batches of small real systems, with a matrix in each lane of a vector. Any other call, and any
// that meets a zero pivot or a value that is not finite, is left to the kernels in linalg/.
#include <stdatomic.h>

#include "cpu/linalg/batch.h"
#include "cpu/linalg/kernels.h"
#include "cpu/tile.h"

typedef struct Systems {
  Matrices a, pivots, b, out;
  atomic_bool *is_unusual;
} Systems;

INLINE Vector choose(Mask mask, Vector yes, Vector no) {
  return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no));
}

INLINE void exchange_where(Mask mask, Vector *x, Vector *y) {
  Vector old = *x;
  *x = choose(mask, *y, old);
  *y = choose(mask, old, *y);
}

INLINE Vector magnitude(Vector x) { return choose(x < 0, -x, x); }

INLINE real *group_at(const Matrices *m, int64_t first) {
  return (real *)m->data + first * m->step;
}

INLINE void load_column(Vector *to, const Matrices *m, int64_t first, int64_t j) {
  const real *data = group_at(m, first) + j * m->column;
  for (int64_t i = 0, step = m->step, row = m->row, rows = m->rows; i < rows; i++) {
    Vector x;
    for (int lane = 0; lane < LANES; lane++) x[lane] = data[lane * step + i * row];
    to[i] = x;
  }
}

INLINE void store_column(const Matrices *m, int64_t first, int lanes, int64_t j,
                         const Vector *from) {
  real *data = group_at(m, first) + j * m->rows;
  for (int64_t i = 0, step = m->step, rows = m->rows; i < rows; i++) {
    for (int lane = LANES - lanes; lane < LANES; lane++) data[lane * step + i] = from[i][lane];
  }
}

INLINE void note(const Systems *job, Mask is_unusual) {
  Bits any = 0;
  for (int lane = 0; lane < LANES; lane++) any |= is_unusual[lane];
  if (any) *job->is_unusual = true;
}

// Only the last `lanes` are written.
INLINE void factor_group(const Systems *job, int64_t first, int lanes) {
  Vector a[SMALL][SMALL], poison = {0};
  Mask has_zero = {0};
  int n = (int)job->a.rows;
  int32_t *pivots = (int32_t *)job->pivots.data + first * n;
  for (int j = 0; j < n; j++) load_column(a[j], &job->a, first, j);
  for (int k = 0; k < n; k++) {
    Vector most = magnitude(a[k][k]);
    Mask best = (Mask){0} + k;
    for (int i = k + 1; i < n; i++) {
      Mask is_larger = magnitude(a[k][i]) > most;
      most = choose(is_larger, magnitude(a[k][i]), most);
      best = (is_larger & i) | (~is_larger & best);
    }
    for (int lane = LANES - lanes; lane < LANES; lane++)
      pivots[lane * n + k] = (int32_t)best[lane] + 1;
    for (int i = k + 1; i < n; i++) {
      for (int j = 0; j < n; j++) exchange_where(best == i, &a[j][k], &a[j][i]);
    }
    for (int i = k + 1; i < n; i++) {
      a[k][i] /= a[k][k];
      for (int j = k + 1; j < n; j++) a[j][i] -= a[k][i] * a[j][k];
    }
    has_zero |= most == 0;
    poison += a[k][k] * 0;  // every element has gone into some pivot
  }
  note(job, has_zero | (poison != 0));
  for (int j = 0; j < n; j++) store_column(&job->out, first, lanes, j, a[j]);
}

INLINE void solve_group(const Systems *job, int64_t first, int lanes) {
  Vector lu[SMALL][SMALL], x[SMALL];
  Mask pivots[SMALL], is_unusual = {0};
  int n = (int)job->a.rows;
  const int32_t *given = (const int32_t *)job->pivots.data + first * job->pivots.step;
  for (int k = 0; k < n; k++) {
    load_column(lu[k], &job->a, first, k);
    Mask pivot;
    for (int lane = 0; lane < LANES; lane++) pivot[lane] = given[lane * job->pivots.step + k] - 1;
    is_unusual |= (pivot < k) | (pivot >= n) | (lu[k][k] == 0);
    pivots[k] = pivot;
  }
  note(job, is_unusual);
  for (int64_t j = 0; j < job->out.columns; j++) {
    for (int i = 0; i < n; i++) x[i] = (Vector){0} + (real)(i == j);
    if (job->b.data) load_column(x, &job->b, first, j);
    for (int k = 0; k < n; k++) {
      for (int i = k + 1; i < n; i++) exchange_where(pivots[k] == i, &x[k], &x[i]);
      for (int i = 0; i < k; i++) x[k] -= lu[i][k] * x[i];
    }
    for (int k = n - 1; k >= 0; k--) {
      for (int i = k + 1; i < n; i++) x[k] -= lu[i][k] * x[i];
      x[k] /= lu[k][k];
    }
    store_column(&job->out, first, lanes, j, x);
  }
}

// The last group of a batch overlaps the one before, so that every lane has a matrix.
#define DEFINE_RANGE(name)                                                                       \
  static void name##_range(const void *data, int64_t begin, int64_t end, int part) {             \
    (void)part;                                                                                  \
    const Systems *job = data;                                                                   \
    int64_t count = job->a.count;                                                                \
    for (; begin < smaller(end, count / LANES); begin++) name##_group(job, begin *LANES, LANES); \
    if (begin < end) name##_group(job, count - LANES, (int)(count % LANES));                     \
  }

DEFINE_RANGE(factor)
DEFINE_RANGE(solve)

static Error run(const Launch *launch, const char *name, Systems job, Task task) {
  atomic_bool is_unusual = !task;
  job.is_unusual = &is_unusual;
  int64_t cost = LANES * job.a.rows * job.a.rows * job.out.columns;
  if (task) parallel_for(ceil_div(job.a.count, LANES), cost, task, &job);
  return is_unusual ? kernel_find(factor_kernels, name)->run(launch) : NULL;
}

static bool suits(const Matrices *a) {
  return a->dtype == COMPUTE && a->count >= LANES && a->rows == a->columns && a->rows <= SMALL;
}

static Error lu(const Launch *launch) {
  Systems job = {matrices_of(launch->in[0], 2), matrices_of(launch->out + 1, 1),
                 .out = matrices_of(launch->out, 2)};
  return run(launch, "lu", job, suits(&job.a) ? factor_range : NULL);
}

static Error lu_solve(const Launch *launch) {
  Systems job = {matrices_of(launch->in[0], 2), matrices_of(launch->in[1], 1),
                 .out = matrices_of(launch->out, 2)};
  if (launch->in[2]) job.b = matrices_of(launch->in[2], 2);
  return run(launch, "lu_solve", job, suits(&job.a) && launch->attr[0] == 0 ? solve_range : NULL);
}

const Kernel BUILT(systems_kernels)[] = {{"lu", lu}, {"lu_solve", lu_solve}, {0}};
