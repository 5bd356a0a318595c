// Batches of commands, waiting for them, events, and the error flag.
#include "core/clock.h"
#include "vulkan/gpu.h"

// A submission costs the host far more than a launch, so those within this many seconds share one.
static const double PACE = 100e-6;
static const double SPIN = 2e-3;  // seconds for which a wait polls, since waking is slow

Error open_queue(Gpu *gpu, uint32_t queues) {
  vkGetDeviceQueue(gpu->device, gpu->family, 0, &gpu->queue);
  vkGetDeviceQueue(gpu->device, gpu->family, queues - 1, &gpu->side_queue);
  VkSemaphoreTypeCreateInfo counts = {TYPE(SEMAPHORE_TYPE_CREATE_INFO), 0,
                                      VK_SEMAPHORE_TYPE_TIMELINE};
  VkSemaphoreCreateInfo counter = {TYPE(SEMAPHORE_CREATE_INFO), &counts};
  VK(vkCreateSemaphore(gpu->device, &counter, NULL, &gpu->done));
  VK(vkCreateSemaphore(gpu->device, &counter, NULL, &gpu->read));
  VkCommandPoolCreateInfo pool = {TYPE(COMMAND_POOL_CREATE_INFO), 0,
                                  VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, gpu->family};
  VK(vkCreateCommandPool(gpu->device, &pool, NULL, &gpu->pool));
  VkCommandBufferAllocateInfo batches = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), 0, gpu->pool,
                                         .commandBufferCount = BATCHES + 1};
  return checked(gpu, vkAllocateCommandBuffers(gpu->device, &batches, gpu->batches));
}

Error wait_for(Gpu *gpu, VkSemaphore counter, uint64_t count) {
  VkSemaphoreWaitInfo wait = {TYPE(SEMAPHORE_WAIT_INFO), 0, 0, 1, &counter, &count};
  double sleeps_from = gpu->info->is_software ? 0 : clock_seconds() + SPIN;
  for (VkResult result = VK_TIMEOUT; result == VK_TIMEOUT;) {
    result = vkWaitSemaphores(gpu->device, &wait, clock_seconds() < sleeps_from ? 0 : 1000000000);
    VK(result);
  }
  return NULL;
}

void barrier(VkCommandBuffer commands, bool with_copies) {
  VkFlags stages =
      VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | with_copies * VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkFlags writes = VK_ACCESS_SHADER_WRITE_BIT | with_copies * VK_ACCESS_TRANSFER_WRITE_BIT;
  VkFlags reads = VK_ACCESS_SHADER_READ_BIT | with_copies * VK_ACCESS_TRANSFER_READ_BIT;
  VkMemoryBarrier all = {TYPE(MEMORY_BARRIER), 0, writes, writes | reads};
  vkCmdPipelineBarrier(commands, stages, stages, 0, 1, &all, 0, NULL, 0, NULL);
}

Error begin_commands(Gpu *gpu, VkCommandBuffer commands, VkCommandBufferUsageFlags usage) {
  VkCommandBufferBeginInfo begin = {TYPE(COMMAND_BUFFER_BEGIN_INFO), 0, usage};
  return checked(gpu, vkBeginCommandBuffer(commands, &begin));
}

// The host may then read a download, or the report of a fault.
Error end_commands(Gpu *gpu, VkCommandBuffer commands) {
  VkMemoryBarrier all = {TYPE(MEMORY_BARRIER), 0, VK_ACCESS_MEMORY_WRITE_BIT,
                         VK_ACCESS_HOST_READ_BIT};
  vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0,
                       1, &all, 0, NULL, 0, NULL);
  return checked(gpu, vkEndCommandBuffer(commands));
}

// Submits the open batch, and any graph as a part of it.
Error submit(Gpu *gpu, VkCommandBuffer graph) {
  if (!gpu->batch) return NULL;
  TRY(end_commands(gpu, gpu->batch));
  VkCommandBuffer list[] = {gpu->batch, graph};
  VkTimelineSemaphoreSubmitInfo count = {
      TYPE(TIMELINE_SEMAPHORE_SUBMIT_INFO), 0, 0, NULL, 1, &gpu->last[gpu->stream]};
  VkSubmitInfo work = {TYPE(SUBMIT_INFO), &count, 0, NULL,      NULL,
                       graph ? 2 : 1,     list,   1, &gpu->done};
  VK(vkQueueSubmit(gpu->queue, 1, &work, NULL));
  gpu->submitted++, gpu->submitted_at = clock_seconds(), gpu->batch = NULL;
  return NULL;
}

// On the side queue, a download passes the later work of other streams.
Error submit_download(Gpu *gpu, int stream) {
  TRY(submit(gpu, NULL));
  uint64_t after = gpu->last[stream], number = ++gpu->reads;
  VkFlags stage = VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkTimelineSemaphoreSubmitInfo counts = {
      TYPE(TIMELINE_SEMAPHORE_SUBMIT_INFO), 0, 1, &after, 1, &number};
  VkSubmitInfo work = {TYPE(SUBMIT_INFO),      &counts, 1,         &gpu->done, &stage, 1,
                       &gpu->batches[BATCHES], 1,       &gpu->read};
  return checked(
      gpu, vkQueueSubmit(after < gpu->submitted ? gpu->side_queue : gpu->queue, 1, &work, NULL));
}

// A batch has the work of one stream, so that a wait for it is not a wait for another's.
Error open_batch(Gpu *gpu, int stream) {
  if (gpu->stream != stream) TRY(submit(gpu, NULL));
  if (gpu->batch) return NULL;
  uint64_t number = gpu->submitted + 1;
  if (number > BATCHES) TRY(wait_for(gpu, gpu->done, number - BATCHES));
  gpu->batch = gpu->batches[gpu->submitted % BATCHES];
  gpu->last[stream] = number, gpu->stream = stream, gpu->staged = 0;
  return begin_commands(gpu, gpu->batch, VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
}

// Follows each command. A launch between two events stays in their batch, to be timed alone.
Error pace(Gpu *gpu, bool is_event) {
  bool is_due = !gpu->follows_event && clock_seconds() > gpu->submitted_at + PACE;
  gpu->follows_event = is_event;
  return is_due ? submit(gpu, NULL) : NULL;
}

Error drain(Gpu *gpu) { return submit(gpu, NULL) ?: wait_for(gpu, gpu->done, gpu->submitted); }

Error take_report(Gpu *gpu) {
  if (gpu->staging->report.fault == NO_FAULT) return NULL;
  HOLD(lock);
  TRY(drain(gpu));
  struct Report report = gpu->staging->report;
  if (report.fault == NO_FAULT) return NULL;  // another thread has taken it
  gpu->staging->report.fault = NO_FAULT;
  TRY(open_batch(gpu, 0));
  barrier(gpu->batch, true);
  vkCmdFillBuffer(gpu->batch, gpu->local.handle, offsetof(Local, raised), sizeof(uint32_t), 0);
  return fail("an earlier %s on the GPU failed: %s", report.op,
              fault_message(report.fault, report.value, report.limit));
}

// Submits what is open, and gives the batch that ends a stream's work.
static Error flush(Gpu *gpu, int stream, uint64_t *last) {
  HOLD(lock);
  TRY(submit(gpu, NULL));
  *last = stream == EVERY_STREAM ? gpu->submitted : gpu->last[stream];
  return NULL;
}

Error synchronize(Device device, int stream) {
  Gpu *gpu = gpu_of(device);
  uint64_t last = 0;
  return flush(gpu, stream, &last) ?: wait_for(gpu, gpu->done, last) ?: take_report(gpu);
}

typedef struct Event {
  Gpu *gpu;
  VkQueryPool pool;
  uint32_t query;
  struct Event *next;
  uint64_t batch;
} Event;

static Error add_events(Gpu *gpu) {
  VkQueryPool pool;
  VkQueryPoolCreateInfo info = {TYPE(QUERY_POOL_CREATE_INFO), 0, 0, VK_QUERY_TYPE_TIMESTAMP, 256};
  VK(vkCreateQueryPool(gpu->device, &info, NULL, &pool));
  Event *all = gpu->spare_events = calloc(info.queryCount, sizeof *all);
  for (uint32_t i = 0; all && i < info.queryCount; i++) {
    all[i] = (Event){gpu, pool, i, i + 1 < info.queryCount ? &all[i + 1] : NULL};
  }
  return all ? NULL : OUT_OF_HOST_MEMORY;
}

static Error record(Device device, int stream, void **out) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  if (!gpu->spare_events) TRY(add_events(gpu));
  Event *event = *out = *out ?: gpu->spare_events;
  if (event == gpu->spare_events) gpu->spare_events = event->next;
  TRY(open_batch(gpu, stream));
  event->batch = gpu->last[stream];
  vkCmdResetQueryPool(gpu->batch, event->pool, event->query, 1);
  vkCmdWriteTimestamp(gpu->batch, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, event->pool, event->query);
  return pace(gpu, true);
}

static Error reach(const Event *event, bool wait, bool *is_reached) {
  Gpu *gpu = event->gpu;
  uint64_t count = 0;
  TRY(flush(gpu, EVERY_STREAM, &count));
  if (wait) TRY(wait_for(gpu, gpu->done, event->batch));
  VK(vkGetSemaphoreCounterValue(gpu->device, gpu->done, &count));
  *is_reached = count >= event->batch;
  return *is_reached ? take_report(gpu) : NULL;
}

static Error reached(Device device, void *event, bool wait, bool *is_reached) {
  (void)device;
  return reach(event, wait, is_reached);
}

// The queue keeps the order already. Devices share no semaphores, so the host waits for another's.
static Error await(Device device, int stream, void *awaited) {
  Gpu *gpu = gpu_of(device);
  const Event *event = awaited;
  if (event->gpu != gpu) return reach(event, true, &(bool){false});
  HOLD(lock);
  if (event->batch > gpu->last[stream]) gpu->last[stream] = event->batch;
  return NULL;
}

static Error elapsed(void *first, void *second, double *seconds) {
  const Event *both[] = {first, second};
  Gpu *gpu = both[0]->gpu;
  uint64_t ticks[2] = {0};
  HOLD(lock);
  for (int i = 0; i < 2; i++) {
    VK(vkGetQueryPoolResults(gpu->device, both[i]->pool, both[i]->query, 1, 8, &ticks[i], 8,
                             VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT));
  }
  uint32_t unused = 64 - gpu->time_bits;
  *seconds = 1e-9 * gpu->limits.timestampPeriod *
             (double)((int64_t)((ticks[1] - ticks[0]) << unused) >> unused);
  return NULL;
}

static Error spare(Gpu *gpu, Event *event) {
  HOLD(lock);
  event->next = gpu->spare_events, gpu->spare_events = event;
  return NULL;
}

static void forget(void *event) { spare(((Event *)event)->gpu, event); }

const Events events = {record, await, reached, elapsed, forget};
