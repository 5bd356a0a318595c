// Linked into the sanitized core in place of the C library's allocators, so that a spec can make
// the nth allocation fail.
#include <stdatomic.h>
#include <stddef.h>

static atomic_long countdown;  // the allocation that takes this from 1 to 0 fails

// Returns what was left of the last count. 0 fails nothing.
__attribute__((visibility("default"))) long neap_fail_allocation(long nth) {
  return atomic_exchange(&countdown, nth);
}

#define WRAP(name, parameters, arguments)                                      \
  void *__real_##name parameters;                                              \
  void *__wrap_##name parameters {                                             \
    return countdown > 0 && --countdown == 0 ? NULL : __real_##name arguments; \
  }

WRAP(malloc, (size_t bytes), (bytes))
WRAP(calloc, (size_t count, size_t bytes), (count, bytes))
WRAP(realloc, (void *old, size_t bytes), (old, bytes))
WRAP(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
