// What the scans, sorts and index ops share. Each works along one dimension, its first attribute.
#pragma once

#include "core/backend.h"
#include "core/element.h"

enum { CUMSUM, CUMPROD, RECURRENCE, RUNNING_MAX };
enum { SCATTER_SET, SCATTER_ADD, SCATTER_MUL, SCATTER_MAX };

// A contiguous array seen as [outer, length, inner]. A line is the `length` elements that differ
// only in the middle position; there are outer * inner of them.
typedef struct Lines {
  int64_t outer, length, inner;
} Lines;

static inline Lines lines_along(const Array *a, int dim) {
  Lines lines = {1, 1, 1};
  for (int d = 0; d < a->ndim; d++) {
    *(d < dim ? &lines.outer : d == dim ? &lines.length : &lines.inner) *= a->shape[d];
  }
  return lines;
}

static inline int launch_dim(const Launch *launch) { return (int)launch->attr[0] - 1; }

// Where element `i` of a line lies.
ANYWHERE int64_t line_offset(Lines lines, int64_t line, int64_t i) {
  int64_t outer = lines.inner == 1 ? line : line / lines.inner;
  return (outer * lines.length + i) * lines.inner + (line - outer * lines.inner);
}

// An element as a number whose order is the element's: -0 equals 0, and every NaN comes last.
ANYWHERE uint64_t order_key(const void *data, DType dtype, int64_t i) {
  const uint64_t sign = (uint64_t)1 << 63;
  if (!dtype_is_float(dtype)) return (uint64_t)read_integer(data, dtype, i) ^ sign;
  double x = read_double(data, dtype, i);
  uint64_t bits;
  memcpy(&bits, &x, sizeof bits);
  if (x != x) return (uint64_t)0xfff8 << 48;
  return bits & sign ? sign - (bits ^ sign) : sign + bits;
}

// How many of the `length` sorted elements from `first` on come before `key`, or with `right`,
// not after it.
ANYWHERE int64_t count_before(const void *data, DType dtype, int64_t first, int64_t length,
                              uint64_t key, bool right) {
  int64_t low = 0, high = length;
  while (low < high) {
    int64_t middle = low + (high - low) / 2;
    uint64_t other = order_key(data, dtype, first + middle);
    if (other < key || (right && other == key)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A walk over gather's output. Its arrays are the output, the ids, and the starts of x's lines.
static inline Walk gather_walk(const Launch *launch) {
  int dim = launch_dim(launch);
  Array ids = *launch->in[0], starts = *launch->in[1];
  starts.shape[dim] = 1;
  if (ids.ndim == 1) {  // the same ids for every line
    for (; ids.ndim < starts.ndim - dim; ids.ndim++) ids.shape[ids.ndim] = 1;
  }
  const Array *arrays[] = {launch->out, &ids, &starts};
  Walk walk;
  walk_plan(&walk, 3, arrays);
  return walk;
}

// The operands of a scatter, all contiguous. `to` is first filled from `start`, which is `to`
// itself for work in place, and NULL for zeros.
typedef struct Scatter {
  char *to;
  const char *start, *source, *ids;
  DType dtype, id_dtype;
  Lines lines;   // of the source
  int64_t size;  // the length of a line of `to`
  bool shares;   // one line of ids serves all
} Scatter;

static inline Scatter scatter_of(const Launch *launch) {
  const Array *ids = launch->in[0], *source = launch->in[1];
  const Array *to = launch->outputs ? launch->out : launch->in[2];
  int dim = launch_dim(launch);
  Scatter scatter = {to->data,
                     launch->inputs > 2 ? launch->in[2]->data : NULL,
                     source->data,
                     ids->data,
                     to->dtype,
                     ids->dtype,
                     lines_along(source, dim),
                     to->shape[dim],
                     ids->ndim == 1};
  return scatter;
}
