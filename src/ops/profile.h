// The time of each launch.
#pragma once

#include "core/backend.h"

typedef struct Timing {
  char name[64];
  Device device;
  double bytes, operations;  // each operand counted once; the multiplications and additions
  bool is_half;              // the operations are on half-precision numbers
  double seconds;
  void *events[2];  // on a GPU, until `profile_finish`
} Timing;

typedef struct Profile {
  Timing *timings;
  size_t count, capacity;
} Profile;

Error profile_launch(Profile *profile, const Kernel *kernel, const Launch *launch);
void profile_name_last(Profile *profile, const char *name);
Error profile_finish(Profile *profile);  // waits for the GPUs, and fills in their seconds
void profile_free(Profile *profile);
