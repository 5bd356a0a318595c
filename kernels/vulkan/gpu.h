// A Vulkan device. All streams share one queue, on which work goes in numbered batches.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "core/backend.h"

// Starts the initializer of one of Vulkan's structures.
#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name

enum { BATCHES = 64, STAGED_BYTES = 512 << 10, READ_BYTES = 8 << 20, ARGUMENT_BYTES = 32 << 10 };

typedef struct Buffer {
  VkDeviceAddress address;
  size_t bytes;
  VkBuffer handle;
  VkDeviceMemory memory;
} Buffer;

// What both the host and the device can reach.
typedef struct Staging {
  char uploads[BATCHES][STAGED_BYTES], download[READ_BYTES];
  struct Report {
    int64_t value, limit;
    const char *op;
    Fault fault;
  } report;
} Staging;

// The device's own. A launch's arguments are written while the one before reads its.
typedef struct Local {
  char arguments[2][ARGUMENT_BYTES];
  uint32_t raised;
} Local;

typedef struct Gpu {
  VkPhysicalDevice physical;
  VkDevice device;
  const DeviceInfo *info;
  VkPhysicalDeviceLimits limits;
  uint32_t family, time_bits, pinned_warp;  // which is 0 if subgroups have only one size
  VkQueue queue, side_queue;                // the same, if there is only one
  VkPipelineLayout layout;
  VkSemaphore done, read;  // count the batches and the downloads that have ended
  Buffer shared, local;
  Staging *staging;
  _Atomic VkResult failure;  // the first, after which nothing is tried
  pthread_mutex_t reading;   // held through a download, and taken before `lock`
  pthread_mutex_t lock;      // for the queues, and all below
  VkCommandPool pool;
  VkCommandBuffer batches[BATCHES + 1], batch;   // the last is for downloads; the open one, or NULL
  uint64_t submitted, reads, last[MAX_STREAMS];  // the batch that ends each stream's work
  double submitted_at;
  int stream, turn;  // of the open batch, and of `Local.arguments`
  bool follows_event;
  size_t staged, allocations, allocated;
  void *buffers, *shaders;  // trees, by address and by source
  VkPipeline *pipelines;
  int pipeline_count;
  struct Event *spare_events;
} Gpu;

Gpu *gpu_of(Device device);

Error result_message(VkResult result);
// Notes a failure, and gives the first that there has been.
Error checked(Gpu *gpu, VkResult result);
#define VK(call) TRY(checked(gpu, call))

static inline void let_go(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }
// Holds one of `gpu`'s locks to the end of the block. A child of fork must not touch it.
#define HOLD(name)                                                                    \
  VK(VK_SUCCESS);                                                                     \
  pthread_mutex_lock(&gpu->name);                                                     \
  __attribute__((cleanup(let_go), unused)) pthread_mutex_t *held_##name = &gpu->name; \
  VK(VK_SUCCESS)

// queue.c. The lock must be held from `open_batch` on.
extern const Events events;
Error open_queue(Gpu *gpu, uint32_t queues), synchronize(Device device, int stream);
Error wait_for(Gpu *gpu, VkSemaphore counter, uint64_t count), take_report(Gpu *gpu);
Error begin_commands(Gpu *gpu, VkCommandBuffer commands, VkCommandBufferUsageFlags usage);
Error end_commands(Gpu *gpu, VkCommandBuffer commands);
void barrier(VkCommandBuffer commands, bool with_copies);
Error open_batch(Gpu *gpu, int stream), pace(Gpu *gpu, bool is_event), drain(Gpu *gpu);
Error submit(Gpu *gpu, VkCommandBuffer graph), submit_download(Gpu *gpu, int stream);

// memory.c
Error open_memory(Gpu *gpu), refusal(Device device, size_t bytes);
void *allocate(Device device, size_t bytes), release(Device device, void *data);
Error upload(Device device, int stream, void *to, const void *from, size_t bytes);
Error download(Device device, int stream, void *to, const void *from, size_t bytes);

// shaders.c and launch.c
bool knows_extension(const char *name);
Error compile(Device device, const char *source, int count, const char *const *names, int *numbers);
Error launch_generated(const Launch *launch);
extern const Graphs graphs;
