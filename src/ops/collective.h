// What the collectives' records, the job, and the two libraries that carry them have in common.
#pragma once

#include "core/backend.h"

// The first input of each is a token, which it is taken to write. That keeps collectives in order,
// on any stream and under `compile`. The first attribute is the number of a group. The others are
// one for each tensor: a way to combine, which some ignore, or a rank of the group, from 0.
enum { ALL_REDUCE, BROADCAST, AVERAGE_TO, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL };
enum { RANKS_SUM, RANKS_MEAN, RANKS_MAX, RANKS_MIN };

typedef struct Ranks {
  int rank, size;  // ranks count from 0 here
  int local;       // among those on this machine
} Ranks;

enum { WORLD = 0, MAX_GROUPS = 256 };

// A process that has joined a job hands over its place in each group, where the size is 0 if it has
// none, and the kernel that carries every collective.
void collective_attach(const Ranks *places, const Kernel *carrier);
const Kernel *collective_kernel(void);

// mpi.so exports this as `neap_mpi`.
typedef struct Mpi {
  Error (*join)(Ranks *ranks);
  // Ranks that give the same colour make group `number`. One that gives -1 stays out.
  Error (*split)(int number, int colour, Ranks *place);
  Error (*run)(const Launch *launch);
  Error (*least)(int group, int64_t *values, int count);  // of each; sleeps if it must wait
  Error (*share)(int group, void *data, int64_t bytes, int root);
  void (*leave)(void);
} Mpi;

// cuda.so exports this as `neap_nccl`.
typedef struct Nccl {
  // The GPU adds 1 to `**pulse` as each collective starts and as it ends.
  Error (*join)(const Ranks *places, const Mpi *mpi, Device device, volatile unsigned **pulse);
  Error (*run)(const Launch *launch);
} Nccl;
