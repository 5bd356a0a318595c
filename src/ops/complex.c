// The views between complex and real tensors, and copies through them.
#include "ops/complex.h"

#include "ops/infer.h"

// Leaves the real parts alone in view.
static void keep_real_parts(Array *a) {
  a->dtype = dtype_real(a->dtype);
  for (int d = 0; d < a->ndim; d++) a->stride[d] *= 2;
}

Error array_as_real(Array *a) {
  if (a->ndim == MAX_DIMS) return fail("a complex tensor has at most %d dimensions", MAX_DIMS - 1);
  keep_real_parts(a);
  a->shape[a->ndim] = 2;
  a->stride[a->ndim++] = 1;
  return NULL;
}

void array_as_complex(Array *a) {
  a->dtype = a->dtype == FLOAT64 ? COMPLEX128 : COMPLEX64;
  a->ndim--;
  for (int d = 0; d < a->ndim; d++) a->stride[d] /= 2;
}

static Error infer_as_real(Call *call) {
  DType dtype = input(call, 0)->dtype;
  if (!dtype_is_complex(dtype)) return fail("x is %s; it must be complex", dtype_name(dtype));
  return array_as_real(add_view(call));
}

static bool has_whole_pairs(const Tensor *x) {
  const Array *a = &x->array;
  bool fits = stride_back(a, 1) == 1;
  for (int back = 2; back <= a->ndim; back++) fits = fits && stride_back(a, back) % 2 == 0;
  // A GPU loads a pair at once.
  const char *start = device_has_host_memory(tensor_device(x)) ? x->storage->data : NULL;
  int64_t offset = (int64_t)((uintptr_t)a->data - (uintptr_t)start) / dtype_size(a->dtype);
  return array_count(a) == 0 || (fits && offset % 2 == 0);
}

enum { ONLY_VIEWS, MAY_COPY };

static Error infer_as_complex(Call *call) {
  Array x = *input(call, 0);
  if (x.dtype != FLOAT32 && x.dtype != FLOAT64)
    return fail("x is %s; it must be float32 or float64", dtype_name(x.dtype));
  if (size_back(&x, 1) != 2) return fail("x has shape %s; its last size must be 2", SHAPE(&x));
  if (!has_whole_pairs(call->in[0])) {
    if (call->op->variant == ONLY_VIEWS)
      return fail("the pairs of x must be neighbours that start at even offsets; clone it first");
    array_init(&x, x.dtype, x.ndim, x.shape);
    TRY(convert_input(call, 0, &x));
  }
  array_as_complex(add_view(call));
  return NULL;
}

typedef enum Part { REAL_PART, IMAGINARY_PART, BOTH_PARTS, WHOLE } Part;

// A view of `x`, or `x` again if it is real. It has the history of `x`, for a trace to see.
static Error part_of(const Tensor *x, Part part, Tensor **out) {
  Array a = x->array;
  if (part == WHOLE) a.dtype = INT64;
  if (dtype_is_complex(a.dtype) && part == BOTH_PARTS) TRY(array_as_real(&a));
  if (dtype_is_complex(a.dtype)) keep_real_parts(&a);
  if (part == IMAGINARY_PART) a.data += dtype_size(a.dtype);
  TRY(tensor_alias(x->storage, &a, out));
  (*out)->base = tensor_retain(x->base);
  (*out)->origin = x->origin;
  if (x->origin) x->origin->references++;
  return NULL;
}

// Copies a part of `from`, or if that is NULL the number, to the same part of `to`.
static Error copy_part(Context *context, Tensor *to, Tensor *from, double number, Part part) {
  Tensor *target = NULL, *source = NULL;
  Error error = part_of(to, part, &target);
  if (!error && from) error = part_of(from, part, &source);
  if (!error)
    error = from ? copy_into(context, target, source) : fill_with(context, target, number);
  tensor_release(target);
  tensor_release(source);
  return error;
}

Error copy_complex(Call *call) {
  Context *context = call->context;
  Tensor *to = call->out[0], *from = call->in[0];
  double number = from ? 0 : call->number[0];
  if (!dtype_is_complex(to->array.dtype)) {
    return fail("%s does not fit in %s; take its real() or abs()",
                dtype_name(input(call, 0)->dtype), dtype_name(to->array.dtype));
  }
  // Whole elements move faster between layouts. A trace must see each storage in one dtype.
  if (from && from->array.dtype == COMPLEX64 && to->array.dtype == COMPLEX64 &&
      !context->heap.trace)
    return copy_part(context, to, from, 0, WHOLE);
  if (from ? dtype_is_complex(from->array.dtype) : number == 0 && !__builtin_signbit(number))
    return copy_part(context, to, from, 0, BOTH_PARTS);
  TRY(copy_part(context, to, from, number, REAL_PART));
  return copy_part(context, to, NULL, 0, IMAGINARY_PART);
}

Op complex_ops[] = {
    {"view_as_real", "x", "", "out", infer_as_real, .flags = VIEW},
    {"view_as_complex", "x", "", "out", infer_as_complex, .flags = VIEW, .variant = ONLY_VIEWS},
    // Is to view_as_complex what reshape is to view.
    {"as_complex", "x", "", "out", infer_as_complex, .flags = VIEW, .variant = MAY_COPY},
    {0},
};
