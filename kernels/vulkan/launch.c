// Launches of generated shaders, one at a time or recorded as a graph.
#include "core/element.h"
#include "ops/variants.h"
#include "vulkan/gpu.h"

typedef struct Dispatch {
  VkPipeline pipeline;
  uint32_t blocks[3], size;  // of its arguments
  size_t at;                 // where those lie among a recording's
  int level;                 // it waits only for dispatches of lower ones
} Dispatch;

static _Thread_local struct Recording {
  Gpu *gpu;
  Dispatch *dispatches;
  char *arguments;
  int *ends;  // for each step, the level at which those that follow it may start
  size_t count, size, steps;
  bool has_long_arguments;
} recording;

typedef struct Graph {
  Device device;
  VkCommandBuffer commands;
  void *arguments;
  uint64_t batch;  // of its last run
} Graph;

#define GROW(list, count)                                          \
  do {                                                             \
    void *grown = reallocarray(list, (count) + 1, sizeof *(list)); \
    if (!grown) return OUT_OF_HOST_MEMORY;                         \
    (list) = grown;                                                \
  } while (0)

// Lays the arguments out as the fields of a struct would be.
static Error pack(const Gpu *gpu, const Launch *launch, char *bytes, uint32_t *size) {
  for (int at = LAUNCH_PARAMETERS; at < launch->attrs; at += 2) {
    int kind = (int)launch->attr[at];
    double value = launch->attr[at + 1];
    uint64_t words[3] = {kind <= WRITTEN_TENSOR ? (uintptr_t)launch->in[(int)value]->data
                                                : (uint64_t)double_to_integer(value)};
    if (kind == FLOAT32_NUMBER) words[0] = float_bits((float)value);
    if (kind == FLOAT64_NUMBER) memcpy(words, &value, sizeof value);
    if (kind == ERROR_FLAG) {
      words[0] = gpu->local.address + offsetof(Local, raised);
      words[1] = gpu->shared.address + offsetof(Staging, report),
      words[2] = (uintptr_t)launch->name;
    }
    uint32_t word = kind == INT32_NUMBER || kind == FLOAT32_NUMBER ? 4 : 8;
    uint32_t start = round_up(*size, word), length = kind == ERROR_FLAG ? sizeof words : word;
    if ((*size = start + length) > MOST_PARAMETER_BYTES) return "the kernel has too many arguments";
    memcpy(bytes + start, words, length);
  }
  return NULL;
}

static bool is_long(const Gpu *gpu, const Dispatch *d) {
  return (int)d->size > gpu->info->shaders.pushed_bytes;
}

// `copy` is where the device has the arguments, if they are too long to push.
static void dispatch(const Gpu *gpu, VkCommandBuffer commands, const Dispatch *d,
                     const void *arguments, uint64_t copy) {
  uint32_t size = is_long(gpu, d) ? sizeof copy : d->size;
  vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, d->pipeline);
  if (size)
    vkCmdPushConstants(commands, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, size,
                       is_long(gpu, d) ? &copy : arguments);
  vkCmdDispatch(commands, d->blocks[0], d->blocks[1], d->blocks[2]);
}

static Error note(Dispatch d, const char *arguments) {
  struct Recording *r = &recording;
  GROW(r->dispatches, r->count);
  GROW(r->arguments, r->size + d.size + 16);
  d.at = r->size, d.level = r->ends[r->steps]++;
  memcpy(r->arguments + d.at, arguments, d.size);
  r->dispatches[r->count++] = d, r->size += round_up(d.size + 1, 16);
  r->has_long_arguments |= is_long(r->gpu, &d);
  return NULL;
}

Error launch_generated(const Launch *launch) {
  Gpu *gpu = gpu_of(launch->device);
  const double *blocks = launch->attr + LAUNCH_BLOCKS, number = launch->attr[LAUNCH_FUNCTION];
  char arguments[ARGUMENT_BYTES];
  Dispatch d = {0};
  for (int i = 0; i < 3; i++) {
    uint32_t most = gpu->limits.maxComputeWorkGroupCount[i];
    if (blocks[i] > most)
      return fail("needs %.0f blocks on axis %d, and the device allows %u", blocks[i], i + 1, most);
    if (!(d.blocks[i] = (uint32_t)blocks[i])) return NULL;
  }
  TRY(pack(gpu, launch, arguments, &d.size));
  HOLD(lock);
  if (!(number >= 0 && number < gpu->pipeline_count)) return "the device has no such shader";
  d.pipeline = gpu->pipelines[(int)number];
  if (recording.gpu == gpu) return note(d, arguments);
  TRY(open_batch(gpu, launch->stream));
  size_t at = offsetof(Local, arguments) + (size_t)(gpu->turn ^= is_long(gpu, &d)) * ARGUMENT_BYTES;
  if (is_long(gpu, &d)) vkCmdUpdateBuffer(gpu->batch, gpu->local.handle, at, d.size, arguments);
  barrier(gpu->batch, true);
  dispatch(gpu, gpu->batch, &d, arguments, gpu->local.address + at);
  return pace(gpu, false);
}

// Launches before the first step have `ends[0]`, and step n has `ends[n + 1]`.
static Error begin(Device device, int stream) {
  (void)stream;
  int *ends = calloc(1, sizeof *ends);
  if (ends) recording = (struct Recording){gpu_of(device), .ends = ends};
  return ends ? NULL : OUT_OF_HOST_MEMORY;
}

static Error step(Device device, int stream, int count, const int *follows) {
  (void)device, (void)stream;
  GROW(recording.ends, recording.steps + 1);
  int *ends = recording.ends, level = ends[0];
  for (int i = 0; i < count; i++) level = (int)larger(level, ends[follows[i] + 1]);
  ends[++recording.steps] = level;
  return NULL;
}

static int by_level(const void *first, const void *second) {
  const Dispatch *a = first, *b = second;
  return a->level - b->level ?: (a->at > b->at) - (a->at < b->at);
}

// One barrier parts each level from the next, and the dispatches of a level may overlap.
static Error build(Graph *graph, int stream, const struct Recording *r) {
  Gpu *gpu = r->gpu;
  if (r->has_long_arguments) {
    if (!(graph->arguments = allocate(graph->device, r->size)))
      return refusal(graph->device, r->size) ?: result_message(VK_ERROR_OUT_OF_DEVICE_MEMORY);
    TRY(upload(graph->device, stream, graph->arguments, r->arguments, r->size));
  }
  if (r->count) qsort(r->dispatches, r->count, sizeof(Dispatch), by_level);
  HOLD(lock);
  VkCommandBufferAllocateInfo info = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), 0, gpu->pool,
                                      .commandBufferCount = 1};
  VK(vkAllocateCommandBuffers(gpu->device, &info, &graph->commands));
  TRY(begin_commands(gpu, graph->commands, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT));
  for (size_t i = 0; i < r->count; i++) {
    const Dispatch *d = &r->dispatches[i];
    if (i == 0 || d->level != d[-1].level) barrier(graph->commands, i == 0);
    dispatch(gpu, graph->commands, d, r->arguments + d->at, (uintptr_t)graph->arguments + d->at);
  }
  return end_commands(gpu, graph->commands);
}

static Error free_commands(Gpu *gpu, const Graph *graph) {
  HOLD(lock);
  TRY(wait_for(gpu, gpu->done, graph->batch));
  vkFreeCommandBuffers(gpu->device, gpu->pool, 1, &graph->commands);
  return NULL;
}

static void forget(void *forgotten) {
  Graph *graph = forgotten;
  if (graph->commands) free_commands(gpu_of(graph->device), graph);
  if (graph->arguments) release(graph->device, graph->arguments);
  free(graph);
}

static Error end(Device device, int stream, void **out) {
  Graph *graph = calloc(1, sizeof *graph);
  if (graph) graph->device = device;
  Error error = graph ? build(graph, stream, &recording) : OUT_OF_HOST_MEMORY;
  free(recording.dispatches), free(recording.arguments), free(recording.ends);
  recording = (struct Recording){0};
  if (error && graph) forget(graph);
  *out = error ? NULL : graph;
  return error;
}

static Error run(Device device, int stream, void *graph) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  TRY(open_batch(gpu, stream));
  ((Graph *)graph)->batch = gpu->last[stream], gpu->follows_event = false;
  return submit(gpu, ((Graph *)graph)->commands);
}

const Graphs graphs = {begin, step, end, run, forget};
