// A convolution is a graph of one operation in cuDNN's backend API. Its heuristics rank the
// engines.
#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/cudnn.cuh"
#include "cuda/graph.cuh"

namespace {

// What we use of cudnn_graph.h, so that a build does not need it.
enum Kind {
  CONVOLUTION = 1,
  ENGINE,
  CONFIG,
  HEURISTICS,
  EXECUTION,
  FORWARD = 10,
  BACKWARD_FILTER,
  BACKWARD_DATA,
  GRAPH = 15,
  VARIANT_PACK,
  TENSOR
};
enum Type {
  HANDLE,
  DATA_TYPE,
  WHOLE = 3,
  FLOAT,
  DOUBLE,
  POINTER,
  MODE,
  HEURISTICS_MODE,
  NUMERICAL_NOTE = 11,
  DESCRIPTOR = 15,
  BEHAVIOR_NOTE = 19
};
enum Attribute {
  COMPUTE_TYPE = 100,
  CONVOLUTION_MODE,
  DILATIONS,
  STRIDES,
  POST_PADDINGS,
  PRE_PADDINGS,
  SPATIAL_DIMS,
  HEURISTICS_KIND = 200,
  HEURISTICS_GRAPH,
  HEURISTICS_RESULTS,
  CONFIG_ENGINE = 300,
  EXECUTION_HANDLE = 400,
  EXECUTION_CONFIG,
  EXECUTION_WORKSPACE,
  GRAPH_HANDLE = 800,
  GRAPH_OPS,
  TENSOR_ALIGNMENT = 900,
  TENSOR_TYPE,
  TENSOR_SHAPE,
  TENSOR_STRIDES,
  TENSOR_ID = 906,
  PACK_IDS = 1000,
  PACK_POINTERS,
  PACK_WORKSPACE = 1003,
  ENGINE_NUMERICAL_NOTES = 1303,
  ENGINE_BEHAVIOR_NOTES = 1305
};
enum Note { TENSOR_CORE, NARROWS_INPUTS, NARROWS_SUMS, FFT, NONDETERMINISTIC, WINOGRAD };
enum {
  CROSS_CORRELATION = 1,
  FALLBACK_HEURISTICS = 2,
  BEST_HEURISTICS = 3,
  COMPILES_AT_RUN_TIME = 0
};

// By variant. An operation's attributes are alpha, beta and its convolution, and then its operands.
constexpr struct {
  Kind kind;
  int alpha, stops, places, weight;
} OPERATIONS[] = {{FORWARD, 700, 705, 704, 703},
                  {BACKWARD_DATA, 706, 711, 710, 709},
                  {BACKWARD_FILTER, 712, 717, 716, 715}};

#define FUNCTIONS(X)                                                         \
  X(const char *, GetErrorString, int)                                       \
  X(int, Create, void **)                                                    \
  X(int, SetStream, void *, cudaStream_t)                                    \
  X(int, BackendCreateDescriptor, Kind, void **)                             \
  X(int, BackendDestroyDescriptor, void *)                                   \
  X(int, BackendSetAttribute, void *, int, Type, int64_t, const void *)      \
  X(int, BackendGetAttribute, void *, int, Type, int64_t, int64_t *, void *) \
  X(int, BackendFinalize, void *)                                            \
  X(int, BackendExecute, void *, void *, void *)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
struct {
  FUNCTIONS(DECLARE)
} cudnn;

bool open_cudnn() {
  void *library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
#define FIND(result, name, ...) &&(cudnn.name = (decltype(cudnn.name))dlsym(library, "cudnn" #name))
  return library FUNCTIONS(FIND);
}

// One that failed to take an attribute does not finalise.
struct Descriptor {
  std::shared_ptr<void> own;
  bool is_sound;

  explicit Descriptor(Kind kind) {
    void *made = nullptr;
    is_sound = !cudnn.BackendCreateDescriptor(kind, &made);
    if (is_sound) own.reset(made, cudnn.BackendDestroyDescriptor);
  }

  template <typename T>
  Descriptor &set(int attribute, Type type, const std::vector<T> &values) {
    is_sound = is_sound &&
               !cudnn.BackendSetAttribute(own.get(), attribute, type, values.size(), values.data());
    return *this;
  }

  template <typename T>
  Descriptor &set(int attribute, Type type, T value) {
    return set(attribute, type, std::vector<T>{value});
  }

  Descriptor &set(int attribute, const Descriptor &part) {
    is_sound = is_sound && part.is_sound;
    return set(attribute, DESCRIPTOR, part.own.get());
  }

  Descriptor &finalise() {
    is_sound = is_sound && !cudnn.BackendFinalize(own.get());
    return *this;
  }

  // Returns how many values it has, or -1.
  int64_t get(int attribute, Type type, int64_t most, void *values) const {
    int64_t count = 0;
    bool found =
        is_sound && !cudnn.BackendGetAttribute(own.get(), attribute, type, most, &count, values);
    return found ? smaller(count, most) : -1;
  }
};

}  // namespace

struct CudnnPlan {
  struct Choice {
    Descriptor config, execution;
  };
  std::vector<Descriptor> parts;  // of the graph, which must outlive the choices
  std::vector<Choice> choices;    // one, unless they have yet to be timed
  size_t workspace = 0;
};

namespace {

constexpr size_t MOST_PLANS = 4096, MOST_CONFIGS = 64, MOST_CHOICES = 10, SPARE_BYTES = 64 << 20;
const std::vector<int64_t> IDS = {1, 2, 3};  // of the stops, the places and the weight

// A handle serves one thread at a time, so one lock covers it and the plans that were made with it.
// They last as long as the process, as CUDA may be gone before a destructor runs.
struct Library {
  std::mutex lock;
  void *handle;
  std::map<std::vector<int64_t>, std::shared_ptr<CudnnPlan>> plans;
};

Library *library_of(Device device) {
  static const bool is_open = open_cudnn();
  static Library *libraries[MAX_DEVICES];
  static std::once_flag made[MAX_DEVICES];
  stream_of(device, 0);
  std::call_once(made[device], [&] {
    void *handle = nullptr;
    if (is_open && !cudnn.Create(&handle)) libraries[device] = new Library{{}, handle, {}};
  });
  return libraries[device];
}

int type_of(DType dtype) {
  return dtype == FLOAT32 ? 0 : dtype == FLOAT64 ? 1 : dtype == FLOAT16 ? 2 : 9;
}

// cuDNN has faster engines for two axes than for three.
int first_axis(const Window &w) {
  return w.z.extent == 1 && w.z.size == 1 && w.z.stops == 1 && w.z.padding == 0;
}

// cuDNN lists channels second, wherever they lie.
Descriptor tensor_of(const Array *a, int first, int64_t id) {
  Array dense;
  array_init(&dense, a->dtype, 5, a->shape);
  std::vector<int64_t> shape = {a->shape[0], a->shape[4]}, strides = {dense.stride[0], 1};
  shape.insert(shape.end(), a->shape + 1 + first, a->shape + 4);
  strides.insert(strides.end(), dense.stride + 1 + first, dense.stride + 4);
  return Descriptor(TENSOR)
      .set(TENSOR_TYPE, DATA_TYPE, type_of(a->dtype))
      .set(TENSOR_SHAPE, WHOLE, shape)
      .set(TENSOR_STRIDES, WHOLE, strides)
      .set(TENSOR_ID, WHOLE, id)
      .set(TENSOR_ALIGNMENT, WHOLE, (int64_t)16)
      .finalise();
}

Descriptor sliding_of(const Launch *launch, int first) {
  auto triple = [&](int which) {
    const double *values = launch->attr + which * AXES;
    return std::vector<int64_t>(values + first, values + AXES);
  };
  return Descriptor(CONVOLUTION)
      .set(COMPUTE_TYPE, DATA_TYPE, type_of(launch->compute))
      .set(CONVOLUTION_MODE, MODE, (int)CROSS_CORRELATION)
      .set(SPATIAL_DIMS, WHOLE, (int64_t)(AXES - first))
      .set(PRE_PADDINGS, WHOLE, triple(WINDOW_PADDING))
      .set(POST_PADDINGS, WHOLE, triple(WINDOW_PADDING))
      .set(DILATIONS, WHOLE, triple(WINDOW_DILATION))
      .set(STRIDES, WHOLE, triple(WINDOW_STRIDE))
      .finalise();
}

// The graph, after its parts.
std::vector<Descriptor> describe(const Launch *launch, const Convolution &c, void *handle) {
  int first = first_axis(c.w);
  std::vector<Descriptor> parts = {tensor_of(c.stops, first, IDS[0]),
                                   tensor_of(c.places, first, IDS[1]),
                                   tensor_of(c.weight, first, IDS[2]), sliding_of(launch, first)};
  auto names = OPERATIONS[launch->variant];
  Descriptor operation(names.kind);
  operation.set(names.stops, parts[0]).set(names.places, parts[1]).set(names.weight, parts[2]);
  operation.set(names.alpha + 2, parts[3]);
  if (launch->compute == FLOAT64) {
    operation.set(names.alpha, DOUBLE, 1.0).set(names.alpha + 1, DOUBLE, 0.0);
  } else {
    operation.set(names.alpha, FLOAT, 1.0F).set(names.alpha + 1, FLOAT, 0.0F);
  }
  parts.push_back(operation.finalise());
  parts.push_back(
      Descriptor(GRAPH).set(GRAPH_OPS, operation).set(GRAPH_HANDLE, HANDLE, handle).finalise());
  return parts;
}

std::vector<Descriptor> ranked_configs(const Descriptor &graph, int mode) {
  Descriptor heuristics(HEURISTICS);
  heuristics.set(HEURISTICS_GRAPH, graph).set(HEURISTICS_KIND, HEURISTICS_MODE, mode).finalise();
  std::vector<Descriptor> configs;
  std::vector<void *> pointers;
  while (configs.size() < MOST_CONFIGS) pointers.push_back(configs.emplace_back(CONFIG).own.get());
  int64_t count = heuristics.get(HEURISTICS_RESULTS, DESCRIPTOR, MOST_CONFIGS, pointers.data());
  configs.erase(configs.begin() + larger(count, 0), configs.end());
  return configs;
}

// An engine must add up the plain products, in full precision and unless timed, in a fixed order.
bool is_acceptable(const Launch *launch, const Descriptor &config) {
  Descriptor engine(ENGINE);
  void *pointer = engine.own.get();
  int notes[32];
  if (config.get(CONFIG_ENGINE, DESCRIPTOR, 1, &pointer) != 1) return false;
  unsigned refused = 1 << NARROWS_INPUTS | 1 << NARROWS_SUMS | 1 << FFT | 1 << WINOGRAD;
  if (!(launch->matmul & TIMES_ALGORITHMS)) refused |= 1 << NONDETERMINISTIC;
  if (launch->out->dtype == FLOAT32 && !(launch->matmul & ALLOW_TF32)) refused |= 1 << TENSOR_CORE;
  int64_t count = engine.get(ENGINE_NUMERICAL_NOTES, NUMERICAL_NOTE, 32, notes);
  bool fits = count >= 0;
  for (int64_t i = 0; i < count; i++) fits = fits && !(refused >> notes[i] & 1);
  count = engine.get(ENGINE_BEHAVIOR_NOTES, BEHAVIOR_NOTE, 32, notes);
  for (int64_t i = 0; i < count; i++) fits = fits && notes[i] != COMPILES_AT_RUN_TIME;
  return fits;
}

std::shared_ptr<CudnnPlan> make_plan(const Launch *launch, const Convolution &c, void *handle) {
  auto plan = std::make_shared<CudnnPlan>();
  plan->parts = describe(launch, c, handle);
  size_t wanted = launch->matmul & TIMES_ALGORITHMS ? MOST_CHOICES : 1;
  int64_t elements = array_count(c.stops) + array_count(c.places) + array_count(c.weight);
  int64_t most_bytes = SPARE_BYTES + 2 * elements * dtype_size(c.stops->dtype);
  for (int mode : {BEST_HEURISTICS, FALLBACK_HEURISTICS}) {
    for (const Descriptor &config : ranked_configs(plan->parts.back(), mode)) {
      if (plan->choices.size() == wanted || !is_acceptable(launch, config)) continue;
      Descriptor execution(EXECUTION);
      execution.set(EXECUTION_HANDLE, HANDLE, handle).set(EXECUTION_CONFIG, config).finalise();
      int64_t bytes = 0;
      if (execution.get(EXECUTION_WORKSPACE, WHOLE, 1, &bytes) != 1 || bytes > most_bytes) continue;
      plan->choices.push_back({config, execution});
      plan->workspace = larger(plan->workspace, bytes);
    }
    if (!plan->choices.empty()) return plan;
  }
  return nullptr;
}

Error execute(const Launch *launch, const Convolution &c, void *handle,
              const CudnnPlan::Choice &choice) {
  Descriptor pack(VARIANT_PACK);
  pack.set(PACK_POINTERS, POINTER,
           std::vector<void *>{c.stops->data, c.places->data, c.weight->data});
  pack.set(PACK_IDS, WHOLE, IDS).set(PACK_WORKSPACE, POINTER, (void *)launch->workspace).finalise();
  int status = cudnn.SetStream(handle, stream_of(launch->device, launch->stream));
  if (!status) status = cudnn.BackendExecute(handle, choice.execution.own.get(), pack.own.get());
  return status ? fail("cuDNN: %s", cudnn.GetErrorString(status)) : nullptr;
}

}  // namespace

std::shared_ptr<CudnnPlan> cudnn_plan(const Launch *launch, const Convolution &c) {
  Library *library = library_of(launch->device);
  if (!library) return nullptr;
  std::vector<int64_t> key(launch->attr, launch->attr + launch->attrs);
  key.insert(key.end(), {launch->variant, launch->matmul & (ALLOW_TF32 | TIMES_ALGORITHMS),
                         c.stops->dtype, c.samples, c.inputs, c.outputs});
  std::lock_guard<std::mutex> guard(library->lock);
  auto known = library->plans.find(key);
  if (known != library->plans.end()) return known->second;
  if (library->plans.size() == MOST_PLANS) library->plans.clear();
  return library->plans[key] = make_plan(launch, c, library->handle);
}

size_t cudnn_workspace(const CudnnPlan &plan) { return plan.workspace; }

Error cudnn_convolve(const Launch *launch, const Convolution &c, CudnnPlan &plan) {
  Library *library = library_of(launch->device);
  std::unique_lock<std::mutex> guard(library->lock);
  auto choices = plan.choices;
  guard.unlock();  // a capture takes its own lock first, and timing captures
  auto run = [&](size_t i) {
    std::lock_guard<std::mutex> turn(library->lock);
    return execute(launch, c, library->handle, choices[i]);
  };
  if (choices.size() == 1 || is_capturing(launch)) return run(0);
  size_t best = fastest_of(launch, choices.size(), 2, [&](size_t i) { return !run(i); });
  guard.lock();
  plan.choices = {choices[best]};
  guard.unlock();
  return run(best);
}
