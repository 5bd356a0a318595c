// Sorting and searching. Elements are compared by their keys, whatever their dtype.
#include <inttypes.h>

#include "cpu/tile.h"
#include "ops/lines.h"

typedef struct Entry {
  uint64_t key;
  int64_t place;
} Entry;

enum { SHORT_LINE = 48, SORT_COST = 16 };

static void insertion_sort(Entry *entries, int64_t n) {
  for (int64_t i = 1; i < n; i++) {
    Entry entry = entries[i];
    int64_t at = i;
    for (; at > 0 && entries[at - 1].key > entry.key; at--) entries[at] = entries[at - 1];
    entries[at] = entry;
  }
}

// A byte at a time from the lowest bit that varies, passing over bytes in which all keys agree.
static void radix_sort(Entry *entries, Entry *spare, int64_t n) {
  uint64_t varies = 0;
  for (int64_t i = 1; i < n; i++) varies |= entries[i].key ^ entries[0].key;
  Entry *from = entries, *to = spare;
  while (varies) {
    int shift = __builtin_ctzll(varies);
    varies &= ~((uint64_t)255 << shift);
    int64_t next[257] = {0};
    for (int64_t i = 0; i < n; i++) next[(from[i].key >> shift & 255) + 1]++;
    for (int digit = 1; digit < 256; digit++) next[digit] += next[digit - 1];
    for (int64_t i = 0; i < n; i++) to[next[from[i].key >> shift & 255]++] = from[i];
    Entry *sorted = to;
    to = from;
    from = sorted;
  }
  if (from != entries) memcpy(entries, from, (size_t)n * sizeof *entries);
}

static void stable_sort(Entry *entries, Entry *spare, int64_t n) {
  if (n <= SHORT_LINE) {
    insertion_sort(entries, n);
  } else {
    radix_sort(entries, spare, n);
  }
}

// How many candidates a line may gather before all but the best are dropped.
static int64_t capacity_of(const Launch *launch) {
  int dim = launch_dim(launch);
  return smaller(launch->in[0]->shape[dim], 4 * launch->out->shape[dim] + 16);
}

static void sort_lines(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  const Array *x = launch->in[0];
  Lines from = lines_along(x, launch_dim(launch));
  Lines to = lines_along(launch->out, launch_dim(launch));
  int64_t capacity = capacity_of(launch);
  Entry *entries = (Entry *)launch->workspace + 2 * capacity * part, *spare = entries + capacity;
  uint64_t flip = launch->attr[1] != 0 ? UINT64_MAX : 0;
  for (int64_t line = begin; line < end; line++) {
    uint64_t worst = UINT64_MAX;
    int64_t held = 0, first = line_offset(from, line, 0);
    for (int64_t i = 0; i < from.length; i++) {
      uint64_t key = order_key(x->data, x->dtype, first + i * from.inner) ^ flip;
      if (key > worst) continue;
      if (held == capacity) {
        stable_sort(entries, spare, held);
        held = to.length;
        worst = entries[held - 1].key;
      }
      entries[held++] = (Entry){key, i};
    }
    stable_sort(entries, spare, held);
    int64_t *out = (int64_t *)launch->out->data + line_offset(to, line, 0);
    for (int64_t i = 0; i < to.length; i++) out[i * to.inner] = entries[i].place + 1;
  }
}

static size_t argsort_workspace(const Launch *launch) {
  Lines lines = lines_along(launch->in[0], launch_dim(launch));
  int parts = parallel_parts(lines.outer * lines.inner, SORT_COST * lines.length);
  return (size_t)(2 * capacity_of(launch) * parts) * sizeof(Entry);
}

static Error argsort(const Launch *launch) {
  Lines lines = lines_along(launch->in[0], launch_dim(launch));
  parallel_for(lines.outer * lines.inner, SORT_COST * lines.length, sort_lines, launch);
  return NULL;
}

static void search_range(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  const Array *sorted = launch->in[0], *values = launch->in[1];
  int64_t length = size_back(sorted, 1), *out = (int64_t *)launch->out->data;
  for (int64_t i = begin; i < end; i++) {
    int64_t first = sorted->ndim == 1 ? 0 : i / size_back(values, 1) * length;
    uint64_t key = order_key(values->data, values->dtype, i);
    out[i] =
        count_before(sorted->data, sorted->dtype, first, length, key, launch->attr[0] != 0) + 1;
  }
}

static Error searchsorted(const Launch *launch) {
  parallel_for(array_count(launch->out), SORT_COST, search_range, launch);
  return NULL;
}

static Error check_weights(const Launch *launch) {
  const Array *usable = launch->in[0];
  for (int64_t row = 0, rows = array_count(usable); row < rows; row++) {
    if (usable->data[row]) continue;
    return fail("row %" PRId64 " needs finite weights, none below 0 and at least %.14g above 0",
                row + 1, launch->attr[0]);
  }
  return NULL;
}

const Kernel BUILT(sort_kernels)[] = {
    {"argsort", argsort, argsort_workspace},
    {"searchsorted", searchsorted},
    {"check_weights", check_weights},
    {0},
};
