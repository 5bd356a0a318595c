// Convolutions. A block of stops is unfolded into a thread's scratch memory, where a GEMM reads it
// from the cache. Depthwise ones run along the channels, and need no GEMM.
#include "cpu/panels.h"
#include "cpu/pixels.h"
#include "cpu/share.h"
#include "cpu/winograd.h"

enum { BLOCK_REALS = 1 << 17, FEWEST_ROWS = 96, MOST_ROWS = 1536, FLOPS_AN_ELEMENT = 16 };
enum { FORWARD_REALS = 1 << 19, FORWARD_ROWS = 240 };         // see `plan_stops`
enum { SHARES = 32, NARROWEST = 128, BAND_REALS = 1 << 21 };  // see `plan`

typedef struct Job {
  const Launch *launch;
  Convolution c;
  real *stops, *places, *weight;  // the operands, or copies of them as `real`
  real *sums;                     // of the weight's gradient, one for each band
  int64_t rows, blocks;           // the stops of a block, and how many blocks there are
  int64_t bands, slices;          // of the stops, and of the channels or taps of a group
  int64_t items, cost;
  Epilogue epilogue;
  int64_t *held;            // for each part, the block that it has unfolded, from 1
  int64_t copies, scratch;  // in reals: all that is shared, and each part's own
} Job;

typedef struct Range {
  int64_t begin, end;
} Range;

static Range share_of(int64_t count, int64_t shares, int64_t i) {
  return (Range){count * i / shares, count * (i + 1) / shares};
}

static int64_t copied_reals(const Array *a) {
  return a->dtype == COMPUTE ? 0 : round_up(array_count(a), 16);
}

// Whether the weight is copied to [O, T, C / G], for BLAS.
static bool is_reordered(const Convolution *c) { return !USES_PANELS && has_taps_last(c); }

// Each block of stops packs the weight again, so a few stops are shared out by their outputs.
static void plan_stops(Job *job) {
  const Convolution *c = &job->c;
  int64_t depth = c->w.taps * c->inputs, stops = c->samples * c->w.stops, threads = cpu_threads();
  job->blocks = ceil_div(stops, smaller(larger(FORWARD_REALS / depth, STRIP), FORWARD_ROWS));
  if (job->blocks > threads) job->blocks = smaller(round_up(job->blocks, threads), stops);
  job->rows = ceil_div(stops, job->blocks);
  job->slices = slices_for(job->blocks * c->groups, ceil_div(c->outputs, PANEL));
  job->items = job->blocks * c->groups * job->slices;
}

// Other work is cut into about SHARES items, whatever the number of threads, as the order of sums
// depends on it.
static Job plan(const Launch *launch) {
  Job job = {launch, convolution_of(launch), .bands = 1, .slices = 1};
  const Convolution *c = &job.c;
  int64_t depth = c->w.taps * c->inputs, weights = array_count(c->weight);
  int64_t stops = (launch->variant == TO_PLACES ? 1 : c->samples) * c->w.stops;
  int64_t groups = is_depthwise(c) ? 1 : c->groups;
  job.blocks = ceil_div(stops, smaller(larger(BLOCK_REALS / depth, FEWEST_ROWS), MOST_ROWS));
  job.rows = ceil_div(stops, job.blocks);
  job.items = job.blocks * groups;
  if (launch->variant == TO_WEIGHT) {
    if (!is_depthwise(c)) job.slices = larger(smaller(c->w.taps, depth / NARROWEST), 1);
    job.bands = smaller(ceil_div(SHARES, groups * job.slices), job.blocks);
    job.bands = larger(smaller(job.bands, BAND_REALS / weights), 1);
    job.items = job.bands * job.slices * groups;
  } else if (is_depthwise(c)) {
    job.items = array_count(launch->out) / c->groups;
  } else if (launch->variant == TO_PLACES) {
    job.bands = ceil_div(c->samples, ceil_div(FEWEST_ROWS * 4L, c->w.stops));
    job.slices = smaller(ceil_div(SHARES / 4, job.bands * groups), ceil_div(c->inputs, 64));
    job.rows = smaller(larger(job.rows, FEWEST_ROWS * 4L), c->samples * c->w.stops);
    job.items = job.bands * job.slices * groups;
  } else if (USES_PANELS) {
    plan_stops(&job);
  }
  double work = (double)weights * (double)(c->samples * c->w.stops) / (double)job.items;
  job.cost =
      (int64_t)smaller((int64_t)(work / (is_depthwise(c) ? 2 : FLOPS_AN_ELEMENT)), GRAIN) + 1;
  job.copies = copied_reals(c->stops) + copied_reals(c->places) + copied_reals(c->weight);
  if (is_reordered(c)) job.copies += round_up(weights, 16);
  if (launch->variant == TO_WEIGHT) job.copies += round_up((job.bands - 1) * weights, 16);
  int64_t side = larger(larger(depth, c->outputs), job.rows);
  int64_t packed =
      launch->variant == TO_STOPS ? filters_scratch(depth, c->w.taps) : gemm_scratch(side, side);
  job.scratch = is_depthwise(c) ? 0 : round_up(job.rows * depth, 16) + packed;
  return job;
}

// Runs are often too short to repay a call or a loop's set-up, so the last piece overlaps the
// others.
INLINE void copy_reals(real *restrict to, const real *restrict from, int64_t n) {
  if (n >= LANES) {
    for (int64_t i = 0; i < n - LANES; i += LANES) *(Vector *)(to + i) = vector_at(from, i);
    *(Vector *)(to + n - LANES) = vector_at(from, n - LANES);
  } else if (n < 4) {
    to[0] = from[0], to[n / 2] = from[n / 2], to[n - 1] = from[n - 1];
  } else {
    for (int64_t i = 0; i < n; i += 4) {
      memcpy(to + smaller(i, n - 4), from + smaller(i, n - 4), 4 * sizeof *to);
    }
  }
}

// Writes what some of a line of taps see of a line of places, from some of a line of stops. Each
// stop's row of `to` is `width` after the last one's.
static void unfold_line(const Job *job, const real *places, Range stops, Range taps, real *to,
                        int64_t width) {
  const Axis a = job->c.w.x;
  int64_t n = job->c.inputs, channels = job->c.groups * n, count = taps.end - taps.begin;
  bool is_run = n == channels && a.dilation == 1;
  for (int64_t stop = stops.begin; stop < stops.end; stop++, to += width) {
    int64_t place = stop * a.stride - a.padding + taps.begin * a.dilation;
    if (is_run && place >= 0 && place + count <= a.extent) {
      copy_reals(to, places + place * n, count * n);
      continue;
    }
    for (int64_t i = 0; i < count; i++, place += a.dilation) {
      if (place >= 0 && place < a.extent) {
        copy_reals(to + i * n, places + place * channels, n);
      } else {
        memset(to + i * n, 0, (size_t)n * sizeof *to);
      }
    }
  }
}

// Writes a row for each stop, of what some taps see of one group's channels.
static void unfold_block(const Job *job, Range stops, Range taps, int64_t group, real *to) {
  const Window *w = &job->c.w;
  int64_t n = job->c.inputs, width = (taps.end - taps.begin) * n, size = w->x.size;
  for (int64_t stop = stops.begin, run = 0; stop < stops.end; stop += run, to += run * width) {
    Point p = point_of(w, stop, false);
    run = smaller(w->x.stops - p.x, stops.end - stop);
    for (int64_t line = taps.begin / size; line * size < taps.end; line++) {
      Range own = {larger(taps.begin - line * size, 0), smaller(taps.end - line * size, size)};
      real *part = to + (line * size + own.begin - taps.begin) * n;
      int z = axis_across(&w->z, p.z, (int)(line / w->y.size), false);
      int y = axis_across(&w->y, p.y, (int)(line % w->y.size), false);
      if (z >= 0 && y >= 0) {
        int64_t start = (line_start(w, p.sample, z, y, true) * job->c.groups + group) * n;
        unfold_line(job, job->places + start, (Range){p.x, p.x + run}, own, part, width);
        continue;
      }
      for (int64_t i = 0; i < run; i++) {
        memset(part + i * width, 0, (size_t)((own.end - own.begin) * n) * sizeof *part);
      }
    }
  }
}

static Range block_of(const Job *job, int64_t block) {
  return share_of(job->c.samples * job->c.w.stops, job->blocks, block);
}

static Multiplier multiplier_in(const Job *job, real *scratch) {
  return (Multiplier){scratch + round_up(job->rows * job->c.w.taps * job->c.inputs, 16), false};
}

static void make_stops(const Job *job, int64_t item, real *scratch, int64_t *held) {
  const Convolution *c = &job->c;
  int64_t whole = item / job->slices, group = whole % c->groups;
  int64_t depth = c->w.taps * c->inputs, width = c->groups * c->outputs;
  Range stops = block_of(job, whole / c->groups);
  Range panels = share_of(ceil_div(c->outputs, PANEL), job->slices, item % job->slices);
  int64_t first = group * c->outputs + panels.begin * PANEL, m = stops.end - stops.begin;
  int64_t n = smaller(panels.end * PANEL, c->outputs) - panels.begin * PANEL;
  if (*held != whole + 1) unfold_block(job, stops, (Range){0, c->w.taps}, group, scratch);
  *held = whole + 1;
  Multiplier with = multiplier_in(job, scratch);
  with.epilogue = &job->epilogue;
  with.columns_after = c->outputs - panels.begin * PANEL - n;
  const real *weight = job->weight + first * depth;
  real *to = job->stops + stops.begin * width + first;
  Operand seen = {scratch, depth, 1};
  if (USES_PANELS) {
    int64_t taps = has_taps_last(c) ? c->w.taps : 1;
    return gemm_filters(with, m, n, depth, taps, seen, weight, to, width);
  }
  gemm(with, m, n, depth, 1, seen, (Operand){weight, 1, depth}, false, to, width);
}

// An item has some of one group's channels in some whole samples, so no two add to one element.
static void make_places(const Job *job, int64_t item, real *scratch) {
  const Convolution *c = &job->c;
  int64_t group = item % c->groups, depth = c->w.taps * c->inputs, width = c->groups * c->outputs;
  Range own = share_of(c->inputs, job->slices, item / c->groups % job->slices);
  Range samples = share_of(c->samples, job->bands, item / c->groups / job->slices);
  int64_t n = own.end - own.begin, channels = c->groups * c->inputs;
  real *x = job->places + group * c->inputs + own.begin;
  for (int64_t i = samples.begin * c->w.places; i < samples.end * c->w.places; i++) {
    memset(x + i * channels, 0, (size_t)n * sizeof *x);
  }
  int64_t count = (samples.end - samples.begin) * c->w.stops, blocks = ceil_div(count, job->rows);
  Point p = {samples.begin, 0, 0, 0};
  for (int64_t block = 0; block < blocks; block++) {
    Range rows = share_of(count, blocks, block);
    const real *y = job->stops + (samples.begin * c->w.stops + rows.begin) * width;
    int64_t run = job->slices == 1 ? depth : n;
    for (int64_t at = 0; at < depth; at += job->slices == 1 ? depth : c->inputs) {
      Operand weight = {job->weight + group * c->outputs * depth + at + own.begin, depth, 1};
      gemm(multiplier_in(job, scratch), rows.end - rows.begin, run, c->outputs, 1,
           (Operand){y + group * c->outputs, width, 1}, weight, false, scratch + at, depth);
    }
    for (int64_t row = 0; row < rows.end - rows.begin; row++, point_advance(&c->w, &p, false)) {
      EACH_TAP(c->w, p, false) {
        const real *restrict from = scratch + row * depth + tap * c->inputs;
        real *restrict to = x + pixel * channels;
        for (int64_t i = 0; i < n; i++) to[i] += from[i];
      }
    }
  }
}

static real *sums_of(const Job *job, int64_t band) {
  return band == 0 ? job->weight : job->sums + (band - 1) * array_count(job->c.weight);
}

static void make_weight(const Job *job, int64_t item, real *scratch) {
  const Convolution *c = &job->c;
  int64_t group = item % c->groups, band = item / c->groups / job->slices;
  int64_t depth = c->w.taps * c->inputs, width = c->groups * c->outputs;
  Range taps = share_of(c->w.taps, job->slices, item / c->groups % job->slices);
  Range blocks = share_of(job->blocks, job->bands, band);
  int64_t n = (taps.end - taps.begin) * c->inputs;
  for (int64_t block = blocks.begin; block < blocks.end; block++) {
    Range stops = block_of(job, block);
    unfold_block(job, stops, taps, group, scratch);
    Operand y = {job->stops + stops.begin * width + group * c->outputs, 1, width};
    gemm(multiplier_in(job, scratch), c->outputs, n, stops.end - stops.begin, 1, y,
         (Operand){scratch, n, 1}, block > blocks.begin,
         sums_of(job, band) + group * c->outputs * depth + taps.begin * c->inputs, depth);
  }
}

INLINE void add_products(real *restrict to, const real *a, const real *b, int64_t n) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) *(Vector *)(to + i) += vector_at(a, i) * vector_at(b, i);
  for (; i < n; i++) to[i] += a[i] * b[i];
}

INLINE void depthwise_pixels(const Job *job, int64_t begin, int64_t end, bool of_places) {
  const Window w = job->c.w;
  int64_t n = job->c.groups;
  const real *from = of_places ? job->stops : job->places;
  Point p = point_of(&w, begin, of_places);
  for (int64_t i = begin; i < end; i++, point_advance(&w, &p, of_places)) {
    real *to = (of_places ? job->places : job->stops) + i * n;
    memset(to, 0, (size_t)n * sizeof *to);
    EACH_TAP(w, p, of_places) add_products(to, from + pixel * n, job->weight + tap * n, n);
    if (job->epilogue.out) epilogue_apply(&job->epilogue, to, 1, n);
  }
}

static void depthwise_weight(const Job *job, int64_t band) {
  const Window w = job->c.w;
  int64_t n = job->c.groups;
  Range stops = share_of(job->c.samples * w.stops, job->bands, band);
  real *sums = memset(sums_of(job, band), 0, (size_t)(w.taps * n) * sizeof *sums);
  Point p = point_of(&w, stops.begin, false);
  for (int64_t i = stops.begin; i < stops.end; i++, point_advance(&w, &p, false)) {
    EACH_TAP(w, p, false) {
      add_products(sums + tap * n, job->stops + i * n, job->places + pixel * n, n);
    }
  }
}

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  int made = job->launch->variant;
  if (is_depthwise(&job->c)) {
    if (made == TO_STOPS) depthwise_pixels(job, begin, end, false);
    if (made == TO_PLACES) depthwise_pixels(job, begin, end, true);
    for (int64_t band = begin; made == TO_WEIGHT && band < end; band++) depthwise_weight(job, band);
    return;
  }
  real *scratch = scratch_of(job->launch, part, job->scratch) + job->copies;
  for (int64_t item = begin; item < end; item++) {
    if (made == TO_STOPS) make_stops(job, item, scratch, &job->held[part]);
    if (made != TO_STOPS) (made == TO_PLACES ? make_places : make_weight)(job, item, scratch);
  }
}

static bool takes_winograd(const Job *job) {
  return job->launch->variant == TO_STOPS && suits_winograd(&job->c);
}

static size_t workspace(const Launch *launch) {
  Job job = plan(launch);
  int64_t scratch = parallel_parts(job.items, job.cost) * round_up(job.scratch, 16);
  if (takes_winograd(&job)) scratch = larger(scratch, winograd_scratch(&job.c));
  return scratch_bytes(1, job.copies + scratch);
}

static real *reorder(const Convolution *c, const real *weight, real *to) {
  int64_t taps = c->w.taps, n = c->inputs;
  for (int64_t i = 0; i < c->groups * c->outputs * taps; i++) {
    tile_read(to + i * n, (const char *)(weight + i / taps * taps * n + i % taps), COMPUTE, taps,
              n);
  }
  return to;
}

// Gives an operand as `real`, taking any memory that needs from `free`.
static real *as_reals(const Launch *launch, const Array *a, real **free) {
  if (a->dtype == COMPUTE) return (real *)a->data;
  real *copy = *free;
  *free += copied_reals(a);
  return a == launch->out ? copy : span_load(copy, a, 0, array_count(a));
}

static Error convolution(const Launch *launch) {
  Job job = plan(launch);
  if (!is_depthwise(&job.c)) TRY(gemm_open());
  job.sums = (real *)launch->workspace;
  int64_t held[MAX_PARTS] = {0};
  job.epilogue = epilogue_of(launch), job.held = held;
  job.stops = as_reals(launch, job.c.stops, &job.sums);
  job.places = as_reals(launch, job.c.places, &job.sums);
  job.weight = as_reals(launch, job.c.weight, &job.sums);
  if (is_reordered(&job.c)) job.weight = reorder(&job.c, job.weight, job.sums);
  if (!(takes_winograd(&job) &&
        winograd(&job.c, job.places, job.weight, job.stops, &job.epilogue, job.sums))) {
    parallel_share(job.items, job.cost, run_range, &job);
  }
  int made = launch->variant;
  real *out = made == TO_STOPS ? job.stops : made == TO_PLACES ? job.places : job.weight;
  int64_t count = array_count(launch->out);
  for (int64_t band = 1; made == TO_WEIGHT && band < job.bands; band++) {
    const real *sums = sums_of(&job, band);
    for (int64_t i = 0; i < count; i++) out[i] += sums[i];
  }
  span_store(launch->out, 0, out, count);
  return NULL;
}

const Kernel BUILT(convolution_kernels)[] = {{"convolution", convolution, workspace}, {0}};
