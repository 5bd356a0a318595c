#include "cpu/cache.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { LEAST_OUTPUT = 4 << 20 };

static int64_t bytes_of(const Array *a) {
  return smaller(array_count(a), array_span(a)) * dtype_size(a->dtype);
}

static int64_t cache_bytes;  // 0 if unknown

// sysconf would give the sum of the caches of all of a processor's dies.
static void measure_cache(void) {
  char line[32] = "";
  FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "r");  // in KiB
  if (!file) return;
  if (fgets(line, sizeof line, file)) cache_bytes = 1024 * strtol(line, NULL, 10);
  fclose(file);
}

bool outgrows_cache(const Launch *launch) {
  if (array_count(launch->out) * dtype_size(launch->out->dtype) < LEAST_OUTPUT) return false;
  int64_t bytes = bytes_of(launch->out);
  for (int i = 0; i < launch->inputs; i++) {
    if (!launch->in[i]) continue;
    if (launch->in[i]->data == launch->out->data) return false;
    bytes += bytes_of(launch->in[i]);
  }
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, measure_cache);
  return cache_bytes > 0 && bytes >= cache_bytes / 4 * 3;
}
