// Attention of one query for each head, to the used part of a cache, which may be in pages.
#include <assert.h>
#include <inttypes.h>

#include "cpu/attention.h"
#include "cpu/maths.h"

enum { MOST_HEADS = 8, KEYS = 16 };  // that are taken together
static_assert(PAGE_KEYS % KEYS == 0, "those keys lie in one page");

// Heads that share their keys, and so read them once. Rows are padded with zeros to `width`.
typedef struct Heads {
  const Launch *launch;
  int64_t batch, first, count, group;
  int64_t keys, width, stride;
  int64_t skipped;  // keys that are before the window, in whole pages
  int64_t hidden;   // the others that are
  real *x, *y;      // [MOST_HEADS, width]
  real *rows;       // [KEYS, width]
  real *p;          // [count, stride]
} Heads;

static const Array *pages_of(const Launch *launch) {
  return launch->variant == APPENDING_STEP ? launch->in[STEP_PAGES] : NULL;
}

static int64_t most_keys(const Launch *launch) {
  const Array *pages = pages_of(launch);
  return pages ? pages->shape[1] * PAGE_KEYS : launch->in[ATTENTION_K]->shape[2];
}

static int64_t padded_width(const Launch *launch) {
  return round_up(larger(launch->in[ATTENTION_K]->shape[3], launch->in[ATTENTION_V]->shape[3]),
                  LANES);
}

static int64_t step_scratch(const Launch *launch) {
  const int64_t *k = launch->in[ATTENTION_K]->shape;
  int64_t heads = smaller(MOST_HEADS, launch->out->shape[1] / k[1]);
  return (2 * MOST_HEADS + KEYS) * padded_width(launch) + heads * round_up(most_keys(launch), KEYS);
}

static int64_t step_cost(const Launch *launch) {
  return most_keys(launch) * launch->in[ATTENTION_K]->shape[3];
}

static int64_t length_of(const Launch *launch, int64_t row) {
  const Array *lengths = launch->in[STEP_LENGTH];
  return ((const int64_t *)lengths->data)[pages_of(launch) ? row * lengths->stride[0] : 0];
}

static int64_t page_at(const Array *pages, int64_t row, int64_t i) {
  return ((const int64_t *)pages->data)[row * pages->stride[0] + i * pages->stride[1]];
}

static char *cache_row(const Launch *launch, const Array *a, int64_t row, int64_t head, int64_t j) {
  const Array *pages = pages_of(launch);
  if (!pages) return head_row(a, row, head, j);
  return head_row(a, 0, head, (page_at(pages, row, j / PAGE_KEYS) - 1) * PAGE_KEYS + j % PAGE_KEYS);
}

// Finds the keys of the heads' row.
static void find_keys(Heads *heads) {
  int64_t length = length_of(heads->launch, heads->batch);
  double window = heads->launch->attr[STEP_WINDOW];
  int64_t past = window > 0 && window < (double)length ? length - (int64_t)window : 0;
  heads->hidden = past % PAGE_KEYS, heads->skipped = past - heads->hidden;
  heads->keys = length - heads->skipped, heads->stride = round_up(heads->keys, KEYS);
}

// Up to KEYS rows of a cache from `first` on, in whole vectors. Gives their stride.
static int64_t see_rows(const Heads *heads, const Array *a, int64_t first, const real **rows) {
  int64_t count = smaller(KEYS, heads->keys - first), width = a->shape[3];
  int64_t padded = round_up(width, LANES), row_bytes = a->stride[2] * dtype_size(a->dtype);
  char *data = cache_row(heads->launch, a, heads->batch, heads->group, heads->skipped + first);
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

INLINE Vector products(const real *x, const real *key, int64_t width) {
  Vector even = {0}, odd = {0};
  int64_t i = 0;
  for (; i + LANES < width; i += 2 * (int64_t)LANES) {
    even += vector_at(x, i) * vector_at(key, i);
    odd += vector_at(x, i + LANES) * vector_at(key, i + LANES);
  }
  if (i < width) even += vector_at(x, i) * vector_at(key, i);
  return even + odd;
}

// Keys and values are read in the order of memory, which is faster than any prefetch.
static void score(const Heads *heads) {
  const Array *k = heads->launch->in[ATTENTION_K];
  for (int64_t first = 0; first < heads->keys; first += KEYS) {
    const real *keys = NULL;
    int64_t stride = see_rows(heads, k, first, &keys), count = smaller(KEYS, heads->keys - first);
    for (int64_t h = 0; h < heads->count; h++) {
      for (int64_t top = 0; top < count; top += LANES) {
        Vector sums[LANES];
        for (int j = 0; j < LANES; j++) {
          const real *key = keys + smaller(top + j, count - 1) * stride;
          sums[j] = products(heads->x + h * heads->width, key, k->shape[3]);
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
  double scale = heads->launch->attr[STEP_SCALE];
  real cap = (real)heads->launch->attr[STEP_SOFTCAP];
  int64_t n = heads->keys;
  for (int64_t j = 0; j < n; j++) p[j] = (real)(scale * p[j]);
  for (int64_t j = 0; cap > 0 && j < n; j++) p[j] = cap * tanh(p[j] / cap);
  for (int64_t j = 0; j < heads->hidden; j++) p[j] = -INFINITY;
  for (int64_t j = 0; shows && j < n; j++) {
    if (!shows[(heads->skipped + j) * mask->stride[3]]) p[j] = -INFINITY;
  }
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
    for (int64_t i = 0; i < vectors; i++) sums[i] += p[j] * vector_at(rows + j * stride, i * LANES);
  }
#pragma GCC unroll 8
  for (int i = 0; i < vectors; i++) ((Vector *)y)[i] += sums[i];
}

static void mix_values(const Heads *heads) {
  const Array *v = heads->launch->in[ATTENTION_V];
  int64_t all = ceil_div(v->shape[3], LANES);
  memset(heads->y, 0, (size_t)(heads->count * heads->width) * sizeof(real));
  for (int64_t first = 0; first < heads->keys; first += KEYS) {
    const real *values = NULL;
    int64_t stride = see_rows(heads, v, first, &values), count = smaller(KEYS, heads->keys - first);
    for (int64_t h = 0; h < heads->count; h++) {
      const real *p = heads->p + h * heads->stride + first;
      for (int64_t done = 0, vectors; done < all; done += vectors) {
        real *y = heads->y + h * heads->width + done * LANES;
        vectors = all - done >= 8 ? 8 : all - done >= 4 ? 4 : 1;
        if (vectors == 8) mix(8, y, p, values + done * LANES, stride, count);
        if (vectors == 4) mix(4, y, p, values + done * LANES, stride, count);
        if (vectors == 1) mix(1, y, p, values + done * LANES, stride, count);
      }
    }
  }
}

static void step_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *q = launch->in[ATTENTION_Q], *out = launch->out;
  int64_t H = q->shape[1], sharing = H / launch->in[ATTENTION_K]->shape[1];
  Heads heads = {.launch = launch};
  int64_t width = heads.width = padded_width(launch);
  heads.x = scratch_of(launch, part, step_scratch(launch)), heads.y = heads.x + MOST_HEADS * width;
  heads.rows = heads.y + MOST_HEADS * width, heads.p = heads.rows + KEYS * width;
  for (int64_t item = begin; item < end; item += heads.count) {
    heads.batch = item / H, heads.first = item % H, heads.group = heads.first / sharing;
    heads.count = smaller(smaller(MOST_HEADS, end - item), sharing - heads.first % sharing);
    find_keys(&heads);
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

static Error check_row(const Launch *launch, int64_t row) {
  const Array *pages = pages_of(launch);
  int64_t length = length_of(launch, row), keys = most_keys(launch);
  int least = launch->variant == APPENDING_STEP;
  if (length < least || length > keys) {
    return fail("length %" PRId64 " is outside %d..%" PRId64, length, least, keys);
  }
  int64_t count = launch->in[ATTENTION_K]->shape[2] / PAGE_KEYS;
  for (int64_t i = 0; pages && i < ceil_div(length, PAGE_KEYS); i++) {
    int64_t page = page_at(pages, row, i);
    if (page < 1 || page > count)
      return fail("page %" PRId64 " is outside 1..%" PRId64, page, count);
  }
  return NULL;
}

static void append(const Launch *launch, const Array *cache, const Array *from) {
  size_t bytes = (size_t)(from->shape[3] * dtype_size(from->dtype));
  for (int64_t row = 0; row < from->shape[0]; row++) {
    for (int64_t head = 0; head < from->shape[1]; head++) {
      char *to = cache_row(launch, cache, row, head, length_of(launch, row) - 1);
      memmove(to, head_row(from, row, head, 0), bytes);
    }
  }
}

static Error attention_step(const Launch *launch) {
  int64_t lengths = array_count(launch->in[STEP_LENGTH]);
  for (int64_t row = 0; row < lengths; row++) TRY(check_row(launch, row));
  if (launch->variant == APPENDING_STEP) {
    append(launch, launch->in[ATTENTION_K], launch->in[STEP_NEW_KEY]);
    append(launch, launch->in[ATTENTION_V], launch->in[STEP_NEW_VALUE]);
  }
  parallel_for(launch->out->shape[0] * launch->out->shape[1], step_cost(launch), step_heads,
               launch);
  return NULL;
}

const Kernel BUILT(attention_step_kernels)[] = {
    {"attention_step", attention_step, step_workspace},
    {0},
};
