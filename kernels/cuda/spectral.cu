// Singular values and eigenvalues. cuSOLVER iterates for these, so it is given only finite matrices.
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
  TRY(job.call(CUSOLVER, "?gesvdjBatched_bufferSize", mode, m, n, a.data, m, s.values.data, u.data, m,
               v.data, n, &work_size, settings, (int)smaller(a.count, LARGEST_GROUP)));
  char *work = job.take_elements(work_size);
  int *info = job.take<int>(a.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(a, s.a, {Copy::ALL, true}));
  TRY(in_groups(a.count, LARGEST_GROUP, [&](int64_t at, int count) {
    return job.call(CUSOLVER, "?gesvdjBatched", mode, m, n, matrix_at(&a, at), m, matrix_at(&s.values, at),
                    matrix_at(&u, at), m, matrix_at(&v, at), n, work, work_size, info + at, settings, count);
  }));
  TRY(job.report(info, NOT_CONVERGED));
  if (!s.has_vectors) return nullptr;
  TRY(job.copy(s.left, u));
  return job.copy(s.right, matrices_transposed(v), {Copy::ALL, false, true});
}

Error svd(Job &job) {
  Singular s = singular_of(job.launch);
  if (s.a.rows <= SMALL && trying() == 0) return small_svd(job, s);
  int m = (int)s.a.rows, n = (int)s.a.columns, mode = s.has_vectors, work_size = 0;
  int is_reduced = !s.has_vectors || s.left.columns == n;
  Matrices a = job.take_matrices(s.a.count, m, n), v = job.take_matrices(a.count, n, n);
  Matrices u = s.has_vectors ? s.left : job.take_matrices(a.count, m, n);
  void *settings = nullptr;
  size_t bytes = 0, host_bytes = 0;
  cudaDataType type = library_type(a.dtype), real = library_type(dtype_real(a.dtype));
  TRY(job.svd_settings(&settings));
  if (trying() == 1) {
    TRY(job.call(CUSOLVER, "Xgesvdp_bufferSize", nullptr, mode, is_reduced, a.rows, a.columns, type, a.data, a.rows, real, s.values.data, type, u.data, a.rows, type, v.data, a.columns, type, &bytes, &host_bytes));
  } else if (trying() == 2) {
    TRY(job.call(CUSOLVER, "?gesvd_bufferSize", m, n, &work_size));
  } else
  TRY(job.call(CUSOLVER, "?gesvdj_bufferSize", mode, is_reduced, m, n, a.data, m, s.values.data, u.data,
               m, v.data, n, &work_size, settings));
  char *work = job.take_elements(work_size), *more = job.take(bytes);
  int *info = job.take<int>(a.count);
  if (job.is_measuring) return nullptr;

  TRY(job.copy(a, s.a, {Copy::ALL, true}));
  std::vector<char> host(host_bytes);
  for (int64_t at = 0; at < a.count; at++) {
    double error = 0;
    if (trying() == 1) {
      TRY(job.call(CUSOLVER, "Xgesvdp", nullptr, mode, is_reduced, a.rows, a.columns, type, matrix_at(&a, at), a.rows, real, matrix_at(&s.values, at), type, matrix_at(&u, at), a.rows, type, matrix_at(&v, at), a.columns, type, more, bytes, host.data(), host_bytes, info + at, &error));
      if (error != 0 && getenv("NEAP_SAY")) printf("[perturbed %g]", error);
    } else if (trying() == 2) {
      TRY(job.call(CUSOLVER, "?gesvd", (signed char)(!mode ? 'N' : is_reduced ? 'S' : 'A'), (signed char)(mode ? 'S' : 'N'), m, n, matrix_at(&a, at), m, matrix_at(&s.values, at), matrix_at(&u, at), m, mode ? matrix_at(&s.right, at) : v.data, n, work, work_size, nullptr, info + at));
    } else
    TRY(job.call(CUSOLVER, "?gesvdj", mode, is_reduced, m, n, matrix_at(&a, at), m, matrix_at(&s.values, at),
                 matrix_at(&u, at), m, matrix_at(&v, at), n, work, work_size, info + at, settings));
  }
  TRY(job.report(info, NOT_CONVERGED));
  if (!s.has_vectors || trying() == 2) return nullptr;
  return job.copy(s.right, matrices_transposed(v), {Copy::ALL, false, true});
}

Error eigh(Job &job) {
  const Launch *launch = job.launch;
  int mode = launch->outputs > 1, work_size = 0;
  int64_t n = job.a.rows, most = smaller(job.a.count, 4096);
  Matrices w = matrices_of(launch->out, 1);
  Matrices v = mode ? matrices_of(launch->out + 1, 2) : job.take_matrices(w.count, n, n);
  cudaDataType type = library_type(v.dtype), real = library_type(w.dtype);
  size_t bytes = 0, host_bytes = 0;
  void *settings = nullptr;
  TRY(job.eigh_settings(&settings));
  if (trying() == 1) {
    most = 1;
    TRY(job.call(CUSOLVER, job.is_complex() ? "?heevd_bufferSize" : "?syevd_bufferSize", mode, LOWER, (int)n, v.data, (int)n, w.data, &work_size));
  } else if (trying() == 2) {
    most = smaller(w.count, LARGEST_GROUP);
    TRY(job.call(CUSOLVER, job.is_complex() ? "?heevjBatched_bufferSize" : "?syevjBatched_bufferSize", mode, LOWER, (int)n, v.data, (int)n, w.data, &work_size, settings, (int)most));
  } else
  TRY(job.call(CUSOLVER, "XsyevBatched_bufferSize", nullptr, mode, LOWER, n, type, v.data, n, real, w.data,
               type, &bytes, &host_bytes, most));
  char *work = job.take(bytes), *other = job.take_elements(work_size);
  int *info = job.take<int>(w.count);
  if (job.is_measuring) return nullptr;
  if (getenv("NEAP_SAY")) printf("[work %zu host %zu]", job.used, host_bytes);

  std::vector<char> host(host_bytes);
  TRY(job.copy(v, job.a, {Copy::LOWER_HALF, true}));
  TRY(in_groups(w.count, most, [&](int64_t at, int count) {
    if (trying() == 1) return job.call(CUSOLVER, job.is_complex() ? "?heevd" : "?syevd", mode, LOWER, (int)n, matrix_at(&v, at), (int)n, matrix_at(&w, at), other, work_size, info + at);
    if (trying() == 2) return job.call(CUSOLVER, job.is_complex() ? "?heevjBatched" : "?syevjBatched", mode, LOWER, (int)n, matrix_at(&v, at), (int)n, matrix_at(&w, at), other, work_size, info + at, settings, count);
    return job.call(CUSOLVER, "XsyevBatched", nullptr, mode, LOWER, n, type, matrix_at(&v, at), n, real,
                    matrix_at(&w, at), type, work, bytes, host.data(), host_bytes, info + at, (int64_t)count);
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
    set_element(out, index, i, j, {element_at(packed, index, i, first).x, imaginary < 0 ? -other : other});
  }
}

Error eig(Job &job) {
  const Launch *launch = job.launch;
  int mode = launch->outputs > 1, no_left = 0;
  int64_t n = job.a.rows;
  Matrices w = matrices_of(launch->out, 1), a = job.take_matrices(w.count, n, n), v = a;
  if (mode) v = job.is_complex() ? matrices_of(launch->out + 1, 2) : job.take_matrices(w.count, n, n);
  cudaDataType type = library_type(a.dtype), complex = library_type(w.dtype);
  size_t bytes = 0, host_bytes = 0;
  TRY(job.call(CUSOLVER, "Xgeev_bufferSize", nullptr, no_left, mode, n, type, a.data, n, complex, w.data,
               type, nullptr, n, type, v.data, n, type, &bytes, &host_bytes));
  char *work = job.take(bytes);
  int *info = job.take<int>(w.count);
  if (job.is_measuring) return nullptr;

  std::vector<char> host(host_bytes);
  std::vector<int> last;
  TRY(job.copy(a, job.a, {Copy::ALL, true}));
  for (int64_t at = 0; at < w.count; at++) {
    TRY(job.call(CUSOLVER, "Xgeev", nullptr, no_left, mode, n, type, matrix_at(&a, at), n, complex,
                 matrix_at(&w, at), type, nullptr, n, type, mode ? matrix_at(&v, at) : nullptr, n, type, work,
                 bytes, host.data(), host_bytes, info + at));
    TRY(job.read(last, info + at, 1));  // until then the host's memory may be in use
  }
  TRY(job.report(info, NOT_CONVERGED));
  if (!mode || job.is_complex()) return nullptr;
  return start(launch, make_complex, grid_for(w.count * n * n), matrices_of(launch->out + 1, 2), v, w);
}

}  // namespace

extern const Kernel spectral_kernels[] = {
    solver_kernel<svd>("svd"),
    solver_kernel<eigh>("eigh"),
    solver_kernel<eig>("eig"),
    {},
};
