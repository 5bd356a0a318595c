// Collectives on a GPU, through NCCL, which is opened on first use.
#include <dlfcn.h>

#include "cuda/launch.cuh"

extern "C" {
#include "ops/collective.h"
}

namespace {

// What we use of nccl.h, so that a build does not need it. It has been the same since NCCL 2.13.
struct Id {
  char bytes[128];
};
enum Type { Bytes = 1, Int32 = 2, Int64 = 4, Float16 = 6, Float32, Float64, Bfloat16 };
enum Way { Sum, Max = 2, Min, Average };
using Comm = void *;

#define FUNCTIONS(X)                                                               \
  X(const char *, GetErrorString, int)                                             \
  X(const char *, GetLastError, Comm)                                              \
  X(int, GetUniqueId, Id *)                                                        \
  X(int, CommInitRank, Comm *, int, Id, int)                                       \
  X(int, GroupStart, void)                                                         \
  X(int, GroupEnd, void)                                                           \
  X(int, AllReduce, const void *, void *, size_t, Type, Way, Comm, cudaStream_t)   \
  X(int, Broadcast, const void *, void *, size_t, Type, int, Comm, cudaStream_t)   \
  X(int, Reduce, const void *, void *, size_t, Type, Way, int, Comm, cudaStream_t) \
  X(int, Send, const void *, size_t, Type, int, Comm, cudaStream_t)                \
  X(int, Recv, void *, size_t, Type, int, Comm, cudaStream_t)                      \
  X(int, AllGather, const void *, void *, size_t, Type, Comm, cudaStream_t)        \
  X(int, ReduceScatter, const void *, void *, size_t, Type, Way, Comm, cudaStream_t)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
struct {
  FUNCTIONS(DECLARE)
} nccl;

Comm comms[MAX_GROUPS];  // each is made when its group first sends
const Ranks *groups;
const Mpi *mpi;
volatile unsigned *pulse;  // in host memory

Error nccl_error(int status) {
  if (status == 0) return nullptr;
  return fail("NCCL: %s. %s", nccl.GetErrorString(status), nccl.GetLastError(nullptr));
}

Error open_nccl() {
  const char *needs = "needs NCCL 2.13 or later: install NVIDIA's libnccl2";
  void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail("%s (%s)", needs, dlerror());
#define FIND(result, name, ...)                                  \
  nccl.name = (decltype(nccl.name))dlsym(library, "nccl" #name); \
  if (!nccl.name) return fail("%s (%s)", needs, dlerror());
  FUNCTIONS(FIND)
  return nullptr;
}

Error join(const Ranks *places, const Mpi *carrier, Device device, volatile unsigned **out) {
  TRY(open_nccl());
  TRY(cuda_error(cudaSetDevice(device - 1)));
  TRY(cuda_error(cudaMallocHost((void **)&pulse, sizeof *pulse)));
  *pulse = 0;
  *out = pulse;
  groups = places;
  mpi = carrier;
  return nullptr;
}

// Making a communicator waits for the GPU, so the other groups' collectives must have ended.
Error connect(int group, Device device) {
  Id id = {};
  TRY(cuda_error(cudaSetDevice(device - 1)));
  TRY(cuda_error(cudaDeviceSynchronize()));
  if (groups[group].rank == 0) TRY(nccl_error(nccl.GetUniqueId(&id)));
  TRY(mpi->share(group, &id, sizeof id, 0));
  return nccl_error(nccl.CommInitRank(&comms[group], groups[group].size, id, groups[group].rank));
}

Type type_of(DType dtype) {
  switch (dtype) {
    case INT32: return Int32;
    case INT64: return Int64;
    case FLOAT16: return Float16;
    case BFLOAT16: return Bfloat16;
    case FLOAT64: return Float64;
    default: return Float32;
  }
}

int all_to_all(const char *from, char *to, size_t bytes, int group, cudaStream_t stream) {
  size_t share = bytes / groups[group].size;
  int status = 0;
  for (int peer = 0; peer < groups[group].size && !status; peer++) {
    status = nccl.Send(from + peer * share, share, Bytes, peer, comms[group], stream);
    if (!status) status = nccl.Recv(to + peer * share, share, Bytes, peer, comms[group], stream);
  }
  return status;
}

int queue(const Launch *launch, int i, cudaStream_t stream) {
  const Way ways[] = {Sum, Average, Max, Min};
  const Array *x = launch->in[i], *out = launch->outputs ? &launch->out[i - 1] : x;
  size_t count = array_count(x), bytes = count * dtype_size(x->dtype);
  int group = (int)launch->attr[0], attr = (int)launch->attr[i];
  Comm comm = comms[group];
  Type type = type_of(x->dtype);
  if (count == 0) return 0;
  switch (launch->variant) {
    case BROADCAST: return nccl.Broadcast(x->data, out->data, bytes, Bytes, attr, comm, stream);
    case ALL_GATHER: return nccl.AllGather(x->data, out->data, bytes, Bytes, comm, stream);
    case ALL_TO_ALL: return all_to_all(x->data, out->data, bytes, group, stream);
    case ALL_REDUCE:
      return nccl.AllReduce(x->data, out->data, count, type, ways[attr], comm, stream);
    case AVERAGE_TO:
      return nccl.Reduce(x->data, out->data, count, type, Average, attr, comm, stream);
    default:
      return nccl.ReduceScatter(x->data, out->data, array_count(out), type, ways[attr], comm,
                                stream);
  }
}

// As a kernel it is replayed with a graph, in which the host could not otherwise see a wait.
__global__ void beat(volatile unsigned *count) {
  *count = *count + 1;
  __threadfence_system();
}

// NCCL makes one launch of a group, so the tensors need not be copied together.
Error run_group(const Launch *launch) {
  cudaStream_t stream = stream_of(launch->device, launch->stream);
  TRY(nccl_error(nccl.GroupStart()));
  int status = 0;
  for (int i = 1; i < launch->inputs && !status; i++) status = queue(launch, i, stream);
  int ending = nccl.GroupEnd();
  return nccl_error(status ? status : ending);
}

Error run(const Launch *launch) {
  int group = (int)launch->attr[0];
  if (!comms[group]) TRY(connect(group, launch->device));
  TRY(start(launch, beat, {1, 1}, pulse));
  Error error = run_group(launch), ending = start(launch, beat, {1, 1}, pulse);
  return error ? error : ending;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const Nccl neap_nccl = {join, run};
