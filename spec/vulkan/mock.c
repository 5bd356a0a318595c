// Preloaded, it makes the Vulkan device seem another. MOCK names the ways, and may change
// meanwhile.
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is(const char *way) { return getenv("MOCK") && strstr(getenv("MOCK"), way); }

// Of the search for a GPU's device files.
int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found) {
  if (strncmp(pattern, "/dev/", 5) == 0) return is("nodes") ? 0 : GLOB_NOMATCH;
  return REAL(glob)(pattern, flags, on_error, found);
}

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *work, VkFence fence) {
  if (is("full")) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  return is("lost_submit") ? VK_ERROR_DEVICE_LOST : REAL(vkQueueSubmit)(queue, count, work, fence);
}

// The work still ends, so that the real driver is idle at exit.
VkResult vkWaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *wait, uint64_t timeout) {
  VkResult result = REAL(vkWaitSemaphores)(device, wait, is("lost_wait") ? UINT64_MAX : timeout);
  return is("lost_wait") ? VK_ERROR_DEVICE_LOST : result;
}

static void alter(VkPhysicalDeviceProperties *device) {
  if (is("discrete")) device->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (is("software")) device->deviceType = VK_PHYSICAL_DEVICE_TYPE_CPU;
  if (is("old")) device->apiVersion = VK_API_VERSION_1_2;
  if (is("small")) device->limits.maxMemoryAllocationCount = 6;
}

void vkGetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
  REAL(vkGetPhysicalDeviceProperties)(device, out);
  alter(out);
}

void vkGetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
  REAL(vkGetPhysicalDeviceProperties2)(device, out);
  alter(&out->properties);
  for (VkBaseOutStructure *part = out->pNext; part && is("small"); part = part->pNext) {
    if (part->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES) continue;
    ((VkPhysicalDeviceVulkan11Properties *)part)->maxMemoryAllocationSize = 8 << 20;
  }
}

void vkGetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *out) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, out);
  if (is("narrow")) out->features.shaderInt64 = VK_FALSE;
}
