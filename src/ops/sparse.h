// What the kernels of sparse products share.
#pragma once

#include "core/backend.h"

// Of rows, columns and entries. It leaves a kernel room to step past the last in 32 bits.
enum { SPARSE_MOST = 2000000000 };

// Where a matrix has entries, which are in order of row, then column, with none twice. It is three
// inputs of an op. Kernels trust them: only lua/neap/sparse makes one, from checked indices, and
// it never gives one out.
typedef struct Pattern {
  const int32_t *starts;          // of each row, and past the last; from 1
  const int32_t *rows, *columns;  // of each entry; from 1
  int32_t height, count;
} Pattern;

static inline Pattern pattern_at(const Launch *launch, int first) {
  const Array *const *in = launch->in + first;
  Pattern pattern = {(const int32_t *)in[0]->data, (const int32_t *)in[1]->data,
                     (const int32_t *)in[2]->data, (int32_t)in[0]->shape[0] - 1,
                     (int32_t)in[1]->shape[0]};
  return pattern;
}

// A row's entries are [row_start(row), row_start(row + 1)). Both count from 0 here.
ANYWHERE int32_t row_start(const Pattern *pattern, int64_t row) { return pattern->starts[row] - 1; }
