#include "runtime/program.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/device.h"
#include "runtime/job.h"

Error program_init(Program *program, Device device, int steps, int slots) {
  *program = (Program){.device = device, .slot_count = slots};
  program->steps = calloc((size_t)steps + 1, sizeof(Step *));
  program->slots = calloc((size_t)slots + 1, sizeof(Slot));
  return program->steps && program->slots ? NULL : OUT_OF_HOST_MEMORY;
}

static void forget_graph(Program *program) {
  if (program->graph) device_backend(program->device)->graphs->forget(program->graph);
  program->graph = NULL;
}

void program_free(Program *program) {
  forget_graph(program);
  for (int s = 0; s < program->count; s++) free(program->steps[s]);
  free(program->steps);
  free(program->slots);
  *program = (Program){0};
}

Error program_add(Program *program, Op *op, const Launch *launch, int follows, Step **out) {
  const Kernel *kernel = NULL;
  TRY(find_kernel(op, launch->device, launch->compute, &kernel));
  if (!kernel->run)
    return fail("%s has no kernel of its own on %s", op->name, device_name(launch->device));
  size_t operands = (size_t)launch->inputs + (size_t)launch->outputs;
  Step *step =
      calloc(1, sizeof *step + (operands + 1) * (sizeof(Array) + sizeof(Place) + sizeof(void *)) +
                    (size_t)launch->attrs * sizeof(double) + (size_t)follows * sizeof(int));
  if (!step) return OUT_OF_HOST_MEMORY;
  *step = (Step){kernel, *launch, follows, .arrays = (Array *)(step + 1)};
  step->places = (Place *)(step->arrays + operands);
  step->in = (const Array **)(step->places + operands + 1);
  step->attr = (double *)(step->in + operands);
  step->follow = (int *)(step->attr + launch->attrs);
  snprintf(step->label.name, sizeof step->label.name, "%s", launch->name);
  step->launch.name = op->name;
  step->launch.variant = op->variant;
  step->launch.in = step->in;
  step->launch.out = step->arrays + launch->inputs;
  step->launch.number = step->number;
  step->launch.attr = step->attr;
  program->calls_nccl |= op->flags & COLLECTIVE && launch->device != CPU;
  program->waits |= op->flags & NO_GRAPH;
  *out = program->steps[program->count++] = step;
  return NULL;
}

// With no slots, the operands only seem to be somewhere.
static void aim(Step *step, const Slot *slots) {
  int operands = step->launch.inputs + step->launch.outputs;
  for (int i = 0; i <= operands; i++) {
    Place place = step->places[i];
    char *data = place.slot < 0 ? NULL : (slots ? slots[place.slot].data : NOWHERE) + place.offset;
    *(i < operands ? &step->arrays[i].data : &step->launch.workspace) = data;
    if (i < step->launch.inputs) step->in[i] = data ? &step->arrays[i] : NULL;
  }
}

size_t step_workspace(Step *step) {
  aim(step, NULL);
  return step->kernel->workspace ? step->kernel->workspace(&step->launch) : 0;
}

static Error run_step(Step *step, Context *context) {
  step->launch.stream = context->heap.stream;
  Error error = run_kernel(context, step->kernel, &step->launch);
  if (context->profile) profile_label_last(context->profile, &step->label);
  return error ? fail("%s: %s", step->culprit ?: step->label.name, error) : NULL;
}

static Error run_steps(Program *program, Context *context) {
  for (int s = 0; s < program->count; s++) TRY(run_step(program->steps[s], context));
  return NULL;
}

Error program_launch(Program *program, Context *context, char *const *slots) {
  for (int i = 0; i < program->slot_count; i++) program->slots[i].data = slots[i];
  for (int s = 0; s < program->count; s++) aim(program->steps[s], program->slots);
  return run_steps(program, context);
}

// No host code runs between the beginning and the end, so no finalizer can.
static Error capture(Program *program, Context *context) {
  const Graphs *graphs = device_backend(program->device)->graphs;
  int stream = context->heap.stream;
  TRY(graphs->begin(program->device, stream));
  Error error = NULL;
  for (int s = 0; s < program->count && !error; s++) {
    Step *step = program->steps[s];
    error = graphs->step(program->device, stream, step->follows, step->follow);
    if (!error) error = run_step(step, context);
  }
  Error ending = graphs->end(program->device, stream, &program->graph);
  if (error) forget_graph(program);
  return error ? error : ending;
}

static Error fill_slots(Program *program, int stream, Tensor *const *tensors, bool *is_same) {
  for (int i = 0; i < program->slot_count; i++) {
    Slot *slot = &program->slots[i];
    if (!slot->is_used) continue;
    Storage *storage = tensors[i]->storage;
    if (storage->trace) return storage_lack(storage);
    storage->version += slot->is_written;
    if (storage->device != CPU) TRY(storage_use(storage, stream));
    *is_same = *is_same && slot->data == tensors[i]->array.data;
    slot->data = tensors[i]->array.data;
  }
  return NULL;
}

// NCCL needs every rank to launch alike: all without a graph, or all from the same capture.
static Error launch_alike(Program *program, bool *as_graph) {
  enum { NO_GRAPH = -1, NEW_GRAPH };
  static int64_t captures;
  int64_t least = 0, most = 0;
  TRY(job_range(!*as_graph       ? NO_GRAPH
                : program->graph ? program->capture
                                 : NEW_GRAPH,
                &least, &most));
  *as_graph = least != NO_GRAPH;
  if (*as_graph && (least == NEW_GRAPH || least != most)) {
    forget_graph(program);
    program->capture = ++captures;
  }
  return NULL;
}

// A graph is made once the same memory has come twice running.
Error program_run(Program *program, Context *context, Tensor *const *tensors) {
  bool is_same = program->has_run;
  program->has_run = false;
  TRY(fill_slots(program, context->heap.stream, tensors, &is_same));
  program->has_run = true;
  if (!is_same) {
    forget_graph(program);
    for (int s = 0; s < program->count; s++) aim(program->steps[s], program->slots);
  }
  bool as_graph = program->device != CPU && is_same && !context->profile && !program->waits;
  if (program->calls_nccl) TRY(launch_alike(program, &as_graph));
  if (as_graph) {
    if (!program->graph) TRY(capture(program, context));
    const Graphs *graphs = device_backend(program->device)->graphs;
    return graphs->run(program->device, context->heap.stream, program->graph);
  }
  return run_steps(program, context);
}
