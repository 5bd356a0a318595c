// Sliding windows. Each part takes whole planes, so no two add to the same element.
#include "ops/window.h"

#include "cpu/tile.h"

typedef struct Job {
  const Launch *launch;
  Window w;
  int64_t samples, channels;
  // The buffers hold a plane, and a value for each stop, where the data is not `real`.
  void (*run)(const struct Job *job, int64_t plane, real *plane_buffer, real *stop_buffer);
} Job;

// The stops at which a tap is not in the padding.
static Range axis_inside(const Axis *a, int64_t tap) {
  int64_t start = axis_place(a, 0, tap);
  int64_t end = smaller(a->stops, ceil_div(larger(0, a->extent - start), a->stride));
  Range stops = {smaller(end, ceil_div(larger(0, -start), a->stride)), end};
  return stops;
}

// Where, in [C, T, N, Y, X], the stops of one tap on one plane begin.
static int64_t tap_start(const Job *job, int64_t plane, int64_t tap) {
  int64_t sample = plane / job->channels, channel = plane % job->channels;
  return ((channel * job->w.taps + tap) * job->samples + sample) * job->w.stops;
}

static void unfold_plane(const Job *job, int64_t plane, real *plane_buffer, real *stop_buffer) {
  const Window w = job->w;
  const real *x = span_load(plane_buffer, job->launch->in[0], plane * w.area, w.area);
  for (int64_t tap = 0; tap < w.taps; tap++) {
    int64_t i = tap / w.x.size, j = tap % w.x.size, start = tap_start(job, plane, tap);
    Range rows = axis_inside(&w.y, i), columns = axis_inside(&w.x, j);
    real *seen = span_target(stop_buffer, job->launch->out, start);
    if (w.y.padding || w.x.padding) memset(seen, 0, (size_t)w.stops * sizeof *seen);
    for (int64_t row = rows.begin; row < rows.end; row++) {
      int64_t from = axis_place(&w.y, row, i) * w.x.extent + axis_place(&w.x, 0, j);
      real *restrict to = seen + row * w.x.stops;
      for (int64_t c = columns.begin; c < columns.end; c++) to[c] = x[from + c * w.x.stride];
    }
    span_store(job->launch->out, start, seen, w.stops);
  }
}

static void fold_plane(const Job *job, int64_t plane, real *plane_buffer, real *stop_buffer) {
  const Window w = job->w;
  real *sums = span_target(plane_buffer, job->launch->out, plane * w.area);
  memset(sums, 0, (size_t)w.area * sizeof *sums);
  for (int64_t tap = 0; tap < w.taps; tap++) {
    int64_t i = tap / w.x.size, j = tap % w.x.size;
    Range rows = axis_inside(&w.y, i), columns = axis_inside(&w.x, j);
    const real *seen =
        span_load(stop_buffer, job->launch->in[0], tap_start(job, plane, tap), w.stops);
    for (int64_t row = rows.begin; row < rows.end; row++) {
      int64_t to = axis_place(&w.y, row, i) * w.x.extent + axis_place(&w.x, 0, j);
      const real *restrict from = seen + row * w.x.stops;
      for (int64_t c = columns.begin; c < columns.end; c++) sums[to + c * w.x.stride] += from[c];
    }
  }
  span_store(job->launch->out, plane * w.area, sums, w.area);
}

// Written without branches, since which element wins cannot be predicted.
static int64_t winner(const real *x, int64_t width, Range rows, Range columns) {
  int64_t best = rows.begin * width + columns.begin;
  real top = x[best];
  for (int64_t row = rows.begin; row < rows.end; row++) {
    for (int64_t at = row * width + columns.begin; at < row * width + columns.end; at++) {
      bool wins = !(x[at] <= top) & (top == top);
      best += wins * (at - best);
      top = x[best];
    }
  }
  return best;
}

static void pool_plane(const Job *job, int64_t plane, real *plane_buffer, real *stop_buffer) {
  const Window w = job->w;
  const Array *out = job->launch->out;
  const real *x = span_load(plane_buffer, job->launch->in[0], plane * w.area, w.area);
  real *tops = span_target(stop_buffer, out, plane * w.stops);
  int32_t *places = (int32_t *)out[1].data + plane * w.stops;
  for (int64_t row = 0, stop = 0; row < w.y.stops; row++) {
    for (int64_t c = 0; c < w.x.stops; c++, stop++) {
      int64_t best = winner(x, w.x.extent, axis_covered(&w.y, row), axis_covered(&w.x, c));
      tops[stop] = x[best];
      places[stop] = (int32_t)best + 1;
    }
  }
  span_store(out, plane * w.stops, tops, w.stops);
}

static void unpool_plane(const Job *job, int64_t plane, real *plane_buffer, real *stop_buffer) {
  const Window w = job->w;
  const real *g = span_load(stop_buffer, job->launch->in[0], plane * w.stops, w.stops);
  const int32_t *places = (const int32_t *)job->launch->in[1]->data + plane * w.stops;
  real *sums = span_target(plane_buffer, job->launch->out, plane * w.area);
  memset(sums, 0, (size_t)w.area * sizeof *sums);
  for (int64_t stop = 0; stop < w.stops; stop++) {
    if (places[stop] >= 1 && places[stop] <= w.area) sums[places[stop] - 1] += g[stop];
  }
  span_store(job->launch->out, plane * w.area, sums, w.area);
}

static void run_range(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  bool converts = job->launch->out->dtype != COMPUTE;
  real none = 0;
  real *buffer = converts ? scratch_of(job->launch, part, job->w.area + job->w.stops) : &none;
  for (int64_t plane = begin; plane < end; plane++) {
    job->run(job, plane, buffer, converts ? buffer + job->w.area : &none);
  }
}

// Of the first input and the first output, the one that is [N, C, ...].
static const Array *planes_of(const Launch *launch) {
  return launch->out->ndim == 4 ? launch->out : launch->in[0];
}

static int64_t plane_cost(Window w) { return w.area + w.taps * w.stops; }

static size_t workspace(const Launch *launch) {
  if (launch->out->dtype == COMPUTE) return 0;
  Window w = window_of(launch->attr);
  const int64_t *shape = planes_of(launch)->shape;
  return scratch_bytes(parallel_parts(shape[0] * shape[1], plane_cost(w)), w.area + w.stops);
}

static Error each_plane(const Launch *launch, void (*run)(const Job *, int64_t, real *, real *)) {
  const int64_t *shape = planes_of(launch)->shape;
  Job job = {launch, window_of(launch->attr), shape[0], shape[1], run};
  parallel_for(shape[0] * shape[1], plane_cost(job.w), run_range, &job);
  return NULL;
}

static Error unfold(const Launch *launch) { return each_plane(launch, unfold_plane); }
static Error fold(const Launch *launch) { return each_plane(launch, fold_plane); }
static Error max_pool(const Launch *launch) { return each_plane(launch, pool_plane); }
static Error max_pool_backward(const Launch *launch) { return each_plane(launch, unpool_plane); }

const Kernel BUILT(window_kernels)[] = {
    {"unfold", unfold, workspace},
    {"fold", fold, workspace},
    {"max_pool", max_pool, workspace},
    {"max_pool_backward", max_pool_backward, workspace},
    {0},
};
