// Products of sparse matrices. Leading dimensions of values and of dense operands are a batch, all
// of which has one pattern. An attribute named "key" lets a gradient rule find that pattern's
// transpose, and means nothing here.
#include "ops/sparse.h"

#include "ops/infer.h"

static Error need_indices(Call *call, int i) {
  const Array *a = input(call, i);
  if (a->dtype != INT32 || a->ndim != 1 || a->shape[0] > SPARSE_MOST + 1)
    return fail("%s must be a vector of int32", call->op->input.names[i]);
  return want_contiguous(call, i);
}

static Error need_patterns(Call *call, int count) {
  for (int first = 0; first < 3 * count; first += 3) {
    for (int i = first; i < first + 3; i++) TRY(need_indices(call, i));
    if (input(call, first)->shape[0] == 0) return fail("a pattern has no starts");
    TRY(need_shape(call, first + 2, input(call, first + 1)));
  }
  return NULL;
}

// Inputs `first` and the next are the numbers, and are computed in one dtype.
static Error need_numbers(Call *call, int first, int dims, int next_dims) {
  TRY(need_dims(call, first, dims));
  TRY(need_dims(call, first + 1, next_dims));
  call->compute = dtype_promote(input(call, first)->dtype, input(call, first + 1)->dtype);
  if (call->compute != FLOAT32 && call->compute != FLOAT64)
    return fail("sparse products take float32 or float64, not %s", dtype_name(call->compute));
  for (int i = first; i <= first + 1; i++) {
    TRY(want_dtype(call, i, call->compute));
    TRY(want_contiguous(call, i));
  }
  return NULL;
}

// The shape of input `i`, with its last `dims` dimensions replaced by the entries of a pattern.
static Array values_for(const Call *call, int i, int dims, int pattern) {
  Array shape = *input(call, i);
  shape.ndim -= dims - 1;
  shape.shape[shape.ndim - 1] = input(call, pattern + 1)->shape[0];
  return shape;
}

static Error need_size(double size) {
  return size >= 0 && size <= SPARSE_MOST ? NULL : fail("a size is over %d", SPARSE_MOST);
}

// The values are one vector for the whole batch of x, or one for each of its matrices. No row may
// have more entries than "longest".
static Error infer_sparse_mm(Call *call) {
  TRY(need_patterns(call, 1));
  TRY(need_numbers(call, 3, 1, 2));
  Array each = values_for(call, 4, 2, 0), out = *input(call, 4);
  TRY(need_shape(call, 3, input(call, 3)->ndim == 1 ? input(call, 1) : &each));
  out.shape[out.ndim - 2] = input(call, 0)->shape[0] - 1;
  add_output(call, call->compute, out.ndim, out.shape);
  return NULL;
}

// The entry at (i, j) is the dot product of a's row i and b's row j.
static Error infer_sampled_mm(Call *call) {
  TRY(need_patterns(call, 1));
  TRY(need_numbers(call, 3, 2, 2));
  Array a = *input(call, 4), out = values_for(call, 3, 2, 0);
  a.shape[a.ndim - 2] = input(call, 0)->shape[0] - 1;
  TRY(need_shape(call, 3, &a));
  add_output(call, call->compute, out.ndim, out.shape);
  return NULL;
}

// How many entries each row of the product of two patterns has.
static Error infer_product_counts(Call *call) {
  TRY(need_patterns(call, 2));
  TRY(need_size(call->attr[0]));
  add_output(call, INT32, 1, (int64_t[]){input(call, 0)->shape[0] - 1});
  call->compute = FLOAT32;
  return NULL;
}

// The rest of that product's pattern, given the starts that those counts add up to.
static Error infer_product_pattern(Call *call) {
  TRY(need_patterns(call, 2));
  TRY(need_indices(call, 6));
  TRY(need_shape(call, 6, input(call, 0)));
  TRY(need_size(call->attr[0]));
  TRY(need_size(call->attr[1]));
  for (int i = 0; i < 2; i++) add_output(call, INT32, 1, (int64_t[]){(int64_t)call->attr[1]});
  call->compute = FLOAT32;
  return NULL;
}

// The values of the product of two sparse matrices, at the entries of any third pattern.
static Error infer_masked_mm(Call *call) {
  TRY(need_patterns(call, 3));
  TRY(need_numbers(call, 9, 1, 1));
  TRY(need_shape(call, 6, input(call, 0)));
  TRY(need_size(call->attr[0]));
  Array a = values_for(call, 9, 1, 0), b = values_for(call, 9, 1, 3);
  TRY(need_shape(call, 9, &a));
  TRY(need_shape(call, 10, &b));
  Array out = values_for(call, 9, 1, 6);
  add_output(call, call->compute, out.ndim, out.shape);
  return NULL;
}

#define FACTORS "a_starts a_rows a_columns b_starts b_rows b_columns"

Op sparse_ops[] = {
    {"sparse_mm", "starts rows columns values x", "key longest", "out", infer_sparse_mm},
    {"sampled_mm", "starts rows columns a b", "key", "out", infer_sampled_mm},
    {"product_counts", FACTORS, "width", "counts", infer_product_counts, NO_GRADIENT},
    {"product_pattern", FACTORS " starts", "width count", "rows columns", infer_product_pattern,
     NO_GRADIENT},
    {"masked_mm", FACTORS " starts rows columns a b", "width a_key b_key key", "out",
     infer_masked_mm},
    {0},
};
