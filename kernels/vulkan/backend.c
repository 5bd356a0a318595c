// The Vulkan backend: finds devices, and what each can do. Its only kernels are generated ones.
#include <stdatomic.h>
#include <stdio.h>

#include "vulkan/gpu.h"

static VkInstance instance;
static Gpu gpus[MAX_DEVICES - FIRST_VULKAN];
static bool is_forked;

Gpu *gpu_of(Device device) { return &gpus[device - FIRST_VULKAN]; }

Error result_message(VkResult result) {
  if (result == VK_ERROR_DEVICE_LOST)
    return "Vulkan: the device is lost, with its tensors; start the program again";
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) return "Vulkan: " OUT_OF_HOST_MEMORY;
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return "Vulkan: out of device memory";
  return result ? fail("Vulkan: the driver gave error %d", result) : NULL;
}

Error checked(Gpu *gpu, VkResult result) {
  if (is_forked) return "this process was forked after Vulkan had started; fork first";
  if (result < 0) atomic_compare_exchange_strong(&gpu->failure, &(VkResult){VK_SUCCESS}, result);
  return gpu->failure ? result_message(gpu->failure) : NULL;
}

// All that a device says of itself. The features go back to it as those to enable.
typedef struct Survey {
  VkPhysicalDeviceProperties2 is;
  VkPhysicalDeviceVulkan11Properties is1;
  VkPhysicalDeviceVulkan12Properties is2;
  VkPhysicalDeviceVulkan13Properties is3;
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia;
  VkPhysicalDeviceShaderCorePropertiesAMD amd;
  VkPhysicalDeviceFeatures2 has;
  VkPhysicalDeviceVulkan11Features has1;
  VkPhysicalDeviceVulkan12Features has2;
  VkPhysicalDeviceVulkan13Features has3;
#ifdef VK_KHR_cooperative_matrix
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
#endif
#ifdef VK_KHR_shader_bfloat16
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16;
#endif
  const char *extensions[2];
  uint32_t extension_count;
} Survey;

static bool has_extension(const Gpu *gpu, const char *name) {
  uint32_t count = 0;
  vkEnumerateDeviceExtensionProperties(gpu->physical, NULL, &count, NULL);
  VkExtensionProperties *all = calloc(count + 1, sizeof *all);
  if (!all || vkEnumerateDeviceExtensionProperties(gpu->physical, NULL, &count, all)) count = 0;
  while (count > 0 && strcmp(all[count - 1].extensionName, name) != 0) count--;
  free(all);
  return count > 0;
}

#define CHAIN(head, part, type)                                                             \
  (s->part.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type, s->part.pNext = s->head.pNext, \
   s->head.pNext = &s->part)
#define EXTEND(name, part, type) \
  if (has_extension(gpu, name)) s->extensions[s->extension_count++] = name, CHAIN(has, part, type)

static void survey(const Gpu *gpu, Survey *s) {
  CHAIN(is, is1, VULKAN_1_1_PROPERTIES), CHAIN(has, has1, VULKAN_1_1_FEATURES);
  CHAIN(is, is2, VULKAN_1_2_PROPERTIES), CHAIN(has, has2, VULKAN_1_2_FEATURES);
  CHAIN(is, is3, VULKAN_1_3_PROPERTIES), CHAIN(has, has3, VULKAN_1_3_FEATURES);
  if (has_extension(gpu, "VK_NV_shader_sm_builtins"))
    CHAIN(is, nvidia, SHADER_SM_BUILTINS_PROPERTIES_NV);
  if (has_extension(gpu, "VK_AMD_shader_core_properties"))
    CHAIN(is, amd, SHADER_CORE_PROPERTIES_AMD);
#ifdef VK_KHR_cooperative_matrix
  EXTEND("VK_KHR_cooperative_matrix", matrices, COOPERATIVE_MATRIX_FEATURES_KHR);
#endif
#ifdef VK_KHR_shader_bfloat16
  EXTEND("VK_KHR_shader_bfloat16", bfloat16, SHADER_BFLOAT16_FEATURES_KHR);
#endif
  vkGetPhysicalDeviceProperties2(gpu->physical, &s->is);
  vkGetPhysicalDeviceFeatures2(gpu->physical, &s->has);
  // These would cost time.
  s->has.features.robustBufferAccess = s->has3.robustImageAccess = s->has1.protectedMemory = false;
  s->has2.bufferDeviceAddressCaptureReplay = s->has2.bufferDeviceAddressMultiDevice = false;
}

// The first thing that generated shaders need and the device lacks.
static const char *lack_of(const Gpu *gpu, const Survey *s) {
#define NEED(part, feature) \
  if (!s->part.feature) return #feature
#define NEED_OPS(kind)                                                          \
  if (!(s->is1.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_##kind##_BIT)) \
  return "subgroup operations of the kind " #kind
  NEED(has.features, shaderInt64);
  NEED(has.features, shaderInt16);
  NEED(has2, shaderInt8);
  NEED(has2, bufferDeviceAddress);
  NEED(has2, scalarBlockLayout);
  NEED(has2, storageBuffer8BitAccess);
  NEED(has1, storageBuffer16BitAccess);
  NEED_OPS(BASIC);
  NEED_OPS(ARITHMETIC);
  NEED_OPS(BALLOT);
  NEED_OPS(SHUFFLE);
  if (gpu->pinned_warp && !(s->is3.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT))
    return "a choice of subgroup size";
  if (gpu->info->shaders.most_threads < 256) return "workgroups of 256 invocations";
  return gpu->time_bits ? NULL : "a compute queue with timestamps";
}

// The largest shape of each dtype, for a subgroup that accumulates in float32.
static void find_matrices(const Gpu *gpu, const Survey *s, int shapes[2][3]) {
  (void)gpu, (void)s, (void)shapes;
#ifdef VK_KHR_cooperative_matrix
  if (!s->matrices.cooperativeMatrix || !knows_extension("GL_KHR_cooperative_matrix")) return;
  int types[2] = {s->has2.shaderFloat16 ? VK_COMPONENT_TYPE_FLOAT16_KHR : -1, -1};
#ifdef VK_KHR_shader_bfloat16
  if (s->bfloat16.shaderBFloat16CooperativeMatrix && knows_extension("GL_EXT_bfloat16"))
    types[1] = VK_COMPONENT_TYPE_BFLOAT16_KHR;
#endif
  VkCooperativeMatrixPropertiesKHR all[128];
  uint32_t count = sizeof all / sizeof *all;
  for (uint32_t i = 0; i < count; i++)
    all[i] = (VkCooperativeMatrixPropertiesKHR){TYPE(COOPERATIVE_MATRIX_PROPERTIES_KHR)};
  PFN_vkVoidFunction list =
      vkGetInstanceProcAddr(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  if (!list ||
      ((PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)list)(gpu->physical, &count, all) < 0)
    return;
  for (const VkCooperativeMatrixPropertiesKHR *p = all; p < all + count; p++) {
    int which = (int)p->AType == types[1], *best = shapes[which];
    int m = (int)p->MSize, n = (int)p->NSize, k = (int)p->KSize;
    bool fits = (int)p->AType == types[which] && p->BType == p->AType &&
                p->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && p->ResultType == p->CType &&
                p->scope == VK_SCOPE_SUBGROUP_KHR && !p->saturatingAccumulation;
    if (fits && m * n * k > best[0] * best[1] * best[2]) best[0] = m, best[1] = n, best[2] = k;
  }
#endif
}

static void describe(Gpu *gpu, const Survey *s, DeviceInfo *info) {
  const VkPhysicalDeviceLimits *limits = &s->is.properties.limits;
  int64_t warp = smaller(larger(32, s->is3.minSubgroupSize), s->is3.maxSubgroupSize);
  int64_t threads =
      smaller(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]);
  gpu->limits = *limits,
  gpu->pinned_warp = s->is3.minSubgroupSize < s->is3.maxSubgroupSize ? warp : 0;
  if (gpu->pinned_warp) threads = smaller(threads, warp * s->is3.maxComputeWorkgroupSubgroups);
  int64_t blocks =
      smaller(limits->maxComputeWorkGroupCount[0], limits->maxComputeWorkGroupCount[1]);
  info->shaders = (ShaderLimits){
      (int)warp,
      (int)threads,
      (int)smaller(blocks, INT32_MAX),
      (int)limits->maxComputeSharedMemorySize,
      (int)limits->maxPushConstantsSize,
      s->has.features.shaderFloat64,
      s->has2.shaderFloat16,
      s->has3.shaderIntegerDotProduct && knows_extension("GL_EXT_integer_dot_product"),
      {s->is2.shaderSignedZeroInfNanPreserveFloat32, s->is2.shaderSignedZeroInfNanPreserveFloat64},
      {s->is2.shaderDenormPreserveFloat32, s->is2.shaderDenormPreserveFloat64}};
  find_matrices(gpu, s, info->shaders.matrices);
  info->dialect = "glsl", info->has_fast_half = info->shaders.matrices[1][0];
  info->attention_step = (HeadLimits){1U << FLOAT64, 8, 256};
  info->is_software = s->is.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  info->attention = (HeadLimits){1U << FLOAT64, 16, 256}, info->head_alignment = 16;
  uint32_t units = s->amd.shaderEngineCount * s->amd.shaderArraysPerEngineCount *
                   s->amd.computeUnitsPerShaderArray;
  bool is_discrete = s->is.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  info->processors = (int)(s->nvidia.shaderSMCount ?: units ?: is_discrete ? 32 : 8);
  VkPhysicalDeviceMemoryProperties kinds;
  vkGetPhysicalDeviceMemoryProperties(gpu->physical, &kinds);
  const VkMemoryType *local = kinds.memoryTypes;
  while (!(local->propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)) local++;  // each has one
  size_t largest = info->memory = kinds.memoryHeaps[local->heapIndex].size;
  if (largest > s->is1.maxMemoryAllocationSize) largest = s->is1.maxMemoryAllocationSize;
  if (largest > s->is3.maxBufferSize) largest = s->is3.maxBufferSize;
  info->largest_allocation = largest >> 21 << 21;  // the allocator asks for multiples of 2 MiB
  info->least_allocation =
      smaller(info->memory / limits->maxMemoryAllocationCount, info->largest_allocation);
}

// Prefers a family that does not draw, so as not to hold up the desktop. Gives its queues, up to 2.
static uint32_t choose_family(Gpu *gpu) {
  VkQueueFamilyProperties all[16];
  uint32_t count = 16, queues = 0;
  vkGetPhysicalDeviceQueueFamilyProperties(gpu->physical, &count, all);
  for (uint32_t i = 0; i < count; i++) {
    if (!(all[i].queueFlags & VK_QUEUE_COMPUTE_BIT) || !all[i].timestampValidBits) continue;
    if (queues && !(all[gpu->family].queueFlags & ~all[i].queueFlags & VK_QUEUE_GRAPHICS_BIT))
      continue;
    gpu->family = i, gpu->time_bits = all[i].timestampValidBits,
    queues = smaller(all[i].queueCount, 2);
  }
  return queues;
}

// A driver's threads must be idle before the process takes its libraries apart.
static Error retire(Gpu *gpu) {
  HOLD(lock);
  return wait_for(gpu, gpu->done, gpu->submitted)
             ?: checked(gpu, vkDeviceWaitIdle(gpu->device) ?: VK_ERROR_DEVICE_LOST);
}

static void at_exit(int status, void *gpu) { (void)status, retire(gpu); }

static Error open_device(Device device, DeviceInfo *info) {
  Gpu *gpu = gpu_of(device);
  Survey s = {{TYPE(PHYSICAL_DEVICE_PROPERTIES_2)}, .has = {TYPE(PHYSICAL_DEVICE_FEATURES_2)}};
  VK(VK_SUCCESS);
  vkGetPhysicalDeviceProperties(gpu->physical, &s.is.properties);
  snprintf(info->name, sizeof info->name, "%s", s.is.properties.deviceName);
  if (s.is.properties.apiVersion < VK_API_VERSION_1_3)
    return fail("%s lacks Vulkan 1.3", info->name);
  uint32_t queues = choose_family(gpu);
  gpu->info = info;
  survey(gpu, &s);
  describe(gpu, &s, info);
  if (lack_of(gpu, &s)) return fail("%s lacks %s", info->name, lack_of(gpu, &s));
  VkDeviceQueueCreateInfo queue = {TYPE(DEVICE_QUEUE_CREATE_INFO), 0, 0, gpu->family, queues,
                                   (float[]){0.5F, 0.5F}};
  VkDeviceCreateInfo create = {TYPE(DEVICE_CREATE_INFO), &s.has,      0, 1, &queue, 0, NULL,
                               s.extension_count,        s.extensions};
  VK(vkCreateDevice(gpu->physical, &create, NULL, &gpu->device));
  VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, gpu->limits.maxPushConstantsSize};
  VkPipelineLayoutCreateInfo layout = {
      TYPE(PIPELINE_LAYOUT_CREATE_INFO), 0, 0, 0, NULL, 1, &pushed};
  VK(vkCreatePipelineLayout(gpu->device, &layout, NULL, &gpu->layout));
  on_exit(at_exit, gpu);
  return open_queue(gpu, queues) ?: open_memory(gpu);
}

static const Kernel *find(const char *name, DType compute) {
  static const Kernel generated = {"generated", launch_generated}, planned = {"planned"};
  (void)compute;
  return strcmp(name, generated.name) == 0 ? &generated : &planned;  // see Context.generate
}

static void note_fork(void) { is_forked = true; }

__attribute__((visibility("default"))) Error neap_backend(const Backend **out) {
  static Backend backend = {BACKEND_VERSION, 0,       find,     open_device, allocate,
                            release,         upload,  download, synchronize, &events,
                            &graphs,         compile, refusal};
  static const VkPhysicalDeviceType ORDER[] = {
      VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
      VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER,
      VK_PHYSICAL_DEVICE_TYPE_CPU};
  VkApplicationInfo user = {TYPE(APPLICATION_INFO), 0, NULL, 0, "neap", 0, VK_API_VERSION_1_3};
  VkInstanceCreateInfo create = {TYPE(INSTANCE_CREATE_INFO), 0, 0, &user};
  VkPhysicalDevice all[64];
  uint32_t count = 64;
  VkResult result = vkCreateInstance(&create, NULL, &instance)
                        ?: vkEnumeratePhysicalDevices(instance, &count, all);
  if (result < 0 || count == 0) {
    return fail(
        "no Vulkan driver has a device (result %d); install your GPU's, such as "
        "mesa-vulkan-drivers",
        result);
  }
  for (uint32_t i = 0; i < count * 5 && backend.devices < MAX_DEVICES - FIRST_VULKAN; i++) {
    VkPhysicalDeviceProperties is;
    vkGetPhysicalDeviceProperties(all[i % count], &is);
    if (is.deviceType != ORDER[i / count]) continue;
    backend.software_devices += is.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    gpus[backend.devices++] = (Gpu){all[i % count], .reading = PTHREAD_MUTEX_INITIALIZER,
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
  }
  pthread_atfork(NULL, NULL, note_fork);
  *out = &backend;
  return NULL;
}
