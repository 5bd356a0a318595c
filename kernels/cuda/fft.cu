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

#define FUNCTIONS(X)                                                                         \
  X(Create, Handle *)                                                                        \
  X(Destroy, Handle)                                                                         \
  X(SetAutoAllocation, Handle, int)                                                          \
  X(MakePlanMany64, Handle, int, int64_t *, int64_t *, int64_t, int64_t, int64_t *, int64_t, \
    int64_t, int, int64_t, size_t *)                                                         \
  X(SetStream, Handle, cudaStream_t)                                                         \
  X(SetWorkArea, Handle, void *)                                                             \
  X(XtExec, Handle, void *, void *, int)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
struct {
  FUNCTIONS(DECLARE)
} cufft;

// The library of CUDA 13 has the number 12, and that of CUDA 12 has 11.
bool open_cufft() {
  void *library =
      dlopen(CUDART_VERSION >= 13000 ? "libcufft.so.12" : "libcufft.so.11", RTLD_NOW | RTLD_LOCAL);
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
std::map<std::array<int64_t, 5 + FFT_MOST_DIMS>, Plan> plans;

Error make_plan(Fft f, int type, Plan *plan) {
  static const bool is_open = open_cufft();
  if (!is_open)
    return fail("needs cuFFT, which comes with the CUDA toolkit; install NVIDIA's libcufft");
  TRY(cufft_error(cufft.Create(&plan->handle)));
  int64_t *layout =
      f.inner > 1 || f.is_mirrored ? f.size : nullptr;  // with none, steps are not read
  int64_t points = 1;
  for (int d = 0; d < f.rank; d++) points *= f.size[d];
  int status = cufft.SetAutoAllocation(plan->handle, false);
  if (!status) {
    status = cufft.MakePlanMany64(plan->handle, f.rank, f.size, layout, f.inner,
                                  f.inner > 1 ? 1 : points, layout, 1, points, type,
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
  decltype(plans)::key_type key = {launch->device, type,      f.is_mirrored, f.outer,
                                   f.inner,        f.size[0], f.size[1],     f.size[2]};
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

// The elements of a spectrum that cuFFT reads or writes.
struct Spectrum {
  int64_t count, length;  // of those, and of a whole row
  Divider columns, rows, planes;

  Spectrum(const Fft &f, const Array *a)
      : length(f.size[f.rank - 1]),
        columns(length / 2 + 1),
        rows(f.rank > 1 ? f.size[f.rank - 2] : 1),
        planes(f.rank > 2 ? f.size[0] : 1) {
    count = array_count(a) / size_back(a, 1) * columns.by;
  }

  // Whether a column holds its own negated frequencies.
  __device__ bool is_edge(int64_t column) const { return column == 0 || 2 * column == length; }

  // The row whose frequencies are the negated ones.
  __device__ int64_t opposite(int64_t row) const {
    if (rows.by * planes.by == 1) return row;
    int64_t y = rows.split(row), z = planes.split(row);
    return (row * planes.by + (z ? planes.by - z : 0)) * rows.by + (y ? rows.by - y : 0);
  }
};

// Memory is kept busy only if each thread has several loads in flight.
enum { ITEMS = 4 };

Grid grid_of(int64_t count) { return {ceil_div(count, BLOCK * ITEMS)}; }

template <typename Load, typename Store>
__device__ void each_loaded(int64_t count, Load load, Store store) {
  int64_t first = (int64_t)blockIdx.x * BLOCK * ITEMS + threadIdx.x;
  decltype(load(first)) values[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; k++) values[k] = load(smaller(first + k * BLOCK, count - 1));
#pragma unroll
  for (int k = 0; k < ITEMS; k++) {
    if (first + k * BLOCK < count) store(first + k * BLOCK, values[k]);
  }
}

// cuFFT overwrites the input of a transform to real numbers, and takes its symmetry on trust. So it
// gets this copy, with only the Hermitian part of the edges.
template <typename T>
__global__ void copy_hermitian(Pair<T> *to, const Pair<T> *from, Spectrum s, Pair<T> scale) {
  each_loaded(
      s.count, [=](int64_t i) { return from[i]; },
      [=](int64_t i, Pair<T> x) {
        int64_t row = i, column = s.columns.split(row);
        if (s.is_edge(column)) {
          int64_t other = s.opposite(row) * s.columns.by + column;
          x = other == i ? Pair<T>{x.re, 0}
                         : Pair<T>{x.re / 2 + from[other].re / 2, x.im / 2 - from[other].im / 2};
        }
        to[i] = {x.re * scale.re, x.im * scale.im};
      });
}

template <typename T>
__global__ void scale_parts(Pair<T> *x, int64_t count, Pair<T> scale) {
  each_loaded(
      count, [=](int64_t i) { return x[i]; },
      [=](int64_t i, Pair<T> value) {
        x[i] = {value.re * scale.re, value.im * scale.im};
      });
}

template <typename T>
__global__ void scale_and_mirror(Pair<T> *x, Spectrum s, Pair<T> scale) {
  auto load = [=](int64_t row) {
    int64_t column = s.columns.split(row);
    return x[row * s.length + column];
  };
  each_loaded(s.count, load, [=](int64_t row, Pair<T> value) {
    int64_t column = s.columns.split(row);
    value = {value.re * scale.re, value.im * scale.im};
    if (scale.re != 1 || scale.im != 1) x[row * s.length + column] = value;
    if (!s.is_edge(column)) x[(s.opposite(row) + 1) * s.length - column] = {value.re, -value.im};
  });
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
  if (plan->bytes > 0)
    TRY(cufft_error(cufft.SetWorkArea(plan->handle, launch->workspace + copy_bytes(launch))));
  return cufft_error(cufft.XtExec(plan->handle, from, launch->out->data,
                                  f.is_inverse != f.is_conjugated ? INVERSE : FORWARD));
}

template <typename T>
Error transform(const Launch *launch) {
  Fft f = fft_of(launch);
  Pair<T> scale = {(T)f.scale, (T)(f.is_conjugated ? -f.scale : f.scale)};
  if (f.kind == HALF_TO_REAL) {
    Spectrum s(f, launch->in[0]);
    if (launch->workspace) {
      TRY(start(launch, copy_hermitian<T>, grid_of(s.count), (Pair<T> *)launch->workspace,
                (const Pair<T> *)launch->in[0]->data, s, scale));
    }
    return execute(launch, f, launch->workspace);
  }
  TRY(execute(launch, f, launch->in[0]->data));
  auto *out = (Pair<T> *)launch->out->data;
  Spectrum s(f, launch->out);
  if (f.is_mirrored) return start(launch, scale_and_mirror<T>, grid_of(s.count), out, s, scale);
  int64_t count = scale.re == 1 && scale.im == 1 ? 0 : array_count(launch->out);
  return start(launch, scale_parts<T>, grid_of(count), out, count, scale);
}

Error fft(const Launch *launch) {
  return with_real(launch, [&](auto zero) { return transform<decltype(zero)>(launch); });
}

}  // namespace

extern const Kernel fft_kernels[] = {{"fft", fft, fft_workspace}, {}};
