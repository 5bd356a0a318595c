// Fourier transforms, a dimension at a time. An even number of real values is transformed as half
// as many complex ones.
#include "cpu/fft.h"

#include "ops/fft.h"

// The transforms along the middle of [outer, length, inner].
typedef struct Pass {
  FftKind kind;
  int64_t outer, length, inner;
  Method method;
  real sign;       // of the imaginary parts of a half spectrum
  int64_t width;   // lines that are transformed together
  int64_t items;   // groups of those
  bool is_staged;  // lines are first copied, as contiguous complex ones
  bool spreads;    // each line is shared among the threads
  int parts;
  // The rest is for running.
  Plan *plan;
  const real *from;
  real *to, scale;
  Pack *scratch;
} Pass;

enum { COST = 8, LONG_LINE = 1 << 14 };

static Pass pass_of(const Fft *f, int dim) {
  bool is_real = f->kind != COMPLEX_FFT && dim == f->rank - 1;
  Pass p = {is_real ? f->kind : COMPLEX_FFT, f->outer, f->size[dim], f->inner};
  for (int d = 0; d < f->rank; d++) {
    bool is_halved = f->kind != COMPLEX_FFT && d == f->rank - 1;
    if (d != dim) *(d < dim ? &p.outer : &p.inner) *= is_halved ? f->size[d] / 2 + 1 : f->size[d];
  }
  bool is_half = is_real && p.length % 2 == 0;
  p.method = method_for(p.length / (1 + is_half), p.inner > 1 ? p.inner : p.outer, p.inner > 1);
  p.method.is_inverse = is_half ? f->kind == HALF_TO_REAL : f->is_inverse;
  p.sign = f->is_conjugated ? -1 : 1;
  p.method.is_half = is_half;
  p.width = p.method.columns ? 1 : LANES;
  p.items = p.inner > 1 ? p.outer * ceil_div(p.inner, p.width) : ceil_div(p.outer, p.width);
  p.is_staged = is_real ? !is_half : p.inner > 1 && p.method.columns;
  p.spreads = p.method.columns && p.method.n >= LONG_LINE && p.items < 2 * (int64_t)cpu_threads();
  p.parts = p.spreads ? 1 : parallel_parts(p.items, COST * p.width * p.method.n);
  return p;
}

// A part's scratch has the packs for the stages, then those for a line, and then the staged lines.
static int64_t stage_packs(const Pass *p) {
  return p->spreads ? spaced(p->method.rows) * cpu_threads() : p->method.rows;
}

static int64_t part_packs(const Pass *p) {
  int64_t staged = p->is_staged ? ceil_div(p->width * p->length, LANES) : 0;
  return spaced(stage_packs(p) + line_packs(&p->method) + staged);
}

typedef struct Tangle {
  const Plan *plan;
  Complex *to;
  const Complex *from;
  real before, after;  // -1 to conjugate the input, and the result
} Tangle;

enum { PAIRS = LANES / 2 };  // the complex numbers in a vector

INLINE Vector reversed(Vector v) { return shuffle(v, v, (LANES - 1 - lane_numbers()) ^ 1); }

// Multiplies imaginary parts by `sign`.
INLINE Vector signs(real sign) {
  return 1 + (sign - 1) * __builtin_convertvector(lane_numbers() & 1, Vector);
}

// Frequencies k and n - k of the complex line hold those of its even and its odd real values, from
// which those of all the values follow, doubled. With the inverse's twists, this goes the other
// way.
static void untangle(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Tangle *t = context;
  int64_t n = t->plan->method.n, k = begin + 1;
  const real *re = t->plan->twists, *im = re + 2 * (n / 2 + 1), *from = &t->from->re;
  real *to = &t->to->re;
  Vector before = signs(t->before), after = signs(t->after), conjugate = signs(-1);
  for (; k + PAIRS - 1 <= end; k += PAIRS) {
    int64_t mirror = 2 * (n - k - PAIRS + 1);
    Vector a = vector_at(from, 2 * k) * before, b = reversed(vector_at(from, mirror));
    Vector even = a + b * (before * conjugate), odd = a - b * (before * conjugate);
    odd = odd * vector_at(re, 2 * k) + swap_lanes(odd, 1) * vector_at(im, 2 * k);
    *(Vector *)(to + mirror) = reversed((even - odd) * (after * conjugate));
    *(Vector *)(to + 2 * k) = (even + odd) * after;
  }
  for (; k <= end; k++) {
    Complex a = t->from[k], b = t->from[n - k], twist = {re[2 * k], im[2 * k + 1]};
    Complex even = {a.re + b.re, (a.im - b.im) * t->before},
            odd = {a.re - b.re, (a.im + b.im) * t->before};
    odd = TIMES(odd, twist);
    t->to[n - k] = (Complex){even.re - odd.re, (odd.im - even.im) * t->after};
    t->to[k] = (Complex){even.re + odd.re, (even.im + odd.im) * t->after};
  }
}

static void transform(const Pass *p, const Lines *to, const Lines *from, real scale,
                      const Scratch *scratch) {
  if (p->method.columns) return transform_line(p->plan, to->data, from->data, scale, scratch);
  lines_load(scratch->packs, p->method.n, from);
  stages_run(&p->plan->down, scratch->packs, (Ahead){0});
  lines_store(to, &p->plan->down, scratch->packs, scale);
}

static void transform_halves(const Pass *p, int64_t first, int64_t count, const Scratch *scratch) {
  int64_t n = p->method.n, from_next = n + (p->kind == HALF_TO_REAL),
          to_next = n + (p->kind == REAL_TO_HALF);
  Lines from = {(Complex *)p->from + first * from_next, 1, from_next, count};
  Lines to = {(Complex *)p->to + first * to_next, 1, to_next, count};
  if (p->kind == REAL_TO_HALF) transform(p, &to, &from, p->scale / 2, scratch);
  for (int64_t i = 0; i < count; i++) {
    Complex *y = to.data + i * to_next,
            *x = p->kind == REAL_TO_HALF ? y : from.data + i * from_next;
    Tangle tangle = {p->plan, y, x, x == y ? 1 : p->sign, x == y ? p->sign : 1};
    each_item(scratch, n / 2, 4, untangle, &tangle);
    if (p->kind == REAL_TO_HALF) {
      y[n] = (Complex){2 * (x->re - x->im), 0};
      y[0] = (Complex){2 * (x->re + x->im), 0};
    } else {
      y[0] = (Complex){x[0].re + x[n].re, x[0].re - x[n].re};
    }
  }
  if (p->kind == HALF_TO_REAL) transform(p, &to, &to, p->scale, scratch);
}

// Where a line starts in a complex transform.
static int64_t start_of(const Pass *p, int64_t line) {
  if (p->inner == 1) return line * p->length;
  return line / p->inner * p->length * p->inner + line % p->inner;
}

static void stage_in(const Pass *p, Complex *restrict staged, int64_t line) {
  int64_t n = p->length, half = n / 2 + 1;
  const Complex *from =
      (const Complex *)p->from + (p->kind == COMPLEX_FFT ? start_of(p, line) : line * half);
  if (p->kind == COMPLEX_FFT) {
    for (int64_t j = 0; j < n; j++) staged[j] = from[j * p->inner];
  } else if (p->kind == REAL_TO_HALF) {
    for (int64_t j = 0; j < n; j++) staged[j] = (Complex){p->from[line * n + j], 0};
  } else {  // the real part is the same if the upper half is left out, and the lower one doubled
    staged[0] = (Complex){from->re, 0};
    for (int64_t j = 1; j < half; j++) staged[j] = (Complex){2 * from[j].re, 2 * from[j].im};
    memset(staged + half, 0, (size_t)(n - half) * sizeof *staged);
  }
}

static void stage_out(const Pass *p, const Complex *restrict staged, int64_t line) {
  int64_t n = p->length, half = n / 2 + 1;
  if (p->kind == COMPLEX_FFT) {
    Complex *to = (Complex *)p->to + start_of(p, line);
    for (int64_t k = 0; k < n; k++) to[k * p->inner] = staged[k];
  } else if (p->kind == REAL_TO_HALF) {
    Complex *to = memcpy((Complex *)p->to + line * half, staged, (size_t)half * sizeof *staged);
    to->im = 0;
  } else {
    for (int64_t k = 0; k < n; k++) p->to[line * n + k] = staged[k].re;
  }
}

static void run_items(const void *context, int64_t begin, int64_t end, int part) {
  const Pass own = *(const Pass *)context, *p = &own;  // away from the caller's busy stack
  Pack *packs = p->scratch + part * part_packs(p);
  Scratch scratch = {packs, packs + stage_packs(p), p->spreads};
  Complex *staged = (Complex *)(scratch.line + line_packs(&p->method));
  // A group's lines are evenly spaced, so it keeps to one run of them.
  int64_t run = p->inner > 1 ? p->inner : p->outer, groups = ceil_div(run, p->width);
  int64_t outer = begin / groups, at = begin % groups * p->width;
  for (int64_t item = begin; item < end; item++, at += p->width) {
    if (at >= run) outer++, at = 0;
    int64_t first = outer * run + at, count = smaller(p->width, run - at);
    if (p->is_staged) {
      Lines lines = {staged, 1, p->length, count};
      for (int64_t i = 0; i < count; i++) stage_in(p, staged + i * p->length, first + i);
      transform(p, &lines, &lines, p->scale, &scratch);
      for (int64_t i = 0; i < count; i++) stage_out(p, staged + i * p->length, first + i);
    } else if (p->kind == COMPLEX_FFT) {
      int64_t start = start_of(p, first), next = p->inner > 1 ? 1 : p->length;
      transform(p, &(Lines){(Complex *)p->to + start, p->inner, next, count, LANES},
                &(Lines){(Complex *)p->from + start, p->inner, next, count, LANES}, p->scale,
                &scratch);
    } else {
      transform_halves(p, first, count, &scratch);
    }
  }
}

typedef struct Mirroring {
  const Fft *f;
  Complex *whole;
  const Complex *half;
} Mirroring;

// The spectrum of real numbers is the conjugate of itself with every frequency negated.
static void mirror_rows(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Mirroring *m = context;
  int64_t n = m->f->size[m->f->rank - 1], half = n / 2 + 1;
  for (int64_t row = begin; row < end; row++) {
    int64_t other = row, k = half;
    for (int64_t d = m->f->rank - 2, below = 1; d >= 0; below *= m->f->size[d--]) {
      int64_t at = row / below % m->f->size[d];
      if (at > 0) other += (m->f->size[d] - 2 * at) * below;
    }
    Complex *to = memcpy(m->whole + row * n, m->half + row * half, (size_t)half * sizeof *to);
    const Complex *from = m->half + other * half;
    for (; k + PAIRS <= n; k += PAIRS)
      *(Vector *)(to + k) = reversed(vector_at(&from[n - k - PAIRS + 1].re, 0)) * signs(-1);
    for (; k < n; k++) to[k] = (Complex){from[n - k].re, -from[n - k].im};
  }
}

// For a half spectrum that is neither the input nor the output.
static int64_t spectrum_packs(const Launch *launch, const Fft *f) {
  int64_t n = f->size[f->rank - 1];
  if (f->is_mirrored) return ceil_div(array_count(launch->out) / n * (n / 2 + 1), LANES);
  return f->kind == HALF_TO_REAL && f->rank > 1 ? ceil_div(array_count(launch->in[0]), LANES) : 0;
}

static size_t fft_workspace(const Launch *launch) {
  Fft f = fft_of(launch);
  int64_t most = 0;
  for (int dim = 0; dim < f.rank; dim++) {
    Pass p = pass_of(&f, dim);
    most = larger(most, p.parts * part_packs(&p));
  }
  return (size_t)(most + spectrum_packs(launch, &f) + 1) * sizeof(Pack);  // one is for alignment
}

static Error fft(const Launch *launch) {
  Fft f = fft_of(launch);
  Pack *spectrum = (Pack *)(launch->workspace + -(uintptr_t)launch->workspace % sizeof(Pack));
  const real *from = (const real *)launch->in[0]->data;
  for (int turn = 0; turn < f.rank; turn++) {
    Pass p = pass_of(&f, f.kind == HALF_TO_REAL ? turn : f.rank - 1 - turn);
    bool is_last = turn == f.rank - 1;
    p.from = from;
    from = p.to = f.is_mirrored || (f.kind == HALF_TO_REAL && !is_last) ? (real *)spectrum
                                                                        : (real *)launch->out->data;
    p.scale = is_last ? (real)f.scale : 1;
    p.scratch = spectrum + spectrum_packs(launch, &f);
    p.plan = plan_take(&p.method);
    if (!p.plan) return OUT_OF_HOST_MEMORY;
    if (p.spreads) run_items(&p, 0, p.items, 0);
    if (!p.spreads) parallel_for(p.items, COST * p.width * p.method.n, run_items, &p);
    plan_return(p.plan);
  }
  Mirroring mirroring = {&f, (Complex *)launch->out->data, (const Complex *)spectrum};
  int64_t n = f.size[f.rank - 1];
  if (f.is_mirrored) parallel_for(array_count(launch->out) / n, n, mirror_rows, &mirroring);
  return NULL;
}

const Kernel BUILT(fft_kernels)[] = {{"fft", fft, fft_workspace}, {0}};
