// The CUDA backend: devices, memory, copies, streams, and the list of kernels.
#include <mutex>

#include "cuda/graph.cuh"
#include "cuda/jit.cuh"

// Each family's file defines NAME_kernels.
#define FAMILIES(X) \
  X(elementwise)    \
  X(create)         \
  X(reduce)         \
  X(scan)           \
  X(select)         \
  X(scatter)        \
  X(sort)           \
  X(matmul)         \
  X(float8)         \
  X(grouped)        \
  X(quantized)      \
  X(factor)         \
  X(spectral)       \
  X(embedding)      \
  X(window)         \
  X(fft)            \
  X(convolution)    \
  X(norm)           \
  X(softmax)        \
  X(sparse)         \
  X(sparse_pairs)   \
  X(special)        \
  X(cross_entropy)  \
  X(rope)           \
  X(attention)      \
  X(attention_step) \
  X(tokens)         \
  X(jit)            \
  X(optim)

#define DECLARE(name) extern const Kernel name##_kernels[];
FAMILIES(DECLARE)

namespace {

// Uploads pass through a ring of pinned slots, so that the host need not wait for the device.
enum { SLOTS = 64, SLOT_BYTES = 256 << 10 };

struct Card {
  Gpu gpu;
  std::mutex lock;
  std::mutex capture_lock;  // a wait for the whole device would break another thread's capture
  std::once_flag made[MAX_STREAMS + 1];
  cudaStream_t streams[MAX_STREAMS + 1];
  char *slots;
  cudaEvent_t emptied[SLOTS];
  int next_slot;
};

Card cards[MAX_DEVICES];

// Every Lua state shares the numbered streams. A capture has a stream of its own, which stands in
// for them on the capturing thread, so that it records nobody else's launches.
enum { CAPTURE_STREAM = MAX_STREAMS };
thread_local Device capturing = CPU;

cudaError_t wait_for_device(Device device) {
  std::lock_guard<std::mutex> guard(cards[device].capture_lock);
  return cudaDeviceSynchronize();
}

#define CUDA(call) TRY(cuda_error(call))

const Kernel *find(const char *name, DType) {
#define SEARCH(family) \
  if (const Kernel *kernel = kernel_find(family##_kernels, name)) return kernel;
  FAMILIES(SEARCH)
  return nullptr;
}

__global__ void probe() {}

Error open_device(Device device, DeviceInfo *info) {
  Card &card = cards[device];
  cudaDeviceProp properties;
  CUDA(cudaSetDevice(device - 1));
  CUDA(cudaGetDeviceProperties(&properties, device - 1));
  memcpy(info->name, properties.name, sizeof info->name);
  // Generated kernels are compiled for the card. The built ones may be for an older card, and then
  // lack this one's instructions.
  info->capability = 10 * properties.major + properties.minor;
  cudaFuncAttributes compiled;
  CUDA(cudaFuncGetAttributes(&compiled, probe));
  card.gpu.capability = compiled.ptxVersion;
  info->memory = properties.totalGlobalMem;
  info->processors = card.gpu.processors = properties.multiProcessorCount;
  info->has_fast_half = info->needs_cudnn = true;
  info->head_alignment = 16;
  info->dialect = "cuda";
  unsigned halves = 1U << FLOAT16 | 1U << BFLOAT16;
  info->attention = {card.gpu.capability >= 80 ? ~halves : ~0U, 8,
                     properties.sharedMemPerBlockOptin >= 200 << 10 ? 256 : 128};
  info->attention_step = {1U << FLOAT64, 8, 256};
  CUDA(cudaMalloc(&card.gpu.flag.raised, sizeof(int)));
  CUDA(cudaMemset(card.gpu.flag.raised, 0, sizeof(int)));
  CUDA(cudaMallocHost(&card.gpu.flag.report, sizeof(Report)));
  *card.gpu.flag.report = {};
  CUDA(cudaMallocHost(&card.slots, (size_t)SLOTS * SLOT_BYTES));
  for (cudaEvent_t &event : card.emptied) {
    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }
  return cuda_error(cudaDeviceSynchronize());
}

void *allocate(Device device, size_t bytes) {
  void *data = nullptr;
  cudaSetDevice(device - 1);
  return cuda_error(cudaMalloc(&data, bytes)) ? nullptr : data;
}

void release(Device device, void *data) {
  cudaSetDevice(device - 1);
  std::lock_guard<std::mutex> guard(cards[device].capture_lock);
  cudaDeviceSynchronize();
  cudaFree(data);
}

Error upload(Device device, int stream, void *to, const void *from, size_t bytes) {
  Card &card = cards[device];
  cudaStream_t queue = stream_of(device, stream);
  std::lock_guard<std::mutex> guard(card.lock);
  for (size_t done = 0; done < bytes; done += SLOT_BYTES) {
    int slot = card.next_slot = (card.next_slot + 1) % SLOTS;
    size_t part = smaller(SLOT_BYTES, bytes - done);
    char *pinned = card.slots + (size_t)slot * SLOT_BYTES;
    CUDA(cudaEventSynchronize(card.emptied[slot]));
    memcpy(pinned, (const char *)from + done, part);
    CUDA(cudaMemcpyAsync((char *)to + done, pinned, part, cudaMemcpyHostToDevice, queue));
    CUDA(cudaEventRecord(card.emptied[slot], queue));
  }
  return nullptr;
}

Error take_report(Device device) {
  ErrorFlag &flag = cards[device].gpu.flag;
  if (flag.report->fault == NO_FAULT) return nullptr;
  CUDA(wait_for_device(device));
  Report report = *flag.report;
  *flag.report = {};
  CUDA(cudaMemset(flag.raised, 0, sizeof(int)));
  CUDA(wait_for_device(device));
  return fail("an earlier %s on the GPU failed: %s", report.op,
              fault_message(report.fault, report.value, report.limit));
}

Error synchronize(Device device, int stream) {
  cudaStream_t queue = stream_of(device, stream == EVERY_STREAM ? 0 : stream);
  CUDA(stream == EVERY_STREAM ? wait_for_device(device) : cudaStreamSynchronize(queue));
  return take_report(device);
}

Error download(Device device, int stream, void *to, const void *from, size_t bytes) {
  CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(device, stream)));
  return synchronize(device, stream);
}

Error record(Device device, int stream, void **event) {
  cudaStream_t queue = stream_of(device, stream);
  if (!*event) CUDA(cudaEventCreate((cudaEvent_t *)event));
  return cuda_error(cudaEventRecord((cudaEvent_t)*event, queue));
}

Error await(Device device, int stream, void *event) {
  return cuda_error(cudaStreamWaitEvent(stream_of(device, stream), (cudaEvent_t)event));
}

Error reached(Device device, void *event, bool wait, bool *is_reached) {
  cudaSetDevice(device - 1);
  cudaError_t status = (wait ? cudaEventSynchronize : cudaEventQuery)((cudaEvent_t)event);
  *is_reached = status == cudaSuccess;
  if (status == cudaErrorNotReady) return nullptr;
  CUDA(status);
  return take_report(device);
}

Error elapsed(void *first, void *second, double *seconds) {
  float milliseconds = 0;
  CUDA(cudaEventElapsedTime(&milliseconds, (cudaEvent_t)first, (cudaEvent_t)second));
  *seconds = milliseconds / 1e3;
  return nullptr;
}

void forget(void *event) { cudaEventDestroy((cudaEvent_t)event); }

}  // namespace

const Gpu &gpu_of(Device device) { return cards[device].gpu; }

cudaStream_t stream_of(Device device, int stream) {
  Card &card = cards[device];
  int current = -1;
  if (cudaGetDevice(&current) || current != device - 1) cudaSetDevice(device - 1);
  if (capturing == device) stream = CAPTURE_STREAM;
  std::call_once(card.made[stream],
                 [&] { cudaStreamCreateWithFlags(&card.streams[stream], cudaStreamNonBlocking); });
  return card.streams[stream];
}

void take_capture_stream(Device device) {
  cards[device].capture_lock.lock();
  capturing = device;
}

void return_capture_stream(Device device) {
  capturing = CPU;
  cards[device].capture_lock.unlock();
}

Error cuda_error(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return fail("neap was not compiled for this GPU; build it with CUDA_ARCH naming the card");
  }
  return fail("CUDA: %s", cudaGetErrorString(status));
}

Error start_kernel(const Launch *launch, const void *kernel, dim3 blocks, dim3 threads,
                   size_t shared, Manner manner, void **arguments) {
  if (blocks.x == 0) return nullptr;
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  if (shared > 32 << 10) {
    CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {blocks, threads, shared, queue, attributes, 0};
  if (manner.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {(unsigned)manner.cluster, 1, 1};
  }
  if (manner.starts_early && gpu_of(launch->device).capability >= 90 && follows_kernels(launch)) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return cuda_error(cudaLaunchKernelExC(&config, kernel, arguments));
}

Error clear_bytes(const Launch *launch, void *data, size_t bytes) {
  return cuda_error(cudaMemsetAsync(data, 0, bytes, stream_of(launch->device, launch->stream)));
}

extern "C" __attribute__((visibility("default"))) Error neap_backend(const Backend **out) {
  static const Events events = {record, await, reached, elapsed, forget};
  static Backend backend = {BACKEND_VERSION, 0,       find,    open_device,
                            allocate,        release, upload,  download,
                            synchronize,     &events, &graphs, compile_kernels};
  cudaError_t status = cudaGetDeviceCount(&backend.devices);
  if (status == cudaErrorInsufficientDriver) {
    return fail("there is no NVIDIA driver for CUDA %d or later", CUDART_VERSION / 1000);
  }
  CUDA(status);
  *out = &backend;
  return nullptr;
}
