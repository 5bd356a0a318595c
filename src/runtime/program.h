// A program is a list of launches that can be run again and again. Its operands lie at fixed places
// in slots, and each run is told which tensor fills each slot. The passes that make the list are in
// lua/neap/compile.
#pragma once

#include "ops/op.h"
#include "ops/profile.h"

typedef struct Place {
  int slot;  // from 0; -1 for an absent operand
  int64_t offset;
} Place;

typedef struct Step {
  const Kernel *kernel;
  Launch launch;  // its pointers lead to the fields below
  int follows;
  double number[MAX_NUMBERS];
  Array *arrays;  // the inputs, then the outputs
  Place *places;  // the same, then the workspace
  const Array **in;
  double *attr;
  int *follow;  // the earlier steps that it must wait for
  Label label;
  const char *culprit;  // the op that its errors name, if not the label
} Step;

typedef struct Slot {
  bool is_used, is_written;
  char *data;  // in the last run
} Slot;

typedef struct Program {
  Step **steps;
  int count, slot_count;
  Slot *slots;
  Device device;  // if not the CPU, all steps are on this GPU, and run as a graph when they can
  bool has_run;
  bool calls_nccl;
  bool waits;       // a step has NO_GRAPH
  void *graph;      // for the slots of the last run
  int64_t capture;  // numbers a graph that calls NCCL, the same on every rank
} Program;

Error program_init(Program *program, Device device, int steps, int slots);
void program_free(Program *program);

// Appends a step, whose arrays, places, attributes and links the caller then fills.
Error program_add(Program *program, Op *op, const Launch *launch, int follows, Step **out);

// The scratch bytes that a step needs, given that slots are aligned.
size_t step_workspace(Step *step);

// Runs it launch by launch, on slots that start at these addresses.
Error program_launch(Program *program, Context *context, char *const *slots);

// `tensors` has one for each slot that is used. A slot starts at its tensor's first element.
Error program_run(Program *program, Context *context, Tensor *const *tensors);
