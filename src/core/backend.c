#include "core/backend.h"

#include <inttypes.h>
#include <string.h>

const Kernel *kernel_find(const Kernel *kernels, const char *name) {
  for (; kernels->name; kernels++) {
    if (strcmp(kernels->name, name) == 0) return kernels;
  }
  return NULL;
}

// `place` counts through the batch from 1, and is 0 where there is none.
static Error matrix_message(Fault fault, int64_t place, int64_t detail) {
  Error matrix = place ? fail("matrix %" PRId64 " of the batch", place) : "the matrix";
  if (fault == SINGULAR) return fail("%s is singular: pivot %" PRId64 " is 0", matrix, detail);
  if (fault == INDEFINITE) {
    return fail("%s is not positive definite: its leading minor of order %" PRId64 " is not",
                matrix, detail);
  }
  return fail(fault == NOT_FINITE ? "%s holds a NaN or an infinity" : "%s did not converge",
              matrix);
}

Error fault_message(Fault fault, int64_t value, int64_t limit) {
  if (fault >= SINGULAR && fault <= NOT_CONVERGED) return matrix_message(fault, value, limit);
  if (fault == ZERO_DIVISOR) return fail("integer division by zero");
  if (fault == BAD_COUNT) {
    return fail("a count is %" PRId64 "; each must be from 0 to the %" PRId64 " rows", value,
                limit);
  }
  if (fault == BAD_TOTAL) {
    return fail("the counts add up to %" PRId64 "; they must cover the %" PRId64 " rows", value,
                limit);
  }
  if (fault == BAD_WEIGHTS) {
    return fail("row %" PRId64 " needs finite weights, none below 0 and at least %" PRId64
                " above 0",
                value, limit);
  }
  return fail("index %" PRId64 " is outside 1..%" PRId64 "%s", value, limit,
              value == 0 ? " (neap counts from 1: add 1 to 0-based ids)" : "");
}
