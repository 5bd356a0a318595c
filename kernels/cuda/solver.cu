#include <dlfcn.h>

#include <mutex>
#include <string>

#include "cuda/solver.cuh"

namespace {

const struct {
  const char *title, *file, *prefix, *create, *set_stream;
} LIBRARIES[] = {
    {"cuSOLVER", CUDART_VERSION >= 13000 ? "libcusolver.so.12" : "libcusolver.so.11", "cusolverDn",
     "Create", "SetStream"},
    {"cuBLAS", CUDART_VERSION >= 13000 ? "libcublas.so.13" : "libcublas.so.12", "cublas",
     "Create_v2", "SetStream_v2"},
};

// A handle has scratch memory of its own. So each stream has its own handles, and in a graph, each
// step that uses them waits for the one before.
struct Handles {
  std::mutex lock;
  void *of[2];
  cudaStream_t stream[2];
  void *svd_settings, *eigh_settings;
  cudaEvent_t last;
  unsigned long long capture;  // in which `last` was recorded
};

Handles all_handles[MAX_DEVICES][MAX_STREAMS];

Handles &handles_of(const Launch *launch) { return all_handles[launch->device][launch->stream]; }

Error find_function(Library library, const char *name, char letter, void **function) {
  static std::once_flag once[2];
  static void *opened[2];
  const auto &about = LIBRARIES[library];
  std::call_once(once[library],
                 [&] { opened[library] = dlopen(about.file, RTLD_NOW | RTLD_LOCAL); });
  if (!opened[library])
    return fail("needs %s (%s), from the CUDA toolkit", about.title, about.file);
  std::string whole = std::string(about.prefix) + (*name == '?' ? letter : *name) + (name + 1);
  *function = dlsym(opened[library], whole.c_str());
  return *function ? nullptr : fail("this %s has no %s", about.title, whole.c_str());
}

Error create(Job &job, Library library, const char *name, void **object) {
  void *function = nullptr;
  if (*object) return nullptr;
  TRY(find_function(library, name, 0, &function));
  return job.check(library, name, ((int (*)(void **))function)(object));
}

__global__ void copy_matrices(Matrices to, Matrices from, Divider rows, Divider columns, Copy how,
                              ErrorFlag flag, int64_t first) {
  EACH_ITEM(item, to.count * to.rows * to.columns) {
    int64_t index = item, i = rows.split(index), j = columns.split(index);
    if (how.counts && how.counts[index] <= how.turn) continue;
    bool is_kept = how.keeps == Copy::ALL || (how.keeps == Copy::LOWER_HALF ? i >= j : i <= j);
    double2 x = {from.data || i != j ? 0. : 1., 0};
    if (from.data && is_kept) x = element_at(from, index, i, j);
    if (how.nan_marks && (isnan(x.x) || isnan(x.y))) how.nan_marks[index] = 1;
    if (how.needs_finite && !(isfinite(x.x) && isfinite(x.y))) {
      flag.raise(NOT_FINITE, first + index);
      x = {0, 0};
    }
    set_element(to, index, i, j, {x.x, how.conjugates ? -x.y : x.y});
  }
}

__global__ void point_at(void **pointers, Matrices matrices) {
  EACH_ITEM(index, matrices.count) pointers[index] = matrix_at(&matrices, index);
}

__global__ void raise_faults(const int *info, int64_t count, Fault fault, ErrorFlag flag,
                             int64_t first) {
  EACH_ITEM(index, count) {
    if (info[index]) flag.raise(fault, first + index, info[index]);
  }
}

}  // namespace

Error Job::find(Library library, const char *name, void **function, void **handle) {
  Handles &handles = handles_of(launch);
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  TRY(create(*this, library, LIBRARIES[library].create, &handles.of[library]));
  *handle = handles.of[library];
  if (handles.stream[library] != queue) {
    TRY(find_function(library, LIBRARIES[library].set_stream, 0, function));
    TRY(check(library, "SetStream", ((int (*)(void *, cudaStream_t)) * function)(*handle, queue)));
    handles.stream[library] = queue;
  }
  char letter = "SDCZ"[2 * is_complex() + (dtype_real(a.dtype) == FLOAT64)];
  return find_function(library, name, letter, function);
}

Error Job::check(Library library, const char *name, int status) {
  if (status == 0) return nullptr;
  cudaGetLastError();
  return fail("%s's %s failed with status %d", LIBRARIES[library].title, name + (*name == '?'),
              status);
}

Error Job::svd_settings(void **settings) {
  TRY(create(*this, CUSOLVER, "CreateGesvdjInfo", &handles_of(launch).svd_settings));
  *settings = handles_of(launch).svd_settings;
  return nullptr;
}

Error Job::eigh_settings(void **settings) {
  TRY(create(*this, CUSOLVER, "CreateSyevjInfo", &handles_of(launch).eigh_settings));
  *settings = handles_of(launch).eigh_settings;
  return nullptr;
}

Error Job::copy(Matrices to, Matrices from, Copy how) {
  return start(launch, copy_matrices, grid_for(to.count * to.rows * to.columns), to, from,
               Divider(to.rows), Divider(to.columns), how, error_flag_of(launch),
               first_place(launch));
}

Error Job::point(void **pointers, Matrices matrices) {
  return start(launch, point_at, grid_for(matrices.count), pointers, matrices);
}

Error Job::report(const int *info, Fault fault) {
  return start(launch, raise_faults, grid_for(a.count), info, a.count, fault, error_flag_of(launch),
               first_place(launch));
}

Error Job::read(std::vector<int> &values, const int *from, int64_t count) {
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  values.resize(count);
  TRY(cuda_error(
      cudaMemcpyAsync(values.data(), from, count * sizeof(int), cudaMemcpyDeviceToHost, queue)));
  return cuda_error(cudaStreamSynchronize(queue));
}

// If measuring fails, so does the run, which says why.
size_t measure_job(const Launch *launch, Method method) {
  std::lock_guard<std::mutex> guard(handles_of(launch).lock);
  Job job = {launch, matrices_of(launch->in[0], 2), true};
  return method(job) ? 0 : job.used;
}

Error run_job(const Launch *launch, Method method) {
  Handles &handles = handles_of(launch);
  std::lock_guard<std::mutex> guard(handles.lock);
  Job job = {launch, matrices_of(launch->in[0], 2), false};
  if (!launch->workspace) {
    job.is_measuring = true;
    TRY(method(job));
    if (job.used > 0) return fail("%s was given no workspace", launch->name);
    job.is_measuring = false;
  }
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  TRY(cuda_error(cudaStreamGetCaptureInfo(queue, &status, &capture)));
  if (status == cudaStreamCaptureStatusNone) return method(job);
  if (!handles.last)
    TRY(cuda_error(cudaEventCreateWithFlags(&handles.last, cudaEventDisableTiming)));
  else if (handles.capture == capture)
    TRY(cuda_error(cudaStreamWaitEvent(queue, handles.last)));
  TRY(method(job));
  handles.capture = capture;
  return cuda_error(cudaEventRecord(handles.last, queue));
}
