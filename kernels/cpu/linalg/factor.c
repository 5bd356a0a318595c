// LU, Cholesky, LDL and QR, and solving with them.
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "cpu/linalg/batch.h"
#include "cpu/linalg/kernels.h"
#include "cpu/linalg/lapack.h"
#include "cpu/pool.h"

static double volume(const Matrices *a) {
  return (double)a->rows * (double)a->columns * (double)smaller(a->rows, a->columns);
}

static void find_factors(Job *job) {
  job->out[0] = matrices_of(job->launch->out, 2);
  if (job->launch->outputs > 1) job->out[1] = matrices_of(job->launch->out + 1, 1);
  job->flops = volume(&job->a);
}

static bool has_subnormal_pivot(const Matrices *lu, int64_t index) {
  const char *data = matrix_at(lu, index);
  for (int64_t i = 0, parts = parts_of(lu->dtype); i < smaller(lu->rows, lu->columns); i++) {
    int64_t at = i * (lu->rows + 1) * parts;
    double size =
        fmax(fabs(part_at(data, lu->dtype, at)), fabs(part_at(data, lu->dtype, at + parts - 1)));
    if (is_subnormal(size, lu->dtype)) return true;
  }
  return false;
}

// LU by panels of columns, whose width depends only on the size, so threads change no result.
typedef struct Panels {
  Matrices lu;
  int32_t *pivots;
  int64_t width, done;  // `done` columns are factored
  atomic_llong next;    // the first column that no thread has taken
  int info;
} Panels;

static char *corner(const Panels *p, int64_t i, int64_t j) {
  return p->lu.data + (j * p->lu.rows + i) * dtype_size(p->lu.dtype);
}

static void factor_panel(Panels *p, int64_t j, int64_t width) {
  int info = 0;
  int64_t m = p->lu.rows;
  LAPACK(getrf, p->lu.dtype, INT(m - j), INT(width), corner(p, j, j), INT(m), p->pivots + j, &info);
  for (int64_t i = j; i < smaller(j + width, m); i++) p->pivots[i] += (int32_t)j;
  if (info && !p->info) p->info = info + (int)j;
}

// Updates the later panels by the last one factored. The thread that has the first factors it.
static void update_panels(const void *data, int64_t begin, int64_t end, int part) {
  (void)begin, (void)end, (void)part;
  Panels *p = (Panels *)data;
  DType dtype = p->lu.dtype;
  Number one = number_of(dtype, 1), minus = number_of(dtype, -1);
  int m = (int)p->lu.rows, top = (int)(p->done - p->width), bottom = (int)smaller(p->done, m);
  for (int64_t j; (j = atomic_fetch_add(&p->next, p->width)) < p->lu.columns;) {
    int width = (int)smaller(p->width, p->lu.columns - j);
    LAPACK(laswp, dtype, &width, corner(p, 0, j), &m, INT(top + 1), &bottom, p->pivots, INT(1));
    LAPACK(trsm, dtype, "L", "L", "N", "U", INT(bottom - top), &width, &one, corner(p, top, top),
           &m, corner(p, top, j), &m);
    if (bottom == m) continue;
    LAPACK(gemm, dtype, "N", "N", INT(m - bottom), &width, INT(p->width), &minus,
           corner(p, bottom, top), &m, corner(p, top, j), &m, &one, corner(p, bottom, j), &m);
    if (j == p->done) factor_panel(p, j, width);
  }
}

// Each panel has yet to make the exchanges of those after it.
static void finish_panels(const void *data, int64_t begin, int64_t end, int part) {
  (void)begin, (void)end, (void)part;
  Panels *p = (Panels *)data;
  int64_t last = smaller(p->lu.rows, p->lu.columns);
  for (int64_t j; (j = atomic_fetch_add(&p->next, p->width)) + p->width < last;) {
    LAPACK(laswp, p->lu.dtype, INT(p->width), corner(p, 0, j), INT(p->lu.rows),
           INT(j + p->width + 1), INT(last), p->pivots, INT(1));
  }
}

static int factor_in_panels(Matrices lu, int32_t *pivots) {
  int64_t least = smaller(lu.rows, lu.columns);
  Panels p = {lu, pivots, least < 768 ? 48 : least < 3072 ? 96 : 192};
  factor_panel(&p, 0, p.width);
  for (p.done = p.width; p.done < lu.columns && p.done - p.width < lu.rows; p.done += p.width) {
    p.next = p.done;
    parallel_for(ceil_div(lu.columns - p.done, p.width), GRAIN, update_panels, &p);
  }
  p.next = 0;
  parallel_for(least / p.width, GRAIN, finish_panels, &p);
  return p.info;
}

// A zero pivot would stop a NaN from spreading, and leave a determinant of 0.
static Verdict lu_one(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  const Matrices *a = &job->a;
  char *lu = matrix_at(job->out, index);
  int32_t *pivots = (int32_t *)matrix_at(job->out + 1, index);
  int info = 0;
  pack_matrix(lu, a, index);
  if (any_nan(lu, a->dtype, a->rows * a->columns)) {
    for (int64_t i = 0; i < a->rows * a->columns * parts_of(a->dtype); i++)
      set_part(lu, a->dtype, i, NAN);
    for (int i = 0; i < job->out[1].rows; i++) pivots[i] = i + 1;
    return FINE;
  }
  if (job->uses_pool) {
    info = factor_in_panels(packed_matrices(lu, a->dtype, 1, a->rows, a->columns), pivots);
  } else {
    LAPACK(getrf, a->dtype, INT(a->rows), INT(a->columns), lu, INT(a->rows), pivots, &info);
  }
  if (has_subnormal_pivot(job->out, index)) {
    pack_matrix(lu, a, index);
    LAPACK(getrf2, a->dtype, INT(a->rows), INT(a->columns), lu, INT(a->rows), pivots, &info);
  }
  return (Verdict){info && job->launch->variant == LU_REGULAR ? SINGULAR : NO_FAULT, info};
}

static Error plan_lu(Job *job) {
  const Small *small = small_methods(job);
  find_factors(job);
  job->method = small ? small->lu : lu_one;
  job->uses_pool = smaller(job->a.rows, job->a.columns) >= 192;
  return NULL;
}

static Error pivot_order(const Launch *launch) {
  Matrices pivots = matrices_of(launch->in[0], 1), out = matrices_of(launch->out, 1);
  for (int64_t index = 0; index < out.count; index++) {
    const int32_t *pivot = (const int32_t *)matrix_at(&pivots, index);
    int64_t *order = (int64_t *)matrix_at(&out, index);
    for (int64_t i = 0; i < out.rows; i++) order[i] = i + 1;
    for (int64_t i = 0; i < pivots.rows; i++) {
      if (pivot[i] < 1 || pivot[i] > out.rows) return fault_message(BAD_INDEX, pivot[i], out.rows);
      int64_t moved = order[i];
      order[i] = order[pivot[i] - 1];
      order[pivot[i] - 1] = moved;
    }
  }
  return NULL;
}

static Verdict check_diagonal(const Matrices *a, int64_t index) {
  const char *data = matrix_at(a, index);
  for (int64_t i = 0, parts = parts_of(a->dtype); i < a->rows; i++) {
    int64_t at = i * (a->row + a->column) * parts;
    if (part_at(data, a->dtype, at) == 0 && part_at(data, a->dtype, at + parts - 1) == 0)
      return (Verdict){SINGULAR, i + 1};
  }
  return FINE;
}

// Puts the right-hand sides where the solutions will be.
static char *start_solutions(const Job *job, int64_t index) {
  const Matrices *out = job->out;
  char *x = matrix_at(out, index);
  if (job->b.data) {
    pack_matrix(x, &job->b, index);
    return x;
  }
  memset(x, 0, (size_t)(out->rows * out->columns * dtype_size(out->dtype)));
  for (int64_t i = 0; i < out->rows; i++)
    set_part(x, out->dtype, i * (out->rows + 1) * parts_of(out->dtype), 1);
  return x;
}

static void find_sides(Job *job, int at) {
  const Launch *launch = job->launch;
  job->out[0] = matrices_of(launch->out, 2);
  job->b.data = NULL;
  if (launch->in[at]) job->b = matrices_of(launch->in[at], 2);
  if (at == 2) job->pivots = matrices_of(launch->in[1], 1);
  job->flops = 2.0 * (double)(job->a.rows * job->a.rows) * (double)job->out[0].columns;
}

static Verdict lu_solve_one(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  const Matrices *lu = &job->a;
  const int32_t *pivots = (const int32_t *)matrix_at(&job->pivots, index);
  for (int64_t i = 0; i < lu->rows; i++) {
    if (pivots[i] < 1 || pivots[i] > lu->rows) return (Verdict){BAD_INDEX, pivots[i]};
  }
  Verdict verdict = check_diagonal(lu, index);
  if (verdict.fault) return verdict;
  LAPACK(getrs, lu->dtype, job->launch->attr[0] != 0 ? "C" : "N", INT(lu->rows),
         INT(job->out[0].columns), matrix_at(lu, index), INT(leading_size(lu)), pivots,
         start_solutions(job, index), INT(lu->rows), INT(0));
  return FINE;
}

static Error plan_lu_solve(Job *job) {
  const Small *small = small_methods(job);
  find_sides(job, 2);
  job->method = small ? small->lu_solve : lu_solve_one;
  return NULL;
}

static Verdict solve_triangular_one(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  bool is_upper = job->launch->attr[0] != 0, is_unit = job->launch->attr[1] != 0;
  bool is_turned = !is_column_major(&job->a);
  Matrices a = is_turned ? matrices_transposed(job->a) : job->a;
  Verdict verdict = is_unit ? FINE : check_diagonal(&a, index);
  if (verdict.fault) return verdict;
  Number one = number_of(a.dtype, 1);
  LAPACK(trsm, a.dtype, "L", is_upper != is_turned ? "U" : "L", is_turned ? "T" : "N",
         is_unit ? "U" : "N", INT(a.rows), INT(job->out[0].columns), &one, matrix_at(&a, index),
         INT(leading_size(&a)), start_solutions(job, index), INT(a.rows));
  return FINE;
}

static Error plan_solve_triangular(Job *job) {
  const Small *small = small_methods(job);
  find_sides(job, 1);
  job->method = small ? small->solve_triangular : solve_triangular_one;
  return NULL;
}

// OpenBLAS takes a NaN that overflow has made for a positive pivot, so the factor is searched too.
static Verdict cholesky_one(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  DType dtype = job->a.dtype;
  char *l = matrix_at(job->out, index);
  int64_t n = job->a.rows;
  int info = 0;
  pack_matrix(l, &job->a, index);
  clear_upper(l, dtype, n);
  if (!all_finite(l, dtype, n * n)) return (Verdict){NOT_FINITE};
  LAPACK(potrf, dtype, "L", INT(n), l, INT(n), &info);
  for (int i = 0; i < n && !info; i++) {
    if (!(part_at(l, dtype, i * (n + 1) * parts_of(dtype)) > 0)) info = i + 1;
  }
  return (Verdict){info ? INDEFINITE : NO_FAULT, info};
}

static Error plan_cholesky(Job *job) {
  const Small *small = small_methods(job);
  find_factors(job);
  job->flops /= 2;
  job->method = small ? small->cholesky : cholesky_one;
  return NULL;
}

static bool is_hermitian(const Job *job) {
  return job->launch->attr[0] != 0 && dtype_is_complex(job->a.dtype);
}

static int call_sytrf(const Job *job, void *ld, void *pivots, void *work, int count) {
  int n = (int)job->a.rows, info = 0;
  lapack_call(is_hermitian(job) ? LAPACK_hetrf : LAPACK_sytrf, job->a.dtype,
              (const void *[MOST_ARGUMENTS]){"L", &n, ld, &n, pivots, work, &count, &info});
  return info;
}

static Verdict ldl_factor_one(const Job *job, int64_t index, char *scratch) {
  char *ld = matrix_at(job->out, index);
  int64_t n = job->a.rows;
  pack_matrix(ld, &job->a, index);
  clear_upper(ld, job->a.dtype, n);
  if (!all_finite(ld, job->a.dtype, n * n)) return (Verdict){NOT_FINITE};
  int info = call_sytrf(job, ld, matrix_at(job->out + 1, index), scratch, job->work);
  return (Verdict){info ? SINGULAR : NO_FAULT, info};
}

static Error plan_ldl_factor(Job *job) {
  Number answer = {0};
  TRY(lapack_open());
  find_factors(job);
  call_sytrf(job, &answer, &answer, &answer, -1);
  job->work = wanted_work(answer, job->a.dtype);
  reserve(job, job->a.dtype, job->work);
  job->method = ldl_factor_one;
  return NULL;
}

static Verdict ldl_solve_one(const Job *job, int64_t index, char *scratch) {
  (void)scratch;
  const Matrices *ld = &job->a;
  const int32_t *pivots = (const int32_t *)matrix_at(&job->pivots, index);
  int64_t bad = bad_ldl_pivot(pivots, ld->rows);
  if (bad >= 0) return (Verdict){BAD_INDEX, pivots[bad]};
  lapack_call(is_hermitian(job) ? LAPACK_hetrs : LAPACK_sytrs, ld->dtype,
              (const void *[MOST_ARGUMENTS]){"L", INT(ld->rows), INT(job->b.columns),
                                             matrix_at(ld, index), INT(leading_size(ld)), pivots,
                                             start_solutions(job, index), INT(ld->rows), INT(0)});
  return FINE;
}

static Error plan_ldl_solve(Job *job) {
  find_sides(job, 2);
  job->method = ldl_solve_one;
  return NULL;
}

static Verdict geqrf_one(const Job *job, int64_t index, char *scratch) {
  const Matrices *a = &job->a;
  char *reflectors = matrix_at(job->out, index);
  pack_matrix(reflectors, a, index);
  LAPACK(geqrf, a->dtype, INT(a->rows), INT(a->columns), reflectors, INT(a->rows),
         matrix_at(job->out + 1, index), scratch, &job->work, INT(0));
  return FINE;
}

// The reflectors are found in whichever factor can hold the whole matrix.
static Verdict qr_one(const Job *job, int64_t index, char *scratch) {
  DType dtype = job->a.dtype;
  int64_t m = job->a.rows, n = job->a.columns, inner = job->out[0].columns,
          size = dtype_size(dtype);
  char *q = matrix_at(job->out, index), *r = matrix_at(job->out + 1, index);
  char *tau = take(&scratch, dtype, smaller(m, n)), *reflectors = m < n ? r : q;
  pack_matrix(reflectors, &job->a, index);
  LAPACK(geqrf, dtype, INT(m), INT(n), reflectors, INT(m), tau, scratch, &job->work, INT(0));
  if (m < n) memcpy(q, r, (size_t)(m * m * size));
  for (int64_t j = 0; j < n; j++) {
    int64_t kept = smaller(j + 1, inner);
    memmove(r + j * inner * size, reflectors + j * m * size, (size_t)(kept * size));
    memset(r + (j * inner + kept) * size, 0, (size_t)((inner - kept) * size));
  }
  LAPACK(orgqr, dtype, INT(m), INT(inner), INT(smaller(m, n)), q, INT(m), tau, scratch, &job->work,
         INT(0));
  return FINE;
}

static Error plan_qr(Job *job) {
  DType dtype = job->a.dtype;
  int m = (int)job->a.rows, n = (int)job->a.columns;
  Number first = {0}, second = {0};
  TRY(lapack_open());
  find_factors(job);
  job->flops *= 3;
  job->method = geqrf_one;
  LAPACK(geqrf, dtype, &m, &n, &first, &m, &first, &first, INT(-1), INT(0));
  if (job->launch->variant == QR_FACTORS) {
    job->out[1] = matrices_of(job->launch->out + 1, 2);
    job->method = qr_one;
    reserve(job, dtype, smaller(m, n));
    LAPACK(orgqr, dtype, &m, INT(job->out[0].columns), INT(smaller(m, n)), &second, &m, &second,
           &second, INT(-1), INT(0));
  }
  job->work = (int)larger(wanted_work(first, dtype), wanted_work(second, dtype));
  reserve(job, dtype, job->work);
  return NULL;
}

static Verdict squarings_one(const Job *job, int64_t index, char *scratch) {
  DType dtype = job->a.dtype;
  int n = (int)job->a.rows,
      count = (int)larger(((const int32_t *)job->launch->in[1]->data)[index], 0);
  char *places[] = {matrix_at(job->out, index), scratch};
  Number one = number_of(dtype, 1), zero = number_of(dtype, 0);
  pack_matrix(places[count % 2], &job->a, index);
  for (; count > 0; count--) {
    const char *from = places[count % 2];
    LAPACK(gemm, dtype, "N", "N", &n, &n, &n, &one, from, &n, from, &n, &zero,
           places[1 - count % 2], &n);
  }
  return FINE;
}

static Error plan_squarings(Job *job) {
  find_factors(job);
  job->flops *= 8;
  reserve(job, job->a.dtype, job->a.rows * job->a.rows);
  job->method = squarings_one;
  return NULL;
}

BATCH_KERNEL(ldl_factor)
BATCH_KERNEL(qr)
BATCH_KERNEL(squarings)

static Error lu(const Launch *launch) { return batch_run(launch, plan_lu); }
static Error lu_solve(const Launch *launch) { return batch_run(launch, plan_lu_solve); }
static Error solve_triangular(const Launch *launch) {
  return batch_run(launch, plan_solve_triangular);
}
static Error cholesky(const Launch *launch) { return batch_run(launch, plan_cholesky); }
static Error ldl_solve(const Launch *launch) { return batch_run(launch, plan_ldl_solve); }

const Kernel factor_kernels[] = {
    {"lu", lu},
    {"pivot_order", pivot_order},
    {"lu_solve", lu_solve},
    {"solve_triangular", solve_triangular},
    {"cholesky", cholesky},
    {"ldl_factor", ldl_factor, ldl_factor_workspace},
    {"ldl_solve", ldl_solve},
    {"qr", qr, qr_workspace},
    {"squarings", squarings, squarings_workspace},
    {0},
};
