// The time of each launch.
#pragma once

#include "core/backend.h"

typedef struct Label {
  char name[64];
  char lines[96];            // of the user's code, for a compiled step
  double bytes, operations;  // each operand counted once; the multiplications and additions
} Label;

typedef struct Timing {
  Label label;
  Device device;
  bool is_half;  // the operations are on half-precision numbers
  double seconds;
  void *events[2];  // on a GPU, until `profile_finish`
} Timing;

typedef struct Profile {
  Timing *timings;
  size_t count, capacity;
} Profile;

Error profile_launch(Profile *profile, const Kernel *kernel, const Launch *launch);
// Where `label` has no bytes or operations, those counted from the launch stay.
void profile_label_last(Profile *profile, const Label *label);
Error profile_finish(Profile *profile);  // waits for the GPUs, and fills in their seconds
void profile_free(Profile *profile);
