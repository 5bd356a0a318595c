// Launches of generated shaders, one at a time or recorded as a graph.
#include "core/element.h"
#include "ops/variants.h"
#include "vulkan/gpu.h"

typedef struct Dispatch {
  VkPipeline pipeline;                // NULL for a step that launches nothing
  uint32_t blocks[3], size, is_long;  // of its arguments, which are too long to push
  int at, level;  // where those lie among a graph's; it waits only for dispatches of lower levels
} Dispatch;

typedef struct Graph {
  Device device;
  Dispatch *steps;
  char *arguments, *copy;  // on the host, and on the device if any are long
  int count, size, has_long;
  VkCommandBuffer list;
  uint64_t batch;  // of its last run
} Graph;

static _Thread_local Graph *recording;

// Lays the arguments out as the fields of a struct would be.
static Error pack(const Gpu *gpu, const Launch *launch, char *bytes, uint32_t *size) {
  for (int at = LAUNCH_PARAMETERS; at < launch->attrs; at += 2) {
    int kind = (int)launch->attr[at];
    double value = launch->attr[at + 1];
    uint64_t words[] = {gpu->local.address + RAISED_AT, gpu->shared.address, (size_t)launch->name};
    if (kind <= WRITTEN_TENSOR) *words = (uintptr_t)launch->in[(int)value]->data;
    if (kind == INT32_NUMBER || kind == INT64_NUMBER) *words = double_to_integer(value);
    if (kind == FLOAT32_NUMBER) *words = float_bits((float)value);
    if (kind == FLOAT64_NUMBER) memcpy(words, &value, sizeof value);
    uint32_t word = kind == INT32_NUMBER || kind == FLOAT32_NUMBER ? 4 : 8;
    uint32_t start = round_up(*size, word), length = kind == ERROR_FLAG ? sizeof words : word;
    if ((*size = start + length) > MOST_PARAMETER_BYTES) return "the kernel has too many arguments";
    memcpy(bytes + start, words, length);
  }
  return NULL;
}

// `copy` is where the device has long arguments.
static void dispatch(Gpu *gpu, VkCommandBuffer list, Dispatch d, const void *bytes, uint64_t copy) {
  if (d.is_long) bytes = &copy, d.size = sizeof copy;
  vkCmdBindPipeline(list, VK_PIPELINE_BIND_POINT_COMPUTE, d.pipeline);
  if (d.size) vkCmdPushConstants(list, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, d.size, bytes);
  vkCmdDispatch(list, d.blocks[0], d.blocks[1], d.blocks[2]);
}

static Error note(Graph *graph, Dispatch d, const char *arguments) {
  Dispatch *step = graph->count ? &graph->steps[graph->count - 1] : NULL;
  if (!step || step->pipeline) return "each step of a graph is one launch";
  d.at = graph->size, d.level = step->level;
  char *all = realloc(graph->arguments, graph->size += (int)round_up(d.size + 1, 16));
  if (!all) return OUT_OF_HOST_MEMORY;
  memcpy(all + d.at, arguments, d.size);
  *step = d, graph->arguments = all, graph->has_long |= (int)d.is_long;
  return NULL;
}

Error launch_generated(const Launch *launch) {
  Gpu *gpu = gpu_of(launch->device);
  char arguments[ARGUMENT_BYTES];
  Dispatch d = {0};
  for (int i = 0; i < 3; i++) {
    double blocks = launch->attr[LAUNCH_BLOCKS + i], most = gpu->limits.maxComputeWorkGroupCount[i];
    if (blocks > most) return fail("needs %.0f blocks, and the device allows %.0f", blocks, most);
    if (!(d.blocks[i] = (uint32_t)blocks)) return NULL;
  }
  TRY(pack(gpu, launch, arguments, &d.size));
  d.is_long = d.size > gpu->limits.maxPushConstantsSize;
  HOLD(lock);
  if (!(d.pipeline = pipeline_of(gpu, launch->attr[LAUNCH_FUNCTION]))) return "there is no shader";
  if (recording && recording->device == launch->device) return note(recording, d, arguments);
  TRY(open_batch(gpu, launch->stream));
  int at = (gpu->turn ^= (int)d.is_long) * ARGUMENT_BYTES;
  if (d.is_long) vkCmdUpdateBuffer(gpu->batch, gpu->local.handle, at, d.size, arguments);
  barrier(gpu->batch, true);
  dispatch(gpu, gpu->batch, d, arguments, gpu->local.address + at);
  return pace(gpu, false);
}

static Error begin(Device device, int stream) {
  if ((recording = malloc(sizeof *recording))) *recording = (Graph){device};
  return recording ? NULL : OUT_OF_HOST_MEMORY;
}

static Error step(Device device, int stream, int count, const int *follows) {
  Dispatch *steps = reallocarray(recording->steps, recording->count + 1, sizeof *steps), d = {0};
  if (!steps) return OUT_OF_HOST_MEMORY;
  for (int i = 0; i < count; i++) d.level = (int)larger(d.level, steps[follows[i]].level + 1);
  steps[recording->count++] = d, recording->steps = steps;
  return NULL;
}

static int by_level(const void *first, const void *second) {
  const Dispatch *a = first, *b = second;
  return a->level - b->level ?: a->at - b->at;
}

// One barrier parts each level from the next, and the dispatches of a level may overlap.
static Error build(Gpu *gpu, Graph *g, int stream) {
  if (g->has_long && !(g->copy = allocate(g->device, g->size))) {
    return refusal(g->device, g->size) ?: result_message(VK_ERROR_OUT_OF_DEVICE_MEMORY);
  }
  if (g->copy) TRY(upload(g->device, stream, g->copy, g->arguments, g->size));
  if (g->count) qsort(g->steps, g->count, sizeof(Dispatch), by_level);
  HOLD(lock);
  VkCommandBufferAllocateInfo one = {INFO(COMMAND_BUFFER_ALLOCATE), 0, gpu->pool, 0, 1};
  VkFlags usage = VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT;
  VK(vkAllocateCommandBuffers(gpu->device, &one, &g->list));
  VK(vkBeginCommandBuffer(g->list,
                          &(VkCommandBufferBeginInfo){INFO(COMMAND_BUFFER_BEGIN), 0, usage}));
  for (int i = 0; i < g->count; i++) {
    Dispatch d = g->steps[i];
    if (i == 0 || d.level != g->steps[i - 1].level) barrier(g->list, i == 0);
    if (d.pipeline) dispatch(gpu, g->list, d, g->arguments + d.at, (uintptr_t)g->copy + d.at);
  }
  return end_commands(gpu, g->list);
}

static void forget(void *graph) {
  Graph *g = graph;
  Gpu *gpu = gpu_of(g->device);
  if (g->copy) release(g->device, g->copy);
  TAKE(lock);
  if (lock && !wait_for(gpu, gpu->done, g->batch))
    vkFreeCommandBuffers(gpu->device, gpu->pool, 1, &g->list);
  free(g->steps), free(g->arguments), free(g);
}

static Error end(Device device, int stream, void **out) {
  Error error = build(gpu_of(device), recording, stream);
  if (error) forget(recording);
  *out = error ? NULL : recording, recording = NULL;
  return error;
}

static Error run(Device device, int stream, void *graph) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  TRY(open_batch(gpu, stream));
  ((Graph *)graph)->batch = gpu->last[stream], gpu->follows_event = false;
  return submit(gpu, ((Graph *)graph)->list);
}

const Graphs graphs = {begin, step, end, run, forget};
