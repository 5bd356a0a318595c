// Singular values and eigenvalues. cuSOLVER iterates for these, so it is given only finite
// matrices.
#include "cuda/solver.cuh"

namespace {

enum { SMALL = 32 };  // the most rows that the batched Jacobi methods take

// Jacobi's methods find V, and need room for both factors even if they are not wanted.
Error small_svd(Job &job, const Singular &s) {
  int m = (int)s.a.rows, n = (int)s.a.columns, mode = s.has_vectors, work_size = 0;
  Matrices a = job.take_matrices(s.a.count, m, n), u = job.take_matrices(a.count, m, m);
  Matrices v = job.take_matrices(a.count, n, n);
  void *settings = nullptr;
  TRY(job.svd_settings(&settings));
  TRY(job.call(CUSOLVER, "?gesvdjBatched_bufferSize", mode, m, n, a.data, m, s.values.data, u.data,
               m, v.data, n, &work_size, settings, (int)smaller(a.count, LARGEST_GROUP)));
  char *work = job.take_elements(work_size);
  int *info = job.take<int>(a.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(a, s.a, {Copy::ALL, true}));
  TRY(in_groups(a.count, LARGEST_GROUP, [&](int64_t at, int count) {
    return job.call(CUSOLVER, "?gesvdjBatched", mode, m, n, matrix_at(&a, at), m,
                    matrix_at(&s.values, at), matrix_at(&u, at), m, matrix_at(&v, at), n, work,
                    work_size, info + at, settings, count);
  }));
  TRY(job.report(info, NOT_CONVERGED));
  if (!s.has_vectors) return nullptr;
  TRY(job.copy(s.left, u));
  return job.copy(s.right, matrices_transposed(v), {Copy::ALL, false, true});
}

// The QR method is slower, and takes the matrices on which Jacobi's has not converged.
Error svd_again(Job &job, Singular s, Matrices a, int64_t at, char *work, int work_size,
                int *info) {
  int m = (int)a.rows, n = (int)a.columns;
  signed char left = !s.has_vectors ? 'N' : s.left.columns == n ? 'S' : 'A';
  signed char right = s.has_vectors ? 'S' : 'N';
  a.count = 1;
  s.a.data = matrix_at(&s.a, at);
  TRY(job.copy(a, s.a, {Copy::ALL, true}));
  return job.call(CUSOLVER, "?gesvd", left, right, m, n, a.data, m, matrix_at(&s.values, at),
                  s.has_vectors ? matrix_at(&s.left, at) : nullptr, m,
                  s.has_vectors ? matrix_at(&s.right, at) : nullptr, n, work, work_size, nullptr,
                  info + at);
}

Error svd(Job &job) {
  Singular s = singular_of(job.launch);
  if (s.a.rows <= SMALL) return small_svd(job, s);
  int m = (int)s.a.rows, n = (int)s.a.columns, mode = s.has_vectors, work_size = 0, other_size = 0;
  int is_reduced = !s.has_vectors || s.left.columns == n;
  Matrices a = job.take_matrices(s.a.count, m, n), v = job.take_matrices(a.count, n, n);
  Matrices u = s.has_vectors ? s.left : job.take_matrices(a.count, m, n);
  void *settings = nullptr;
  TRY(job.svd_settings(&settings));
  TRY(job.call(CUSOLVER, "?gesvdj_bufferSize", mode, is_reduced, m, n, a.data, m, s.values.data,
               u.data, m, v.data, n, &work_size, settings));
  TRY(job.call(CUSOLVER, "?gesvd_bufferSize", m, n, &other_size));
  char *work = job.take_elements(larger(work_size, other_size));
  int *info = job.take<int>(a.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(a, s.a, {Copy::ALL, true}));
  for (int64_t at = 0; at < a.count; at++) {
    TRY(job.call(CUSOLVER, "?gesvdj", mode, is_reduced, m, n, matrix_at(&a, at), m,
                 matrix_at(&s.values, at), matrix_at(&u, at), m, matrix_at(&v, at), n, work,
                 work_size, info + at, settings));
  }
  if (s.has_vectors) TRY(job.copy(s.right, matrices_transposed(v), {Copy::ALL, false, true}));
  std::vector<int> failures;
  TRY(job.read(failures, info, a.count));
  for (int64_t at = 0; at < a.count; at++) {
    if (failures[at]) TRY(svd_again(job, s, a, at, work, other_size, info));
  }
  return job.report(info, NOT_CONVERGED);
}

Error small_eigh(Job &job, Matrices w, Matrices v) {
  int mode = job.launch->outputs > 1, n = (int)v.rows, work_size = 0;
  void *settings = nullptr;
  TRY(job.eigh_settings(&settings));
  TRY(job.call(CUSOLVER, job.is_complex() ? "?heevjBatched_bufferSize" : "?syevjBatched_bufferSize",
               mode, LOWER, n, v.data, n, w.data, &work_size, settings,
               (int)smaller(w.count, LARGEST_GROUP)));
  char *work = job.take_elements(work_size);
  int *info = job.take<int>(w.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(v, job.a, {Copy::LOWER_HALF, true}));
  TRY(in_groups(w.count, LARGEST_GROUP, [&](int64_t at, int count) {
    return job.call(CUSOLVER, job.is_complex() ? "?heevjBatched" : "?syevjBatched", mode, LOWER, n,
                    matrix_at(&v, at), n, matrix_at(&w, at), work, work_size, info + at, settings,
                    count);
  }));
  return job.report(info, NOT_CONVERGED);
}

Error eigh(Job &job) {
  const Launch *launch = job.launch;
  int mode = launch->outputs > 1;
  int64_t n = job.a.rows;
  Matrices w = matrices_of(launch->out, 1);
  Matrices v = mode ? matrices_of(launch->out + 1, 2) : job.take_matrices(w.count, n, n);
  if (n <= SMALL) return small_eigh(job, w, v);
  // Each matrix of a group takes over 300 KB of workspace.
  int64_t most = smaller(w.count, larger(1, smaller(1024, (1 << 26) / (n * n))));
  cudaDataType type = library_type(v.dtype), real = library_type(w.dtype);
  size_t bytes = 0, host_bytes = 0;
  TRY(job.call(CUSOLVER, "XsyevBatched_bufferSize", nullptr, mode, LOWER, n, type, v.data, n, real,
               w.data, type, &bytes, &host_bytes, most));
  char *work = job.take(bytes);
  int *info = job.take<int>(w.count);
  if (job.is_measuring) return nullptr;

  std::vector<char> host(host_bytes);
  TRY(job.copy(v, job.a, {Copy::LOWER_HALF, true}));
  TRY(in_groups(w.count, most, [&](int64_t at, int count) {
    return job.call(CUSOLVER, "XsyevBatched", nullptr, mode, LOWER, n, type, matrix_at(&v, at), n,
                    real, matrix_at(&w, at), type, work, bytes, host.data(), host_bytes, info + at,
                    (int64_t)count);
  }));
  std::vector<int> first;
  if (host_bytes > 0) TRY(job.read(first, info, 1));  // until then the host's memory may be in use
  return job.report(info, NOT_CONVERGED);
}

// The vectors of a conjugate pair come as two columns: the real part, and the imaginary.
__global__ void make_complex(Matrices out, Matrices packed, Matrices values) {
  EACH_ITEM(item, out.count * out.rows * out.rows) {
    int64_t i = item % out.rows, j = item / out.rows % out.rows, index = item / out.rows / out.rows;
    double imaginary = element_at(values, index, j, 0).y;
    int64_t first = larger(j - (imaginary < 0), 0), second = smaller(first + 1, out.rows - 1);
    double other = imaginary == 0 ? 0 : element_at(packed, index, i, second).x;
    set_element(out, index, i, j,
                {element_at(packed, index, i, first).x, imaginary < 0 ? -other : other});
  }
}

Error eig(Job &job) {
  const Launch *launch = job.launch;
  int mode = launch->outputs > 1, no_left = 0;
  int64_t n = job.a.rows;
  Matrices w = matrices_of(launch->out, 1), a = job.take_matrices(w.count, n, n), v = a;
  if (mode)
    v = job.is_complex() ? matrices_of(launch->out + 1, 2) : job.take_matrices(w.count, n, n);
  cudaDataType type = library_type(a.dtype), complex = library_type(w.dtype);
  size_t bytes = 0, host_bytes = 0;
  TRY(job.call(CUSOLVER, "Xgeev_bufferSize", nullptr, no_left, mode, n, type, a.data, n, complex,
               w.data, type, nullptr, n, type, v.data, n, type, &bytes, &host_bytes));
  char *work = job.take(bytes);
  int *info = job.take<int>(w.count);
  if (job.is_measuring) return nullptr;

  std::vector<char> host(host_bytes);
  std::vector<int> last;
  TRY(job.copy(a, job.a, {Copy::ALL, true}));
  for (int64_t at = 0; at < w.count; at++) {
    TRY(job.call(CUSOLVER, "Xgeev", nullptr, no_left, mode, n, type, matrix_at(&a, at), n, complex,
                 matrix_at(&w, at), type, nullptr, n, type, mode ? matrix_at(&v, at) : nullptr, n,
                 type, work, bytes, host.data(), host_bytes, info + at));
    TRY(job.read(last, info + at, 1));  // until then the host's memory may be in use
  }
  TRY(job.report(info, NOT_CONVERGED));
  if (!mode || job.is_complex()) return nullptr;
  return start(launch, make_complex, grid_for(w.count * n * n), matrices_of(launch->out + 1, 2), v,
               w);
}

}  // namespace

extern const Kernel spectral_kernels[] = {
    solver_kernel<svd>("svd"),
    solver_kernel<eigh>("eigh"),
    solver_kernel<eig>("eig"),
    {},
};
