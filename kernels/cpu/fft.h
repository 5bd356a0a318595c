// The parts of the CPU's Fourier transform. All its arithmetic is on vectors whose lanes belong to
// different lines: lines of the batch, or the columns and then the rows of one long line.
#pragma once

#include "cpu/tile.h"

typedef struct Complex {
  real re, im;
} Complex;

// One element of each of LANES lines.
typedef struct Pack {
  Vector re, im;
} Pack;

enum { PACK_REALS = 2 * LANES };

// `a` is a Complex or a Pack, and `b` the same or a Complex.
#define TIMES(a, b) \
  ((__typeof__(a)){(a).re * (b).re - (a).im * (b).im, (a).re * (b).im + (a).im * (b).re})

// AVX2 shuffles two vectors quickly only within their halves, which are then traded as wholes.
enum { RUN = VECTOR_BYTES == 32 ? LANES / 2 : LANES };

INLINE void trade_halves(Vector *low, Vector *high) {
  if ((int)RUN == LANES) return;
  Mask places = lane_numbers() + (lane_numbers() & RUN);
  Vector first = shuffle(*low, *high, places);
  *high = shuffle(*low, *high, places + RUN);
  *low = first;
}

INLINE Pack pack_load(const Complex *from) {
  Vector low = vector_at(&from->re, 0), high = vector_at(&from->re, LANES);
  trade_halves(&low, &high);
  Mask lanes = lane_numbers(), at = 2 * (lanes % RUN);
  Mask places = lanes / RUN * RUN + at % RUN + at / RUN * LANES;
  return (Pack){shuffle(low, high, places), shuffle(low, high, places + 1)};
}

INLINE void pack_store(Complex *to, Pack pack) {
  Mask lanes = lane_numbers(), places = lanes / RUN * RUN + lanes % RUN / 2 + lanes % 2 * LANES;
  Vector low = shuffle(pack.re, pack.im, places),
         high = shuffle(pack.re, pack.im, places + RUN / 2);
  trade_halves(&low, &high);
  ((Vector *)to)[0] = low;
  ((Vector *)to)[1] = high;
}

// exp(-2 pi i k / n), or for an inverse transform its conjugate.
#define unit_root BUILT(unit_root)
Complex unit_root(int64_t k, int64_t n, bool is_inverse);

enum { LARGEST_RADIX = 101, MOST_STAGES = 32 };

// A transform of packs in place, by decimation in frequency.
typedef struct Stages {
  int64_t n;
  int count, radix[MOST_STAGES];
  int64_t step[MOST_STAGES];  // between the packs of a butterfly
  Complex *roots;             // for each stage: the roots of its radix, and then its twiddles
  int64_t *place;  // where each frequency is left; the inverse transform differs only in this
} Stages;

// Up to LANES lines in memory. One of the two steps is 1.
typedef struct Lines {
  Complex *data;
  int64_t step, next;  // from one element to another, and from one line to another
  int64_t count;
  int64_t ahead;  // to the elements that come next, which a processor may not foresee
} Lines;

// Memory that is asked for during the last stage, a pack's worth for each pack, so that it arrives
// while there is arithmetic to do.
typedef struct Ahead {
  const Complex *data;  // NULL for none
  int64_t step;
} Ahead;

#define stages_make BUILT(stages_make)
#define stages_run BUILT(stages_run)
#define lines_load BUILT(lines_load)
#define lines_store BUILT(lines_store)
bool stages_make(Stages *stages, int64_t n, bool is_inverse);  // false if memory is full
void stages_run(const Stages *stages, Pack *packs, Ahead ahead);
void lines_load(Pack *packs, int64_t n, const Lines *from);
void lines_store(const Lines *to, const Stages *stages, const Pack *packs, real scale);

// How lines of `n` complex numbers are transformed.
typedef struct Method {
  int64_t n;
  int64_t rows,
      columns;  // of one line, which for a chirp is padded; with no columns, lanes are lines
  bool is_inverse;
  bool is_half;  // the line holds 2n real numbers
} Method;

static inline bool is_chirp(const Method *m) { return m->rows * m->columns > m->n; }

typedef struct Plan {
  Method method;
  Stages down, across;
  Pack *lane_twiddles;  // between those two, each is one of these times one of the next
  Complex *block_twiddles;
  Complex *chirp, *response;
  real *twists;  // see `untangle`: each real part twice; then each imaginary one, negated and as it
                 // is
  _Atomic int references;
} Plan;

// A processor fetches ahead of its accesses, into the next page too. So threads whose scratch is
// any nearer than this take it from each other.
static inline int64_t spaced(int64_t packs) {
  enum { PAGE = 4096 / sizeof(Pack) };
  return round_up(packs, PAGE) + 2 * (int64_t)PAGE;
}

// What a line is transformed in.
typedef struct Scratch {
  Pack *packs;  // `spaced(rows)` of them for each part
  Pack *line;
  bool spreads;  // over the threads
} Scratch;

static inline void each_item(const Scratch *s, int64_t count, int64_t cost, Task task,
                             const void *job) {
  if (s->spreads) return parallel_for(count, cost, task, job);
  task(job, 0, count, 0);
}

#define method_for BUILT(method_for)
#define line_packs BUILT(line_packs)
#define plan_take BUILT(plan_take)
#define plan_return BUILT(plan_return)
#define transform_line BUILT(transform_line)
Method method_for(int64_t n, int64_t lines, bool are_neighbours);
int64_t line_packs(const Method *method);  // that `Scratch.line` needs
Plan *plan_take(const Method *method);     // NULL if memory is full
void plan_return(Plan *plan);

// For a plan with columns. `to` may be `from`.
void transform_line(const Plan *plan, Complex *to, const Complex *from, real scale,
                    const Scratch *scratch);
