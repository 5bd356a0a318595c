// Draws tokens. top_k and top_p find their last token by radix selection, and drop the rest.
#include "ops/tokens.h"

#include "cpu/maths.h"

typedef __typeof__(_Generic((real)0, float : (uint32_t)0, default : (uint64_t)0)) Key;

enum { KEY_BITS = 8 * sizeof(Key), DIGIT = 11, BINS = 1 << DIGIT, RUN = 256, BUFFERS = 4 };

// Those that are still in the draw, in the order of their ids.
typedef struct Tokens {
  int64_t count;
  real *logits, *weights;
  Key *ids, *open;  // the second is scratch
} Tokens;

// The likelier token has the lower key.
INLINE Key key_of(real logit) {
  Key bits = 0;
  logit += 0;  // -0 is 0
  memcpy(&bits, &logit, sizeof bits);
  return bits >> (KEY_BITS - 1) ? bits : bits ^ (Key)-1 >> 1;
}

INLINE void move(Tokens *tokens, int64_t to, int64_t from) {
  tokens->logits[to] = tokens->logits[from], tokens->weights[to] = tokens->weights[from];
  tokens->ids[to] = tokens->ids[from];
}

// Drops the tokens whose logit or weight is below `least`, which is fast where most are.
static void keep_from(Tokens *tokens, const real *by, real least) {
  enum { FEW = 16 };
  int64_t kept = 0, count = tokens->count;
  for (int64_t at = 0; at < count; at += FEW) {
    int matches = at + FEW > count;
    for (int i = 0; i < FEW && at + FEW <= count; i++) matches += by[at + i] >= least;
    for (int64_t i = at; matches > 0 && i < smaller(at + FEW, count); i++) {
      bool is_kept = by[i] >= least;
      move(tokens, kept, i), kept += is_kept;
    }
  }
  tokens->count = kept;
}

// Keeps the fewest of the likeliest tokens whose weights add up to `bound`.
static void keep_likeliest(Tokens *tokens, double bound) {
  real *logits = tokens->logits, *weights = tokens->weights;
  Key *open = tokens->open, last = 0;
  int64_t count = tokens->count, kept = 0;
  for (int64_t i = 0; i < count; i++) open[i] = (Key)i;
  for (int above = KEY_BITS; above > 0; above -= DIGIT) {
    int shift = above > DIGIT ? above - DIGIT : 0, mask = (1 << (above - shift)) - 1, bin = 0;
    double sums[BINS] = {0};
    for (int64_t i = 0; i < count; i++) {
      sums[key_of(logits[open[i]]) >> shift & mask] += weights[open[i]];
    }
    while (mask > 0 && sums[mask] == 0) mask--;  // rounding may leave the bound out of reach
    while (bin < mask && sums[bin] < bound) bound -= sums[bin++];
    last |= (Key)bin << shift;
    int64_t left = 0;
    for (int64_t i = 0; i < count; i++) {
      open[left] = open[i];
      left += key_of(logits[open[i]]) >> shift == last >> shift;
    }
    count = left;
  }
  for (int64_t i = 0; i < tokens->count; i++) {
    Key key = key_of(logits[i]);
    bool is_kept = key < last;
    if (key == last && bound > 0) is_kept = true, bound -= weights[i];
    move(tokens, kept, i), kept += is_kept;
  }
  tokens->count = kept;
}

// At least k tokens reach the lowest of the maxima of k stretches.
static void keep_top_k(Tokens *tokens, int64_t k) {
  real least = INFINITY;
  for (int64_t i = 0, length = tokens->count / k; i < k; i++) {
    least = fmin(least, max_of(tokens->logits + i * length, length, -INFINITY));
  }
  for (int64_t i = 0; i < tokens->count; i++) tokens->weights[i] = 1;
  keep_from(tokens, tokens->logits, least);
  keep_likeliest(tokens, (double)k);
}

// The tokens that weigh less than an even share of what is left out are surely in that.
static void keep_top_p(Tokens *tokens, double p) {
  double total = (double)sum_of(tokens->weights, tokens->count);
  keep_from(tokens, tokens->weights, (real)(0.99 * (1 - p) * total / (double)tokens->count));
  keep_likeliest(tokens, fmax(p * total, 1.));
}

// The first place at which the weights add up to more than this share of them all.
static int64_t pick(const real *weights, int64_t count, double share) {
  double left = share * (double)sum_of(weights, count);
  int64_t at = 0;
  for (; at + RUN < count; at += RUN) {
    double sum = (double)sum_of(weights + at, RUN);
    if (sum > left) break;
    left -= sum;
  }
  while (at < count - 1 && (left -= weights[at]) >= 0) at++;
  while (weights[at] == 0) at--;  // after rounding
  return at;
}

static int64_t draw(Tokens *tokens, real top, const double *settings) {
  real *logits = tokens->logits, *weights = tokens->weights;
  real rate = (real)(1 / settings[DRAW_TEMPERATURE]), least = (real)settings[DRAW_MIN_P];
  for (int64_t i = 0, n = tokens->count; i < n; i++) tokens->ids[i] = (Key)i + 1;
  if (settings[DRAW_TOP_K] >= 1 && settings[DRAW_TOP_K] < (double)tokens->count) {
    keep_top_k(tokens, (int64_t)settings[DRAW_TOP_K]);
  }
  int64_t count = tokens->count;
#pragma omp simd
  for (int64_t i = 0; i < count; i++) weights[i] = share_of((logits[i] - top) * rate);
  if (settings[DRAW_TOP_P] < 1) keep_top_p(tokens, settings[DRAW_TOP_P]);
  count = tokens->count;
  for (int64_t i = 0; least > 0 && i < count; i++) weights[i] = weights[i] < least ? 0 : weights[i];
  return (int64_t)tokens->ids[pick(weights, count, settings[DRAW_UNIFORM])];
}

// The place of the first that equals `x`, or with `nan`, of the first NaN; `count` if none.
INLINE int64_t find(const real *all, int64_t count, real x, bool nan) {
  int64_t at = 0;
  for (; at + RUN <= count; at += RUN) {
    int matches = 0;
    for (int64_t i = at; i < at + RUN; i++) matches += nan ? all[i] != all[i] : all[i] == x;
    if (matches > 0) break;
  }
  while (at < count && !(nan ? all[at] != all[at] : all[at] == x)) at++;
  return at;
}

static int64_t outcome_of(const Launch *launch, int64_t row, real *scratch) {
  int64_t count = launch->in[0]->shape[1];
  const double *settings =
      launch->in[1] ? (const double *)launch->in[1]->data + row * DRAW_SETTINGS : NULL;
  const real *logits = span_load(scratch, launch->in[0], row * count, count);
  if (find(logits, count, 0, true) < count) return BAD_LOGITS;
  real top = max_of(logits, count, -INFINITY);
  if (top == -INFINITY) return NO_TOKEN_LEFT;
  if (!settings || !(settings[DRAW_TEMPERATURE] > 0)) return find(logits, count, top, false) + 1;
  if (top == INFINITY) return BAD_LOGITS;
  if (logits != scratch) memcpy(scratch, logits, (size_t)count * sizeof(real));
  Key *keys = (Key *)(scratch + 2 * count);
  return draw(&(Tokens){count, scratch, scratch + count, keys, keys + count}, top, settings);
}

static void draw_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  real *scratch = scratch_of(launch, part, BUFFERS * launch->in[0]->shape[1]);
  for (int64_t row = begin; row < end; row++) {
    int64_t outcome = outcome_of(launch, row, scratch);
    ((int64_t *)launch->out[0].data)[row] = larger(outcome, 1);
    ((int64_t *)launch->out[1].data)[row] = outcome;
  }
}

static size_t draw_workspace(const Launch *launch) { return row_scratch_bytes(launch, BUFFERS); }

static Error draw_tokens(const Launch *launch) {
  parallel_rows(launch, draw_rows);
  return NULL;
}

const Kernel BUILT(tokens_kernels)[] = {{"draw_tokens", draw_tokens, draw_workspace}, {0}};
