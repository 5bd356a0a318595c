// Attention of one query for each head, to the used part of a cache.
#include <inttypes.h>

#include "cpu/attention.h"
#include "cpu/maths.h"

enum { MOST_HEADS = 8, KEYS = 16 };  // that are taken together
enum { AHEAD = 2048 };

// Heads that share their keys, and so read them once. Rows are padded with zeros to `width`.
typedef struct Heads {
  const Launch *launch;
  int64_t batch, first, count, group;
  int64_t keys, width, stride;
  real *x, *y;  // [MOST_HEADS, width]
  real *rows;   // [KEYS, width]
  real *p;      // [count, stride]
} Heads;

static int64_t padded_width(const Launch *launch) {
  return round_up(larger(launch->in[ATTENTION_K]->shape[3], launch->in[ATTENTION_V]->shape[3]),
                  LANES);
}

static int64_t step_scratch(const Launch *launch) {
  const int64_t *k = launch->in[ATTENTION_K]->shape;
  int64_t heads = smaller(MOST_HEADS, launch->out->shape[1] / k[1]);
  return (2 * MOST_HEADS + KEYS) * padded_width(launch) + heads * round_up(k[2], KEYS);
}

static int64_t step_cost(const Launch *launch) {
  return launch->in[ATTENTION_K]->shape[2] * launch->in[ATTENTION_K]->shape[3];
}

// Up to KEYS rows of a cache from `first` on, in whole vectors. Gives their stride.
static int64_t see_rows(const Heads *heads, const Array *a, int64_t first, const real **rows) {
  int64_t count = smaller(KEYS, heads->keys - first), width = a->shape[3];
  int64_t padded = round_up(width, LANES), row_bytes = a->stride[2] * dtype_size(a->dtype);
  char *data = head_row(a, heads->batch, heads->group, first);
  *rows = a->dtype == COMPUTE && width == padded ? (const real *)data : heads->rows;
  if (*rows != heads->rows) return a->stride[2];
  bool is_gapless = a->stride[2] == padded && width == padded;
  if (is_gapless) tile_read(heads->rows, data, a->dtype, 1, count * width);
  for (int64_t j = 0; j < count && !is_gapless; j++) {
    *(Vector *)(heads->rows + (j + 1) * padded - LANES) = (Vector){0};
    tile_read(heads->rows + j * padded, data + j * row_bytes, a->dtype, 1, width);
  }
  return padded;
}

// A vector of a cache, which also asks for one that is read later.
INLINE Vector read_ahead(const real *at) {
  __builtin_prefetch((const char *)at + AHEAD, 0, 2);
  return vector_at(at, 0);
}

static void score(const Heads *heads) {
  const Array *k = heads->launch->in[ATTENTION_K];
  for (int64_t first = 0; first < heads->keys; first += KEYS) {
    const real *keys = NULL;
    int64_t stride = see_rows(heads, k, first, &keys), count = smaller(KEYS, heads->keys - first);
    for (int64_t top = 0; top < count; top += LANES) {
      int64_t places[LANES];
      for (int j = 0; j < LANES; j++) places[j] = smaller(top + j, count - 1) * stride;
      for (int64_t h = 0; h < heads->count; h++) {
        Vector sums[LANES];
        const real *x = heads->x + h * heads->width;
#pragma GCC unroll 16
        for (int j = 0; j < LANES; j++) {  // in the order of memory, which the processor foresees
          sums[j] = (Vector){0};
          for (int64_t i = 0; i < k->shape[3]; i += LANES) {
            sums[j] += vector_at(x, i) * read_ahead(keys + i + places[j]);
          }
        }
        *(Vector *)(heads->p + h * heads->stride + first + top) = lane_sums(sums);
      }
    }
  }
}

// Turns a head's scores into its weights.
static void weigh(const Heads *heads, int64_t h) {
  const Array *mask = heads->launch->in[STEP_MASK];
  const char *shows = mask ? head_row(mask, heads->batch, heads->first + h, 0) : NULL;
  real *p = heads->p + h * heads->stride;
  double scale = heads->launch->attr[0];
  int64_t n = heads->keys;
  for (int64_t j = 0; j < n; j++) p[j] = (real)(scale * p[j]);
  for (int64_t j = 0; shows && j < n; j++) p[j] = shows[j * mask->stride[3]] ? p[j] : -INFINITY;
  for (int64_t j = n; j < heads->stride; j++) p[j] = -INFINITY;
  real top = max_of(p, heads->stride, -INFINITY);
  double sum = exponentials(p, p, top == -INFINITY ? 0 : top, heads->stride);
  real share = sum == 0 ? 0 : (real)(1 / sum);
  for (int64_t j = 0; j < heads->stride; j++) p[j] *= share;
}

// Adds `count` rows, times their weights, to a constant number of the vectors of y.
INLINE void mix(int vectors, real *y, const real *p, const real *rows, int64_t stride,
                int64_t count) {
  Vector sums[8] = {{0}};
  for (int64_t j = 0; j < count; j++) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < vectors; i++)
      sums[i] += p[j] * read_ahead(rows + j * stride + i * LANES);
  }
#pragma GCC unroll 8
  for (int i = 0; i < vectors; i++) ((Vector *)y)[i] += sums[i];
}

static void mix_values(const Heads *heads) {
  const Array *v = heads->launch->in[ATTENTION_V];
  memset(heads->y, 0, (size_t)(heads->count * heads->width) * sizeof(real));
  for (int64_t first = 0; first < heads->keys; first += KEYS) {
    const real *values = NULL;
    int64_t stride = see_rows(heads, v, first, &values), count = smaller(KEYS, heads->keys - first);
    for (int64_t h = 0; h < heads->count; h++) {
      const real *p = heads->p + h * heads->stride + first;
      real *y = heads->y + h * heads->width;
      int64_t i = 0, left = ceil_div(v->shape[3], LANES);
      for (; left >= 8; left -= 8, i += 8 * (int64_t)LANES)
        mix(8, y + i, p, values + i, stride, count);
      for (; left >= 4; left -= 4, i += 4 * (int64_t)LANES)
        mix(4, y + i, p, values + i, stride, count);
      for (; left >= 1; left -= 1, i += LANES) mix(1, y + i, p, values + i, stride, count);
    }
  }
}

static void step_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *q = launch->in[ATTENTION_Q], *out = launch->out;
  int64_t H = q->shape[1], sharing = H / launch->in[ATTENTION_K]->shape[1];
  Heads heads = {launch, .keys = *(const int64_t *)launch->in[STEP_LENGTH]->data};
  int64_t width = heads.width = padded_width(launch);
  heads.stride = round_up(heads.keys, KEYS);
  heads.x = scratch_of(launch, part, step_scratch(launch)), heads.y = heads.x + MOST_HEADS * width;
  heads.rows = heads.y + MOST_HEADS * width, heads.p = heads.rows + KEYS * width;
  for (int64_t item = begin; item < end; item += heads.count) {
    heads.batch = item / H, heads.first = item % H, heads.group = heads.first / sharing;
    heads.count = smaller(smaller(MOST_HEADS, end - item), sharing - heads.first % sharing);
    memset(heads.x, 0, (size_t)(heads.count * width) * sizeof(real));
    for (int64_t h = 0; h < heads.count; h++) {
      const char *query = head_row(q, heads.batch, heads.first + h, 0);
      tile_read(heads.x + h * width, query, q->dtype, 1, q->shape[3]);
    }
    score(&heads);
    for (int64_t h = 0; h < heads.count; h++) weigh(&heads, h);
    mix_values(&heads);
    for (int64_t h = 0; h < heads.count; h++) {
      char *row = head_row(out, heads.batch, heads.first + h, 0);
      tile_write(row, out->dtype, 1, heads.y + h * width, out->shape[3]);
    }
  }
}

static size_t step_workspace(const Launch *launch) {
  int64_t heads = launch->out->shape[0] * launch->out->shape[1];
  return scratch_bytes(parallel_parts(heads, step_cost(launch)), step_scratch(launch));
}

static Error attention_step(const Launch *launch) {
  int64_t length = *(const int64_t *)launch->in[STEP_LENGTH]->data;
  int64_t keys = launch->in[ATTENTION_K]->shape[2];
  if (length < 0 || length > keys) {
    return fail("length %" PRId64 " is outside 0..%" PRId64, length, keys);
  }
  parallel_for(launch->out->shape[0] * launch->out->shape[1], step_cost(launch), step_heads,
               launch);
  return NULL;
}

const Kernel BUILT(attention_step_kernels)[] = {
    {"attention_step", attention_step, step_workspace},
    {0},
};
