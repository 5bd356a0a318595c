// Compiles CUDA source with NVRTC, which is opened on first use, and keeps the results on disk.
#include <dlfcn.h>
#include <nvrtc.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/digest.h"
#include "core/element.h"
#include "cuda/jit.cuh"
#include "ops/variants.h"

extern "C" {
#include "core/compiling.h"
}

// The headers that a kernel may include lie in the library as text. make/cuda.mk lists them too.
#define HEADERS(X)                                                  \
  X(values, "kernels", "device/values.cuh")                         \
  X(reduce, "kernels", "device/reduce.cuh")                         \
  X(gemm, "kernels", "device/gemm.cuh")                             \
  X(thin_gemm, "kernels", "device/thin_gemm.cuh")                   \
  X(gemv, "kernels", "device/gemv.cuh")                             \
  X(gemv_sums, "kernels", "device/gemv_sums.cuh")                   \
  X(weights, "kernels", "device/weights.cuh")                       \
  X(weight_types, "src", "ops/weight_types.h")                      \
  X(either, "kernels", "device/either.cuh")                         \
  X(barrier, "kernels", "device/barrier.cuh")                       \
  X(tile, "kernels", "device/tile.cuh")                             \
  X(mma, "kernels", "device/mma.cuh")                               \
  X(scores, "kernels", "device/scores.cuh")                         \
  X(attention, "kernels", "device/attention.cuh")                   \
  X(attention_backward, "kernels", "device/attention_backward.cuh") \
  X(step_warps, "kernels", "device/step_warps.cuh")                 \
  X(attention_step, "kernels", "device/attention_step.cuh")         \
  X(attention_operands, "src", "ops/attention.h")                   \
  X(early, "kernels", "device/early.cuh")                           \
  X(error_flag, "kernels", "device/error_flag.cuh")                 \
  X(elementwise, "src", "ops/elementwise.h")                        \
  X(scalar, "src", "ops/scalar.h")                                  \
  X(fault, "src", "core/fault.h")                                   \
  X(philox, "src", "core/philox.h")

#define EMBED(name, folder, path)                                                                \
  asm(".pushsection .rodata\n.hidden " #name "_text\n" #name "_text: .incbin \"" folder "/" path \
      "\"\n.byte 0\n.popsection");                                                               \
  extern "C" const char name##_text[];
#ifndef __CUDA_ARCH__
HEADERS(EMBED)
#else
#define DECLARE(name, ...) extern "C" const char name##_text[];
HEADERS(DECLARE)
#endif

namespace {

#define TEXT(name, ...) name##_text,
#define PATH(name, folder, path) path,
// NVRTC has no system headers; values.cuh declares what these two would.
const char *const TEXTS[] = {HEADERS(TEXT) "", ""};
const char *const PATHS[] = {HEADERS(PATH) "stdbool.h", "core/dtype.h"};

#define NVRTC(name) ((decltype(&nvrtc##name))dlsym(library, "nvrtc" #name))

// NVRTC opens its builtins by name, with no rpath of its own. Opened from here, they follow ours.
void *open_nvrtc() {
  std::string name = "libnvrtc.so." + std::to_string(CUDART_VERSION / 1000);
  void *library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  int major = 0, minor = 0;
  if (library && !NVRTC(Version)(&major, &minor)) {
    name = "libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  return library;
}

// The newest kind of card that NVRTC knows and that is no newer than this one.
int nearest_known(void *library, int capability) {
  int count = 0, nearest = 0;
  NVRTC(GetNumSupportedArchs)(&count);
  std::vector<int> known(count);
  NVRTC(GetSupportedArchs)(known.data());
  for (int each : known) nearest = each <= capability ? larger(nearest, each) : nearest;
  return nearest ?: capability;
}

// Hopper's own instructions need the target 90a. A card that NVRTC does not know gets PTX, which
// its driver compiles.
Error translate(const std::string &source, int capability, std::string &code) {
  static void *library = open_nvrtc();
  if (!library)
    return fail("needs NVRTC (libnvrtc.so.%d), from the CUDA toolkit", CUDART_VERSION / 1000);
  nvrtcProgram program = nullptr;
  nvrtcResult result =
      NVRTC(CreateProgram)(&program, source.c_str(), "source", std::size(TEXTS), TEXTS, PATHS);
  if (result) return fail("NVRTC: %s", NVRTC(GetErrorString)(result));
  int nearest = nearest_known(library, capability);
  bool is_ptx = nearest != capability;
  std::string target = (is_ptx ? "-arch=compute_" : "-arch=sm_") + std::to_string(nearest) +
                       (capability == 90 ? "a" : "");
  const char *options[] = {target.c_str(), "-std=c++17", "-default-device", "-w"};
  result = NVRTC(CompileProgram)(program, std::size(options), options);
  size_t size = 0;
  auto get_size = is_ptx ? NVRTC(GetPTXSize) : NVRTC(GetCUBINSize);
  auto get_code = is_ptx ? NVRTC(GetPTX) : NVRTC(GetCUBIN);
  (result ? NVRTC(GetProgramLogSize) : get_size)(program, &size);
  code.resize(size);
  (result ? NVRTC(GetProgramLog) : get_code)(program, code.data());
  NVRTC(DestroyProgram)(&program);
  return result ? fail("the source does not compile:\n%s", code.c_str()) : nullptr;
}

std::string key_of(int capability, const std::string &source) {
  return "sm_" + std::to_string(capability) + "\n" + source;
}

Error cached_code(const std::string &source, int capability, std::string &code) {
  std::string recipe = std::to_string(CUDART_VERSION) + " " + key_of(capability, source);
  for (const char *text : TEXTS) recipe += " " + std::to_string(digest_of(text, strlen(text)));
  size_t size = 0;
  std::unique_ptr<char, void (*)(void *)> found(compiled_find(recipe.c_str(), &size), free);
  if (found) {
    code.assign(found.get(), size);
    return nullptr;
  }
  TRY(translate(source, capability, code));
  compiled_keep(recipe.c_str(), code.data(), code.size());
  return nullptr;
}

// Kernels stay loaded until the process ends, and the same source is loaded once.
std::mutex lock;
std::map<std::string, std::string> waiting;  // code that is compiled, but not yet loaded
std::map<std::string, cudaLibrary_t> libraries;
std::deque<cudaKernel_t> functions;

Error load(Device device, const char *source, cudaLibrary_t &library) {
  int major = 0, minor = 0;
  stream_of(device, 0);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device - 1);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device - 1);
  std::string key = key_of(10 * major + minor, source);
  cudaLibrary_t &known = libraries[key];
  if (!known) {
    auto ready = waiting.extract(key);
    std::string code = ready ? std::move(ready.mapped()) : "";
    if (!ready) TRY(cached_code(source, 10 * major + minor, code));
    TRY(cuda_error(
        cudaLibraryLoadData(&known, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0)));
  }
  library = known;
  return nullptr;
}

Error map_of(const Array *a, CUtensorMap *map) {
  cuuint64_t sizes[] = {(cuuint64_t)a->shape[1], (cuuint64_t)a->shape[0]},
             stride = 2 * a->stride[0];
  return describe_to_tma(a->data, 2, sizes, &stride, map);
}

// A launch's arguments, one after another, each aligned as a field of a struct would be.
struct Arguments {
  alignas(64) char bytes[MOST_PARAMETER_BYTES + 64];
  size_t size = 0;

  template <typename T>
  void *add(const T &value) {
    size = round_up(size, alignof(T)) + sizeof value;
    return size > MOST_PARAMETER_BYTES ? nullptr
                                       : memcpy(bytes + size - sizeof value, &value, sizeof value);
  }

  Error add(const Launch *launch, int kind, double value, void *&address) {
    struct alignas(64) {
      char bytes[sizeof(CUtensorMap)];
    } tiled;
    if (kind == READ_TENSOR || kind == WRITTEN_TENSOR) address = add(launch->in[(int)value]->data);
    if (kind == TILED_TENSOR) {
      CUtensorMap map;
      TRY(map_of(launch->in[(int)value], &map));
      memcpy(&tiled, &map, sizeof map);
      address = add(tiled);
    }
    if (kind == INT32_NUMBER) address = add((int32_t)(int64_t)value);
    if (kind == INT64_NUMBER) address = add(double_to_integer(value));
    if (kind == FLOAT32_NUMBER) address = add((float)value);
    if (kind == FLOAT64_NUMBER) address = add(value);
    if (kind == ERROR_FLAG) address = add(error_flag_of(launch));
    return address ? nullptr : fail("the kernel has too many arguments");
  }
};

cudaKernel_t function_at(double number) {
  std::lock_guard<std::mutex> guard(lock);
  return functions[(size_t)number];
}

// With IS_PACKED, the arguments are the fields of one parameter.
template <bool IS_PACKED>
Error launch_compiled(const Launch *launch) {
  const double *attr = launch->attr;
  stream_of(launch->device, launch->stream);
  Arguments arguments;
  void *addresses[MOST_PARAMETERS];
  for (int at = LAUNCH_PARAMETERS, i = 0; at < launch->attrs; at += 2, i++) {
    TRY(arguments.add(launch, (int)attr[at], attr[at + 1], addresses[IS_PACKED ? i > 0 : i]));
  }
  auto sizes = [&](int at) { return dim3(attr[at], attr[at + 1], attr[at + 2]); };
  cudaKernel_t function = function_at(attr[LAUNCH_FUNCTION]);
  return start_kernel(launch, function, sizes(LAUNCH_BLOCKS), sizes(LAUNCH_THREADS),
                      (size_t)attr[LAUNCH_SHARED], {attr[LAUNCH_EARLY] != 0}, addresses);
}

}  // namespace

Error describe_to_tma(void *data, int ndim, const cuuint64_t *sizes, const cuuint64_t *strides,
                      CUtensorMap *map) {
  static auto encode = [] {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return (decltype(&cuTensorMapEncodeTiled))function;
  }();
  cuuint32_t box[] = {64, 64, 1, 1}, steps[] = {1, 1, 1, 1};
  if (encode && !encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, ndim, data, sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    return nullptr;
  }
  return fail("the driver cannot describe a matrix to TMA");
}

Error start_template(const Launch *launch, int code, int entry, dim3 blocks, dim3 threads,
                     size_t shared, const void *job, Manner manner) {
  const double *attr = launch->attr;
  Arguments arguments;
  void *addresses[] = {(void *)job, arguments.bytes}, *field;
  for (int at = code + 1; at < launch->attrs; at += 2) {
    TRY(arguments.add(launch, (int)attr[at], attr[at + 1], field));
  }
  stream_of(launch->device, launch->stream);
  return start_kernel(launch, function_at(attr[code] + entry), blocks, threads, shared, manner,
                      addresses);
}

// Compiles sources side by side, so that `compile_kernels` has only to load them. It needs no GPU.
extern "C" __attribute__((visibility("default"))) Error neap_precompile(
    int capability, int count, const char *const *sources) try {
  std::lock_guard<std::mutex> guard(lock);
  std::vector<std::string> codes(count);
  auto work = [&](int i) -> Error {
    try {
      std::string key = key_of(capability, sources[i]);
      if (libraries.count(key) || waiting.count(key)) return nullptr;
      return cached_code(sources[i], capability, codes[i]);
    } catch (const std::exception &problem) {
      return fail("%s", problem.what());
    }
  };
  TRY(compile_side_by_side(
      count, [](void *each, int i) { return (*(decltype(work) *)each)(i); }, &work));
  for (int i = 0; i < count; i++) {
    if (!codes[i].empty()) waiting[key_of(capability, sources[i])] = std::move(codes[i]);
  }
  return nullptr;
} catch (const std::exception &problem) {
  return fail("%s", problem.what());
}

Error compile_kernels(Device device, const char *source, int count, const char *const *names,
                      int *numbers) try {
  std::lock_guard<std::mutex> guard(lock);
  cudaLibrary_t library;
  TRY(load(device, source, library));
  for (int i = 0; i < count; i++) {
    cudaKernel_t function;
    if (cuda_error(cudaLibraryGetKernel(&function, library, names[i]))) {
      return fail("the source has no extern \"C\" __global__ function %.80s", names[i]);
    }
    numbers[i] = (int)functions.size();
    functions.push_back(function);
  }
  return nullptr;
} catch (const std::exception &problem) {
  return fail("%s", problem.what());
}

extern const Kernel jit_kernels[] = {
    {"launch", launch_compiled<false>}, {"generated", launch_compiled<true>}, {}};
