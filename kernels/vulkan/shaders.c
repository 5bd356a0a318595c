// Compiles GLSL to SPIR-V with shaderc, keeps that on disk, and makes pipelines of it.
#include <dlfcn.h>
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

typedef shaderc_include_result Header;

// Those such as stdbool.h are empty, so that one file can serve C and GLSL. No name is an error.
static Header *include(void *context, const char *path, int type, const char *from, size_t depth) {
  static _Thread_local Header open[16];
  Header *header = &open[depth % 16];
  *header = (Header){"system", strncmp(path, "std", 3) ? 0 : 6, "// not found", 12};
  for (const char *name = headers, *text; *name && depth < 16; name = text + strlen(text) + 1) {
    text = name + strlen(name) + 1;
    if (strcmp(name, path) == 0) *header = (Header){name, strlen(name), text, strlen(text)};
  }
  return header;
}

static void end_include(void *context, Header *header) {}

static shaderc_compiler_t compiler;
static shaderc_compile_options_t options;
static char maker[96];  // all but the source that SPIR-V depends on

// shaderc tells no version of its own, so its file stands for one.
static void start_compiler(void) {
  Dl_info library;
  struct stat file = {0};
  if (dladdr(shaderc_compile_into_spv, &library)) stat(library.dli_fname, &file);
  uintmax_t texts = digest_of(headers, headers_end - headers), size = file.st_size;
  snprintf(maker, sizeof maker, "glsl %jx %jx %jx", texts, size, (uintmax_t)file.st_mtime);
  if (!(compiler = shaderc_compiler_initialize())) return;
  if (!(options = shaderc_compile_options_initialize())) return;
  shaderc_compile_options_set_target_env(options, shaderc_target_env_vulkan, VK_API_VERSION_1_3);
  shaderc_compile_options_set_suppress_warnings(options);
  shaderc_compile_options_set_include_callbacks(options, include, end_include, NULL);
}

static Error translate(const char *source, char **code, size_t *size) {
  shaderc_compilation_result_t result = shaderc_compile_into_spv(
      compiler, source, strlen(source), shaderc_compute_shader, "source", "main", options);
  Error error = OUT_OF_HOST_MEMORY;
  if (result && shaderc_result_get_compilation_status(result)) {
    error = fail("the source does not compile:\n%s", shaderc_result_get_error_message(result));
  } else if (result && (*code = malloc(*size = shaderc_result_get_length(result)))) {
    uint32_t *words = memcpy(*code, shaderc_result_get_bytes(result), *size);
    // glslang keeps one OpExecutionMode of each kind, so a source gives the second 0x10000 more.
    for (size_t at = 5; at < *size / 4; at += words[at] >> 16)
      if ((words[at] & 0xffff) == 16) words[at + 2] &= 0xffff;
  }
  shaderc_result_release(result);
  return *code ? NULL : error;
}

// The caller frees the code.
static Error cached_code(const char *source, char **code, size_t *size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_compiler);
  char *recipe = NULL;
  if (!options || asprintf(&recipe, "%s\n%s", maker, source) < 0) return OUT_OF_HOST_MEMORY;
  bool is_found = (*code = compiled_find(recipe, size));
  Error error = is_found ? NULL : translate(source, code, size);
  if (!is_found && !error) compiled_keep(recipe, *code, *size);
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
  VkShaderModuleCreateInfo code = {NEW(SHADER_MODULE)};
  TRY(cached_code(source, (char **)&code.pCode, &code.codeSize));
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo warp = {
      NEW(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE), 0, gpu->pinned_warp};
  VkPipelineShaderStageCreateInfo stage = {NEW(PIPELINE_SHADER_STAGE),
                                           gpu->pinned_warp ? &warp : 0};
  stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  stage.stage = VK_SHADER_STAGE_COMPUTE_BIT, stage.pName = "main";
  VkResult made = vkCreateShaderModule(gpu->device, &code, NULL, &stage.module);
  VkComputePipelineCreateInfo info = {NEW(COMPUTE_PIPELINE), 0, 0, stage, gpu->layout};
  VkResult result = made ?: vkCreateComputePipelines(gpu->device, NULL, 1, &info, NULL, pipeline);
  if (!made) vkDestroyShaderModule(gpu->device, stage.module, NULL);
  free((void *)code.pCode);
  return result ? fail("the driver cannot compile a shader: %s", result_message(result)) : NULL;
}

// Shaders stay until the process ends, so every Lua state finds those of the others.
typedef struct Shader {
  uint64_t digest;
  char *source;
  VkPipeline pipeline;
} Shader;

// Gives the number of a shader with this source, or -1. One that has a pipeline is added.
static Error look_up(Gpu *gpu, Shader shader, int *number) {
  HOLD(lock);
  for (*number = gpu->shader_count - 1; *number >= 0 && !shader.pipeline; --*number) {
    const Shader *old = &gpu->shaders[*number];
    if (old->digest == shader.digest && strcmp(old->source, shader.source) == 0) break;
  }
  if (!shader.pipeline) return NULL;
  Shader *all = reallocarray(gpu->shaders, gpu->shader_count + 1, sizeof *all);
  if (all) gpu->shaders = all;
  if (!all || !(shader.source = strdup(shader.source))) return OUT_OF_HOST_MEMORY;
  *number = gpu->shader_count++, all[*number] = shader;
  return NULL;
}

VkPipeline pipeline_of(const Gpu *gpu, double number) {
  return number >= 0 && number < gpu->shader_count ? gpu->shaders[(int)number].pipeline : NULL;
}

Error compile(Device device, const char *source, int count, const char *const *names, int *out) {
  Gpu *gpu = gpu_of(device);
  Shader shader = {digest_of(source, strlen(source)), (char *)source};
  if (count != 1 || strcmp(*names, "main") != 0) return "a shader's one entry is main";
  TRY(look_up(gpu, shader, out));
  if (*out >= 0) return NULL;
  return make_pipeline(gpu, source, &shader.pipeline) ?: look_up(gpu, shader, out);
}
