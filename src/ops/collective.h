// What the collectives' records, the job, and the two libraries that carry them have in common.
#pragma once

#include "core/backend.h"

// The first input of each is a token, which it is taken to write. That keeps collectives in order,
// on any stream and under `compile`. For each other input they have an attribute,
// if any: a way to combine, or a rank from 0.
enum { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER };
enum { RANKS_SUM, RANKS_MEAN, RANKS_MAX, RANKS_MIN };

typedef struct Ranks {
  int rank, size;  // ranks count from 0 here
  int local;       // among those on this machine
} Ranks;

// A process that has joined a job hands over its size, and the kernel that carries every
// collective.
void collective_attach(int ranks, const Kernel *carrier);
const Kernel *collective_kernel(void);

// mpi.so exports this as `neap_mpi`.
typedef struct Mpi {
  Error (*join)(Ranks *ranks);
  Error (*run)(const Launch *launch);
  Error (*least)(int64_t *values, int count);  // of each, over the ranks; sleeps if it must wait
  Error (*share)(void *data, int64_t bytes, int root);
  void (*leave)(void);
} Mpi;

// cuda.so exports this as `neap_nccl`.
typedef struct Nccl {
  // The GPU adds 1 to `**pulse` as each collective starts and as it ends.
  Error (*join)(const Ranks *ranks, const Mpi *mpi, Device device, volatile unsigned **pulse);
  Error (*run)(const Launch *launch);
} Nccl;
