// Buffers, which the core knows by their device addresses, and copies to and from them.
#include <search.h>

#include "vulkan/gpu.h"

// Buffers that overlap are equal, so an address finds its own.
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
  VkFlags uses = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                 VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  VkBufferCreateInfo info = {NEW(BUFFER), 0, 0, bytes, uses};
  *out = (Buffer){.bytes = bytes};
  VkResult result = vkCreateBuffer(gpu->device, &info, NULL, &out->handle);
  if (result) return result;
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(gpu->device, out->handle, &needs);
  uint32_t kinds = needs.memoryTypeBits, addressed = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
  for (uint32_t i = 0; i < gpu->memory.memoryTypeCount; i++) {
    if (wanted & ~gpu->memory.memoryTypes[i].propertyFlags) kinds &= ~(1U << i);
  }
  VkMemoryAllocateFlagsInfo flags = {INFO(MEMORY_ALLOCATE_FLAGS), 0, addressed};
  VkMemoryAllocateInfo all = {INFO(MEMORY_ALLOCATE), &flags, needs.size, ffs((int)kinds) - 1};
  result = kinds ? vkAllocateMemory(gpu->device, &all, NULL, &out->memory) : VK_ERROR_UNKNOWN;
  if (result) out->memory = NULL;
  result = result ?: vkBindBufferMemory(gpu->device, out->handle, out->memory, 0);
  VkBufferDeviceAddressInfo place = {INFO(BUFFER_DEVICE_ADDRESS), 0, out->handle};
  if (result) destroy(gpu, out);
  if (!result) out->address = vkGetBufferDeviceAddress(gpu->device, &place);
  return result;
}

Error open_memory(Gpu *gpu) {
  VkFlags shared = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  bool is_cached =
      !make_buffer(gpu, sizeof(Staging), shared | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, &gpu->shared);
  if (!is_cached) VK(make_buffer(gpu, sizeof(Staging), shared, &gpu->shared));
  VK(vkMapMemory(gpu->device, gpu->shared.memory, 0, VK_WHOLE_SIZE, 0, (void **)&gpu->staging));
  VK(make_buffer(gpu, RAISED_AT + 4, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, &gpu->local));
  gpu->staging->fault = NO_FAULT, gpu->allocations = 2;
  TRY(open_batch(gpu, 0));
  vkCmdFillBuffer(gpu->batch, gpu->local.handle, RAISED_AT, 4, 0);
  return NULL;
}

static Error past_limits(const Gpu *gpu, size_t bytes) {
  size_t wanted = ((bytes - 1) >> 20) + 1, most = gpu->info->largest_allocation >> 20;
  if (wanted > most) return fail("%zu MiB are wanted in one piece; its limit is %zu", wanted, most);
  if (gpu->allocations < gpu->limits.maxMemoryAllocationCount) return NULL;
  return fail("it allows only %zu allocations", gpu->allocations);
}

Error refusal(Device device, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  return past_limits(gpu, bytes + !bytes);
}

// Some drivers give more than the device has, and fail only when it is used.
void *allocate(Device device, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  TAKE(lock);
  if (!lock || past_limits(gpu, bytes) || gpu->allocated + bytes > gpu->info->memory) return NULL;
  Buffer *buffer = malloc(sizeof *buffer);
  bool is_made = buffer && !make_buffer(gpu, bytes, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, buffer);
  if (is_made && tsearch(buffer, &gpu->buffers, by_address)) {
    gpu->allocations++, gpu->allocated += bytes;
    return (void *)buffer->address;  // NOLINT(performance-no-int-to-ptr)
  }
  if (is_made) destroy(gpu, buffer);
  free(buffer);
  return NULL;
}

static Error locate(Gpu *gpu, const void *data, size_t bytes, Buffer **out) {
  Buffer **found = tfind(&(Buffer){(uintptr_t)data, 1}, &gpu->buffers, by_address);
  *out = found ? *found : NULL;
  bool is_inside = found && (uintptr_t)data + bytes <= (*out)->address + (*out)->bytes;
  return is_inside ? NULL : "the memory is not this device's";
}

void release(Device device, void *data) {
  Gpu *gpu = gpu_of(device);
  Buffer *buffer = NULL;
  TAKE(lock);
  if (!lock || locate(gpu, data, 1, &buffer) || drain(gpu)) return;
  tdelete(buffer, &gpu->buffers, by_address);
  gpu->allocations--, gpu->allocated -= buffer->bytes;
  destroy(gpu, buffer);
  free(buffer);
}

Error upload(Device device, int stream, void *to, const void *from, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  for (size_t done = 0, part; done < bytes; done += part) {
    HOLD(lock);
    Buffer *buffer = NULL;
    TRY(locate(gpu, to, bytes, &buffer) ?: open_batch(gpu, stream));
    part = smaller(STAGED_BYTES - gpu->staged, (int64_t)(bytes - done));
    size_t at = offsetof(Staging, uploads) + gpu->submitted % BATCHES * STAGED_BYTES + gpu->staged;
    memcpy((char *)gpu->staging + at, (const char *)from + done, part);
    barrier(gpu->batch, true);
    VkBufferCopy copy = {at, (uintptr_t)to + done - buffer->address, part};
    vkCmdCopyBuffer(gpu->batch, gpu->shared.handle, buffer->handle, 1, &copy);
    gpu->staged += (int)round_up((int64_t)part, 64);
    TRY(gpu->staged == STAGED_BYTES ? submit(gpu, NULL) : pace(gpu, false));
  }
  return NULL;
}

static Error start_download(Gpu *gpu, int stream, const char *from, size_t bytes) {
  HOLD(lock);
  Buffer *buffer = NULL;
  TRY(locate(gpu, from, bytes, &buffer) ?: begin_commands(gpu, gpu->batches[BATCHES]));
  VkBufferCopy copy = {(uintptr_t)from - buffer->address, offsetof(Staging, download), bytes};
  vkCmdCopyBuffer(gpu->batches[BATCHES], buffer->handle, gpu->shared.handle, 1, &copy);
  return submit_download(gpu, stream);
}

Error download(Device device, int stream, void *to, const void *from, size_t bytes) {
  Gpu *gpu = gpu_of(device);
  for (size_t done = 0; done < bytes; done += READ_BYTES) {
    HOLD(reading);
    size_t part = smaller(READ_BYTES, (int64_t)(bytes - done));
    TRY(start_download(gpu, stream, (const char *)from + done, part));
    TRY(wait_for(gpu, gpu->read, gpu->reads));
    memcpy((char *)to + done, gpu->staging->download, part);
  }
  return take_report(gpu);
}
