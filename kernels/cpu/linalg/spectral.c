// Singular values and eigenvalues. LAPACK iterates for these, so it is given only finite matrices.
#include "cpu/linalg/batch.h"
#include "cpu/linalg/kernels.h"
#include "cpu/linalg/lapack.h"

// The arrays of one call. In a query they are all the same place, where the answer is left.
typedef struct Arrays {
  void *a, *values, *vectors, *right, *work, *reals, *integers;
} Arrays;

static void plan_work(Job *job, int (*call)(const Job *, Arrays)) {
  Number answer = {0}, other = {0};
  job->work = -1;
  call(job, (Arrays){&other, &other, &other, &other, &answer, &other, &other});
  job->work = wanted_work(answer, job->a.dtype);
}

static Verdict solve(const Job *job, int64_t index, int (*call)(const Job *, Arrays), Arrays x,
                     bool is_lower) {
  const Matrices *a = &job->a;
  pack_matrix(x.a, a, index);
  if (is_lower) clear_upper(x.a, a->dtype, a->rows);
  if (!all_finite(x.a, a->dtype, a->rows * a->columns)) return (Verdict){NOT_FINITE};
  return (Verdict){call(job, x) ? NOT_CONVERGED : NO_FAULT};
}

static bool has_vectors(const Job *job) { return job->launch->outputs > 1; }

static int call_gesdd(const Job *job, Arrays x) {
  int m = (int)job->a.rows, n = (int)job->a.columns, info = 0;
  const char *mode = !has_vectors(job) ? "N" : job->out[1].columns > n ? "A" : "S";
  if (dtype_is_complex(job->a.dtype)) {
    LAPACK(gesdd, job->a.dtype, mode, &m, &n, x.a, &m, x.values, x.vectors, &m, x.right, &n, x.work,
           &job->work, x.reals, x.integers, &info);
  } else {
    LAPACK(gesdd, job->a.dtype, mode, &m, &n, x.a, &m, x.values, x.vectors, &m, x.right, &n, x.work,
           &job->work, x.integers, &info);
  }
  return info;
}

static int64_t svd_reals(const Job *job) {
  int64_t m = job->a.rows, n = job->a.columns;
  if (!dtype_is_complex(job->a.dtype)) return 0;
  return has_vectors(job) ? n * larger(5 * n + 5, 2 * m + 2 * n + 1) : 7 * n;
}

static Verdict svd_one(const Job *job, int64_t index, char *scratch) {
  DType dtype = job->a.dtype;
  Arrays x = {take(&scratch, dtype, job->a.rows * job->a.columns), matrix_at(job->out, index)};
  x.vectors = has_vectors(job) ? matrix_at(job->out + 1, index) : x.a;
  x.right = has_vectors(job) ? matrix_at(job->out + 2, index) : x.a;
  x.work = take(&scratch, dtype, job->work);
  x.reals = take(&scratch, dtype_real(dtype), svd_reals(job));
  x.integers = scratch;
  return solve(job, index, call_gesdd, x, false);
}

void find_singular(Job *job) {
  Singular s = singular_of(job->launch);
  int64_t m = s.a.rows, n = s.a.columns;
  job->a = s.a;
  job->out[0] = s.values;
  job->out[1] = s.left;
  job->out[2] = s.right;
  job->flops = 12.0 * (double)(m * n) * (double)(s.left.columns + 4);
}

Error plan_any_svd(Job *job) {
  int64_t m = job->a.rows, n = job->a.columns;
  const Small *small = small_methods(job);
  job->method = small ? small->svd : svd_one;
  if (small) return NULL;
  TRY(lapack_open());
  plan_work(job, call_gesdd);
  reserve(job, job->a.dtype, m * n);
  reserve(job, job->a.dtype, job->work);
  reserve(job, dtype_real(job->a.dtype), svd_reals(job));
  reserve(job, INT32, 8 * n);
  return NULL;
}

void find_spectrum(Job *job) {
  const Launch *launch = job->launch;
  job->out[0] = matrices_of(launch->out, 1);
  if (has_vectors(job)) job->out[1] = matrices_of(launch->out + 1, 2);
  job->flops = 6.0 * (double)(job->a.rows * job->a.rows) * (double)(job->a.rows + 8);
}

static int64_t eigh_reals(const Job *job) {
  int64_t n = job->a.rows;
  if (!dtype_is_complex(job->a.dtype)) return 0;
  return has_vectors(job) ? 1 + 5 * n + 2 * n * n : n;
}

static int call_syevd(const Job *job, Arrays x) {
  int n = (int)job->a.rows, info = 0;
  const char *mode = has_vectors(job) ? "V" : "N";
  if (dtype_is_complex(job->a.dtype)) {
    LAPACK(syevd, job->a.dtype, mode, "L", &n, x.a, &n, x.values, x.work, &job->work, x.reals,
           INT(eigh_reals(job)), x.integers, INT(3 + 5 * n), &info);
  } else {
    LAPACK(syevd, job->a.dtype, mode, "L", &n, x.a, &n, x.values, x.work, &job->work, x.integers,
           INT(3 + 5 * n), &info);
  }
  return info;
}

static Verdict eigh_one(const Job *job, int64_t index, char *scratch) {
  DType dtype = job->a.dtype;
  Arrays x = {.values = matrix_at(job->out, index), .work = take(&scratch, dtype, job->work)};
  x.reals = take(&scratch, dtype_real(dtype), eigh_reals(job));
  x.integers = take(&scratch, INT32, 3 + 5 * job->a.rows);
  x.a = has_vectors(job) ? matrix_at(job->out + 1, index) : scratch;
  return solve(job, index, call_syevd, x, true);
}

Error plan_any_eigh(Job *job) {
  DType dtype = job->a.dtype;
  int64_t n = job->a.rows;
  const Small *small = small_methods(job);
  job->method = small ? small->eigh : eigh_one;
  if (small) return NULL;
  TRY(lapack_open());
  plan_work(job, call_syevd);
  // The query leaves the back-transformation too little room to work in blocks.
  job->work += 64 * (int)(n + 65);
  reserve(job, dtype, job->work);
  reserve(job, dtype_real(dtype), eigh_reals(job));
  reserve(job, INT32, 3 + 5 * n);
  reserve(job, dtype, has_vectors(job) ? 0 : n * n);
  return NULL;
}

// Of a real matrix, the real parts of the values go to `reals`, and the imaginary to `right`.
static int call_geev(const Job *job, Arrays x) {
  int n = (int)job->a.rows, info = 0;
  const char *mode = has_vectors(job) ? "V" : "N";
  if (dtype_is_complex(job->a.dtype)) {
    LAPACK(geev, job->a.dtype, "N", mode, &n, x.a, &n, x.values, x.a, &n, x.vectors, &n, x.work,
           &job->work, x.reals, &info);
  } else {
    LAPACK(geev, job->a.dtype, "N", mode, &n, x.a, &n, x.reals, x.right, x.a, &n, x.vectors, &n,
           x.work, &job->work, &info);
  }
  return info;
}

// The vectors of a conjugate pair come as two columns: the real part, and the imaginary.
static void make_complex(const Job *job, int64_t index, Arrays x) {
  DType dtype = job->a.dtype;
  for (int64_t j = 0, n = job->a.rows; j < n; j++) {
    double imaginary = part_at(x.right, dtype, j);
    set_part(x.values, dtype, 2 * j, part_at(x.reals, dtype, j));
    set_part(x.values, dtype, 2 * j + 1, imaginary);
    for (int64_t i = 0; has_vectors(job) && i < n; i++) {
      int64_t first = (j - (imaginary < 0)) * n + i;
      double other = imaginary == 0 ? 0 : part_at(x.vectors, dtype, first + n);
      char *out = matrix_at(job->out + 1, index);
      set_part(out, dtype, 2 * (j * n + i), part_at(x.vectors, dtype, first));
      set_part(out, dtype, 2 * (j * n + i) + 1, imaginary < 0 ? -other : other);
    }
  }
}

static Verdict eig_one(const Job *job, int64_t index, char *scratch) {
  DType dtype = job->a.dtype;
  int64_t n = job->a.rows;
  Arrays x = {take(&scratch, dtype, n * n), matrix_at(job->out, index)};
  x.work = take(&scratch, dtype, job->work);
  x.reals = take(&scratch, dtype, n);
  x.right = take(&scratch, dtype, n);
  x.vectors =
      dtype_is_complex(dtype) && has_vectors(job) ? matrix_at(job->out + 1, index) : scratch;
  Verdict verdict = solve(job, index, call_geev, x, false);
  if (!verdict.fault && !dtype_is_complex(dtype)) make_complex(job, index, x);
  return verdict;
}

static Error plan_eig(Job *job) {
  DType dtype = job->a.dtype;
  int64_t n = job->a.rows;
  TRY(lapack_open());
  find_spectrum(job);
  job->flops *= 4;
  job->method = eig_one;
  plan_work(job, call_geev);
  reserve(job, dtype, n * n);
  reserve(job, dtype, job->work);
  reserve(job, dtype, n);
  reserve(job, dtype, n);
  reserve(job, dtype, has_vectors(job) && !dtype_is_complex(dtype) ? n * n : 1);
  return NULL;
}

BATCH_KERNEL(eig)

const Kernel spectral_kernels[] = {{"eig", eig, eig_workspace}, {0}};
