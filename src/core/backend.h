// What a kind of device provides: memory, copies and kernels. The CPU's is linked in; the others
// are plug-ins, opened on first use.
#pragma once

#include "core/array.h"
#include "core/fault.h"

enum { BACKEND_VERSION = 7 };  // changes with anything that a backend sees

// Each backend has a range of these numbers.
typedef int Device;
enum { CPU = 0, FIRST_CUDA = 1, FIRST_VULKAN = 17, MAX_DEVICES = 25 };

// A GPU runs the work of each stream in order. Streams are numbered from 0 on every GPU.
enum { MAX_STREAMS = 16, EVERY_STREAM = -1 };

// How a GPU multiplies matrices.
enum { ALLOW_TF32 = 1, OWN_GEMM = 2, TIMES_ALGORITHMS = 4 };

// One run of a kernel. The op's record in src/ops has checked every operand and names them.
typedef struct Launch {
  const char *name;  // the op's
  int variant;       // tells apart the ops that share a kernel
  Device device;
  int stream;
  unsigned matmul;  // the flags above
  DType compute;    // FLOAT32, FLOAT64 or INT64
  int inputs, outputs, attrs;
  const Array *const *in;  // NULL where an input is absent or a number
  const double *number;    // of an elementwise op: the inputs that are numbers
  const Array *out;
  const double *attr;
  char *workspace;
  bool accumulates;  // a GPU's matmul or embedding_backward is to add to its output
} Launch;

typedef struct Kernel {
  const char *name;
  Error (*run)(const Launch *launch);
  size_t (*workspace)(const Launch *launch);  // scratch bytes needed; NULL for none
} Kernel;

// The heads that an attention kernel takes. All zero, it takes any.
typedef struct HeadLimits {
  unsigned refused_dtypes;  // a bit for each
  int multiple, widest;     // of the width, which the values must share if these are set
} HeadLimits;

// What a generated shader may use; lua/neap/base/capabilities.lua describes each field.
typedef struct ShaderLimits {
  int warp, most_threads, most_blocks, shared_bytes, pushed_bytes;
  bool has_float64, has_float16, has_dot;
  bool preserves_nan[2], keeps_denormals[2];  // of float32 and float64
  int matrices[2][3];                         // m, n and k of float16 and bfloat16, or zeros
} ShaderLimits;

// A backend's `open` is given this all zero.
typedef struct DeviceInfo {
  char name[256];
  int capability;  // 90 for sm_90; 0 outside CUDA
  int processors;  // a GPU's SMs
  size_t memory;
  bool has_fast_half;    // a GEMM is no slower in bfloat16 than in float32
  bool needs_cudnn;      // for fast convolutions, other than depthwise ones
  bool takes_taps_last;  // in the weight of a convolution that makes stops
  int head_alignment;    // in bytes, that attention needs of each row; 0 for none
  HeadLimits attention, attention_step;
  const char *dialect;        // of the source that `compile` takes
  bool is_software;           // a CPU stands in for the GPU
  size_t largest_allocation;  // 0 if only `memory` bounds it
  size_t least_allocation;    // smaller ones could run out in number before the memory is full
  ShaderLimits shaders;
} DeviceInfo;

// An event marks a point in a stream's work.
typedef struct Events {
  Error (*record)(Device device, int stream, void **event);  // makes the event if it is NULL
  Error (*await)(Device device, int stream, void *event);    // holds back the stream's later work
  Error (*reached)(Device device, void *event, bool wait, bool *is_reached);
  Error (*elapsed)(void *first, void *second, double *seconds);
  void (*forget)(void *event);
} Events;

// A graph is launches that are queued as one.
typedef struct Graphs {
  // Until `end`, launches on the stream are recorded and not run.
  Error (*begin)(Device device, int stream);
  // Starts the next step, which waits for these earlier ones alone. Steps count from 0.
  Error (*step)(Device device, int stream, int count, const int *follows);
  Error (*end)(Device device, int stream, void **graph);
  Error (*run)(Device device, int stream, void *graph);
  void (*forget)(void *graph);
} Graphs;

// A backend leaves out what it lacks: the copies if its memory is the host's, `events` if its
// kernels end before they return, `graphs`, `compile` and `refusal`.
typedef struct Backend {
  int version;
  int devices;
  const Kernel *(*find)(const char *name, DType compute);
  Error (*open)(Device device, DeviceInfo *info);  // once, before any other use of the device
  void *(*allocate)(Device device, size_t bytes);  // NULL when full
  void (*release)(Device device, void *data);
  // Returns once `from` may be reused, which can be before the data arrives.
  Error (*upload)(Device device, int stream, void *to, const void *from, size_t bytes);
  // These two wait for the stream, and report a fault that a kernel has flagged.
  Error (*download)(Device device, int stream, void *to, const void *from, size_t bytes);
  Error (*synchronize)(Device device, int stream);
  const Events *events;
  const Graphs *graphs;
  // Compiles source, and gives the number by which a launch knows each named kernel.
  Error (*compile)(Device device, const char *source, int count, const char *const *names,
                   int *functions);
  // Why `allocate` gave NULL, if the reason is not that the device is full.
  Error (*refusal)(Device device, size_t bytes);
  int software_devices;  // which are the last
} Backend;

// `kernels` ends with an empty entry.
const Kernel *kernel_find(const Kernel *kernels, const char *name);

Error fault_message(Fault fault, int64_t value, int64_t limit);

const Backend *cpu_backend(void);
int cpu_threads(void);
