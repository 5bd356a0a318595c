// Loops over the rows of a sparse matrix. One thread makes each row, so results do not depend on
// how many there are.
#pragma once

#include "cpu/share.h"
#include "cpu/tile.h"
#include "ops/sparse.h"

enum { AHEAD = 8 };  // by how many entries to prefetch

// A loop's items are slices of rows, which have about as many rows and entries together.
typedef struct Job {
  const Launch *launch;
  void (*run)(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part);
  int64_t slices;
} Job;

static inline int64_t slice_start(const Pattern *a, int64_t slice, int64_t slices) {
  int64_t goal = ((int64_t)a->count + a->height) * slice / slices, low = 0, high = a->height;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (row_start(a, middle) + middle < goal) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static inline void run_slices(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  Pattern a = pattern_at(job->launch, 0);
  for (int64_t item = begin; item < end; item++) {
    int64_t slice = item % job->slices;
    job->run(job->launch, item / job->slices, slice_start(&a, slice, job->slices),
             slice_start(&a, slice + 1, job->slices), part);
  }
}

// Runs over the rows of the first pattern, for each of a batch. An entry costs `cost`.
static inline Error each_row(Job job, int64_t batch, int64_t cost) {
  Pattern a = pattern_at(job.launch, 0);
  if (batch == 0 || a.height == 0) return NULL;
  job.slices = slices_for(batch, a.height);
  cost = ((int64_t)a.count + a.height) * cost / job.slices + 1;
  parallel_share(batch * job.slices, cost, run_slices, &job);
  return NULL;
}

static inline int64_t batch_of(const Array *a, int dims) {
  int64_t batch = 1;
  for (int d = 0; d < a->ndim - dims; d++) batch *= a->shape[d];
  return batch;
}

typedef struct Row {
  const int32_t *columns;
  const real *values;
  int64_t count;
} Row;

INLINE Row row_of(const Pattern *a, const real *values, int64_t row) {
  int64_t first = row_start(a, row);
  return (Row){a->columns + first, values + first, row_start(a, row + 1) - first};
}
