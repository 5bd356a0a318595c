// A reduction as its kernels see it: a dense [outer, length, inner] array, folded along `length`.
#pragma once

#include "core/backend.h"

// SQUARES is the sum of squares and NORM its root. Both add up in float64, which holds the square
// of any narrower float.
typedef enum Fold { SUM, MEAN, PRODUCT, SQUARES, NORM, MAX, MIN, ARGMAX, ARGMIN } Fold;

static inline bool fold_squares(Fold fold) { return fold == SQUARES || fold == NORM; }

typedef struct Reduction {
  int64_t outer, length, inner;
} Reduction;

enum { FIRST_REDUCED_DIM = 2 };  // among the attributes

static inline unsigned reduced_dims(int attrs, const double *attr) {
  unsigned mask = 0;
  for (int i = FIRST_REDUCED_DIM; i < attrs; i++) mask |= 1U << ((int)attr[i] - 1);
  return mask;
}

// Lists the kept dimensions in order, with the reduced ones after the first `place` of them.
static inline void reduction_order(int ndim, unsigned mask, int place, int *order) {
  int kept = 0, reduced = 0, count = __builtin_popcount(mask);
  for (int d = 0; d < ndim; d++) {
    if (mask >> d & 1) {
      order[place + reduced++] = d;
    } else {
      order[kept < place ? kept : kept + count] = d;
      kept++;
    }
  }
}

// False if `x` is not stored in any such order.
static inline bool reduction_plan(Reduction *plan, const Array *x, unsigned mask) {
  int count = __builtin_popcount(mask), order[MAX_DIMS] = {0};
  for (int place = x->ndim - count; place >= 0; place--) {
    reduction_order(x->ndim, mask, place, order);
    int64_t size[3] = {1, 1, 1}, stride = 1;
    bool fits = true;
    for (int i = x->ndim - 1; i >= 0; i--) {
      int d = order[i];
      fits = fits && (x->shape[d] == 1 || x->stride[d] == stride);
      stride *= x->shape[d];
      size[(i >= place) + (i >= place + count)] *= x->shape[d];
    }
    plan->outer = size[0];
    plan->length = size[1];
    plan->inner = size[2];
    if (fits || stride == 0) return true;
  }
  return false;
}

static inline Reduction reduction_of(const Launch *launch) {
  Reduction plan = {1, 1, 1};
  reduction_plan(&plan, launch->in[0], reduced_dims(launch->attrs, launch->attr));
  return plan;
}
