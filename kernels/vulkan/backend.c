// The Vulkan backend: finds devices, and what each can do. Its only kernels are generated ones.
#include <stdatomic.h>

#include "vulkan/gpu.h"

static VkInstance instance;
static Gpu gpus[MAX_DEVICES - FIRST_VULKAN];
static bool is_forked;

Gpu *gpu_of(Device device) { return &gpus[device - FIRST_VULKAN]; }

Error result_message(VkResult result) {
  if (result == VK_ERROR_DEVICE_LOST) return "Vulkan: the device is lost, until the process ends";
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) return "Vulkan: " OUT_OF_HOST_MEMORY;
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return "Vulkan: out of device memory";
  return fail("Vulkan: the driver gave error %d", result);
}

Error checked(Gpu *gpu, VkResult result) {
  if (is_forked) return "this process was forked after Vulkan had started; fork first";
  if (result < 0) atomic_compare_exchange_strong(&gpu->failure, &(VkResult){VK_SUCCESS}, result);
  return gpu->failure ? result_message(gpu->failure) : NULL;
}

void let_go(pthread_mutex_t **lock) {
  if (*lock) pthread_mutex_unlock(*lock);
  *lock = NULL;
}

// In a child of fork, a lock may be held for ever.
pthread_mutex_t *take_lock(Gpu *gpu, pthread_mutex_t *lock) {
  if (is_forked) return NULL;
  pthread_mutex_lock(lock);
  if (gpu->failure) let_go(&lock);
  return lock;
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
  uint32_t extended;
} Survey;

static bool offers(const Gpu *gpu, const char *name) {
  static VkExtensionProperties all[1024];  // the core opens one device at a time
  uint32_t count = 1024;
  if (vkEnumerateDeviceExtensionProperties(gpu->physical, NULL, &count, all) < 0) return false;
  while (count > 0 && strcmp(all[count - 1].extensionName, name) != 0) count--;
  return count > 0;
}

#define CHAIN(head, part, type)                                                             \
  (s->part.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type, s->part.pNext = s->head.pNext, \
   s->head.pNext = &s->part)
#define EXTEND(name, part, type) \
  if (offers(gpu, name)) s->extensions[s->extended++] = (name), CHAIN(has, part, type)

static void survey(const Gpu *gpu, Survey *s) {
  CHAIN(is, is1, VULKAN_1_1_PROPERTIES), CHAIN(has, has1, VULKAN_1_1_FEATURES);
  CHAIN(is, is2, VULKAN_1_2_PROPERTIES), CHAIN(has, has2, VULKAN_1_2_FEATURES);
  CHAIN(is, is3, VULKAN_1_3_PROPERTIES), CHAIN(has, has3, VULKAN_1_3_FEATURES);
  if (offers(gpu, "VK_NV_shader_sm_builtins")) CHAIN(is, nvidia, SHADER_SM_BUILTINS_PROPERTIES_NV);
  if (offers(gpu, "VK_AMD_shader_core_properties")) CHAIN(is, amd, SHADER_CORE_PROPERTIES_AMD);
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

// The first thing that generated shaders need, past what Vulkan 1.3 promises, and the device lacks.
static const char *lack_of(const Gpu *gpu, const Survey *s) {
  VkFlags ops = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_BALLOT_BIT |
                VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  bool can_pin = s->is3.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
  if (!s->has.features.shaderInt64) return "shaderInt64";
  if (!s->has.features.shaderInt16) return "shaderInt16";
  if (!s->has2.shaderInt8) return "shaderInt8";
  if (!s->has2.bufferDeviceAddress) return "bufferDeviceAddress";
  if (!s->has2.scalarBlockLayout) return "scalarBlockLayout";
  if (!s->has2.storageBuffer8BitAccess) return "storageBuffer8BitAccess";
  if (!s->has1.storageBuffer16BitAccess) return "storageBuffer16BitAccess";
  if (ops & ~s->is1.subgroupSupportedOperations) return "subgroup arithmetic, ballots or shuffles";
  if (gpu->pinned_warp && !can_pin) return "a choice of subgroup size";
  if (gpu->info->shaders.most_threads < 256) return "workgroups of 256 invocations";
  return gpu->time_bits ? NULL : "a compute queue with timestamps";
}

// The largest shape of each dtype, for a subgroup that accumulates in float32.
static void find_matrices(const Gpu *gpu, const Survey *s, int shapes[2][3]) {
#ifdef VK_KHR_cooperative_matrix
  PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
      (void *)vkGetInstanceProcAddr(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  if (!list || !s->matrices.cooperativeMatrix || !knows_extension("GL_KHR_cooperative_matrix"))
    return;
  int types[2] = {s->has2.shaderFloat16 ? VK_COMPONENT_TYPE_FLOAT16_KHR : -1, -1};
#ifdef VK_KHR_shader_bfloat16
  bool has_both = s->bfloat16.shaderBFloat16CooperativeMatrix && knows_extension("GL_EXT_bfloat16");
  if (has_both) types[1] = VK_COMPONENT_TYPE_BFLOAT16_KHR;
#endif
  VkCooperativeMatrixPropertiesKHR all[128] = {0};
  uint32_t count = 128;
  for (int i = 0; i < 128; i++) all[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
  if (list(gpu->physical, &count, all) < 0) return;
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

static void describe_shaders(Gpu *gpu, const Survey *s, ShaderLimits *out) {
  const VkPhysicalDeviceLimits *most = &gpu->limits;
  int64_t warp = smaller(larger(32, s->is3.minSubgroupSize), s->is3.maxSubgroupSize);
  int64_t threads = smaller(most->maxComputeWorkGroupInvocations, *most->maxComputeWorkGroupSize);
  int64_t blocks = smaller(most->maxComputeWorkGroupCount[0], most->maxComputeWorkGroupCount[1]);
  gpu->pinned_warp = s->is3.minSubgroupSize < s->is3.maxSubgroupSize ? warp : 0;
  if (gpu->pinned_warp) threads = smaller(threads, warp * s->is3.maxComputeWorkgroupSubgroups);
  *out = (ShaderLimits){(int)warp, (int)threads, (int)smaller(blocks, INT32_MAX)};
  out->shared_bytes = (int)most->maxComputeSharedMemorySize;
  out->pushed_bytes = (int)most->maxPushConstantsSize;
  out->has_float64 = s->has.features.shaderFloat64, out->has_float16 = s->has2.shaderFloat16;
  out->has_dot = s->has3.shaderIntegerDotProduct && knows_extension("GL_EXT_integer_dot_product");
  out->preserves_nan[0] = s->is2.shaderSignedZeroInfNanPreserveFloat32;
  out->preserves_nan[1] = s->is2.shaderSignedZeroInfNanPreserveFloat64;
  out->keeps_denormals[0] = s->is2.shaderDenormPreserveFloat32;
  out->keeps_denormals[1] = s->is2.shaderDenormPreserveFloat64;
  find_matrices(gpu, s, out->matrices);
}

static void describe(Gpu *gpu, const Survey *s, DeviceInfo *info) {
  gpu->info = info, gpu->limits = s->is.properties.limits;
  describe_shaders(gpu, s, &info->shaders);
  info->dialect = "glsl", info->has_fast_half = info->shaders.matrices[1][0];
  info->attention_step = (HeadLimits){1U << FLOAT64, 8, 256};
  info->is_software = s->is.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  info->attention = (HeadLimits){1U << FLOAT64, 16, 256}, info->head_alignment = 16;
  uint32_t arrays = s->amd.shaderEngineCount * s->amd.shaderArraysPerEngineCount;
  uint32_t guess = s->is.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 32 : 8;
  info->processors = (int)(s->nvidia.shaderSMCount ?: arrays * s->amd.computeUnitsPerShaderArray ?: guess);
  vkGetPhysicalDeviceMemoryProperties(gpu->physical, &gpu->memory);
  const VkMemoryType *local = gpu->memory.memoryTypes;
  while (!(local->propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)) local++;  // each has one
  size_t largest = info->memory = gpu->memory.memoryHeaps[local->heapIndex].size;
  if (largest > s->is1.maxMemoryAllocationSize) largest = s->is1.maxMemoryAllocationSize;
  if (largest > s->is3.maxBufferSize) largest = s->is3.maxBufferSize;
  info->largest_allocation = largest >> 21 << 21;  // the allocator asks for multiples of 2 MiB
  size_t share = info->memory / gpu->limits.maxMemoryAllocationCount;
  info->least_allocation = share < largest / 2 ? share : largest / 2;
}

// Prefers a family that does not draw, so as not to hold up the desktop. Gives its queues, up to 2.
static uint32_t choose_family(Gpu *gpu) {
  VkQueueFamilyProperties all[16];
  uint32_t count = 16, queues = 0;
  vkGetPhysicalDeviceQueueFamilyProperties(gpu->physical, &count, all);
  for (uint32_t i = 0; i < count; i++) {
    bool is_better =
        !queues || all[gpu->family].queueFlags & ~all[i].queueFlags & VK_QUEUE_GRAPHICS_BIT;
    if (!is_better || !(all[i].queueFlags & VK_QUEUE_COMPUTE_BIT) || !all[i].timestampValidBits)
      continue;
    gpu->family = i, gpu->time_bits = all[i].timestampValidBits;
    queues = smaller(all[i].queueCount, 2);
  }
  return queues;
}

static Error open_device(Device device, DeviceInfo *info) {
  Gpu *gpu = gpu_of(device);
  Survey s = {{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2}};
  s.has.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
  VK(VK_SUCCESS);
  vkGetPhysicalDeviceProperties(gpu->physical, &s.is.properties);
  const char *name = memcpy(info->name, s.is.properties.deviceName, sizeof info->name);
  if (s.is.properties.apiVersion < VK_API_VERSION_1_3) return fail("%s lacks Vulkan 1.3", name);
  uint32_t queues = choose_family(gpu);
  survey(gpu, &s);
  describe(gpu, &s, info);
  if (lack_of(gpu, &s)) return fail("%s lacks %s", name, lack_of(gpu, &s));
  VkDeviceQueueCreateInfo queue = {NEW(DEVICE_QUEUE), 0,      0,
                                   gpu->family,       queues, (float[]){.5F, .5F}};
  VkDeviceCreateInfo all = {NEW(DEVICE), &s.has, 0, 1, &queue, 0, 0, s.extended, s.extensions};
  VK(vkCreateDevice(gpu->physical, &all, NULL, &gpu->device));
  VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, gpu->limits.maxPushConstantsSize};
  VkPipelineLayoutCreateInfo layout = {NEW(PIPELINE_LAYOUT), 0, 0, 0, NULL, 1, &pushed};
  VK(vkCreatePipelineLayout(gpu->device, &layout, NULL, &gpu->layout));
  return open_queue(gpu, queues) ?: open_memory(gpu);
}

static const Kernel *find(const char *name, DType compute) {
  static const Kernel generated = {"generated", launch_generated}, planned = {"planned"};
  return strcmp(name, generated.name) == 0 ? &generated : &planned;  // see Context.generate
}

static void note_fork(void) { is_forked = true; }

__attribute__((visibility("default"))) Error neap_backend(const Backend **out) {
  static Backend backend = {BACKEND_VERSION, 0,       find,     open_device, allocate,
                            release,         upload,  download, synchronize, &events,
                            &graphs,         compile, refusal};
  static const uint32_t ORDER[] = {2, 1, 3, 0, 4};  // discrete, integrated, virtual, other, CPU
  VkApplicationInfo user = {INFO(APPLICATION), 0, NULL, 0, "neap", 0, VK_API_VERSION_1_3};
  VkPhysicalDevice all[64];
  uint32_t count = 64;
  if (vkCreateInstance(&(VkInstanceCreateInfo){NEW(INSTANCE), 0, 0, &user}, NULL, &instance) ||
      vkEnumeratePhysicalDevices(instance, &count, all) < 0 || count == 0) {
    return "no Vulkan driver has a device; install your GPU's, such as mesa-vulkan-drivers";
  }
  for (uint32_t i = 0; i < count * 5 && backend.devices < MAX_DEVICES - FIRST_VULKAN; i++) {
    VkPhysicalDeviceProperties is;
    vkGetPhysicalDeviceProperties(all[i % count], &is);
    if (is.deviceType != ORDER[i / count]) continue;
    backend.software_devices += is.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    Gpu *gpu = &gpus[backend.devices++];
    *gpu = (Gpu){all[i % count], PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
  }
  pthread_atfork(NULL, NULL, note_fork);
  *out = &backend;
  return NULL;
}
