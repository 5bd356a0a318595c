// Running sums, products and maxima. Each line is taken in order, with a wide total.
#include <math.h>

#include "cpu/tile.h"
#include "ops/lines.h"

enum { COLUMNS = 256 };

// What the elements so far hand to the next one. -0 is the sum that changes nothing.
static Wide first_carry(int variant) {
  if (variant == RUNNING_MAX) return _Generic((Wide)0, int64_t : INT64_MIN, default : -HUGE_VAL);
  return variant == CUMPROD ? 1 : (Wide)-0.0;
}

// Takes in element `i` of the line, and gives its result. The line's first gate is never used.
static inline real advance(int variant, bool reverse, Wide *carry, real x, real gate, int64_t i) {
  if (variant == RUNNING_MAX) return (real)(*carry = x > *carry || x != x ? x : *carry);
  if (variant == RECURRENCE && !reverse && i > 0) *carry *= gate;
  Wide total = variant == CUMPROD ? *carry * x : *carry + x;
  *carry = variant == RECURRENCE && reverse ? total * gate : total;
  return (real)total;
}

// An item is a line whose elements are neighbours.
static void scan_rows(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  int64_t length = lines_along(launch->out, launch_dim(launch)).length;
  int variant = launch->variant;
  bool reverse = launch->attr[1] != 0;
  _Alignas(64) real from[TILE], gates[TILE], to[TILE];
  for (int64_t row = begin; row < end; row++) {
    Wide carry = first_carry(variant);
    for (int64_t done = 0; done < length; done += TILE) {
      int64_t n = smaller(TILE, length - done), first = reverse ? length - done - n : done;
      int64_t at = row * length + first;
      const real *x = span_load(from, launch->in[0], at, n);
      const real *gate = variant == RECURRENCE ? span_load(gates, launch->in[1], at, n) : x;
      real *y = span_target(to, launch->out, at);
      for (int64_t k = 0, i = reverse ? n - 1 : 0; k < n; k++, i += reverse ? -1 : 1) {
        y[i] = advance(variant, reverse, &carry, x[i], gate[i], first + i);
      }
      span_store(launch->out, at, y, n);
    }
  }
}

// An item is up to COLUMNS lines that lie side by side.
static void scan_columns(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  Lines lines = lines_along(launch->out, launch_dim(launch));
  int64_t tiles = ceil_div(lines.inner, COLUMNS);
  int variant = launch->variant;
  bool reverse = launch->attr[1] != 0;
  _Alignas(64) real from[COLUMNS], gates[COLUMNS], to[COLUMNS];
  Wide carry[COLUMNS];
  for (int64_t item = begin; item < end; item++) {
    int64_t column = item % tiles * COLUMNS, n = smaller(COLUMNS, lines.inner - column);
    for (int64_t c = 0; c < n; c++) carry[c] = first_carry(variant);
    for (int64_t done = 0; done < lines.length; done++) {
      int64_t i = reverse ? lines.length - 1 - done : done;
      int64_t at = (item / tiles * lines.length + i) * lines.inner + column;
      const real *x = span_load(from, launch->in[0], at, n);
      const real *gate = variant == RECURRENCE ? span_load(gates, launch->in[1], at, n) : x;
      real *y = span_target(to, launch->out, at);
      for (int64_t c = 0; c < n; c++) y[c] = advance(variant, reverse, carry + c, x[c], gate[c], i);
      span_store(launch->out, at, y, n);
    }
  }
}

static Error scan(const Launch *launch) {
  Lines lines = lines_along(launch->out, launch_dim(launch));
  parallel_for(lines.outer * ceil_div(lines.inner, COLUMNS),
               2 * lines.length * smaller(lines.inner, COLUMNS),
               lines.inner == 1 ? scan_rows : scan_columns, launch);
  return NULL;
}

const Kernel BUILT(scan_kernels)[] = {{"scan", scan}, {0}};
