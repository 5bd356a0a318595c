// Adding rows into a table at ids, in a fixed order.
#pragma once

#include "cuda/pack.cuh"
#include "ops/lines.h"

// One list of ids serves `lines.outer` tables, each of `rows` rows. The ids and the rows each
// number under 2^31.
struct RowSums {
  const Array *ids;
  Array source;  // its rows are those of `lines`
  Lines lines;
  int64_t rows;
  char *out;          // contiguous, of the source's dtype
  const char *start;  // what the sums are added to: `out` itself, another like it, or NULL
};

size_t row_sums_workspace(const Launch *launch, const RowSums &sums);

// With a bad id, it adds nothing.
Error sum_rows(const Launch *launch, const RowSums &sums);
