// What attention's kernels share: the rows of heads, and what the mask and the documents do to a
// square of scores.
#pragma once

#include "cpu/tile.h"
#include "ops/attention.h"

#define mask_scratch BUILT(mask_scratch)
#define read_square BUILT(read_square)

static inline char *head_row(const Array *a, int64_t batch, int64_t head, int64_t row) {
  return element_at(a, batch * a->stride[0] + head * a->stride[1] + row * a->stride[2]);
}

typedef struct Masking {
  const Launch *launch;
  const Array *mask, *documents, *squares;
} Masking;

// How many reals `read_square` needs.
int64_t mask_scratch(const Launch *launch);

// Leaves at the start of `scratch` what to add to the square's scores, in rows of SQUARE: -infinity
// for those that are hidden. Places past the last query or key are left alone.
void read_square(const Masking *masking, int64_t batch, int64_t head, int64_t query, int64_t key,
                 real *scratch);
