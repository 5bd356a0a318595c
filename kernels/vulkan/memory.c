// Buffers, which the core knows by their device addresses, and copies to and from them.
#include <search.h>

#include "vulkan/gpu.h"

// Buffers that overlap are equal, so any range of addresses finds its own.
static int by_address(const void *first, const void *second) {
  const Buffer *a = first, *b = second;
  return (a->address >= b->address + b->bytes) - (b->address >= a->address + a->bytes);
}

static void destroy(Gpu *gpu, const Buffer *buffer) {
  vkDestroyBuffer(gpu->device, buffer->handle, NULL);
  vkFreeMemory(gpu->device, buffer->memory, NULL);
}

// Takes the first kind of memory with these properties. Running out is no failure of the device.
static VkResult make_buffer(Gpu *gpu, size_t bytes, VkMemoryPropertyFlags wanted, Buffer *out) {
  VkBufferCreateInfo info = {TYPE(BUFFER_CREATE_INFO), 0, 0, bytes,
                             VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                 VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                 VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  *out = (Buffer){.bytes = bytes};
  VkResult result = vkCreateBuffer(gpu->device, &info, NULL, &out->handle);
  if (result) return result;
  VkMemoryRequirements needs;
  VkPhysicalDeviceMemoryProperties kinds;
  vkGetBufferMemoryRequirements(gpu->device, out->handle, &needs);
  vkGetPhysicalDeviceMemoryProperties(gpu->physical, &kinds);
  uint32_t kind = 0, count = kinds.memoryTypeCount;
  while (kind < count &&
         (!(needs.memoryTypeBits >> kind & 1) || wanted & ~kinds.memoryTypes[kind].propertyFlags))
    kind++;
  VkMemoryAllocateFlagsInfo flags = {TYPE(MEMORY_ALLOCATE_FLAGS_INFO), 0,
                                     VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo memory = {TYPE(MEMORY_ALLOCATE_INFO), &flags, needs.size, kind};
  result = kind < count ? vkAllocateMemory(gpu->device, &memory, NULL, &out->memory)
                        : VK_ERROR_OUT_OF_DEVICE_MEMORY;
  if (result) out->memory = NULL;
  result = result ?: vkBindBufferMemory(gpu->device, out->handle, out->memory, 0);
  VkBufferDeviceAddressInfo place = {TYPE(BUFFER_DEVICE_ADDRESS_INFO), 0, out->handle};
  if (result) destroy(gpu, out);
  if (!result) out->address = vkGetBufferDeviceAddress(gpu->device, &place);
  return result;
}

Error open_memory(Gpu *gpu) {
  VkFlags shared = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  if (make_buffer(gpu, sizeof(Staging), shared | VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
                  &gpu->shared)) {
    VK(make_buffer(gpu, sizeof(Staging), shared, &gpu->shared));
  }
  VK(vkMapMemory(gpu->device, gpu->shared.memory, 0, VK_WHOLE_SIZE, 0, (void **)&gpu->staging));
  VK(make_buffer(gpu, sizeof(Local), VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, &gpu->local));
  gpu->staging->report.fault = NO_FAULT, gpu->allocations = 2;
  TRY(open_batch(gpu, 0));
  vkCmdFillBuffer(gpu->batch, gpu->local.handle, 0, VK_WHOLE_SIZE, 0);
  return NULL;
}

static Error past_limits(const Gpu *gpu, size_t bytes) {
  if (bytes > gpu->info->largest_allocation) {
    return fail("%.1f MiB are wanted in one piece, and the device's largest is %zu MiB",
                (double)bytes / (1 << 20), gpu->info->largest_allocation >> 20);
  }
  if (gpu->allocations < gpu->limits.maxMemoryAllocationCount) return NULL;
  return fail("the device allows only %zu allocations", gpu->allocations);
}

Error refusal(Device device, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  return past_limits(gpu, bytes);
}

// Some drivers give more than the device has, and fail only when it is used.
static Error add_buffer(Gpu *gpu, size_t bytes, Buffer *buffer) {
  HOLD(lock);
  TRY(past_limits(gpu, bytes));
  VkResult result = gpu->allocated + bytes > gpu->info->memory
                        ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                        : make_buffer(gpu, bytes, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, buffer);
  if (result) return result == VK_ERROR_DEVICE_LOST ? checked(gpu, result) : result_message(result);
  if (!tsearch(buffer, &gpu->buffers, by_address)) return destroy(gpu, buffer), OUT_OF_HOST_MEMORY;
  gpu->allocations++, gpu->allocated += bytes;
  return NULL;
}

void *allocate(Device device, size_t bytes) {
  Buffer *buffer = calloc(1, sizeof *buffer);
  if (!buffer || add_buffer(gpu_of(device), bytes, buffer)) return free(buffer), NULL;
  return (void *)buffer->address;
}

static Error locate(Gpu *gpu, const void *data, size_t bytes, Buffer **out) {
  Buffer range = {(uintptr_t)data, bytes}, **found = tfind(&range, &gpu->buffers, by_address);
  *out = found ? *found : NULL;
  bool is_inside = found && range.address >= (*out)->address &&
                   range.address + bytes <= (*out)->address + (*out)->bytes;
  return is_inside ? NULL : "the memory is not this device's";
}

static Error remove_buffer(Gpu *gpu, const void *data) {
  HOLD(lock);
  Buffer *buffer = NULL;
  TRY(locate(gpu, data, 1, &buffer) ?: drain(gpu));
  tdelete(buffer, &gpu->buffers, by_address);
  gpu->allocations--, gpu->allocated -= buffer->bytes;
  destroy(gpu, buffer);
  free(buffer);
  return NULL;
}

void release(Device device, void *data) { remove_buffer(gpu_of(device), data); }

Error upload(Device device, int stream, void *to, const void *from, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  for (size_t done = 0, part; done < bytes; done += part) {
    HOLD(lock);
    Buffer *buffer = NULL;
    TRY(locate(gpu, to, bytes, &buffer) ?: open_batch(gpu, stream));
    part = smaller(STAGED_BYTES - gpu->staged, bytes - done);
    char *staged = gpu->staging->uploads[gpu->submitted % BATCHES] + gpu->staged;
    VkBufferCopy copy = {staged - (char *)gpu->staging, (uintptr_t)to + done - buffer->address,
                         part};
    memcpy(staged, (const char *)from + done, part);
    barrier(gpu->batch, true);
    vkCmdCopyBuffer(gpu->batch, gpu->shared.handle, buffer->handle, 1, &copy);
    gpu->staged += round_up(part, 64);
    TRY(gpu->staged == STAGED_BYTES ? submit(gpu, NULL) : pace(gpu, false));
  }
  return NULL;
}

static Error start_download(Gpu *gpu, int stream, const char *from, size_t bytes) {
  HOLD(lock);
  Buffer *buffer = NULL;
  VkCommandBuffer commands = gpu->batches[BATCHES];
  TRY(locate(gpu, from, bytes, &buffer));
  TRY(begin_commands(gpu, commands, VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT));
  VkBufferCopy copy = {(uintptr_t)from - buffer->address, offsetof(Staging, download), bytes};
  vkCmdCopyBuffer(commands, buffer->handle, gpu->shared.handle, 1, &copy);
  return end_commands(gpu, commands) ?: submit_download(gpu, stream);
}

Error download(Device device, int stream, void *to, const void *from, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  for (size_t done = 0; done < bytes; done += READ_BYTES) {
    HOLD(reading);
    size_t part = smaller(READ_BYTES, bytes - done);
    TRY(start_download(gpu, stream, (const char *)from + done, part));
    TRY(wait_for(gpu, gpu->read, gpu->reads));
    memcpy((char *)to + done, gpu->staging->download, part);
  }
  return bytes ? take_report(gpu) : synchronize(device, stream);
}
