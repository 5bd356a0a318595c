// Compiles GLSL to SPIR-V with shaderc, keeps that on disk, and makes pipelines of it.
#include <dlfcn.h>
#include <search.h>
#include <shaderc/shaderc.h>
#include <stdio.h>
#include <sys/stat.h>

#include "core/compiling.h"
#include "core/digest.h"
#include "vulkan/gpu.h"

// The name and the text of each header in make/vulkan.mk, as strings, and then an empty one.
#define EMBED(name, path) ".asciz \"" name "\"\n.incbin \"" path "\"\n.byte 0\n"
__asm__(".pushsection .rodata\nheaders:\n" HEADERS(EMBED) "headers_end: .byte 0\n.popsection");
extern __attribute__((visibility("hidden"))) const char headers[], headers_end[];

// Headers such as stdbool.h are empty, so that one file can serve C and GLSL. No name is an error.
static shaderc_include_result *include(void *context, const char *wanted, int type,
                                       const char *from, size_t depth) {
  static _Thread_local shaderc_include_result results[16];
  (void)context, (void)type, (void)from;
  shaderc_include_result *result = &results[depth % 16];
  *result =
      (shaderc_include_result){"system", strncmp(wanted, "std", 3) ? 0 : 6, "// not found", 12};
  for (const char *name = headers, *text; *name; name = text + strlen(text) + 1) {
    text = name + strlen(name) + 1;
    if (depth < 16 && strcmp(name, wanted) == 0)
      *result = (shaderc_include_result){name, strlen(name), text, strlen(text)};
  }
  return result;
}

static void end_include(void *context, shaderc_include_result *result) {
  (void)context, (void)result;
}

static shaderc_compiler_t compiler;
static shaderc_compile_options_t options;
static char maker[96];  // all but the source that SPIR-V depends on

// shaderc tells no version of its own, so its file stands for one.
static void start_compiler(void) {
  Dl_info library;
  struct stat file = {0};
  if (dladdr(shaderc_compile_into_spv, &library)) stat(library.dli_fname, &file);
  snprintf(maker, sizeof maker, "glsl %jd %jd %jx", (intmax_t)file.st_size, (intmax_t)file.st_mtime,
           (uintmax_t)digest_of(headers, headers_end - headers));
  compiler = shaderc_compiler_initialize(), options = shaderc_compile_options_initialize();
  if (!options) return;
  shaderc_compile_options_set_target_env(options, shaderc_target_env_vulkan,
                                         shaderc_env_version_vulkan_1_3);
  shaderc_compile_options_set_suppress_warnings(options);
  shaderc_compile_options_set_include_callbacks(options, include, end_include, NULL);
}

static Error translate(const char *source, char **code, size_t *size) {
  shaderc_compilation_result_t result = shaderc_compile_into_spv(
      compiler, source, strlen(source), shaderc_compute_shader, "source", "main", options);
  if (!result) return OUT_OF_HOST_MEMORY;
  Error error = NULL;
  if (shaderc_result_get_compilation_status(result)) {
    error = fail("the source does not compile:\n%s", shaderc_result_get_error_message(result));
  } else if ((*code = malloc(*size = shaderc_result_get_length(result)))) {
    uint32_t *words = memcpy(*code, shaderc_result_get_bytes(result), *size);
    // glslang keeps one OpExecutionMode of each kind, so a source gives the second 0x10000 more.
    for (size_t at = 5; at < *size / 4; at += words[at] >> 16)
      if ((words[at] & 0xffff) == 16) words[at + 2] &= 0xffff;
  }
  shaderc_result_release(result);
  return error ?: *code ? NULL : OUT_OF_HOST_MEMORY;
}

// The caller frees the code.
static Error cached_code(const char *source, char **code, size_t *size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_compiler);
  char *recipe = NULL;
  if (!compiler || !options || asprintf(&recipe, "%s\n%s", maker, source) < 0)
    return OUT_OF_HOST_MEMORY;
  Error error = NULL;
  if (!(*code = compiled_find(recipe, size)) && !(error = translate(source, code, size)))
    compiled_keep(recipe, *code, *size);
  free(recipe);
  return error;
}

// SPIR-V names the extensions of its source that the compiler knew.
bool knows_extension(const char *name) {
  char source[128], *code = NULL;
  size_t size = 0;
  snprintf(source, sizeof source, "#version 460\n#extension %s : enable\nvoid main() {}\n", name);
  bool is_known = !cached_code(source, &code, &size) && memmem(code, size, name, strlen(name));
  free(code);
  return is_known;
}

// A shader that the driver refuses is no failure of the device.
static Error make_pipeline(Gpu *gpu, const char *source, VkPipeline *pipeline) {
  VkShaderModuleCreateInfo code = {TYPE(SHADER_MODULE_CREATE_INFO)};
  TRY(cached_code(source, (char **)&code.pCode, &code.codeSize));
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo warp = {
      TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO), 0, gpu->pinned_warp};
  VkPipelineShaderStageCreateInfo stage = {
      TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), gpu->pinned_warp ? &warp : NULL,
      VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT, VK_SHADER_STAGE_COMPUTE_BIT,
      .pName = "main"};
  VkResult result = vkCreateShaderModule(gpu->device, &code, NULL, &stage.module);
  free((void *)code.pCode);
  if (result) return result_message(result);
  VkComputePipelineCreateInfo info = {TYPE(COMPUTE_PIPELINE_CREATE_INFO), 0, 0, stage, gpu->layout};
  result = vkCreateComputePipelines(gpu->device, NULL, 1, &info, NULL, pipeline);
  vkDestroyShaderModule(gpu->device, stage.module, NULL);
  return result ? fail("the driver cannot compile a shader: %s", result_message(result)) : NULL;
}

// Shaders stay until the process ends. Each is its source, which its number follows.
static int by_source(const void *a, const void *b) { return strcmp(a, b); }

// Gives the number of a source, or -1. With a pipeline, the source gets a new one.
static Error look_up(Gpu *gpu, const char *source, VkPipeline pipeline, int *number) {
  HOLD(lock);
  size_t length = strlen(source) + 1;
  char **known = tfind(source, &gpu->shaders, by_source);
  *number = -1;
  if (known) memcpy(number, *known + length, sizeof *number);
  if (known && pipeline)
    vkDestroyPipeline(gpu->device, pipeline, NULL);  // another thread was first
  if (known || !pipeline) return NULL;
  VkPipeline *all = reallocarray(gpu->pipelines, gpu->pipeline_count + 1, sizeof(VkPipeline));
  if (!all) return OUT_OF_HOST_MEMORY;
  gpu->pipelines = all, all[ *number = gpu->pipeline_count++] = pipeline;
  char *entry = malloc(length + sizeof *number);
  if (entry) memcpy(mempcpy(entry, source, length), number, sizeof *number);
  if (entry && !tsearch(entry, &gpu->shaders, by_source)) free(entry);
  return NULL;
}

Error compile(Device device, const char *source, int count, const char *const *names,
              int *numbers) {
  Gpu *gpu = gpu_of(device);
  VkPipeline pipeline = NULL;
  if (count != 1 || strcmp(*names, "main") != 0) return "a shader's one entry is main";
  TRY(look_up(gpu, source, NULL, numbers));
  if (*numbers >= 0) return NULL;
  return make_pipeline(gpu, source, &pipeline) ?: look_up(gpu, source, pipeline, numbers);
}
