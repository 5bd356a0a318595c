// LU, Cholesky, LDL and QR, and solving with them.
#include <algorithm>

#include "cuda/block_solvers.cuh"

namespace {

// A batched routine gives each matrix only a small part of the card.
bool goes_together(const Matrices &a) {
  return a.rows <= 32 || (a.count > 1 && a.count * 128 * 128 >= a.rows * a.rows);
}

// Our kernel is one launch, and takes any shape. The libraries are faster once they fill the card.
bool suits_blocks(const Job &job) {
  const Matrices &a = job.a;
  int bytes = 0;
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, job.launch->device - 1);
  if (a.rows * a.columns * dtype_size(a.dtype) + 1024 > bytes) return false;
  if (a.count == 1) return larger(a.rows, a.columns) <= 64;
  return a.rows != a.columns || a.count <= gpu_of(job.launch->device).processors;
}

Error start_blocks(const Job &job, const int *marks, const int *more_marks) {
  const Launch *launch = job.launch;
  const Matrices &a = job.a;
  auto kernel = a.dtype == FLOAT32     ? lu_in_blocks<float>
                : a.dtype == FLOAT64   ? lu_in_blocks<double>
                : a.dtype == COMPLEX64 ? lu_in_blocks<Complex<float>>
                                       : lu_in_blocks<Complex<double>>;
  dim3 threads(WARP, (unsigned)smaller(ceil_div(a.columns, 4), 32));
  size_t bytes = marks ? 0 : a.rows * a.columns * dtype_size(a.dtype);
  BlockLu work = {matrices_of(launch->out, 2), a,
                  (int *)launch->out[1].data,  launch->variant == LU_REGULAR,
                  error_flag_of(launch),       first_place(launch)};
  return start(launch, kernel, {marks ? smaller(a.count, 4096) : a.count, threads, bytes}, work,
               marks, more_marks);
}

__global__ void mark_subnormal_pivots(int *marks, Matrices lu) {
  EACH_ITEM(item, lu.count * lu.rows) {
    int64_t index = item / lu.rows, i = item % lu.rows;
    double2 pivot = element_at(lu, index, i, i);
    if (is_subnormal(fmax(fabs(pivot.x), fabs(pivot.y)), lu.dtype)) marks[index] = 1;
  }
}

// cuBLAS's batched LU leaves wrong factors after a zero or subnormal pivot, so those matrices are
// done again.
Error lu(Job &job) {
  if (suits_blocks(job)) return job.is_measuring ? nullptr : start_blocks(job, nullptr, nullptr);
  const Launch *launch = job.launch;
  Matrices lu = matrices_of(launch->out, 2);
  int m = (int)lu.rows, n = (int)lu.columns, inner = std::min(m, n), work_size = 0;
  int *pivots = (int *)launch->out[1].data, *info = job.take<int>(lu.count);
  Copy how;
  how.nan_marks = job.take<int>(lu.count);
  bool is_batched = m == n && goes_together(lu);
  if (!is_batched) TRY(job.call(CUSOLVER, "?getrf_bufferSize", m, n, lu.data, m, &work_size));
  char *work = job.take_elements(work_size);
  void **pointers = job.take<void *>(lu.count);
  if (job.is_measuring) return nullptr;

  TRY(clear_bytes(launch, how.nan_marks, lu.count * sizeof(int)));
  TRY(job.copy(lu, job.a, how));
  if (is_batched) TRY(job.point(pointers, lu));
  TRY(in_groups(lu.count, is_batched ? LARGEST_GROUP : 1, [&](int64_t at, int count) {
    int *own = pivots + at * inner;
    return is_batched
               ? job.call(CUBLAS, "?getrfBatched", n, pointers + at, n, own, info + at, count)
               : job.call(CUSOLVER, "?getrf", m, n, matrix_at(&lu, at), m, work, own, info + at);
  }));
  if (is_batched) TRY(start(launch, mark_subnormal_pivots, grid_for(lu.count * n), info, lu));
  if (!is_batched && launch->variant == LU_REGULAR) TRY(job.report(info, SINGULAR));
  return start_blocks(job, how.nan_marks, is_batched ? info : how.nan_marks);
}

__global__ void follow_pivots(Matrices out, Matrices pivots, ErrorFlag flag) {
  EACH_ITEM(index, out.count) {
    const int *pivot = (const int *)matrix_at(&pivots, index);
    int64_t *order = (int64_t *)matrix_at(&out, index);
    for (int64_t i = 0; i < out.rows; i++) order[i] = i + 1;
    for (int64_t i = 0; i < pivots.rows && flag.admits(pivot[i], out.rows); i++) {
      int64_t moved = order[i];
      order[i] = order[pivot[i] - 1];
      order[pivot[i] - 1] = moved;
    }
  }
}

Error pivot_order(const Launch *launch) {
  Matrices out = matrices_of(launch->out, 1);
  return start(launch, follow_pivots, grid_for(out.count), out, matrices_of(launch->in[0], 1),
               error_flag_of(launch));
}

// Checks the diagonals, copies the pivots with no gaps and none out of range, and points at the
// operands. Each is left out if it has no place to go.
__global__ void prepare_solve(Matrices a, Matrices x, bool has_diagonal, Matrices pivots, int *safe,
                              void **pointers, ErrorFlag flag, int64_t first) {
  EACH_ITEM(item, a.count * a.rows) {
    int64_t index = item / a.rows, i = item % a.rows;
    double2 value = element_at(a, index, i, i);
    if (has_diagonal && value.x == 0 && value.y == 0) flag.raise(SINGULAR, first + index, i + 1);
    if (safe) {
      int pivot = ((const int *)matrix_at(&pivots, index))[i];
      safe[item] = flag.admits(pivot, a.rows) ? pivot : (int)i + 1;
    }
    if (i == 0) pointers[index] = matrix_at(&a, index);
    if (i == 0) pointers[a.count + index] = matrix_at(&x, index);
  }
}

Error lu_solve(Job &job) {
  const Launch *launch = job.launch;
  Matrices lu = job.a, x = matrices_of(launch->out, 2);
  int n = (int)lu.rows, sides = (int)x.columns, leading = leading_size(&lu), host_info = 0;
  int *pivots = job.take<int>(lu.count * n), *info = job.take<int>(1);
  void **pointers = job.take<void *>(2 * lu.count);
  if (job.is_measuring) return nullptr;

  int form = launch->attr[0] != 0 ? ADJOINT : PLAIN;
  TRY(start(launch, prepare_solve, grid_for(lu.count * n), lu, x, true,
            matrices_of(launch->in[1], 1), pivots, pointers, error_flag_of(launch),
            first_place(launch)));
  TRY(job.copy(x, launch->in[2] ? matrices_of(launch->in[2], 2) : Matrices{}));
  bool is_batched = goes_together(lu) && sides <= 128 * lu.count;
  return in_groups(lu.count, is_batched ? LARGEST_GROUP : 1, [&](int64_t at, int count) {
    if (is_batched) {
      return job.call(CUBLAS, "?getrsBatched", form, n, sides, pointers + at, leading,
                      pivots + at * n, pointers + lu.count + at, n, &host_info, count);
    }
    return job.call(CUSOLVER, "?getrs", form, n, sides, matrix_at(&lu, at), leading,
                    pivots + at * n, matrix_at(&x, at), n, info);
  });
}

Error solve_triangular(Job &job) {
  const Launch *launch = job.launch;
  void **pointers = job.take<void *>(2 * job.a.count);
  if (job.is_measuring) return nullptr;

  bool is_turned = !is_column_major(&job.a);
  Matrices a = is_turned ? matrices_transposed(job.a) : job.a, x = matrices_of(launch->out, 2);
  int half = (launch->attr[0] != 0) != is_turned ? UPPER : LOWER, is_unit = launch->attr[1] != 0;
  int form = is_turned ? TRANSPOSED : PLAIN, n = (int)a.rows, sides = (int)x.columns, left = 0;
  Factor one(a.dtype, 1);
  TRY(start(launch, prepare_solve, grid_for(a.count * n), a, x, !is_unit, a, nullptr, pointers,
            error_flag_of(launch), first_place(launch)));
  TRY(job.copy(x, matrices_of(launch->in[1], 2)));
  bool is_batched = a.count > 1 && goes_together(a) && sides <= LARGEST_GROUP;
  return in_groups(a.count, is_batched ? LARGEST_GROUP : 1, [&](int64_t at, int count) {
    if (is_batched) {
      return job.call(CUBLAS, "?trsmBatched", left, half, form, is_unit, n, sides, &one,
                      pointers + at, leading_size(&a), pointers + a.count + at, n, count);
    }
    return job.call(CUBLAS, "?trsm_v2", left, half, form, is_unit, n, sides, &one,
                    matrix_at(&a, at), leading_size(&a), matrix_at(&x, at), n);
  });
}

// The libraries use the upper halves as scratch, so those are cleared again afterwards.
Error cholesky(Job &job) {
  Matrices l = matrices_of(job.launch->out, 2);
  int n = (int)l.rows, work_size = 0, *info = job.take<int>(l.count);
  bool is_batched = l.count > 1;
  if (!is_batched) TRY(job.call(CUSOLVER, "?potrf_bufferSize", LOWER, n, l.data, n, &work_size));
  char *work = job.take_elements(work_size);
  void **pointers = job.take<void *>(l.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(l, job.a, {Copy::LOWER_HALF, true}));
  if (is_batched) TRY(job.point(pointers, l));
  TRY(in_groups(l.count, LARGEST_GROUP, [&](int64_t at, int count) {
    return is_batched
               ? job.call(CUSOLVER, "?potrfBatched", LOWER, n, pointers + at, n, info + at, count)
               : job.call(CUSOLVER, "?potrf", LOWER, n, l.data, n, work, work_size, info);
  }));
  TRY(job.report(info, INDEFINITE));
  return job.copy(l, l, {Copy::LOWER_HALF, true});
}

Error ldl_factor(Job &job) {
  if (job.launch->attr[0] != 0 && job.is_complex())
    return fail("cuSOLVER has no LDL factorisation of Hermitian complex matrices");
  Matrices ld = matrices_of(job.launch->out, 2);
  int n = (int)ld.rows, work_size = 0, *info = job.take<int>(ld.count);
  TRY(job.call(CUSOLVER, "?sytrf_bufferSize", n, ld.data, n, &work_size));
  char *work = job.take_elements(work_size);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(ld, job.a, {Copy::LOWER_HALF, true}));
  for (int64_t at = 0; at < ld.count; at++) {
    TRY(job.call(CUSOLVER, "?sytrf", LOWER, n, matrix_at(&ld, at), n,
                 (int *)job.launch->out[1].data + at * n, work, work_size, info + at));
  }
  TRY(job.report(info, SINGULAR));
  return job.copy(ld, ld, {Copy::LOWER_HALF});
}

Error ldl_solve(Job &job) {
  if (job.is_measuring) return nullptr;
  const Launch *launch = job.launch;
  Matrices x = matrices_of(launch->out, 2);
  TRY(job.copy(x, matrices_of(launch->in[2], 2)));
  return start(launch, solve_ldl, {x.count * x.columns, WARP}, x, job.a,
               matrices_of(launch->in[1], 1), launch->attr[0] != 0, error_flag_of(launch));
}

Error qr(Job &job) {
  const Launch *launch = job.launch;
  bool has_q = launch->variant == QR_FACTORS;
  int m = (int)job.a.rows, n = (int)job.a.columns, inner = std::min(m, n), first_size = 0,
      second_size = 0;
  Matrices q = matrices_of(launch->out, 2),
           reflectors = has_q ? job.take_matrices(q.count, m, n) : q;
  Matrices tau = has_q ? job.take_matrices(q.count, inner, 1) : matrices_of(launch->out + 1, 1);
  TRY(job.call(CUSOLVER, "?geqrf_bufferSize", m, n, reflectors.data, m, &first_size));
  if (has_q) {
    TRY(job.call(CUSOLVER, job.is_complex() ? "?ungqr_bufferSize" : "?orgqr_bufferSize", m,
                 (int)q.columns, inner, q.data, m, tau.data, &second_size));
  }
  int work_size = std::max(first_size, second_size), *info = job.take<int>(1);
  char *work = job.take_elements(work_size);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(reflectors, job.a));
  for (int64_t at = 0; at < q.count; at++) {
    TRY(job.call(CUSOLVER, "?geqrf", m, n, matrix_at(&reflectors, at), m, matrix_at(&tau, at), work,
                 work_size, info));
  }
  if (!has_q) return nullptr;
  TRY(job.copy(matrices_of(launch->out + 1, 2), reflectors, {Copy::UPPER_HALF}));
  Matrices leading = q;
  leading.columns = inner;
  if (q.columns > inner) TRY(job.copy(q, {}));
  TRY(job.copy(leading, reflectors));
  for (int64_t at = 0; at < q.count; at++) {
    TRY(job.call(CUSOLVER, job.is_complex() ? "?ungqr" : "?orgqr", m, (int)q.columns, inner,
                 matrix_at(&q, at), m, matrix_at(&tau, at), work, work_size, info));
  }
  return nullptr;
}

Error squarings(Job &job) {
  Matrices out = matrices_of(job.launch->out, 2);
  Matrices square = job.take_matrices(out.count, out.rows, out.rows);
  if (job.is_measuring) return nullptr;

  std::vector<int> counts;
  Copy how;
  how.counts = (const int *)job.launch->in[1]->data;
  TRY(job.copy(out, job.a));
  TRY(job.read(counts, how.counts, out.count));
  int n = (int)out.rows, most = *std::max_element(counts.begin(), counts.end());
  Factor one(out.dtype, 1), zero(out.dtype, 0);
  for (; how.turn < most; how.turn++) {
    TRY(in_groups(out.count, LARGEST_GROUP, [&](int64_t at, int count) {
      const char *x = matrix_at(&out, at);
      return job.call(CUBLAS, "?gemmStridedBatched", PLAIN, PLAIN, n, n, n, &one, x, n, square.step,
                      x, n, square.step, &zero, matrix_at(&square, at), n, square.step, count);
    }));
    TRY(job.copy(out, square, how));
  }
  return nullptr;
}

}  // namespace

extern const Kernel factor_kernels[] = {
    solver_kernel<lu>("lu"),
    {"pivot_order", pivot_order},
    solver_kernel<lu_solve>("lu_solve"),
    solver_kernel<solve_triangular>("solve_triangular"),
    solver_kernel<cholesky>("cholesky"),
    solver_kernel<ldl_factor>("ldl_factor"),
    solver_kernel<ldl_solve>("ldl_solve"),
    solver_kernel<qr>("qr"),
    solver_kernel<squarings>("squarings"),
    {},
};
