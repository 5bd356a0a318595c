// An array is memory with a layout and no owner: all that a kernel knows of a tensor.
#pragma once

#include "core/dtype.h"
#include "core/error.h"

enum { MAX_DIMS = 8 };

// Counts of elements stay below this, so that they are exact in Lua and safe to turn into bytes.
#define MAX_ELEMENTS ((int64_t)1 << 48)

typedef struct Array {
  char *data;  // the first element
  DType dtype;
  int ndim;
  int64_t shape[MAX_DIMS];
  int64_t stride[MAX_DIMS];  // in elements; never negative
} Array;

ANYWHERE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ANYWHERE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
ANYWHERE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ANYWHERE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t array_count(const Array *a) {
  int64_t count = 1;
  for (int d = 0; d < a->ndim; d++) count *= a->shape[d];
  return count;
}

// The size and stride of the `back`th dimension from the end (1 is the last). A dimension that
// the array lacks has size 1, and one of size 1 has stride 0, as in broadcasting.
static inline int64_t size_back(const Array *a, int back) {
  return back <= a->ndim ? a->shape[a->ndim - back] : 1;
}

static inline int64_t stride_back(const Array *a, int back) {
  return size_back(a, back) == 1 ? 0 : a->stride[a->ndim - back];
}

// Makes `a` a row-major array of this shape, with no data.
static inline void array_init(Array *a, DType dtype, int ndim, const int64_t *shape) {
  uint64_t stride = 1;  // may wrap, for a size that array_check_size then refuses
  a->data = NULL;
  a->dtype = dtype;
  a->ndim = ndim;
  for (int d = ndim - 1; d >= 0; d--) {
    a->shape[d] = shape[d];
    a->stride[d] = (int64_t)stride;
    stride *= (uint64_t)larger(shape[d], 1);
  }
}

static inline bool array_same_shape(const Array *a, const Array *b) {
  if (a->ndim != b->ndim) return false;
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] != b->shape[d]) return false;
  }
  return true;
}

// Row-major with no gaps.
static inline bool array_is_contiguous(const Array *a) {
  int64_t stride = 1;
  for (int d = a->ndim - 1; d >= 0; d--) {
    if (a->shape[d] != 1 && a->stride[d] != stride) return array_count(a) == 0;
    stride *= a->shape[d];
  }
  return true;
}

// Gives `a` gapless strides; `order` lists its dimensions from the slowest to the fastest.
void array_order(Array *a, const int *order);

Error array_check_size(const Array *a);
bool array_is_dense(const Array *a);  // contiguous in some order of its dimensions
bool array_repeats(const Array *a);   // broadcast: several positions share an element
int64_t array_span(const Array *a);   // elements from the first to just past the last

// Widens the shape of `into` so that `a` broadcasts to it; false if the two do not fit.
bool array_broadcast(Array *into, const Array *a);

typedef struct ShapeText {
  char text[MAX_DIMS * 22 + 3];
} ShapeText;

ShapeText shape_text(const Array *a);
#define SHAPE(array) (shape_text(array).text)  // "[2, 3]", for a message

// A joint traversal of arrays that broadcast to the shape of the first. Dimensions are listed
// fastest first, and merged wherever every array allows it.
enum { WALK_ARRAYS = 4 };

typedef struct Walk {
  int ndim;  // at least 1
  int64_t shape[MAX_DIMS];
  int64_t stride[WALK_ARRAYS][MAX_DIMS];
} Walk;

// Visits in the memory order of the first array. A NULL array gets strides of 0.
void walk_plan(Walk *walk, int count, const Array *const *arrays);

ANYWHERE int64_t walk_offset(const Walk *walk, int array, int64_t position) {
  int64_t offset = 0;
  for (int d = 0; d < walk->ndim - 1; d++) {
    offset += position % walk->shape[d] * walk->stride[array][d];
    position /= walk->shape[d];
  }
  return offset + position * walk->stride[array][walk->ndim - 1];
}

// An array seen as a list of gapless rows, found through at most three strides.
typedef struct Rows {
  char *data;
  DType dtype;
  int64_t count, width;
  int64_t size[2], stride[3];  // fastest first
} Rows;

bool rows_plan(Rows *rows, const Array *a);  // false if `a` cannot be seen that way

static inline Rows rows_of(const Array *a) {
  Rows rows;
  rows_plan(&rows, a);
  return rows;
}

ANYWHERE char *row_at(const Rows *rows, int64_t row) {
  int64_t offset = row * rows->stride[0];
  if (row >= rows->size[0]) {
    int64_t rest = row / rows->size[0], outer = rest / rows->size[1];
    offset = (row - rest * rows->size[0]) * rows->stride[0] +
             (rest - outer * rows->size[1]) * rows->stride[1] + outer * rows->stride[2];
  }
  return rows->data + offset * dtype_size(rows->dtype);
}
