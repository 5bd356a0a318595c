// scale · a · b + bias, batched and broadcast, with b as given or transposed.
#include "ops/matmul.h"

#include "ops/infer.h"

static Error check_dtypes(Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    // Every float8 value is a bfloat16 value, so this loses nothing.
    if (call->in[i] && dtype_is_float8(input(call, i)->dtype)) TRY(want_dtype(call, i, BFLOAT16));
  }
  DType dtype = input(call, 0)->dtype, out = read_dtype(call, 1, dtype);
  for (int i = 1; i < call->inputs; i++) {
    if (call->in[i] && input(call, i)->dtype != dtype) {
      return fail("the operands are %s and %s; they must have one dtype", dtype_name(dtype),
                  dtype_name(input(call, i)->dtype));
    }
  }
  if (dtype == BOOL) return fail("not defined for bool; cast with :to(dtype)");
  if (!dtype_is_float(dtype) && call->attr[0] != 1) return fail("integers cannot be scaled");
  // Half types add up in float32, so they can also be written as that.
  call->attr[1] = out == FLOAT32 && dtype_is_half(dtype) && !call->in[2] ? FLOAT32 : dtype;
  return NULL;
}

static Error infer_shape(Call *call) {
  const Array *a = input(call, 0), *b = input(call, 1);
  int k_back = call->op->variant == TRANSPOSED_B ? 1 : 2;
  int64_t k = size_back(b, k_back), n = size_back(b, 3 - k_back);
  if (size_back(a, 1) != k) {
    return fail("shapes %s and %s do not multiply: the inner sizes are %" PRId64 " and %" PRId64,
                SHAPE(a), SHAPE(b), size_back(a, 1), k);
  }
  Array shape = *a, other = *b;
  shape.shape[shape.ndim - 1] = n;
  other.shape[other.ndim - 1] = other.shape[other.ndim - 2] = 1;
  if (b->ndim > 2 && (a->ndim < 2 || !array_broadcast(&shape, &other))) {
    return fail("the batch dimensions of %s and %s do not broadcast", SHAPE(a), SHAPE(b));
  }
  add_output(call, (DType)call->attr[1], shape.ndim, shape.shape);
  Array row;
  array_init(&row, a->dtype, 1, &n);
  return need_shape(call, 2, &row);
}

// Makes operand `i` contiguous, with the output's batch dimensions if there is a batch.
static Error pack_operand(Call *call, int i) {
  const Array *x = input(call, i);
  Array layout = input(call, 1)->ndim == 2 ? *x : call->result[0];
  layout.shape[layout.ndim - 1] = size_back(x, 1);
  if (layout.ndim > 1) layout.shape[layout.ndim - 2] = size_back(x, 2);
  array_init(&layout, x->dtype, layout.ndim, layout.shape);
  return convert_input(call, i, &layout);
}

static Error infer_matmul(Call *call) {
  TRY(need_dims(call, 0, 1));
  TRY(need_dims(call, 1, 2));
  TRY(check_dtypes(call));
  TRY(infer_shape(call));
  TRY(array_check_size(call->result));
  TRY(want_contiguous(call, 2));
  Product p;
  unsigned misfits =
      product_plan(&p, input(call, 0), input(call, 1), call->op->variant, call->result);
  if (larger(larger(p.m, p.n), larger(p.k, p.batch)) > INT32_MAX) {
    return fail("shapes %s and %s are too large; each side must be under 2^31",
                SHAPE(input(call, 0)), SHAPE(input(call, 1)));
  }
  for (int i = 0; i < 2; i++) {
    if (misfits >> i & 1) TRY(pack_operand(call, i));
  }
  return NULL;
}

Op matmul_ops[] = {
    {"matmul", "a b bias?", "scale dtype", "out", infer_matmul, .flags = AUTOCAST},
    {"linear", "x weight bias?", "scale dtype", "out", infer_matmul, .flags = AUTOCAST,
     .kernel = "matmul", .variant = TRANSPOSED_B},
    {0},
};
