// Gathers and scatters. A scatter gives each line to one thread, which takes its ids in order.
#include <math.h>

#include "cpu/tile.h"
#include "ops/lines.h"

enum { COLUMNS = 256 };

// Sizes that the compiler knows become single moves.
static inline void move_element(char *to, int64_t i, const char *from, int64_t j, int size) {
  switch (size) {
    case 8: memcpy(to + 8 * i, from + 8 * j, 8); break;
    case 4: memcpy(to + 4 * i, from + 4 * j, 4); break;
    case 2: memcpy(to + 2 * i, from + 2 * j, 2); break;
    default: to[i] = from[j];
  }
}

static void gather_range(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  const Array ids = *launch->in[0], x = *launch->in[1];
  const Walk walk = gather_walk(launch);
  char *out = launch->out->data;
  int size = dtype_size(x.dtype);
  int64_t step = x.stride[launch_dim(launch)], id_step = walk.stride[1][0];
  for (int64_t at = begin, n; at < end; at += n) {
    n = smaller(end - at, walk.shape[0] - at % walk.shape[0]);
    int64_t id_at = walk_offset(&walk, 1, at), start = walk_offset(&walk, 2, at);
    if (id_step == 0 && walk.stride[2][0] == 1) {
      start += (read_integer(ids.data, ids.dtype, id_at) - 1) * step;
      memcpy(out + at * size, x.data + start * size, (size_t)(n * size));
      continue;
    }
    for (int64_t i = 0; i < n; i++) {
      int64_t place = read_integer(ids.data, ids.dtype, id_at + i * id_step) - 1;
      move_element(out, at + i, x.data, start + i * walk.stride[2][0] + place * step, size);
    }
  }
}

static Error gather(const Launch *launch) {
  TRY(check_ids(launch->in[0], launch->in[1]->shape[launch_dim(launch)], NAN));
  parallel_for(array_count(launch->out), 1, gather_range, launch);
  return NULL;
}

typedef struct Job {
  Scatter scatter;
  int variant;
  real *sums;  // what the source is combined with; NULL if it is written
} Job;

// In a maximum, NaN wins.
static inline real combine(int variant, real total, real x) {
  if (variant == SCATTER_ADD) return total + x;
  return variant == SCATTER_MUL ? total * x : x > total || x != x ? x : total;
}

// Takes `n` neighbours of the source, from `at` on, to neighbours from `place` on.
static inline __attribute__((always_inline)) void put(const Scatter *s, int variant, real *sums,
                                                      int64_t place, int64_t at, int64_t n) {
  int size = dtype_size(s->dtype);
  if (sums && n == 1 && s->dtype == COMPUTE) {
    sums[place] = combine(variant, sums[place], ((const real *)s->source)[at]);
  } else if (sums) {
    real buffer[COLUMNS];
    const real *x = tile_load(buffer, (char *)s->source + at * size, s->dtype, 1, n);
    if (variant == SCATTER_ADD) {
      for (int64_t c = 0; c < n; c++) sums[place + c] += x[c];
    } else {
      for (int64_t c = 0; c < n; c++) sums[place + c] = combine(variant, sums[place + c], x[c]);
    }
  } else if (n == 1) {
    move_element(s->to, place, s->source, at, size);
  } else {
    memcpy(s->to + place * size, s->source + at * size, (size_t)(n * size));
  }
}

// An item is up to COLUMNS lines that lie side by side.
static void scatter_range(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  const Scatter s = job->scatter;
  int64_t inner = s.lines.inner, tiles = ceil_div(inner, COLUMNS);
  for (int64_t item = begin; item < end; item++) {
    int64_t outer = item / tiles, column = item % tiles * COLUMNS;
    int64_t n = smaller(COLUMNS, inner - column), first = outer * s.size * inner + column;
    for (int64_t i = 0; i < s.lines.length; i++) {
      int64_t at = (outer * s.lines.length + i) * inner + column;
      if (s.shares)
        put(&s, job->variant, job->sums, first + (read_integer(s.ids, s.id_dtype, i) - 1) * inner,
            at, n);
      for (int64_t c = 0; !s.shares && c < n; c++) {
        int64_t place = first + (read_integer(s.ids, s.id_dtype, at + c) - 1) * inner;
        put(&s, job->variant, job->sums, place + c, at + c, 1);
      }
    }
  }
}

static int64_t target_count(Scatter s) { return s.lines.outer * s.size * s.lines.inner; }

// Narrow dtypes are summed in the compute type, and rounded once.
static size_t scatter_workspace(const Launch *launch) {
  Scatter s = scatter_of(launch);
  bool widens = launch->variant != SCATTER_SET && s.dtype != COMPUTE;
  return widens ? (size_t)target_count(s) * sizeof(real) : 0;
}

static Error scatter(const Launch *launch) {
  Scatter s = scatter_of(launch);
  int64_t count = target_count(s);
  if (count == 0) return NULL;
  TRY(check_ids(launch->in[0], s.size, NAN));
  size_t bytes = (size_t)(count * dtype_size(s.dtype));
  if (launch->outputs && s.start) memcpy(launch->out->data, s.start, bytes);
  if (launch->outputs && !s.start) memset(launch->out->data, 0, bytes);
  Job job = {s, launch->variant, NULL};
  if (launch->variant != SCATTER_SET) {
    job.sums = tile_load((real *)launch->workspace, s.to, s.dtype, 1, count);
  }
  parallel_for(s.lines.outer * ceil_div(s.lines.inner, COLUMNS),
               s.lines.length * smaller(s.lines.inner, COLUMNS) + 1, scatter_range, &job);
  if (job.sums) tile_store(s.to, s.dtype, 1, job.sums, count);
  return NULL;
}

static Error true_places(const Launch *launch) {
  const int64_t *counts = (const int64_t *)launch->in[0]->data;
  int64_t *out = (int64_t *)launch->out->data, total = launch->out->shape[0];
  // With no branch to mispredict: a slot is rewritten until the count moves past it.
  for (int64_t i = 0, n = array_count(launch->in[0]), found = 0; i < n && found < total; i++) {
    out[found] = i + 1;
    found = counts[i];
  }
  return NULL;
}

const Kernel BUILT(select_kernels)[] = {
    {"gather", gather},
    {"scatter", scatter, scatter_workspace},
    {"true_places", true_places},
    {0},
};
