// A window that slides over volumes, as the kernels of convolution and pooling see it. Channels
// come last: a volume's places are [N, D, H, W, C], and the stops that a window of T taps makes on
// it are [N, Z, Y, X, C]. A pixel is a place or a stop, with all of its channels.
#pragma once

#include "core/backend.h"

// The first attributes of every such op are these triples, each with a value for every axis.
enum { WINDOW_EXTENT, WINDOW_SIZE, WINDOW_STRIDE, WINDOW_PADDING, WINDOW_DILATION, WINDOW_TRIPLES };
enum { AXES = 3, WINDOW_ATTRS = AXES * WINDOW_TRIPLES };

// The variants: which of the three operands a kernel makes. The others are its inputs, in the order
// stops, places, weight.
enum { TO_STOPS, TO_PLACES, TO_WEIGHT };

// One direction of a volume that is `extent` long. The window has `size` taps, and makes `stops`.
typedef struct Axis {
  int extent, size, stride, padding, dilation, stops;
  int period, shift;  // a place lies under every `period`th tap, at stops that are `shift` apart
} Axis;

typedef struct Window {
  Axis z, y, x;
  int64_t places, taps, stops;  // of one sample
} Window;

static inline int64_t axis_reach(const Axis *a) { return (int64_t)a->dilation * (a->size - 1) + 1; }

static inline Axis axis_of(const double *attr, int axis) {
  const double(*triples)[AXES] = (const double(*)[AXES])attr;
  Axis a = {(int)triples[WINDOW_EXTENT][axis],
            (int)triples[WINDOW_SIZE][axis],
            (int)triples[WINDOW_STRIDE][axis],
            (int)triples[WINDOW_PADDING][axis],
            (int)triples[WINDOW_DILATION][axis],
            0,
            0,
            0};
  int64_t room = a.extent + 2L * a.padding - axis_reach(&a);
  a.stops = room < 0 ? 0 : (int)smaller(room / a.stride + 1, INT32_MAX);
  int common = a.stride;
  for (int rest = a.dilation, next = 0; rest > 0; common = rest, rest = next) next = common % rest;
  a.period = a.stride / common, a.shift = a.dilation / common;
  return a;
}

static inline Window window_of(const double *attr) {
  Axis z = axis_of(attr, 0), y = axis_of(attr, 1), x = axis_of(attr, 2);
  Window w = {z,
              y,
              x,
              (int64_t)z.extent * y.extent * x.extent,
              (int64_t)z.size * y.size * x.size,
              (int64_t)z.stops * y.stops * x.stops};
  return w;
}

// How many stops an axis has, or if `of_places`, how many places.
ANYWHERE int axis_length(const Axis *a, bool of_places) { return of_places ? a->extent : a->stops; }

ANYWHERE int axis_quotient(const Axis *a, int n) {
  if (__builtin_expect(a->stride > 2, 0)) return n / a->stride;
  return n >> (a->stride - 1);
}

// The place that a tap lies on at a stop, or if `from_place`, the stop at which it lies on a place.
// It is negative if there is none.
ANYWHERE int axis_across(const Axis *a, int at, int tap, bool from_place) {
  if (!from_place) {
    int place = at * a->stride - a->padding + tap * a->dilation;
    return place < a->extent ? place : -1;
  }
  int span = at + a->padding - tap * a->dilation;
  if (span < 0) return -1;
  int stop = axis_quotient(a, span);
  return stop * a->stride == span && stop < a->stops ? stop : -1;
}

// A tap, and the position on the other side that it leads to.
typedef struct Link {
  int tap, at;
} Link;

// The first tap that leads anywhere from a position, or one past the last.
ANYWHERE Link first_link(const Axis *a, int at, bool from_place) {
  Link link = {0, from_place ? 0 : at * a->stride - a->padding};
  if (a->dilation > 1) {
    while (link.tap < a->size && (link.at = axis_across(a, at, link.tap, from_place)) < 0)
      link.tap++;
  } else if (from_place) {
    int stop = axis_quotient(a, at + a->padding);
    link.at = stop < a->stops ? stop : a->stops - 1;
    link.tap = at + a->padding - link.at * a->stride;
  } else if (link.at < 0) {
    link.tap = -link.at, link.at = 0;
  }
  return link;
}

ANYWHERE bool link_exists(const Axis *a, Link link, bool from_place) {
  return link.tap < a->size && (unsigned)link.at < (unsigned)axis_length(a, !from_place);
}

ANYWHERE void link_advance(const Axis *a, Link *link, bool from_place) {
  link->tap += from_place ? a->period : 1;
  link->at += from_place ? -a->shift : a->dilation;
}

#define EACH_LINK(link, a, first, from_place)                    \
  for (Link link = (first); link_exists(&(a), link, from_place); \
       link_advance(&(a), &(link), from_place))

typedef struct Point {
  int64_t sample;
  int z, y, x;
} Point;

// Runs the statement that follows for each tap that joins a point to a pixel on the other side, in
// order. It defines `tap` and `pixel`.
// clang-format off
#define EACH_TAP(w, point, from_place)                                                            \
  for (Link y0_ = first_link(&(w).y, (point).y, from_place),                                      \
            x0_ = first_link(&(w).x, (point).x, from_place), once_ = {0, 0}; !once_.tap; once_.tap++) \
    EACH_LINK(z_, (w).z, first_link(&(w).z, (point).z, from_place), from_place)                   \
      EACH_LINK(y_, (w).y, y0_, from_place)                                                       \
        EACH_LINK(x_, (w).x, x0_, from_place)                                                     \
          for (int64_t pixel = line_start(&(w), (point).sample, z_.at, y_.at, !(from_place)) + x_.at, \
                       tap = (z_.tap * (w).y.size + y_.tap) * (w).x.size + x_.tap, last_ = 0;     \
               !last_; last_++)
// clang-format on

// The number of the first pixel of a line.
ANYWHERE int64_t line_start(const Window *w, int64_t sample, int z, int y, bool of_places) {
  return ((sample * axis_length(&w->z, of_places) + z) * axis_length(&w->y, of_places) + y) *
         axis_length(&w->x, of_places);
}

// A convolution of C channels to O, in G groups. Its weight is [O, taps along each axis, C / G].
typedef struct Convolution {
  Window w;
  const Array *stops, *places, *weight;
  int64_t samples, groups, inputs, outputs;  // the last two are of one group
} Convolution;

// With one channel in and out for each group, a weight lies in memory as [T, O].
ANYWHERE bool is_depthwise(const Convolution *c) { return c->inputs == 1 && c->outputs == 1; }

// Otherwise it lies as [O, T, C / G], or where the device `takes_taps_last`, it may as [O, C / G,
// T].
static inline bool has_taps_last(const Convolution *c) {
  return c->inputs > 1 && c->weight->stride[4] > 1;
}

static inline Convolution convolution_of(const Launch *launch) {
  int made = launch->variant;
  Convolution c = {window_of(launch->attr), made == TO_STOPS ? launch->out : launch->in[0],
                   made == TO_PLACES ? launch->out : launch->in[made == TO_WEIGHT],
                   made == TO_WEIGHT ? launch->out : launch->in[1]};
  c.samples = c.stops->shape[0];
  c.inputs = c.weight->shape[4];
  c.groups = c.places->shape[4] / c.inputs;
  c.outputs = c.stops->shape[4] / c.groups;
  return c;
}
