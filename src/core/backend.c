#include "core/backend.h"

#include <inttypes.h>
#include <string.h>

const Kernel *kernel_find(const Kernel *kernels, const char *name) {
  for (; kernels->name; kernels++) {
    if (strcmp(kernels->name, name) == 0) return kernels;
  }
  return NULL;
}

Error fault_message(Fault fault, int64_t value, int64_t limit) {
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
