#include "core/array.h"

#include <inttypes.h>
#include <stdio.h>

void array_order(Array *a, const int *order) {
  uint64_t stride = 1;
  for (int i = a->ndim - 1; i >= 0; i--) {
    a->stride[order[i]] = (int64_t)stride;
    stride *= (uint64_t)larger(a->shape[order[i]], 1);
  }
}

Error array_check_size(const Array *a) {
  int64_t count = 1;
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] < 0) return fail("shape %s has a negative size", SHAPE(a));
    if (__builtin_mul_overflow(count, larger(a->shape[d], 1), &count) || count >= MAX_ELEMENTS) {
      return fail("shape %s is too large; the limit is 2^48 elements", SHAPE(a));
    }
  }
  return NULL;
}

// Lists the dimensions whose size is not 1, by rising stride. Returns how many there are.
static int fastest_first(const Array *a, int *dims) {
  int count = 0;
  for (int d = a->ndim - 1; d >= 0; d--) {
    if (a->shape[d] == 1) continue;
    int at = count++;
    for (; at > 0 && a->stride[dims[at - 1]] > a->stride[d]; at--) dims[at] = dims[at - 1];
    dims[at] = d;
  }
  return count;
}

bool array_is_dense(const Array *a) {
  int dims[MAX_DIMS], count = fastest_first(a, dims);
  int64_t stride = 1;
  for (int i = 0; i < count; i++) {
    if (a->stride[dims[i]] != stride) return false;
    stride *= a->shape[dims[i]];
  }
  return true;
}

// Each stride must clear all that the smaller ones reach. Broadcasts and overlapping windows do
// not.
bool array_repeats(const Array *a) {
  int dims[MAX_DIMS], count = fastest_first(a, dims);
  int64_t reach = 0;
  for (int i = 0; i < count; i++) {
    if (a->stride[dims[i]] <= reach) return array_count(a) > 0;
    reach += (a->shape[dims[i]] - 1) * a->stride[dims[i]];
  }
  return false;
}

int64_t array_span(const Array *a) {
  int64_t span = 1;
  for (int d = 0; d < a->ndim; d++) {
    if (a->shape[d] == 0) return 0;
    span += (a->shape[d] - 1) * a->stride[d];
  }
  return span;
}

bool array_broadcast(Array *into, const Array *a) {
  int ndim = into->ndim > a->ndim ? into->ndim : a->ndim;
  int64_t shape[MAX_DIMS];
  for (int back = 1; back <= ndim; back++) {
    int64_t have = size_back(into, back), other = size_back(a, back);
    if (have != other && have != 1 && other != 1) return false;
    shape[ndim - back] = have == 1 ? other : have;
  }
  array_init(into, into->dtype, ndim, shape);
  return true;
}

ShapeText shape_text(const Array *a) {
  ShapeText out = {"["};
  size_t used = 1;
  for (int d = 0; d < a->ndim; d++) {
    used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, d ? ", " : "",
                             a->shape[d]);
  }
  out.text[used] = ']';
  return out;
}

void walk_plan(Walk *walk, int count, const Array *const *arrays) {
  const Array *first = arrays[0];
  int dims[MAX_DIMS], dim_count = fastest_first(first, dims), last = -1;
  for (int i = 0; i < dim_count; i++) {
    int back = first->ndim - dims[i];
    bool merges = last >= 0;
    for (int k = 0; k < count; k++) {
      int64_t stride = arrays[k] ? stride_back(arrays[k], back) : 0;
      merges = merges && stride == walk->stride[k][last] * walk->shape[last];
      walk->stride[k][last + 1] = stride;
    }
    if (!merges) walk->shape[++last] = 1;
    walk->shape[last] *= first->shape[dims[i]];
  }
  if (last < 0) {
    walk->shape[++last] = 1;
    for (int k = 0; k < count; k++) walk->stride[k][0] = arrays[k] != NULL;
  }
  walk->ndim = last + 1;
}

bool rows_plan(Rows *rows, const Array *a) {
  *rows = (Rows){a->data, a->dtype, 1, size_back(a, 1), {1, 1}, {0, 0, 0}};
  int64_t size[3] = {1, 1, 1};
  int last = -1;
  for (int d = a->ndim - 2; d >= 0; d--) {
    if (a->shape[d] == 1) continue;
    if (last < 0 || a->stride[d] != rows->stride[last] * size[last]) {
      if (++last == 3) return false;
      rows->stride[last] = a->stride[d];
    }
    size[last] *= a->shape[d];
    rows->count *= a->shape[d];
  }
  rows->size[0] = larger(size[0], 1);
  rows->size[1] = larger(size[1], 1);
  return rows->width <= 1 || a->stride[a->ndim - 1] == 1;
}
