// Attention in blocks of queries: only one block's scores exist at a time.
#include "cpu/attention.h"
#include "core/philox.h"
#include "cpu/gemm.h"
#include "cpu/maths.h"
#include "cpu/share.h"

enum { BLOCK = SQUARE };

typedef struct Job {
  const Launch *launch;
  int64_t B, H, G, T, S, D, E;
  real scale, gain;
  uint32_t threshold;  // 0 for no dropout
  Draw draw;
  Band band;
  Masking masking;
  int64_t terms;  // of each query's lse
  int64_t items, cost;
  int64_t packed, scratch;  // reals for each part: those of `gemm`, and all
} Job;

// Keys that lie side by side, and the column of their first scores.
typedef struct Run {
  int64_t first, count, column;
} Run;

// A block of `m` queries, with scores for the `n` keys of those squares that are not all hidden.
typedef struct Queries {
  int64_t batch, head, first, m, n;
  Run *runs, *past;
} Queries;

#define EACH_RUN_OF(queries) for (const Run *run = (queries)->runs; run < (queries)->past; run++)

// One part's scratch memory.
typedef struct Buffers {
  Run *runs;
  real *square;           // see `read_square`
  real *q, *g, *y;        // [BLOCK, D or E]
  real *k, *v, *dk, *dv;  // [S, D or E]
  real *p, *dp;           // [BLOCK, S]
  real *derivatives;      // the same, of the cap if there is one
  real *keep;             // [S], rounded up to whole tiles
  Multiplier with;
} Buffers;

static bool caps(const Job *job) { return job->launch->attr[ATTENTION_SOFTCAP] != 0; }

static int64_t runs_size(const Job *job) {
  return round_up(ceil_div(job->S, SQUARE) * (int64_t)(sizeof(Run) / sizeof(real)), 16);
}

static int64_t square_size(const Job *job) {
  return job->masking.squares ? round_up(mask_scratch(job->launch), 16) : 0;
}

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
  const Array *const *in = launch->in;
  job.band = attention_band(launch->attr);
  job.masking =
      (Masking){launch, in[ATTENTION_MASK], in[ATTENTION_DOCUMENTS], in[ATTENTION_SQUARES]};
  job.terms = launch->attr[ATTENTION_MASKING] >= ADDED_MASK ? 2 : 1;
  job.items = job.B * (launch->outputs > 2 ? job.G : job.H);
  job.cost = job.T * job.S * ceil_div(job.D, 4);
  int64_t width = larger(job.D, job.E);
  int64_t longest = larger(job.S, width);
  job.packed = round_up(gemm_scratch(longest, larger(longest, smaller(job.T, BLOCK))), 16);
  job.scratch = job.packed + runs_size(&job) + square_size(&job) +
                (3 * (int64_t)BLOCK + 4 * job.S) * width +
                ((caps(&job) ? 3 : 2) * BLOCK + 1) * job.S + 16;
  return job;
}

static Buffers buffers_of(const Job *job, int part) {
  int64_t block = BLOCK * larger(job->D, job->E), all = job->S * larger(job->D, job->E);
  real *packed = scratch_of(job->launch, part, job->scratch);
  Buffers at = {(Run *)(packed + job->packed), .with = {packed, job->T <= FEW_ROWS}};
  at.square = packed + job->packed + runs_size(job);
  at.q = at.square + square_size(job), at.g = at.q + block, at.y = at.g + block;
  at.k = at.y + block, at.v = at.k + all, at.dk = at.v + all, at.dv = at.dk + all;
  at.p = at.dv + all, at.dp = at.p + BLOCK * job->S, at.derivatives = at.dp + BLOCK * job->S;
  at.keep = at.derivatives + (caps(job) ? BLOCK * job->S : 0);
  return at;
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

static int state_of(const Job *job, const Queries *queries, int64_t key) {
  const Array *squares = job->masking.squares;
  if (!squares) return CHANGES_NONE;
  return squares
      ->data[queries->batch * stride_back(squares, 4) + queries->head * stride_back(squares, 3) +
             queries->first / SQUARE * squares->shape[3] + key / SQUARE];
}

static Queries queries_from(const Job *job, const Buffers *at, int64_t batch, int64_t head,
                            int64_t first) {
  Queries found = {batch, head, first, smaller(BLOCK, job->T - first), 0, at->runs, at->runs};
  int64_t end = smaller(job->S, first + found.m + job->band.high), reached = -1;
  for (int64_t key = larger(first + job->band.low, 0) / SQUARE * SQUARE; key < end; key += SQUARE) {
    if (state_of(job, &found, key) == HIDES_ALL) continue;
    if (key != reached) *found.past++ = (Run){key, 0, found.n};
    reached = smaller(key + SQUARE, end);
    found.past[-1].count += reached - key;
    found.n += reached - key;
  }
  return found;
}

// How many of the block's keys come before this one.
static int64_t columns_before(const Queries *queries, int64_t key) {
  int64_t count = 0;
  EACH_RUN_OF(queries) count += larger(0, smaller(key - run->first, run->count));
  return count;
}

// How many of them the block's query `i` sees, unless the window's start or the mask hides them.
static int64_t visible(const Job *job, const Queries *queries, int64_t i) {
  return columns_before(queries, queries->first + i + job->band.high + 1);
}

static Operand rows_from(Operand x, int64_t row) {
  return (Operand){x.data + row * x.row, x.row, x.column};
}

// out [m, n] = scale · a · the block's rows of b, transposed.
static void multiply_across(const Buffers *at, const Queries *queries, int64_t depth, real scale,
                            Operand a, Operand b, real *out) {
  EACH_RUN_OF(queries) {
    gemm(at->with, queries->m, run->count, depth, scale, a, transposed(rows_from(b, run->first)),
         false, out + run->column, queries->n);
  }
}

// Writes the block's rows of `out`, which are scale · a [m, n] · its rows of b.
static void store_product(const Array *out, const Buffers *at, const Queries *queries, real scale,
                          const real *a, Operand b) {
  int64_t width = out->shape[3], m = queries->m;
  bool is_direct = is_matrix(out) && queries->n > 0;
  real *to =
      is_direct ? (real *)head_row(out, queries->batch, queries->head, queries->first) : at->y;
  if (queries->n == 0) memset(to, 0, (size_t)(m * width) * sizeof *to);
  EACH_RUN_OF(queries) {
    gemm(at->with, m, width, run->count, scale, (Operand){a + run->column, queries->n, 1},
         rows_from(b, run->first), run->column > 0, to, is_direct ? out->stride[2] : width);
  }
  if (!is_direct) store_rows(out, queries->batch, queries->head, queries->first, m, to);
}

// Adds scale · a [m, n], transposed, · b to the block's keys' rows of `out`.
static void add_by_key(real *out, int64_t width, const Buffers *at, const Queries *queries,
                       real scale, const real *a, Operand b) {
  EACH_RUN_OF(queries) {
    gemm(at->with, run->count, width, queries->m, scale, (Operand){a + run->column, 1, queries->n},
         b, true, out + run->first * width, width);
  }
}

static void add_square(const Job *job, const Buffers *at, const Queries *queries, int64_t key,
                       int64_t column, int64_t width) {
  read_square(&job->masking, queries->batch, queries->head, queries->first, key, at->square);
  for (int64_t i = 0; i < queries->m; i++) {
    real *p = at->p + i * queries->n + column;
    const real *addends = at->square + i * SQUARE;
#pragma omp simd
    for (int64_t j = 0; j < width; j++)
      p[j] = addends[j] == -INFINITY ? addends[j] : p[j] + addends[j];
  }
}

// Makes the block's scores, and hides all but those past each query's last key.
static void score(const Job *job, const Buffers *at, const Queries *queries, Operand q, Operand k) {
  real cap = (real)job->launch->attr[ATTENTION_SOFTCAP], *p = at->p;
  int64_t n = queries->n;
  multiply_across(at, queries, job->D, cap ? job->scale / cap : job->scale, q, k, p);
  if (cap) {
    loops[ROW_tanh](queries->m * n, p, p, NULL, NULL);
#pragma omp simd
    for (int64_t j = 0; j < queries->m * n; j++) at->derivatives[j] = 1 - p[j] * p[j], p[j] *= cap;
  }
  EACH_RUN_OF(queries) {
    for (int64_t j = 0; j < run->count; j += SQUARE) {
      if (state_of(job, queries, run->first + j) != CHANGES_SOME) continue;
      add_square(job, at, queries, run->first + j, run->column + j,
                 smaller(SQUARE, run->count - j));
    }
  }
  for (int64_t i = queries->m - 1; i >= 0 && queries->first + i + job->band.low > 0; i--) {
    int64_t early = columns_before(queries, queries->first + i + job->band.low);
    for (int64_t j = 0; j < early; j++) p[i * n + j] = -INFINITY;
  }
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

// What dropout multiplies each of a query's first `seen` weights by.
static void draw_keep(const Job *job, const Queries *queries, int64_t query, int64_t seen,
                      real *keep) {
  int64_t head = queries->batch * job->H + queries->head;
  EACH_RUN_OF(queries) {
    for (int64_t j = 0; j < smaller(run->count, seen - run->column); j += 16) {
      uint64_t tile =
          attention_tile(head, job->T, job->S, query, run->first + j) + (uint64_t)(query % 8 * 4);
      for (int pair = 0; pair < 4; pair++) {
        Bits128 bits = philox(job->draw, tile + (uint64_t)pair);
        for (int i = 0; i < 4; i++) {
          uint32_t value = bits.word[query % 16 / 8 + (i & 2)] >> (i % 2 * 16) & 0xffff;
          keep[run->column + j + (i / 2 * 8 + 2 * pair + i % 2)] =
              value >= job->threshold ? job->gain : 0;
        }
      }
    }
  }
}

static real *lse_of(const Job *job, const Array *lse, const Queries *queries, int64_t i) {
  int64_t head = queries->batch * job->H + queries->head;
  return (real *)lse->data + (head * job->T + queries->first + i) * job->terms;
}

// Turns the scores into weights, and gives the log of each query's normaliser, which is infinite
// if it sees nothing. Each stage is a loop of its own, so that the processor can work on several
// short rows at once.
static void weigh(const Job *job, const Buffers *at, const Queries *queries) {
  int64_t live[BLOCK], m = queries->m, n = queries->n;
  real tops[BLOCK], sums[BLOCK] = {0}, logs[BLOCK];
  for (int64_t i = 0; i < m; i++) {
    live[i] = hide(at->p + i * n, visible(job, queries, i), n);
    real top = max_of(at->p + i * n, live[i], -INFINITY);
    tops[i] = top == -INFINITY ? 0 : top;
  }
  for (int64_t i = 0; i < m; i++) {
    sums[i] = (real)exponentials(at->p + i * n, at->p + i * n, tops[i], live[i]);
  }
  for (int64_t i = 0; i < m; i++) {
    real *p = at->p + i * n, share = sums[i] == 0 ? 0 : 1 / sums[i];
    for (int64_t j = 0; j < live[i]; j++) p[j] *= share;
    if (!job->threshold) continue;
    int64_t seen = visible(job, queries, i);
    draw_keep(job, queries, queries->first + i, seen, at->keep);
    for (int64_t j = 0; j < seen; j++) p[j] *= at->keep[j];
  }
  loops[ROW_log](m, logs, sums, NULL, NULL);
  for (int64_t i = 0; i < m; i++) {
    real *lse = lse_of(job, &job->launch->out[1], queries, i);
    lse[job->terms - 1] = 0;
    lse[0] = tops[i];
    lse[job->terms - 1] += sums[i] == 0 ? INFINITY : logs[i];
  }
}

static void forward_heads(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  const Array *const *in = job->launch->in;
  Buffers at = buffers_of(job, part);
  for (int64_t item = begin; item < end; item++) {
    int64_t batch = item / job->H, head = item % job->H, group = head / (job->H / job->G);
    bool is_read_once = job->T <= BLOCK / 4;
    Operand k =
        (is_read_once ? see_rows : load_rows)(at.k, in[ATTENTION_K], batch, group, 0, job->S);
    Operand v =
        (is_read_once ? see_rows : load_rows)(at.v, in[ATTENTION_V], batch, group, 0, job->S);
    for (int64_t first = 0; first < job->T; first += BLOCK) {
      Queries queries = queries_from(job, &at, batch, head, first);
      score(job, &at, &queries, see_rows(at.q, in[ATTENTION_Q], batch, head, first, queries.m), k);
      weigh(job, &at, &queries);
      store_product(job->launch->out, &at, &queries, 1, at.p, v);
    }
  }
}

static void store_mask_gradient(const Job *job, const Queries *queries, int64_t i, const real *ds) {
  real *row =
      (real *)head_row(&job->launch->out[3], queries->batch, queries->head, queries->first + i);
  memset(row, 0, (size_t)job->S * sizeof *row);
  EACH_RUN_OF(queries)
  memcpy(row + run->first, ds + run->column, (size_t)run->count * sizeof *ds);
}

// Turns a query's scores into its weights, and the weights' gradient into the scaled products'.
static void unweigh(const Job *job, const Buffers *at, const Queries *queries, int64_t i,
                    real along) {
  const real *lse = lse_of(job, job->launch->in[ATTENTION_LSE], queries, i);
  int64_t n = queries->n, seen = visible(job, queries, i);
  real *restrict p = at->p + i * n, *restrict dp = at->dp + i * n, *keep = at->keep;
  real top = lse[0], rest = job->terms == 2 ? lse[1] : 0;
  int64_t live = hide(p, seen, n);
  if (live < n) memset(dp + live, 0, (size_t)(n - live) * sizeof *dp);
  if (job->threshold) draw_keep(job, queries, queries->first + i, seen, keep);
  for (int64_t j = 0; job->threshold && j < seen; j++) dp[j] *= keep[j];
#pragma omp simd
  for (int64_t j = 0; j < live; j++) {
    p[j] = share_from_log(p[j] - top - rest);
    dp[j] = p[j] * (dp[j] - along);
  }
  for (int64_t j = 0; job->threshold && j < seen; j++) p[j] *= keep[j];
  if (caps(job)) loops[ROW_mul](seen, dp, dp, at->derivatives + i * n, NULL);
  if (job->launch->outputs > 3) store_mask_gradient(job, queries, i, dp);
}

static void backward_block(const Job *job, const Buffers *at, int64_t batch, int64_t head,
                           int64_t first) {
  const Array *const *in = job->launch->in;
  Queries queries = queries_from(job, at, batch, head, first);
  int64_t m = queries.m, D = job->D, E = job->E;
  Operand q = see_rows(at->q, in[ATTENTION_Q], batch, head, first, m);
  Operand g = see_rows(at->g, in[ATTENTION_UPSTREAM], batch, head, first, m);
  Operand y = see_rows(at->y, in[ATTENTION_OUT], batch, head, first, m);
  real along[BLOCK];
  for (int64_t i = 0; i < m; i++) along[i] = (real)dot(g.data + i * g.row, y.data + i * y.row, E);
  score(job, at, &queries, q, (Operand){at->k, D, 1});
  multiply_across(at, &queries, E, 1, g, (Operand){at->v, E, 1}, at->dp);
  for (int64_t i = 0; i < m; i++) unweigh(job, at, &queries, i, along[i]);
  add_by_key(at->dv, E, at, &queries, 1, at->p, g);
  add_by_key(at->dk, D, at, &queries, job->scale, at->dp, q);
  store_product(job->launch->out, at, &queries, job->scale, at->dp, (Operand){at->k, D, 1});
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
  parallel_share(job.items, job.cost, launch->outputs > 2 ? backward_groups : forward_heads, &job);
  return NULL;
}

const Kernel BUILT(attention_kernels)[] = {
    {"attention", attention, attention_workspace},
    {"attention_backward", attention, attention_workspace},
    {0},
};
