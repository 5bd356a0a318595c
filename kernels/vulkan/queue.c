// Batches of commands, waiting for them, events, and the error flag.
#include "core/clock.h"
#include "vulkan/gpu.h"

// A submission costs the host far more than a launch, so those within this many seconds share one.
static const double PACE = 100e-6;
static const double SPIN = 2e-3;  // seconds for which a wait polls, since waking is slow

// A driver's threads must be idle before `exit` takes its libraries apart. Those add destructors as
// they go, and only the exiting thread's own run before all of them.
int at_exit(void (*)(void *), void *, void *) __asm__("__cxa_atexit");
int at_thread_exit(void (*)(void *), void *, void *library) __asm__("__cxa_thread_atexit_impl");

static void settle(void *used) {
  Gpu *gpu = used;
  TAKE(lock);
  if (lock && gpu->submitted) wait_for(gpu, gpu->done, gpu->submitted);
}

Error open_queue(Gpu *gpu, uint32_t queues) {
  for (int i = 0; i < 2; i++)
    vkGetDeviceQueue(gpu->device, gpu->family, i % queues, gpu->queues + i);
  VkSemaphoreTypeCreateInfo counts = {NEW(SEMAPHORE_TYPE), 0, VK_SEMAPHORE_TYPE_TIMELINE};
  VkSemaphoreCreateInfo counter = {NEW(SEMAPHORE), &counts};
  VK(vkCreateSemaphore(gpu->device, &counter, NULL, &gpu->done));
  VK(vkCreateSemaphore(gpu->device, &counter, NULL, &gpu->read));
  at_exit(settle, gpu, NULL);
  VkFlags resets = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
  VkCommandPoolCreateInfo pool = {NEW(COMMAND_POOL), 0, resets, gpu->family};
  VK(vkCreateCommandPool(gpu->device, &pool, NULL, &gpu->pool));
  VkCommandBufferAllocateInfo all = {INFO(COMMAND_BUFFER_ALLOCATE), 0, gpu->pool, 0, BATCHES + 1};
  return checked(gpu, vkAllocateCommandBuffers(gpu->device, &all, gpu->batches));
}

Error wait_for(Gpu *gpu, VkSemaphore counter, uint64_t count) {
  VkSemaphoreWaitInfo wait = {INFO(SEMAPHORE_WAIT), 0, 0, 1, &counter, &count};
  double sleeps = gpu->info->is_software ? 0 : clock_seconds() + SPIN;
  for (VkResult result = VK_TIMEOUT; result == VK_TIMEOUT;) {
    VK(result = vkWaitSemaphores(gpu->device, &wait, clock_seconds() < sleeps ? 0 : 1000000000));
  }
  return NULL;
}

static void order(VkCommandBuffer list, VkFlags before, VkFlags after, VkFlags access) {
  VkMemoryBarrier all = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, 0, VK_ACCESS_MEMORY_WRITE_BIT, access};
  vkCmdPipelineBarrier(list, before, after, 0, 1, &all, 0, NULL, 0, NULL);
}

void barrier(VkCommandBuffer list, bool with_copies) {
  VkFlags all = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | with_copies * VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkFlags copies = with_copies ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0;
  order(list, all, all, VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT | copies);
}

Error begin_commands(Gpu *gpu, VkCommandBuffer list) {
  VkCommandBufferBeginInfo begin = {INFO(COMMAND_BUFFER_BEGIN), 0,
                                    VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  return checked(gpu, vkBeginCommandBuffer(list, &begin));
}

// The host may then read a download, or the report of a fault.
Error end_commands(Gpu *gpu, VkCommandBuffer list) {
  order(list, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_HOST_BIT,
        VK_ACCESS_HOST_READ_BIT);
  return checked(gpu, vkEndCommandBuffer(list));
}

// Submits the open batch, and any graph as a part of it.
Error submit(Gpu *gpu, VkCommandBuffer graph) {
  if (!gpu->batch) return NULL;
  VkCommandBuffer lists[] = {gpu->batch, graph};
  uint64_t number = ++gpu->submitted;
  VkTimelineSemaphoreSubmitInfo count = {INFO(TIMELINE_SEMAPHORE_SUBMIT), 0, 0, NULL, 1, &number};
  VkSubmitInfo work = {INFO(SUBMIT), &count, 0, NULL, NULL, graph ? 2 : 1, lists, 1, &gpu->done};
  TRY(end_commands(gpu, gpu->batch) ?: checked(gpu, vkQueueSubmit(gpu->queues[0], 1, &work, NULL)));
  gpu->submitted_at = clock_seconds(), gpu->batch = NULL;
  return NULL;
}

// On the second queue, a download passes the later work of other streams.
Error submit_download(Gpu *gpu, int stream) {
  VkCommandBuffer list = gpu->batches[BATCHES];
  TRY(end_commands(gpu, list) ?: submit(gpu, NULL));
  uint64_t after = gpu->last[stream], read = ++gpu->reads;
  VkFlags stage = VK_PIPELINE_STAGE_TRANSFER_BIT;
  VkTimelineSemaphoreSubmitInfo counts = {INFO(TIMELINE_SEMAPHORE_SUBMIT), 0, 1, &after, 1, &read};
  VkSubmitInfo work = {INFO(SUBMIT), &counts, 1, &gpu->done, &stage, 1, &list, 1, &gpu->read};
  return checked(gpu, vkQueueSubmit(gpu->queues[after < gpu->submitted], 1, &work, NULL));
}

// A batch has the work of one stream, so that a wait for it is not a wait for another's.
Error open_batch(Gpu *gpu, int stream) {
  static _Thread_local bool settles[MAX_DEVICES - FIRST_VULKAN];
  bool *is_settled = &settles[gpu - gpu_of(FIRST_VULKAN)];
  if (!*is_settled) *is_settled = !at_thread_exit(settle, gpu, settle);
  if (gpu->stream != stream) TRY(submit(gpu, NULL));
  if (gpu->batch) return NULL;
  if (gpu->submitted >= BATCHES) TRY(wait_for(gpu, gpu->done, gpu->submitted + 1 - BATCHES));
  gpu->last[stream] = gpu->submitted + 1, gpu->stream = stream, gpu->staged = 0;
  return begin_commands(gpu, gpu->batch = gpu->batches[gpu->submitted % BATCHES]);
}

// Follows each command. A launch between two events stays in their batch, to be timed alone.
Error pace(Gpu *gpu, bool is_event) {
  bool is_due = !gpu->follows_event && clock_seconds() > gpu->submitted_at + PACE;
  gpu->follows_event = is_event;
  return is_due ? submit(gpu, NULL) : NULL;
}

Error drain(Gpu *gpu) { return submit(gpu, NULL) ?: wait_for(gpu, gpu->done, gpu->submitted); }

Error take_report(Gpu *gpu) {
  Staging *report = gpu->staging;
  if (report->fault == NO_FAULT) return NULL;
  HOLD(lock);
  TRY(drain(gpu) ?: open_batch(gpu, 0));
  if (report->fault == NO_FAULT) return NULL;  // another thread has taken it
  Error cause = fault_message(report->fault, report->value, report->limit);
  report->fault = NO_FAULT;
  barrier(gpu->batch, true);
  vkCmdFillBuffer(gpu->batch, gpu->local.handle, RAISED_AT, sizeof(uint32_t), 0);
  return fail("an earlier %s on the GPU failed: %s", report->op, cause);
}

// Submits what is open, and gives the batch that ends a stream's work.
static Error flush(Gpu *gpu, int stream, uint64_t *last) {
  HOLD(lock);
  *last = stream == EVERY_STREAM ? gpu->submitted + !!gpu->batch : gpu->last[stream];
  return submit(gpu, NULL);
}

Error synchronize(Device device, int stream) {
  Gpu *gpu = gpu_of(device);
  uint64_t last = 0;
  return flush(gpu, stream, &last) ?: wait_for(gpu, gpu->done, last) ?: take_report(gpu);
}

// Events are reused, and never destroyed: a forgotten one may still be in the queue.
typedef struct Event {
  Gpu *gpu;
  VkQueryPool time;
  uint64_t batch;
  struct Event *next;
} Event;

static Error record(Device device, int stream, void **out) {
  Gpu *gpu = gpu_of(device);
  HOLD(lock);
  Event *event = *out = *out ?: gpu->spare_events ?: calloc(1, sizeof *event);
  if (!event) return OUT_OF_HOST_MEMORY;
  if (event == gpu->spare_events) gpu->spare_events = event->next;
  event->gpu = gpu;
  VkQueryPoolCreateInfo one = {NEW(QUERY_POOL), 0, 0, VK_QUERY_TYPE_TIMESTAMP, 1};
  if (!event->time) VK(vkCreateQueryPool(gpu->device, &one, NULL, &event->time));
  TRY(open_batch(gpu, stream));
  event->batch = gpu->last[stream];
  vkCmdResetQueryPool(gpu->batch, event->time, 0, 1);
  vkCmdWriteTimestamp(gpu->batch, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, event->time, 0);
  return pace(gpu, true);
}

static Error reached(Device device, void *event, bool wait, bool *is_reached) {
  Gpu *gpu = ((Event *)event)->gpu;
  uint64_t batch = ((Event *)event)->batch, count = 0;
  TRY(flush(gpu, EVERY_STREAM, &count) ?: wait ? wait_for(gpu, gpu->done, batch) : NULL);
  VK(vkGetSemaphoreCounterValue(gpu->device, gpu->done, &count));
  *is_reached = count >= batch;
  return *is_reached ? take_report(gpu) : NULL;
}

// The queue keeps the order already. Devices share no semaphores, so the host waits for another's.
static Error await(Device device, int stream, void *event) {
  Gpu *gpu = gpu_of(device);
  if (((Event *)event)->gpu != gpu) return reached(device, event, true, &(bool){false});
  HOLD(lock);
  if (((Event *)event)->batch > gpu->last[stream]) gpu->last[stream] = ((Event *)event)->batch;
  return NULL;
}

static Error elapsed(void *first, void *second, double *seconds) {
  Gpu *gpu = ((Event *)first)->gpu;
  HOLD(lock);
  uint64_t from = 0, to = 0, unused = 64 - gpu->time_bits;
  VkFlags flags = VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT;
  VK(vkGetQueryPoolResults(gpu->device, ((Event *)first)->time, 0, 1, 8, &from, 8, flags));
  VK(vkGetQueryPoolResults(gpu->device, ((Event *)second)->time, 0, 1, 8, &to, 8, flags));
  int64_t ticks = (int64_t)((to - from) << unused) >> unused;
  *seconds = 1e-9 * gpu->limits.timestampPeriod * (double)ticks;
  return NULL;
}

static void forget(void *event) {
  Gpu *gpu = ((Event *)event)->gpu;
  TAKE(lock);
  if (lock) ((Event *)event)->next = gpu->spare_events, gpu->spare_events = event;
}

const Events events = {record, await, reached, elapsed, forget};
