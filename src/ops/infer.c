#include "ops/infer.h"

#include <math.h>

static const char *input_name(const Call *call, int i) {
  return call->op->input.names[smaller(i, call->op->input.count - 1)];
}

Array *add_output(Call *call, DType dtype, int ndim, const int64_t *shape) {
  Array *result = &call->result[call->outputs++];
  array_init(result, dtype, ndim, shape);
  return result;
}

Array *add_view(Call *call) {
  call->result[call->outputs] = *input(call, 0);
  return &call->result[call->outputs++];
}

Error convert_input(Call *call, int i, const Array *layout) {
  Tensor *copy = NULL;
  TRY(copy_as(call->context, call->in[i], layout, &copy));
  if (call->in[i] != call->given[i]) tensor_release(call->in[i]);
  call->in[i] = copy;
  return NULL;
}

static Error pack(Call *call, int i, DType dtype) {
  const Array *a = &call->in[i]->array;
  Array layout;
  array_init(&layout, dtype, a->ndim, a->shape);
  return convert_input(call, i, &layout);
}

Error want_dtype(Call *call, int i, DType dtype) {
  if (!call->in[i] || input(call, i)->dtype == dtype) return NULL;
  if (!array_is_dense(input(call, i))) return pack(call, i, dtype);
  Array layout = *input(call, i);
  layout.dtype = dtype;
  return convert_input(call, i, &layout);
}

Error want_contiguous(Call *call, int i) {
  if (!call->in[i] || array_is_contiguous(input(call, i))) return NULL;
  return pack(call, i, input(call, i)->dtype);
}

Error want_rows(Call *call, int i) {
  Rows rows;
  if (!call->in[i] || rows_plan(&rows, input(call, i))) return NULL;
  return pack(call, i, input(call, i)->dtype);
}

Error need_float(const Call *call, int i) {
  const Array *a = input(call, i);
  if (!a || (dtype_is_float(a->dtype) && !dtype_is_float8(a->dtype))) return NULL;
  return fail("%s is %s; it must be float64, float32, float16 or bfloat16", input_name(call, i),
              dtype_name(a->dtype));
}

Error need_integer(const Call *call, int i) {
  const Array *a = input(call, i);
  if (!a || dtype_is_integer(a->dtype)) return NULL;
  return fail("%s is %s; it must have an integer dtype, such as int64", input_name(call, i),
              dtype_name(a->dtype));
}

Error need_dims(const Call *call, int i, int least) {
  const Array *a = input(call, i);
  if (!a || a->ndim >= least) return NULL;
  return fail("%s has shape %s; it needs at least %d dimension%s", input_name(call, i), SHAPE(a),
              least, least == 1 ? "" : "s");
}

Error need_shape(const Call *call, int i, const Array *like) {
  const Array *a = input(call, i);
  if (!a || array_same_shape(a, like)) return NULL;
  return fail("%s has shape %s; it must be %s", input_name(call, i), SHAPE(a), SHAPE(like));
}

Error need_key(const Call *call, int i) {
  const Array *a = input(call, i);
  if (!a || (a->dtype == INT64 && array_count(a) == 2 && array_is_contiguous(a))) return NULL;
  return fail("the generator's key must be two int64 values");
}

Error will_write(Call *call, int i) {
  if (!call->in[i]) return NULL;
  if (!array_is_contiguous(input(call, i))) {
    return fail("%s must be contiguous", input_name(call, i));
  }
  TRY(call->context->before_write(call->context, call->in[i]));
  call->in[i]->storage->version++;
  call->writes[i / 64] |= (uint64_t)1 << i % 64;
  return NULL;
}

Error read_position(const char *what, double position, int64_t count, int64_t *index) {
  if (position != floor(position)) return fail("%s %.14g is not a whole number", what, position);
  if (position == 0) {
    return fail("there is no %s 0 (neap counts from 1: add 1 to 0-based ones)", what);
  }
  if (fabs(position) > (double)count) {
    return fail("%s %.14g is outside 1..%" PRId64, what, position, count);
  }
  *index = position > 0 ? (int64_t)position - 1 : count + (int64_t)position;
  return NULL;
}

Error read_dim(Call *call, int i, int ndim, int *dim) {
  int64_t index = 0;
  TRY(read_position("dimension", call->attr[i], ndim, &index));
  *dim = (int)index;
  call->attr[i] = *dim + 1;
  return NULL;
}

Error read_shape(const Call *call, int first, DType dtype, Array *out) {
  int64_t shape[MAX_DIMS];
  int ndim = call->attrs - first;
  if (ndim > MAX_DIMS) return fail("%d dimensions are too many; the limit is %d", ndim, MAX_DIMS);
  for (int d = 0; d < ndim; d++) {
    double size = call->attr[first + d];
    if (size != floor(size)) return fail("size %.14g is not a whole number", size);
    if (fabs(size) >= (double)MAX_ELEMENTS) {
      return fail("size %.14g is too large; the limit is 2^48 elements", size);
    }
    shape[d] = (int64_t)size;
  }
  array_init(out, dtype, ndim, shape);
  return NULL;
}
