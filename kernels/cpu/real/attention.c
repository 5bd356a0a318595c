// Attention in blocks of queries: only one block's scores exist at a time.
#include "ops/attention.h"

#include <inttypes.h>

#include "cpu/gemm.h"
#include "cpu/maths.h"
#include "ops/random.h"

enum { BLOCK = 64 };

typedef struct Job {
  const Launch *launch;
  int64_t B, H, G, T, S, D, E;
  real scale, gain;
  uint32_t threshold;  // 0 for no dropout
  Draw draw;
  int64_t items, cost;
  int64_t packed, scratch;  // reals for each part: those of `gemm`, and all
} Job;

// One part's scratch memory.
typedef struct Buffers {
  real *q, *g, *y;        // [BLOCK, D or E]
  real *k, *v, *dk, *dv;  // [S, D or E]
  real *p, *dp;           // [BLOCK, S]
  real *keep;             // [S], rounded up to whole tiles
  Multiplier with;
} Buffers;

// Reads no element: when `compile` asks for the workspace, the operands have no memory.
static Job plan(const Launch *launch) {
  const int64_t *q = launch->in[ATTENTION_Q]->shape, *v = launch->in[ATTENTION_V]->shape;
  double p = launch->attr[ATTENTION_DROPOUT];
  Job job = {launch,
             q[0],
             q[1],
             v[1],
             q[2],
             v[2],
             q[3],
             v[3],
             (real)launch->attr[ATTENTION_SCALE],
             p < 1 ? (real)(1 / (1 - p)) : 0,
             attention_threshold(p)};
  job.items = job.B * (launch->inputs > ATTENTION_OUT ? job.G : job.H);
  job.cost = job.T * job.S * ceil_div(job.D, 4);
  int64_t width = larger(job.D, job.E);
  int64_t longest = larger(job.S, width);
  job.packed = gemm_scratch(longest, larger(longest, smaller(job.T, BLOCK)));
  job.scratch =
      job.packed + (3 * (int64_t)BLOCK + 4 * job.S) * width + (2 * BLOCK + 1) * job.S + 16;
  return job;
}

static Buffers buffers_of(const Job *job, int part) {
  int64_t block = BLOCK * larger(job->D, job->E), all = job->S * larger(job->D, job->E);
  real *packed = scratch_of(job->launch, part, job->scratch);
  real *q = packed + job->packed, *k = q + 3 * block, *p = k + 4 * all;
  return (Buffers){q,
                   q + block,
                   q + 2 * block,
                   k,
                   k + all,
                   k + 2 * all,
                   k + 3 * all,
                   p,
                   p + BLOCK * job->S,
                   p + 2 * (BLOCK * job->S),
                   {packed, job->T <= FEW_ROWS}};
}

static char *head_row(const Array *a, int64_t batch, int64_t head, int64_t row) {
  return element_at(a, batch * a->stride[0] + head * a->stride[1] + row * a->stride[2]);
}

static Operand load_rows(real *buffer, const Array *a, int64_t batch, int64_t head, int64_t first,
                         int64_t count) {
  int64_t width = a->shape[3];
  for (int64_t i = 0; i < count; i++) {
    tile_read(buffer + i * width, head_row(a, batch, head, first + i), a->dtype, 1, width);
  }
  return (Operand){buffer, width, 1};
}

static bool is_matrix(const Array *a) {
  return a->dtype == COMPUTE && a->stride[2] >= a->shape[3] && a->stride[2] <= INT32_MAX;
}

// The same with no copy if it can, for rows that are read only once or twice.
static Operand see_rows(real *buffer, const Array *a, int64_t batch, int64_t head, int64_t first,
                        int64_t count) {
  if (!is_matrix(a)) return load_rows(buffer, a, batch, head, first, count);
  return (Operand){(const real *)head_row(a, batch, head, first), a->stride[2], 1};
}

static void store_rows(const Array *a, int64_t batch, int64_t head, int64_t first, int64_t count,
                       const real *rows) {
  for (int64_t i = 0; i < count; i++) {
    tile_write(head_row(a, batch, head, first + i), a->dtype, 1, rows + i * a->shape[3],
               a->shape[3]);
  }
}

// Writes a block of rows, which is scale · a [count, n] · b.
static void store_product(const Array *out, int64_t batch, int64_t head, int64_t first,
                          int64_t count, int64_t n, real scale, Operand a, Operand b,
                          const Buffers *at) {
  int64_t width = out->shape[3];
  if (is_matrix(out)) {
    gemm(at->with, count, width, n, scale, a, b, false, (real *)head_row(out, batch, head, first),
         out->stride[2]);
  } else {
    gemm(at->with, count, width, n, scale, a, b, false, at->y, width);
    store_rows(out, batch, head, first, count, at->y);
  }
}

// How many keys a query sees.
static int64_t visible(const Job *job, int64_t query) {
  return job->launch->attr[ATTENTION_CAUSAL] != 0 ? larger(0, query + 1 + job->S - job->T) : job->S;
}

// Hides a query's scores past the first `seen`: with -infinity up to a whole vector, and from there
// to `n` with their final weight, zero. Returns where the zeros begin.
INLINE int64_t hide(real *p, int64_t seen, int64_t n) {
  int64_t i = seen / LANES * LANES, live = smaller(n, round_up(seen, LANES));
  if (i < seen && i + LANES <= n) {
    Mask shows = (Mask)(lane_numbers() < (Bits)(seen - i));
    Vector *last = (Vector *)(p + i), nothing = -(real)INFINITY - (Vector){0};
    *last = (Vector)(((Mask)*last & shows) | ((Mask)nothing & ~shows));
  } else {
    for (int64_t j = seen; j < live; j++) p[j] = -INFINITY;
  }
  if (live < n) memset(p + live, 0, (size_t)(n - live) * sizeof *p);
  return live;
}

// What dropout multiplies each of a query's first `n` probabilities by.
static void draw_keep(const Job *job, int64_t head, int64_t query, int64_t n, real *keep) {
  for (int64_t first = 0; first < n; first += 16) {
    uint64_t tile = attention_tile(head, job->T, job->S, query, first) + (uint64_t)(query % 8 * 4);
    for (int pair = 0; pair < 4; pair++) {
      Bits128 bits = philox(job->draw, tile + (uint64_t)pair);
      for (int i = 0; i < 4; i++) {
        uint32_t value = bits.word[query % 16 / 8 + (i & 2)] >> (i % 2 * 16) & 0xffff;
        keep[first + (i / 2 * 8 + 2 * pair + i % 2)] = value >= job->threshold ? job->gain : 0;
      }
    }
  }
}

// Turns the scores of `m` queries into their weights, and gives the log of each one's normaliser,
// which is infinite for a query that sees nothing. Each stage is a loop of its own, so that the
// processor can work on several short rows at once.
static void weigh(const Job *job, int64_t head, int64_t first, int64_t m, int64_t n,
                  const Buffers *at, real *lse) {
  int64_t live[BLOCK];
  real sums[BLOCK];
  for (int64_t i = 0; i < m; i++) {
    live[i] = hide(at->p + i * n, visible(job, first + i), n);
    real top = max_of(at->p + i * n, live[i], -INFINITY);
    lse[i] = top == -INFINITY ? 0 : top;
  }
  for (int64_t i = 0; i < m; i++) {
    sums[i] = (real)exponentials(at->p + i * n, at->p + i * n, lse[i], live[i]);
  }
  for (int64_t i = 0; i < m; i++) {
    real *p = at->p + i * n, share = sums[i] == 0 ? 0 : 1 / sums[i];
    for (int64_t j = 0; j < live[i]; j++) p[j] *= share;
    if (!job->threshold) continue;
    int64_t seen = visible(job, first + i);
    draw_keep(job, head, first + i, seen, at->keep);
    for (int64_t j = 0; j < seen; j++) p[j] *= at->keep[j];
  }
  real logs[BLOCK];
  loops[ROW_log](m, logs, sums, NULL, NULL);
  for (int64_t i = 0; i < m; i++) lse[i] = sums[i] == 0 ? INFINITY : lse[i] + logs[i];
}

static void forward_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  const Array *const *in = job->launch->in, *out = job->launch->out;
  Buffers at = buffers_of(job, part);
  for (int64_t item = begin; item < end; item++) {
    int64_t batch = item / job->H, head = item % job->H, group = head / (job->H / job->G);
    Operand k = load_rows(at.k, in[ATTENTION_K], batch, group, 0, job->S);
    Operand v = load_rows(at.v, in[ATTENTION_V], batch, group, 0, job->S);
    real *lse = (real *)out[1].data + item * job->T;
    for (int64_t first = 0; first < job->T; first += BLOCK) {
      int64_t m = smaller(BLOCK, job->T - first), n = larger(1, visible(job, first + m - 1));
      Operand q = see_rows(at.q, in[ATTENTION_Q], batch, head, first, m);
      gemm(at.with, m, n, job->D, job->scale, q, transposed(k), false, at.p, n);
      weigh(job, item, first, m, n, &at, lse + first);
      store_product(out, batch, head, first, m, n, 1, (Operand){at.p, n, 1}, v, &at);
    }
  }
}

// Turns a query's scores into its weights, and the weights' gradient into the scores'.
static void unweigh(const Job *job, int64_t head, int64_t query, real *restrict p,
                    real *restrict dp, int64_t n, real along, real *keep) {
  real lse = ((const real *)job->launch->in[ATTENTION_LSE]->data)[head * job->T + query];
  int64_t seen = visible(job, query), live = hide(p, seen, n);
  if (live < n) memset(dp + live, 0, (size_t)(n - live) * sizeof *dp);
  if (job->threshold) draw_keep(job, head, query, seen, keep);
  for (int64_t j = 0; job->threshold && j < seen; j++) dp[j] *= keep[j];
#pragma omp simd
  for (int64_t j = 0; j < live; j++) {
    p[j] = share_from_log(p[j] - lse);
    dp[j] = p[j] * (dp[j] - along);
  }
  for (int64_t j = 0; job->threshold && j < seen; j++) p[j] *= keep[j];
}

static void backward_block(const Job *job, const Buffers *at, int64_t batch, int64_t head,
                           int64_t first) {
  const Array *const *in = job->launch->in;
  int64_t m = smaller(BLOCK, job->T - first), n = larger(1, visible(job, first + m - 1));
  int64_t D = job->D, E = job->E;
  Operand k = {at->k, D, 1}, v = {at->v, E, 1}, p = {at->p, n, 1}, ds = {at->dp, n, 1};
  Operand q = see_rows(at->q, in[ATTENTION_Q], batch, head, first, m);
  Operand g = see_rows(at->g, in[ATTENTION_UPSTREAM], batch, head, first, m);
  Operand y = see_rows(at->y, in[ATTENTION_OUT], batch, head, first, m);
  real along[BLOCK];
  for (int64_t i = 0; i < m; i++) along[i] = (real)dot(g.data + i * g.row, y.data + i * y.row, E);
  gemm(at->with, m, n, D, job->scale, q, transposed(k), false, at->p, n);
  gemm(at->with, m, n, E, 1, g, transposed(v), false, at->dp, n);
  for (int64_t i = 0; i < m; i++) {
    unweigh(job, batch * job->H + head, first + i, at->p + i * n, at->dp + i * n, n, along[i],
            at->keep);
  }
  gemm(at->with, n, E, m, 1, transposed(p), g, true, at->dv, E);
  gemm(at->with, n, D, m, job->scale, transposed(ds), q, true, at->dk, D);
  store_product(job->launch->out, batch, head, first, m, n, job->scale, ds, k, at);
}

static void backward_groups(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  Buffers at = buffers_of(job, part);
  for (int64_t item = begin; item < end; item++) {
    int64_t batch = item / job->G, group = item % job->G, size = job->H / job->G;
    load_rows(at.k, job->launch->in[ATTENTION_K], batch, group, 0, job->S);
    load_rows(at.v, job->launch->in[ATTENTION_V], batch, group, 0, job->S);
    memset(at.dk, 0, (size_t)(job->S * job->D) * sizeof(real));
    memset(at.dv, 0, (size_t)(job->S * job->E) * sizeof(real));
    for (int64_t head = group * size; head < (group + 1) * size; head++) {
      for (int64_t first = 0; first < job->T; first += BLOCK)
        backward_block(job, &at, batch, head, first);
    }
    store_rows(&job->launch->out[1], batch, group, 0, job->S, at.dk);
    store_rows(&job->launch->out[2], batch, group, 0, job->S, at.dv);
  }
}

static size_t attention_workspace(const Launch *launch) {
  Job job = plan(launch);
  return scratch_bytes(parallel_parts(job.items, job.cost), job.scratch);
}

static Error attention(const Launch *launch) {
  TRY(gemm_open());
  Job job = plan(launch);
  if (launch->attr[ATTENTION_DROPOUT] > 0)
    job.draw = draw_open(launch->in[ATTENTION_KEY]->data, (uint64_t)launch->attr[ATTENTION_DRAW]);
  parallel_for(job.items, job.cost,
               launch->inputs > ATTENTION_OUT ? backward_groups : forward_heads, &job);
  return NULL;
}

static int64_t step_scratch(const Launch *launch) {
  const int64_t *k = launch->in[ATTENTION_K]->shape, *v = launch->in[ATTENTION_V]->shape;
  return 3 * larger(k[3], v[3]) + k[2];
}

static int64_t step_cost(const Launch *launch) {
  return launch->in[ATTENTION_K]->shape[2] * launch->in[ATTENTION_K]->shape[3];
}

// One query at a time, straight from the cache.
static void step_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  const Array *q = launch->in[ATTENTION_Q], *k = launch->in[ATTENTION_K];
  const Array *v = launch->in[ATTENTION_V], *mask = launch->in[STEP_MASK];
  int64_t H = q->shape[1], D = q->shape[3], E = v->shape[3], width = larger(D, E);
  int64_t n = *(const int64_t *)launch->in[STEP_LENGTH]->data;
  real *x = scratch_of(launch, part, step_scratch(launch)), *row = x + width, *y = row + width;
  real *p = y + width;
  for (int64_t item = begin; item < end; item++) {
    int64_t batch = item / H, head = item % H, group = head / (H / k->shape[1]);
    tile_read(x, head_row(q, batch, head, 0), q->dtype, 1, D);
    for (int64_t j = 0; j < n; j++) {
      const real *key = tile_load(row, head_row(k, batch, group, j), k->dtype, 1, D);
      bool is_hidden = mask && !head_row(mask, batch, head, 0)[j * mask->stride[3]];
      p[j] = is_hidden ? -INFINITY : (real)(launch->attr[0] * dot(x, key, D));
    }
    real top = max_of(p, n, -INFINITY);
    double sum = exponentials(p, p, top == -INFINITY ? 0 : top, n);
    real share = sum == 0 ? 0 : (real)(1 / sum);
    memset(y, 0, (size_t)E * sizeof *y);
    for (int64_t j = 0; j < n; j++) {
      const real *value = tile_load(row, head_row(v, batch, group, j), v->dtype, 1, E);
      real weight = p[j] * share;
#pragma omp simd
      for (int64_t i = 0; i < E; i++) y[i] += weight * value[i];
    }
    store_rows(launch->out, batch, head, 0, 1, y);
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

const Kernel BUILT(attention_kernels)[] = {
    {"attention", attention, attention_workspace},
    {"attention_backward", attention, attention_workspace},
    {"attention_step", attention_step, step_workspace},
    {0},
};
