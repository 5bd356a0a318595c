// Transforms one line, as a matrix: down its columns, and then across its rows (the four-step
// method). A length with a large prime factor becomes a convolution with a chirp (Bluestein's).
#include <pthread.h>
#include <stdlib.h>

#include "cpu/fft.h"
#include "cpu/transpose.h"

// What is left of n without its factors up to `limit`.
static int64_t without_factors(int64_t n, int limit) {
  n >>= __builtin_ctzll((uint64_t)n);
  for (int factor = 3; factor <= limit && n > 1; factor += 2) {
    while (n % factor == 0) n /= factor;
  }
  return n;
}

// The squarest shape among those that waste the fewest lanes.
static void choose_shape(Method *m, int64_t length) {
  double least = 0;
  for (int64_t rows = 1; rows * rows <= length; rows++) {
    if (length % rows != 0) continue;
    int64_t columns = length / rows;
    double cost = (double)(round_up(rows, LANES) * round_up(columns, LANES) + rows + columns);
    if (rows > 1 && cost >= least) continue;
    least = cost;
    m->rows = rows;
    m->columns = columns;
  }
}

Method method_for(int64_t n, int64_t lines, bool are_neighbours) {
  enum { TILE_SIZE = LANES * LANES, SHORT = 256, LONG = 2048 };
  Method m = {n, n};
  int64_t length = n;
  if (without_factors(n, LARGEST_RADIX) > 1) {
    length = round_up(2 * n - 1, TILE_SIZE);
    while (without_factors(length, 5) > 1) length += TILE_SIZE;
  } else if (n < PACK_REALS || (are_neighbours && 2 * lines >= LANES) ||
             (lines >= LANES && n <= (n % TILE_SIZE == 0 ? SHORT : LONG))) {
    return m;
  }
  choose_shape(&m, length);
  return m;
}

// Between the steps, each block of LANES rows is one row of packs. The extra pack keeps those
// out of each other's sets in the cache.
static int64_t pitch_of(const Method *m) { return round_up(m->columns, LANES) + 1; }
static int64_t middle_packs(const Method *m) { return ceil_div(m->rows, LANES) * pitch_of(m); }

int64_t line_packs(const Method *m) {
  return m->columns ? middle_packs(m) + (is_chirp(m) ? m->rows * m->columns / LANES : 0) : 0;
}

// The columns of a longer line would push each other out of the cache, if all were asked for early.
static bool is_short(const Method *m) { return m->rows * m->columns <= 4096; }

typedef struct Job {
  const Plan *plan;
  Complex *to;
  const Complex *from;
  real scale;
  const Scratch *scratch;
  const Complex *factors;  // for `multiply`
  real before, after;      // -1 to conjugate its input, and its result
} Job;

static void down_columns(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  const Plan *plan = job->plan;
  int64_t rows = plan->method.rows, columns = plan->method.columns, pitch = pitch_of(&plan->method);
  Pack *packs = job->scratch->packs + part * spaced(rows);
  for (int64_t block = begin; block < end; block++) {
    int64_t first = block * LANES;
    lines_load(packs, rows,
               &(Lines){(Complex *)job->from + first, columns, 1, smaller(LANES, columns - first),
                        is_short(&plan->method) ? 0 : LANES});
    const Complex *next = job->from + (first + LANES < columns ? first + LANES : rows * columns);
    stages_run(&plan->down, packs, (Ahead){is_short(&plan->method) ? next : NULL, columns});
    const Complex *twiddles = plan->block_twiddles + block * rows;
    Pack *middle = job->scratch->line + first, square[LANES];
    for (int64_t top = 0; top < rows; top += LANES, middle += pitch) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < LANES; i++) {
        int64_t k = smaller(top + i, rows - 1);
        Pack twiddle = TIMES(plan->lane_twiddles[k], twiddles[k]), x = packs[plan->down.place[k]];
        square[i] = TIMES(x, twiddle);
      }
      transpose_block((real *)&middle->re, PACK_REALS, (const real *)&square->re, PACK_REALS);
      transpose_block((real *)&middle->im, PACK_REALS, (const real *)&square->im, PACK_REALS);
    }
  }
}

static void across_rows(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  const Plan *plan = job->plan;
  for (int64_t block = begin, rows = plan->method.rows; block < end; block++) {
    Pack *packs = job->scratch->line + block * pitch_of(&plan->method);
    Lines to = {job->to + block * LANES, rows, 1, smaller(LANES, rows - block * LANES),
                is_short(&plan->method) ? 6 * rows : LANES};
    stages_run(&plan->across, packs, (Ahead){is_short(&plan->method) ? to.data : NULL, rows});
    lines_store(&to, &plan->across, packs, job->scale);
  }
}

static void four_steps(const Plan *plan, Complex *to, const Complex *from, real scale,
                       const Scratch *scratch) {
  Job job = {plan, to, from, scale, scratch};
  int64_t rows = plan->method.rows, columns = plan->method.columns;
  each_item(scratch, ceil_div(columns, LANES), 4 * rows * LANES, down_columns, &job);
  each_item(scratch, ceil_div(rows, LANES), 4 * columns * LANES, across_rows, &job);
}

static void multiply(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  Job job = *(const Job *)context;
#pragma omp simd
  for (int64_t i = begin; i < end; i++) {
    real re = job.from[i].re, im = job.from[i].im * job.before;
    real c = job.factors[i].re, s = job.factors[i].im;
    job.to[i].re = re * c - im * s;
    job.to[i].im = (re * s + im * c) * job.after;
  }
}

// A chirp's own transforms all go forward: the inverse one is that of the conjugate, conjugated.
void transform_line(const Plan *plan, Complex *to, const Complex *from, real scale,
                    const Scratch *scratch) {
  const Method *m = &plan->method;
  if (!is_chirp(m)) return four_steps(plan, to, from, scale, scratch);
  int64_t length = m->rows * m->columns;
  Complex *padded = (Complex *)(scratch->line + middle_packs(m));
  each_item(scratch, m->n, 2, multiply, &(Job){plan, padded, from, .factors = plan->chirp, 1, 1});
  memset(padded + m->n, 0, (size_t)(length - m->n) * sizeof *padded);
  four_steps(plan, padded, padded, scale, scratch);
  each_item(scratch, length, 2, multiply,
            &(Job){plan, padded, padded, .factors = plan->response, 1, -1});
  four_steps(plan, padded, padded, 1, scratch);
  each_item(scratch, m->n, 2, multiply, &(Job){plan, to, padded, .factors = plan->chirp, -1, 1});
}

static bool make_twiddles(Plan *plan, bool is_inverse) {
  int64_t rows = plan->method.rows, columns = plan->method.columns,
          blocks = ceil_div(columns, LANES);
  plan->lane_twiddles = aligned_alloc(sizeof(Pack), (size_t)rows * sizeof(Pack));
  plan->block_twiddles = malloc((size_t)(blocks * rows) * sizeof(Complex));
  if (!plan->lane_twiddles || !plan->block_twiddles) return false;
  for (int64_t k = 0; k < rows; k++) {
    Complex roots[LANES];
    for (int lane = 0; lane < LANES; lane++)
      roots[lane] = unit_root(k * lane, rows * columns, is_inverse);
    plan->lane_twiddles[k] = pack_load(roots);
    for (int64_t b = 0; b < blocks; b++)
      plan->block_twiddles[b * rows + k] = unit_root(k * b * LANES, rows * columns, is_inverse);
  }
  return stages_make(&plan->across, columns, is_inverse);
}

static bool make_chirp(Plan *plan) {
  const Method *m = &plan->method;
  int64_t n = m->n, length = m->rows * m->columns;
  Complex *chirp = plan->chirp = malloc((size_t)n * sizeof *chirp);
  Complex *response = plan->response = calloc((size_t)length, sizeof *response);
  Pack *packs = malloc((size_t)(m->rows + middle_packs(m)) * sizeof *packs);
  bool is_made = chirp && response && packs;
  for (int64_t k = 0, square = 0; is_made && k < n; square = (square + 2 * k + 1) % (2 * n), k++) {
    chirp[k] = unit_root(square, 2 * n, m->is_inverse);
    response[k] = response[(length - k) % length] = (Complex){chirp[k].re, -chirp[k].im};
  }
  if (is_made)
    four_steps(plan, response, response, 1 / (real)length, &(Scratch){packs, packs + m->rows});
  free(packs);
  return is_made;
}

static bool make_twists(Plan *plan) {
  int64_t n = plan->method.n, count = n / 2 + 1;
  plan->twists = malloc(4 * (size_t)count * sizeof(real));
  for (int64_t k = 0; plan->twists && k < count; k++) {
    Complex twist = unit_root(2 * k + n, 4 * n, plan->method.is_inverse);
    plan->twists[2 * k] = plan->twists[2 * k + 1] = twist.re;
    plan->twists[2 * (count + k)] = -twist.im;
    plan->twists[2 * (count + k) + 1] = twist.im;
  }
  return plan->twists != NULL;
}

void plan_return(Plan *plan) {
  if (!plan || --plan->references > 0) return;
  void *tables[] = {plan->down.roots,   plan->down.place,    plan->across.roots,
                    plan->across.place, plan->lane_twiddles, plan->block_twiddles,
                    plan->chirp,        plan->response,      plan->twists};
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) free(tables[i]);
  free(plan);
}

static Plan *make_plan(const Method *m) {
  Plan *plan = malloc(sizeof *plan);
  if (!plan) return NULL;
  *plan = (Plan){*m, .references = 1};
  bool is_inverse = m->is_inverse && !is_chirp(m);
  if (stages_make(&plan->down, m->rows, is_inverse) &&
      (!m->columns || make_twiddles(plan, is_inverse)) && (!is_chirp(m) || make_chirp(plan)) &&
      (!m->is_half || make_twists(plan))) {
    return plan;
  }
  plan_return(plan);
  return NULL;
}

static bool are_same(const Method *a, const Method *b) {
  return a->n == b->n && a->columns == b->columns && a->is_inverse == b->is_inverse &&
         a->is_half == b->is_half;
}

// The latest plans are kept, newest first. Past the first few, they have a limit on their lengths.
Plan *plan_take(const Method *method) {
  enum { KEPT = 32, ALWAYS_KEPT = 2, KEPT_LENGTH = 1 << 23 };
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static Plan *kept[KEPT];
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < KEPT - 1 && !(kept[at] && are_same(&kept[at]->method, method))) at++;
  Plan *plan = kept[at];
  if (!plan || !are_same(&plan->method, method)) {
    plan_return(plan);
    plan = make_plan(method);
  }
  memmove(kept + 1, kept, (size_t)at * sizeof(Plan *));
  if ((kept[0] = plan)) plan->references++;
  for (int64_t i = 0, length = 0; i < KEPT; i++) {
    length += kept[i] ? kept[i]->method.n : 0;
    if (i < ALWAYS_KEPT || length <= KEPT_LENGTH) continue;
    plan_return(kept[i]);
    kept[i] = NULL;
  }
  pthread_mutex_unlock(&lock);
  return plan;
}
