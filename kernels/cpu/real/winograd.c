// A patch is 4 × 4 places, and gives 2 × 2 stops. Patches and filters are each turned into 16
// terms, there is a GEMM over the channels for each term, and its sums are turned back.
#include "cpu/winograd.h"

#include "cpu/panels.h"
#include "cpu/share.h"
#include "cpu/transpose.h"

enum { TERMS = 16, TAPS = 9, MOST_PATCHES = 100, FEWEST_CHANNELS = 32 };
enum { SPAN = 4096 / PANEL };  // the channels of the filters that are turned at once
enum { SKEW = 16 };            // keeps the terms' planes out of each other's sets of the cache

typedef struct Job {
  const Convolution *c;
  const real *places, *weight;
  real *stops, *scratch;
  int64_t down, across, patches;  // of a picture, and in all
  int64_t blocks, slices;         // of the patches, and of the panels of outputs
  int64_t row;                    // between the terms of two patches
  int64_t seen, filters, sums;    // the reals in a plane of each
  int64_t each;                   // a part's scratch
  const Epilogue *epilogue;
  bool *is_spoilt;  // for each part
  int64_t *held;    // the same: the block whose patches it has turned, from 1
} Job;

static bool is_plain(const Axis *a, int size) {
  return a->size == size && a->stride == 1 && a->dilation == 1;
}

bool suits_winograd(const Convolution *c) {
  const Window *w = &c->w;
  return USES_PANELS && is_plain(&w->z, 1) && w->z.padding == 0 && is_plain(&w->y, 3) &&
         is_plain(&w->x, 3) && smaller(w->y.stops, w->x.stops) >= 4 && c->groups == 1 &&
         c->inputs % LANES == 0 && c->outputs % LANES == 0 &&
         smaller(c->inputs, c->outputs) >= FEWEST_CHANNELS;
}

// No sum depends on how the work is cut.
static Job plan(const Convolution *c) {
  Job job = {c, .down = ceil_div(c->w.y.stops, 2), .across = ceil_div(c->w.x.stops, 2)};
  job.patches = c->samples * c->w.z.stops * job.down * job.across;
  job.blocks = ceil_div(job.patches, MOST_PATCHES);
  if (job.blocks > cpu_threads()) job.blocks = round_up(job.blocks, cpu_threads());
  job.slices = slices_for(job.blocks, ceil_div(c->outputs, PANEL));
  int64_t most = ceil_div(job.patches, job.blocks);
  job.row = c->inputs + (c->inputs % 256 == 0 ? SKEW : 0);
  job.seen = round_up(most * job.row, 32) + SKEW;
  job.filters = smaller(c->inputs, SPAN) * PANEL + SKEW;
  job.sums = round_up(most * PANEL, 32) + SKEW;
  job.each = round_up(TERMS * (job.seen + job.filters + job.sums) + c->inputs, 16);
  return job;
}

int64_t winograd_scratch(const Convolution *c) {
  Job job = plan(c);
  return parallel_parts(job.blocks * job.slices, GRAIN) * job.each;
}

// The first stop of a patch. Its sample counts the layers of a volume too.
static Point corner_of(const Job *job, int64_t patch) {
  int64_t line = patch / job->across;
  return (Point){line / job->down, 0, (int)(line % job->down * 2), (int)(patch % job->across * 2)};
}

// Writes a row of channels to each plane.
static void turn_patch(const Job *job, Point p, const real *zeros, real *restrict to) {
  const Axis y = job->c->w.y, x = job->c->w.x;
  int64_t n = job->c->inputs, plane = job->seen;
  const real *from[4][4];
  for (int i = 0; i < TERMS; i++) {
    int64_t down = p.y - y.padding + i / 4, across = p.x - x.padding + i % 4;
    bool is_inside = down >= 0 && down < y.extent && across >= 0 && across < x.extent;
    int64_t pixel = (p.sample * y.extent + down) * x.extent + across;
    from[i / 4][i % 4] = is_inside ? job->places + pixel * n : zeros;
  }
  for (int64_t at = 0; at < n; at += LANES) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < 4; i++) {
      Vector d[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; j++) {
        Vector first = vector_at(from[i == 0 ? 0 : i == 2 ? 2 : 1][j], at);
        Vector second = vector_at(from[i < 2 ? 2 : i == 2 ? 1 : 3][j], at);
        d[j] = i == 1 ? first + second : first - second;
      }
      real *terms = to + 4 * i * plane + at;
      *(Vector *)terms = d[0] - d[2];
      *(Vector *)(terms + plane) = d[1] + d[2];
      *(Vector *)(terms + 2 * plane) = d[2] - d[1];
      *(Vector *)(terms + 3 * plane) = d[1] - d[3];
    }
  }
}

// The middle terms are still to be halved; see `scale_of`.
INLINE void turn_taps(real *to, int64_t plane, Vector first, Vector middle, Vector last) {
  *(Vector *)to = first;
  *(Vector *)(to + plane) = (first + last) + middle;
  *(Vector *)(to + 2 * plane) = (first + last) - middle;
  *(Vector *)(to + 3 * plane) = last;
}

static real scale_of(int term) {
  return (real)((term / 4 % 3 ? 0.5 : 1) * (term % 4 % 3 ? 0.5 : 1));
}

// Packs a panel in each plane, of `n` outputs from `left` on and `count` channels from `first` on.
static void turn_filters(const Job *job, int64_t left, int64_t n, int64_t first, int64_t count,
                         real *restrict to) {
  int64_t channels = job->c->inputs, depth = TAPS * channels, plane = job->filters;
  bool taps_last = has_taps_last(job->c);
  for (int64_t j = 0; j < n; j += LANES) {
    const real *weight = job->weight + (left + j) * depth;
    for (int64_t at = 0; at < count; at += LANES) {
      Vector taps[LANES][TAPS];
      for (int64_t i = 0; i < TAPS; i++) {
        real *square = (real *)taps + i * LANES * (taps_last ? LANES : 1);
        int64_t start = taps_last ? (first + at) * TAPS + i * LANES : i * channels + first + at;
        transpose_block(square, taps_last ? LANES : TAPS * LANES, weight + start, depth);
      }
      for (int64_t i = 0; i < LANES; i++) {
        const Vector *g = taps[i], sides[3] = {g[0] + g[6], g[1] + g[7], g[2] + g[8]};
        real *terms = to + (at + i) * PANEL + j;
        turn_taps(terms, plane, g[0], g[1], g[2]);
        turn_taps(terms + 4 * plane, plane, sides[0] + g[3], sides[1] + g[4], sides[2] + g[5]);
        turn_taps(terms + 8 * plane, plane, sides[0] - g[3], sides[1] - g[4], sides[2] - g[5]);
        turn_taps(terms + 12 * plane, plane, g[6], g[7], g[8]);
      }
    }
  }
}

// Writes `n` outputs from `left` on, of a patch's stops. Gives zeros unless one is not finite.
INLINE Vector turn_back(const Job *job, Point p, int64_t left, int64_t n, const real *sums) {
  int64_t height = job->c->w.y.stops, width = job->c->w.x.stops, outputs = job->c->outputs;
  real *to = job->stops + ((p.sample * height + p.y) * width + p.x) * outputs + left;
  Vector flaws = {0};
  for (int64_t at = 0; at < n; at += LANES) {
    Vector rows[2][4];
#pragma GCC unroll 4
    for (int64_t j = 0; j < 4; j++) {
      const real *column = sums + j * job->sums + at;
      Vector second = vector_at(column, 4 * job->sums), third = vector_at(column, 8 * job->sums);
      rows[0][j] = vector_at(column, 0) + (second + third);
      rows[1][j] = (second - third) - vector_at(column, 12 * job->sums);
    }
#pragma GCC unroll 2
    for (int64_t i = 0; i < 2; i++) {
      const Vector *r = rows[i], first = r[0] + (r[1] + r[2]), second = (r[1] - r[2]) - r[3];
      flaws += first * 0 + second * 0;
      if (p.y + i == height) break;
      *(Vector *)(to + i * width * outputs + at) = first;
      if (p.x + 1 < width) *(Vector *)(to + (i * width + 1) * outputs + at) = second;
    }
  }
  return flaws;
}

// The sums of m patches for one panel of outputs, while the filters of the next are fetched.
static void multiply_terms(const Job *job, int64_t m, int64_t left, int64_t n, const real *seen,
                           real *filters, real *sums) {
  int64_t channels = job->c->inputs, depth = TAPS * channels;
  int64_t next = smaller(PANEL, job->c->outputs - left - n) * depth;
  Block block = {n, .c_row = PANEL, .addend_row = PANEL};
  block.ahead = lookahead(job->weight + (left + n) * depth, next, m, TERMS * channels);
  for (int64_t at = 0; at < channels; at += block.k) {
    block.k = smaller(SPAN, channels - at);
    turn_filters(job, left, n, at, block.k, filters);
    for (int term = 0; term < TERMS; term++) {
      block.scale = scale_of(term);
      block.panels = filters + term * job->filters;
      block.c = sums + term * job->sums;
      block.addend = at > 0 ? block.c : NULL;
      multiply_rows(&block, (Operand){seen + term * job->seen + at, job->row, 1}, m);
    }
  }
}

static void finish_patch(const Job *job, Point p, int64_t left, int64_t n) {
  const Axis y = job->c->w.y, x = job->c->w.x;
  for (int64_t down = p.y; down < smaller(p.y + 2, y.stops); down++) {
    real *to = job->stops + ((p.sample * y.stops + down) * x.stops + p.x) * job->c->outputs + left;
    epilogue_apply(job->epilogue, to, smaller(2, x.stops - p.x), n);
  }
}

static void run_items(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  real *seen = job->scratch + part * job->each, *filters = seen + TERMS * job->seen;
  real *sums = filters + TERMS * job->filters, *zeros = sums + TERMS * job->sums;
  memset(zeros, 0, (size_t)job->c->inputs * sizeof *zeros);
  int64_t outputs = job->c->outputs, panels = ceil_div(outputs, PANEL);
  Vector flaws = {0};
  for (int64_t item = begin; item < end; item++) {
    int64_t block = item / job->slices, slice = item % job->slices;
    int64_t first = job->patches * block / job->blocks;
    int64_t m = job->patches * (block + 1) / job->blocks - first;
    Point corners[MOST_PATCHES];
    for (int64_t i = 0; i < m; i++) {
      corners[i] = corner_of(job, first + i);
      if (job->held[part] != block + 1) turn_patch(job, corners[i], zeros, seen + i * job->row);
    }
    job->held[part] = block + 1;
    int64_t start = panels * slice / job->slices * PANEL;
    int64_t past = smaller(panels * (slice + 1) / job->slices * PANEL, outputs);
    for (int64_t left = start; left < past; left += PANEL) {
      int64_t n = smaller(PANEL, outputs - left);
      multiply_terms(job, m, left, n, seen, filters, sums);
      for (int64_t i = 0; i < m; i++)
        flaws += turn_back(job, corners[i], left, n, sums + i * PANEL);
    }
    for (int64_t i = 0; i < m; i++) finish_patch(job, corners[i], start, past - start);
  }
  if (lane_sum(flaws) != 0) job->is_spoilt[part] = true;
}

bool winograd(const Convolution *c, const real *places, const real *weight, real *stops,
              const Epilogue *epilogue, real *scratch) {
  bool is_spoilt[MAX_PARTS] = {0};
  int64_t held[MAX_PARTS] = {0};
  Job job = plan(c);
  job.held = held;
  job.places = places, job.weight = weight, job.stops = stops, job.scratch = scratch;
  job.epilogue = epilogue, job.is_spoilt = is_spoilt;
  parallel_share(job.blocks * job.slices, GRAIN, run_items, &job);
  return !memchr(is_spoilt, true, sizeof is_spoilt);
}
