// Sorting and searching. Tiles are sorted in shared memory, and then merged in pairs. Ties go by
// position, so no two entries of a line are equal, and the order is the stable one.
#include "cuda/lines.cuh"

namespace {

enum { TILE = 1024 };

__device__ bool precedes(Entry a, Entry b) {
  return a.key < b.key || (a.key == b.key && a.place < b.place);
}

// A bitonic network on each run of `width` entries of a tile.
__device__ void sort_runs(Entry *tile, int width) {
  for (int size = 2; size <= width; size *= 2) {
    for (int gap = size / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < TILE / 2; pair += BLOCK) {
        int low = 2 * pair - (pair & (gap - 1));
        Entry a = tile[low], b = tile[low + gap];
        bool rises = size == width || (low & size) == 0;
        if (precedes(b, a) == rises) {
          tile[low] = b;
          tile[low + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

// Lines are padded to a multiple of `width`, a power of two, and laid end to end across the tiles.
__global__ void sort_tiles(Entry *out, const void *data, DType dtype, Lines lines, uint64_t flip,
                           int width, Divider padded) {
  __shared__ Entry tile[TILE];
  int64_t count = lines.outer * lines.inner;
  for (int slot = threadIdx.x; slot < TILE; slot += BLOCK) {
    int64_t line = (int64_t)blockIdx.x * TILE + slot, i = padded.split(line);
    Entry entry = {UINT64_MAX, INT64_MAX};
    if (line < count && i < lines.length) {
      entry = {order_key(data, dtype, line_offset(lines, line, i)) ^ flip, i};
    }
    tile[slot] = entry;
  }
  __syncthreads();
  sort_runs(tile, width);
  for (int slot = threadIdx.x; slot < TILE; slot += BLOCK) {
    int64_t line = (int64_t)blockIdx.x * TILE + slot, i = padded.split(line);
    if (line < count && i < lines.length) out[line * lines.length + i] = tile[slot];
  }
}

// An entry's rank in a pair of runs is its rank in its own, plus the count of those in the other
// that precede it. Only the first `keep` of any run matter.
__global__ void merge_runs(Entry *to, const Entry *from, int64_t count, Divider length,
                           int64_t width, int64_t keep) {
  EACH_ITEM(item, count) {
    int64_t line = item, i = length.split(line), own = i & (width - 1);
    if (own >= keep) continue;
    Entry entry = from[item];
    int64_t first = item - i, other = (i - own) ^ width;
    int64_t low = 0, high = smaller(length.by - other, smaller(width, keep));
    while (low < high) {
      int64_t middle = (low + high) / 2;
      if (precedes(from[first + other + middle], entry)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (own + low < keep) to[first + (i & ~(2 * width - 1)) + own + low] = entry;
  }
}

__global__ void write_places(int64_t *out, int64_t count, Divider kept, Divider inner,
                             const Entry *sorted, int64_t length) {
  EACH_ITEM(item, count) {
    int64_t outer = item, column = inner.split(outer), i = kept.split(outer);
    out[item] = sorted[(outer * inner.by + column) * length + i].place + 1;
  }
}

size_t argsort_workspace(const Launch *launch) {
  return sort_bytes(lines_along(launch->in[0], launch_dim(launch)));
}

Error argsort(const Launch *launch) {
  Lines lines = lines_along(launch->in[0], launch_dim(launch));
  int64_t keep = launch->out->shape[launch_dim(launch)], count = array_count(launch->out);
  const Entry *sorted = nullptr;
  TRY(sort_lines(launch, launch->in[0], lines, launch->attr[1] != 0, keep, &sorted));
  return start(launch, write_places, grid_for(count), (int64_t *)launch->out->data, count,
               Divider(keep), Divider(lines.inner), sorted, lines.length);
}

// `row` is how many values search each line.
__global__ void search(int64_t *out, int64_t count, const void *sorted, const void *values,
                       DType dtype, int64_t length, Divider row, bool right) {
  EACH_ITEM(i, count) {
    uint64_t key = order_key(values, dtype, i);
    out[i] = count_before(sorted, dtype, row.quotient(i) * length, length, key, right) + 1;
  }
}

Error searchsorted(const Launch *launch) {
  const Array *sorted = launch->in[0], *values = launch->in[1];
  int64_t count = array_count(values);
  return start(launch, search, grid_for(count), (int64_t *)launch->out->data, count, sorted->data,
               values->data, sorted->dtype, size_back(sorted, 1),
               Divider(sorted->ndim == 1 ? count : size_back(values, 1)), launch->attr[0] != 0);
}

__global__ void raise_unless(const char *usable, int64_t rows, int64_t needed, ErrorFlag flag) {
  EACH_ITEM(row, rows) {
    if (!usable[row]) flag.raise(BAD_WEIGHTS, row + 1, needed);
  }
}

Error check_weights(const Launch *launch) {
  int64_t rows = array_count(launch->in[0]);
  return start(launch, raise_unless, grid_for(rows), launch->in[0]->data, rows,
               (int64_t)launch->attr[0], error_flag_of(launch));
}

}  // namespace

size_t sort_bytes(Lines lines) {
  int copies = lines.length > TILE ? 2 : 1;
  return (size_t)(copies * lines.outer * lines.length * lines.inner) * sizeof(Entry);
}

Error sort_lines(const Launch *launch, const Array *x, Lines lines, bool descending, int64_t keep,
                 const Entry **sorted) {
  int width = power_of_two_above(lines.length, TILE);
  int64_t padded = round_up(lines.length, width), count = lines.outer * lines.length * lines.inner;
  Entry *from = (Entry *)launch->workspace, *to = from + count;
  TRY(start(launch, sort_tiles, {ceil_div(lines.outer * lines.inner * padded, TILE)}, from, x->data,
            x->dtype, lines, descending ? UINT64_MAX : 0, width, Divider(padded)));
  for (int64_t run = TILE; run < lines.length; run *= 2) {
    TRY(start(launch, merge_runs, grid_for(count), to, from, count, Divider(lines.length), run,
              keep));
    Entry *merged = to;
    to = from;
    from = merged;
  }
  *sorted = from;
  return nullptr;
}

extern const Kernel sort_kernels[] = {
    {"argsort", argsort, argsort_workspace},
    {"searchsorted", searchsorted},
    {"check_weights", check_weights},
    {},
};
