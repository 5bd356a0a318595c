// Unfolding and pooling. Each pixel gathers what it needs, a tile of channels at a time.
#include "cpu/pixels.h"
#include "cpu/tile.h"

// Some of the channels of one pixel of the output.
typedef struct Piece {
  const Launch *launch;
  Window w;
  Point point;
  int64_t pixel, channels, first, count;
} Piece;

// The piece's channels of row `row` of the first input.
INLINE const real *seen_at(real *buffer, const Piece *p, int64_t row) {
  return span_load(buffer, p->launch->in[0], row * p->channels + p->first, p->count);
}

static void unfold_piece(const Piece *p) {
  const Array *out = p->launch->out;
  size_t size = (size_t)dtype_size(out->dtype);
  int64_t start = p->pixel * p->w.taps * p->channels + p->first;
  for (int64_t tap = 0; tap < p->w.taps; tap++) {
    memset(element_at(out, start + tap * p->channels), 0, (size_t)p->count * size);
  }
  EACH_TAP(p->w, p->point, false) {
    memcpy(element_at(out, start + tap * p->channels),
           element_at(p->launch->in[0], pixel * p->channels + p->first), (size_t)p->count * size);
  }
}

// With `is_unfolded`, each tap has channels of its own; otherwise the result is a mean.
INLINE void sum_piece(const Piece *p, bool from_place, bool is_unfolded) {
  real buffer[TILE], own[TILE];
  int64_t start = p->pixel * p->channels + p->first;
  real *restrict sums = span_target(own, p->launch->out, start);
  memset(sums, 0, (size_t)p->count * sizeof *sums);
  EACH_TAP(p->w, p->point, from_place) {
    const real *x = seen_at(buffer, p, is_unfolded ? pixel * p->w.taps + tap : pixel);
    for (int64_t c = 0; c < p->count; c++) sums[c] += x[c];
  }
  for (int64_t c = 0; !is_unfolded && c < p->count; c++) sums[c] /= (real)p->w.taps;
  span_store(p->launch->out, start, sums, p->count);
}

static void fold_piece(const Piece *p) { sum_piece(p, true, true); }
static void avg_pool_piece(const Piece *p) { sum_piece(p, false, false); }
static void avg_pool_backward_piece(const Piece *p) { sum_piece(p, true, false); }

static void max_pool_piece(const Piece *p) {
  real buffer[TILE], tops[TILE];
  int32_t winners[TILE];
  bool is_first = true;
  EACH_TAP(p->w, p->point, false) {
    const real *x = seen_at(buffer, p, pixel);
    if (is_first) {
      for (int64_t c = 0; c < p->count; c++) tops[c] = x[c], winners[c] = (int32_t)tap;
      is_first = false;
      continue;
    }
    for (int64_t c = 0; c < p->count; c++) {
      bool wins = !(x[c] <= tops[c]) & (tops[c] == tops[c]);
      tops[c] = wins ? x[c] : tops[c];
      winners[c] = wins ? (int32_t)tap : winners[c];
    }
  }
  const Array *out = p->launch->out;
  int64_t start = p->pixel * p->channels + p->first;
  tile_write(element_at(out, start), out->dtype, 1, tops, p->count);
  uint8_t *restrict taps = (uint8_t *)element_at(&out[1], start);
  if (out[1].dtype == INT32) memcpy(taps, winners, (size_t)p->count * sizeof *winners);
  for (int64_t c = 0, n = out[1].dtype == INT32 ? 0 : p->count; c < n; c++) {
    taps[c] = (uint8_t)winners[c];  // NOLINT: every window has a tap
  }
}

static void max_pool_backward_piece(const Piece *p) {
  real buffer[TILE], own[TILE];
  const Array *taps = p->launch->in[1];
  int64_t start = p->pixel * p->channels + p->first, n = p->count;
  real *restrict sums = span_target(own, p->launch->out, start);
  memset(sums, 0, (size_t)n * sizeof *sums);
  EACH_TAP(p->w, p->point, true) {
    const real *g = seen_at(buffer, p, pixel);
    const void *winners = element_at(taps, pixel * p->channels + p->first);
    const uint8_t *narrow = winners;
    const int32_t *wide = winners, own_tap = (int32_t)tap;
    for (int64_t c = 0; c < n; c++) {
      real share = g[c];
      sums[c] += (taps->dtype == INT32 ? wide[c] : narrow[c]) == own_tap ? share : 0;
    }
  }
  span_store(p->launch->out, start, sums, n);
}

typedef struct Job {
  Piece piece;
  void (*run)(const Piece *);
} Job;

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  (void)part;
  const Job *job = context;
  Piece p = job->piece;
  bool of_places = p.launch->variant == TO_PLACES;
  p.point = point_of(&p.w, begin, of_places);
  for (p.pixel = begin; p.pixel < end; p.pixel++, point_advance(&p.w, &p.point, of_places)) {
    for (p.first = 0; p.first < p.channels; p.first += TILE) {
      p.count = smaller(TILE, p.channels - p.first);
      job->run(&p);
    }
  }
}

static Error each_piece(const Launch *launch, void (*run)(const Piece *)) {
  Job job = {{launch, window_of(launch->attr)}, run};
  int64_t width = launch->out->shape[4];
  job.piece.channels = smaller(width, launch->in[0]->shape[4]);
  parallel_for(array_count(launch->out) / width, job.piece.w.taps * (job.piece.channels + 16),
               run_range, &job);
  return NULL;
}

#define OPS(X) X(unfold) X(fold) X(max_pool) X(max_pool_backward) X(avg_pool) X(avg_pool_backward)
#define DEFINE(name) \
  static Error name(const Launch *launch) { return each_piece(launch, name##_piece); }
#define LIST(name) {#name, name},
OPS(DEFINE)

const Kernel BUILT(window_kernels)[] = {OPS(LIST){0}};
