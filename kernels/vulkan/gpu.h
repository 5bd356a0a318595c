// A Vulkan device. All streams share one queue, on which work goes in numbered batches.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#include "core/backend.h"

#define INFO(name) .sType = VK_STRUCTURE_TYPE_##name##_INFO
#define NEW(name) INFO(name##_CREATE)

enum { BATCHES = 64, STAGED_BYTES = 512 << 10, READ_BYTES = 8 << 20, ARGUMENT_BYTES = 32 << 10 };

typedef struct Buffer {
  VkDeviceAddress address, bytes;
  VkBuffer handle;
  VkDeviceMemory memory;
} Buffer;

typedef struct Staging {
  int64_t value, limit;  // these four are the report of a fault
  const char *op;
  Fault fault;
  _Alignas(256) char uploads[BATCHES][STAGED_BYTES], download[READ_BYTES];
} Staging;

// In `local`, the error flag follows two places for arguments: one is written as the other is read.
enum { RAISED_AT = 2 * ARGUMENT_BYTES };

typedef struct Gpu {
  VkPhysicalDevice physical;
  pthread_mutex_t reading, lock;  // the first is held through a download, and taken first
  _Atomic VkResult failure;       // the first, after which nothing is tried
  VkDevice device;
  const DeviceInfo *info;
  VkPhysicalDeviceLimits limits;
  VkPhysicalDeviceMemoryProperties memory;
  uint32_t family, time_bits, pinned_warp;  // which is 0 if subgroups have only one size
  VkPipelineLayout layout;
  VkSemaphore done, read;  // count the batches and the downloads that have ended
  Buffer shared, local;
  Staging *staging;   // `shared`, as the host sees it
  VkQueue queues[2];  // the same, if there is only one. These and the rest need `lock`.
  VkCommandPool pool;
  VkCommandBuffer batches[BATCHES + 1], batch;   // the last is for downloads; the open one, or NULL
  uint64_t submitted, reads, last[MAX_STREAMS];  // the batch that ends each stream's work
  double submitted_at;
  int stream, staged, turn, follows_event, shader_count;
  size_t allocations, allocated;
  void *buffers;  // a tree
  struct Shader *shaders;
  struct Event *spare_events;
} Gpu;

Gpu *gpu_of(Device device);
Error result_message(VkResult result);
Error checked(Gpu *gpu, VkResult result);  // notes a failure, and gives the first of all
#define VK(call) TRY(checked(gpu, call))

// Holds one of `gpu`'s locks to the end of the block. It is NULL if the device has failed.
pthread_mutex_t *take_lock(Gpu *gpu, pthread_mutex_t *lock);
void let_go(pthread_mutex_t **lock);
#define LOCKED __attribute__((cleanup(let_go))) pthread_mutex_t *
#define TAKE(name) LOCKED name = take_lock(gpu, &gpu->name)
#define HOLD(name) \
  TAKE(name);      \
  if (!(name)) return checked(gpu, VK_SUCCESS)

extern const Events events;
Error open_queue(Gpu *gpu, uint32_t queues), synchronize(Device device, int stream);
Error wait_for(Gpu *gpu, VkSemaphore counter, uint64_t count), take_report(Gpu *gpu);
Error begin_commands(Gpu *gpu, VkCommandBuffer list), end_commands(Gpu *gpu, VkCommandBuffer list);
void barrier(VkCommandBuffer list, bool with_copies);
// These need `lock`.
Error open_batch(Gpu *gpu, int stream), pace(Gpu *gpu, bool is_event), drain(Gpu *gpu);
Error submit(Gpu *gpu, VkCommandBuffer graph), submit_download(Gpu *gpu, int stream);

Error open_memory(Gpu *gpu), refusal(Device device, size_t bytes);
void *allocate(Device device, size_t bytes), release(Device device, void *data);
Error upload(Device device, int stream, void *to, const void *from, size_t bytes);
Error download(Device device, int stream, void *to, const void *from, size_t bytes);

bool knows_extension(const char *name);
Error compile(Device device, const char *source, int count, const char *const *names, int *numbers);
VkPipeline pipeline_of(const Gpu *gpu, double number);  // needs `lock`

extern const Graphs graphs;
Error launch_generated(const Launch *launch);
