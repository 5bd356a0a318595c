// Fourier transforms by cuFFT, which is opened on first use.
#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>

#include "cuda/graph.cuh"

extern "C" {
#include "ops/fft.h"
}

namespace {

// What we use of cufft.h and cufftXt.h, so that a build does not need them.
using Handle = int;
constexpr int TYPES[2][3] = {{0x29, 0x2a, 0x2c}, {0x69, 0x6a, 0x6c}};  // by precision and FftKind
enum { FORWARD = -1, INVERSE = 1, ALLOC_FAILED = 2 };

#define FUNCTIONS(X)                                                                            \
  X(Create, Handle *)                                                                           \
  X(Destroy, Handle)                                                                            \
  X(SetAutoAllocation, Handle, int)                                                             \
  X(MakePlanMany64, Handle, int, int64_t *, int64_t *, int64_t, int64_t, int64_t *, int64_t,    \
    int64_t, int, int64_t, size_t *)                                                            \
  X(SetStream, Handle, cudaStream_t)                                                            \
  X(SetWorkArea, Handle, void *)                                                                \
  X(XtExec, Handle, void *, void *, int)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
struct {
  FUNCTIONS(DECLARE)
} cufft;

// The library of CUDA 13 has the number 12, and that of CUDA 12 has 11.
bool open_cufft() {
  void *library = dlopen(CUDART_VERSION >= 13000 ? "libcufft.so.12" : "libcufft.so.11", RTLD_NOW | RTLD_LOCAL);
#define FIND(name, ...) &&(cufft.name = (decltype(cufft.name))dlsym(library, "cufft" #name))
  return library FUNCTIONS(FIND);
}

Error cufft_error(int status) {
  if (status == ALLOC_FAILED) return fail("the GPU has no memory left for cuFFT's plan");
  return status ? fail("cuFFT failed with status %d", status) : nullptr;
}

// It holds only tables that kernels read, so launches on any streams may share it.
struct Plan {
  Handle handle;
  size_t bytes;
  uint64_t last_use;
  bool is_captured;  // a graph may use those tables, so it stays
};

enum { KEPT_PLANS = 256 };

std::mutex lock;
std::map<std::array<int64_t, 4 + FFT_MOST_DIMS>, Plan> plans;

Error make_plan(Fft f, int type, Plan *plan) {
  static const bool is_open = open_cufft();
  if (!is_open) return fail("needs cuFFT, which comes with the CUDA toolkit; install NVIDIA's libcufft");
  TRY(cufft_error(cufft.Create(&plan->handle)));
  int64_t *layout = f.inner > 1 ? f.size : nullptr;  // with none, the steps are not read
  int status = cufft.SetAutoAllocation(plan->handle, false);
  if (!status) {
    status = cufft.MakePlanMany64(plan->handle, f.rank, f.size, layout, f.inner, 1, layout, f.inner, 1, type,
                                  f.outer * f.inner, &plan->bytes);
  }
  if (status) cufft.Destroy(plan->handle);
  return cufft_error(status);
}

// Freeing a plan waits for the device, which would upset a capture. So this comes before the lock.
void forget_oldest(const Launch *launch) {
  Handle handle;
  {
    std::lock_guard<std::mutex> guard(lock);
    if (plans.size() <= KEPT_PLANS) return;
    auto oldest = plans.end();
    int count = 0;
    for (auto each = plans.begin(); each != plans.end(); ++each) {
      if (each->first[0] != launch->device || each->second.is_captured) continue;
      if (count++ == 0 || each->second.last_use < oldest->second.last_use) oldest = each;
    }
    if (count <= KEPT_PLANS) return;
    handle = oldest->second.handle;
    plans.erase(oldest);
  }
  take_capture_stream(launch->device);
  cudaDeviceSynchronize();
  cufft.Destroy(handle);
  return_capture_stream(launch->device);
}

// The caller holds the lock, and has made the device current.
Error find_plan(const Launch *launch, const Fft &f, Plan **out) {
  static uint64_t uses;
  int type = TYPES[launch->compute == FLOAT64][f.kind];
  decltype(plans)::key_type key = {launch->device, type, f.outer, f.inner, f.size[0], f.size[1], f.size[2]};
  auto found = plans.find(key);
  if (found == plans.end()) {
    Plan plan = {};
    TRY(make_plan(f, type, &plan));
    found = plans.emplace(key, plan).first;
  }
  *out = &found->second;
  (*out)->last_use = ++uses;
  return nullptr;
}

template <typename T>
struct alignas(2 * sizeof(T)) Pair {
  T re, im;
};

// cuFFT overwrites the input of an inverse real transform, and takes its symmetry on trust. So it
// gets this copy, with the Hermitian part of the columns that hold their own mirror images.
template <typename T>
__global__ void copy_hermitian(Pair<T> *to, const Pair<T> *from, int64_t count, Divider columns,
                               int64_t middle, Divider rows, Divider planes, T scale) {
  EACH_ITEM(i, count) {
    int64_t rest = i, column = columns.split(rest);
    Pair<T> x = from[i];
    if (column == 0 || column == middle) {
      int64_t row = rows.split(rest), plane = planes.split(rest);
      int64_t mirror = (rest * planes.by + (plane ? planes.by - plane : 0)) * rows.by + (row ? rows.by - row : 0);
      mirror = mirror * columns.by + column;
      x = mirror == i ? Pair<T>{x.re, 0} : Pair<T>{x.re / 2 + from[mirror].re / 2, x.im / 2 - from[mirror].im / 2};
    }
    to[i] = {x.re * scale, x.im * scale};
  }
}

// Each thread has several loads in flight.
enum { SCALED = 4 };

template <typename T>
__global__ void scale_pairs(Pair<T> *x, int64_t count, T scale) {
  int64_t first = (int64_t)blockIdx.x * BLOCK * SCALED + threadIdx.x;
  Pair<T> values[SCALED];
  for (int k = 0; k < SCALED; k++) {
    if (first + k * BLOCK < count) values[k] = x[first + k * BLOCK];
  }
  for (int k = 0; k < SCALED; k++) {
    if (first + k * BLOCK < count) x[first + k * BLOCK] = {values[k].re * scale, values[k].im * scale};
  }
}

size_t copy_bytes(const Launch *launch) {
  const Array *x = launch->in[0];
  return launch->variant == HALF_TO_REAL ? round_up(array_count(x) * dtype_size(x->dtype), 256) : 0;
}

// A failure here comes again when the kernel runs.
size_t fft_workspace(const Launch *launch) {
  stream_of(launch->device, launch->stream);
  forget_oldest(launch);
  std::lock_guard<std::mutex> guard(lock);
  Plan *plan = nullptr;
  return find_plan(launch, fft_of(launch), &plan) ? 0 : copy_bytes(launch) + plan->bytes;
}

Error execute(const Launch *launch, const Fft &f, char *from) {
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  std::lock_guard<std::mutex> guard(lock);
  Plan *plan = nullptr;
  TRY(find_plan(launch, f, &plan));
  if (plan->bytes + copy_bytes(launch) > 0 && !launch->workspace) return cufft_error(ALLOC_FAILED);
  plan->is_captured = plan->is_captured || is_capturing(launch);
  TRY(cufft_error(cufft.SetStream(plan->handle, queue)));
  if (plan->bytes > 0) TRY(cufft_error(cufft.SetWorkArea(plan->handle, launch->workspace + copy_bytes(launch))));
  return cufft_error(cufft.XtExec(plan->handle, from, launch->out->data, f.is_inverse ? INVERSE : FORWARD));
}

template <typename T>
Error transform(const Launch *launch) {
  Fft f = fft_of(launch);
  const Array *x = launch->in[0];
  if (f.kind != HALF_TO_REAL) {
    TRY(execute(launch, f, x->data));
    int64_t count = array_count(launch->out);
    if (f.scale == 1) return nullptr;
    return start(launch, scale_pairs<T>, {ceil_div(count, BLOCK * SCALED)}, (Pair<T> *)launch->out->data, count, (T)f.scale);
  }
  int64_t length = f.size[f.rank - 1];
  if (launch->workspace) {
    TRY(start(launch, copy_hermitian<T>, grid_for(array_count(x)), (Pair<T> *)launch->workspace,
              (const Pair<T> *)x->data, array_count(x), Divider(size_back(x, 1)), length % 2 ? 0 : length / 2,
              Divider(f.rank > 1 ? size_back(x, 2) : 1), Divider(f.rank > 2 ? size_back(x, 3) : 1), (T)f.scale));
  }
  return execute(launch, f, launch->workspace);
}

Error fft(const Launch *launch) {
  return with_real(launch, [&](auto zero) { return transform<decltype(zero)>(launch); });
}

}  // namespace

extern const Kernel fft_kernels[] = {{"fft", fft, fft_workspace}, {}};
