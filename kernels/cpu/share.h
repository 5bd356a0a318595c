// A loop whose parts take over each other's items, since cores that are shared run at unequal
// speeds.
#pragma once

#include <stdatomic.h>

#include "cpu/pool.h"

enum { ITEMS_A_PART = 8 };  // enough that the last leaves little waiting

typedef struct Sharing {
  Task task;
  const void *job;
  int64_t count;
  int parts;
  _Atomic int64_t *taken;  // of each part's own range
} Sharing;

static inline void take_items(const void *context, int64_t begin, int64_t end, int part) {
  (void)begin, (void)end;
  const Sharing *s = context;
  for (int i = 0; i < s->parts; i++) {
    int owner = (part + i) % s->parts;
    int64_t first = s->count * owner / s->parts, past = s->count * (owner + 1) / s->parts;
    while (first + s->taken[owner] < past) {
      int64_t item = first + s->taken[owner]++;
      if (item < past) s->task(s->job, item, item + 1, part);
    }
  }
}

// The same as `parallel_for`, where no result depends on which part has an item.
static inline void parallel_share(int64_t count, int64_t cost, Task task, const void *job) {
  int parts = parallel_parts(count, cost);
  if (parts == 1 || count <= parts || cost < GRAIN / 4) return parallel_for(count, cost, task, job);
  _Atomic int64_t taken[MAX_PARTS] = {0};
  parallel_for(count, cost, take_items, &(Sharing){task, job, count, parts, taken});
}

// Into how many slices to cut each of some blocks, of so many panels, to have enough items.
static inline int64_t slices_for(int64_t blocks, int64_t panels) {
  int64_t threads = cpu_threads();
  return threads == 1 ? 1 : smaller(ceil_div(ITEMS_A_PART * threads, blocks), panels);
}
