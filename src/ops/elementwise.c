// Broadcasting and promotion for the rows of elementwise.h, and the ops that are plain copies.
#include "ops/elementwise.h"

#include <math.h>

#include "core/device.h"
#include "core/element.h"
#include "ops/infer.h"

static const DTypeRule rules[] = {ELEMENTWISE_OPS(ELEMENTWISE_RULE)};

static DType combine(DType a, DType b) { return a == NO_DTYPE ? b : dtype_promote(a, b); }

// PyTorch's rule: tensors with dimensions decide, then 0-dimensional ones, then numbers; a later
// class counts only if it is of a higher kind.
static DType promote_inputs(const Call *call, int first) {
  DType classes[3] = {NO_DTYPE, NO_DTYPE, NO_DTYPE}, dtype = NO_DTYPE;
  for (int i = first; i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (a) {
      classes[a->ndim == 0] = combine(classes[a->ndim == 0], a->dtype);
    } else {
      double number = call->number[i];
      classes[2] =
          combine(classes[2], number == floor(number) && fabs(number) < 0x1p63 ? INT64 : FLOAT32);
    }
  }
  for (int c = 0; c < 3; c++) {
    if (classes[c] == NO_DTYPE) continue;
    if (dtype == NO_DTYPE || dtype_kind(classes[c]) > dtype_kind(dtype)) dtype = classes[c];
  }
  return dtype;
}

// Declares the output. It takes the order in memory of the first input that has its shape and no
// gaps, so that a chain of ops on a transposed tensor never transposes.
static Error broadcast_inputs(Call *call, DType dtype) {
  Array *out = NULL;
  for (int i = 0; i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (!a) continue;
    if (!out) {
      out = add_output(call, dtype, a->ndim, a->shape);
    } else if (!array_same_shape(out, a) && !array_broadcast(out, a)) {
      return fail("shapes %s and %s do not broadcast", SHAPE(out), SHAPE(a));
    }
  }
  if (!out) return fail("needs a tensor, and got only numbers");
  for (int i = 0; out->ndim > 1 && i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (!a || !array_same_shape(a, out) || !array_is_dense(a)) continue;
    *out = *a;
    out->dtype = dtype;
    break;
  }
  return NULL;
}

// A number that is stored or compared is first rounded as the tensor's elements were.
static Error fit_numbers(Call *call, DTypeRule rule, DType dtype) {
  int row = call->op->variant;
  bool is_stored = rule == SELECTS || row == ROW_maximum || row == ROW_minimum || row == ROW_clamp;
  for (int i = 0; i < call->inputs; i++) {
    if (call->in[i]) continue;
    double *number = &call->number[i], element = 0;
    if (is_stored && !dtype_holds(dtype, *number)) {
      return fail("%.17g does not fit in %s", *number, dtype_name(dtype));
    }
    if (rule == TESTS && dtype_is_half(dtype)) {
      write_double(&element, dtype, 0, *number);
      *number = read_double(&element, dtype, 0);
    }
    if (i == 1 && !dtype_is_float(dtype)) {
      if (rule == DIVIDES && *number == 0) return fault_message(ZERO_DIVISOR, 0, 0);
      if (row == ROW_pow && *number < 0) {
        return fail("an integer tensor cannot take the negative power %.14g", *number);
      }
    }
  }
  return NULL;
}

// The usual case, with nothing to promote or broadcast: contiguous floats of one dtype and shape.
static bool are_alike(const Call *call) {
  const Array *a = input(call, 0);
  if (!a || !dtype_is_float(a->dtype) || dtype_is_float8(a->dtype)) return false;
  for (int i = 1; i < call->inputs; i++) {
    const Array *b = input(call, i);
    if (!b || b->dtype != a->dtype || !array_same_shape(a, b)) return false;
  }
  return array_is_contiguous(a);
}

static Error infer_row(Call *call) {
  DTypeRule rule = rules[call->op->variant];
  if (rule != SELECTS && rule != WHOLES && are_alike(call)) {
    const Array *a = input(call, 0);
    add_output(call, rule == TESTS ? BOOL : a->dtype, a->ndim, a->shape);
    return NULL;
  }
  bool has_integers = false;
  for (int i = 0; i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (a && dtype_is_float8(a->dtype)) {
      return fail("%s is for storage and matmul; cast it with :to(dtype)", dtype_name(a->dtype));
    }
    has_integers = has_integers || (a && dtype_is_integer(a->dtype));
  }
  if (rule == SELECTS && (!call->in[0] || input(call, 0)->dtype != BOOL)) {
    return fail("the mask is %s; it must be bool",
                call->in[0] ? dtype_name(input(call, 0)->dtype) : "a number");
  }
  DType dtype = promote_inputs(call, rule == SELECTS);
  if (rule == SELECTS && !call->in[1] && !call->in[2]) dtype = FLOAT32;
  if (rule == FLOATS && !dtype_is_float(dtype)) dtype = FLOAT32;
  if (dtype == BOOL && (rule == SIGNED || rule == DIVIDES)) {
    return fail("not defined for bool; use the logical ops, or cast with :to(dtype)");
  }
  if (rule == WHOLES && dtype != BOOL && !dtype_is_integer(dtype)) {
    return fail("not defined for %s; it takes integers", dtype_name(dtype));
  }
  call->compute = dtype_compute(dtype);
  if (rule == TESTS && has_integers && dtype_is_float(dtype)) call->compute = FLOAT64;
  TRY(fit_numbers(call, rule, dtype));
  return broadcast_inputs(call, rule == TESTS ? BOOL : dtype);
}

// Chooses a compute type that takes the input to the output with one rounding.
static Error plan_copy(Call *call) {
  DType to = call->result[0].dtype, from = call->in[0] ? input(call, 0)->dtype : FLOAT64;
  if (!call->in[0] && !dtype_holds(to, call->number[0])) {
    return fail("%.17g does not fit in %s", call->number[0], dtype_name(to));
  }
  if (!call->in[0] && dtype_is_float(to)) from = to;
  call->compute = dtype_compute(to == FLOAT64 || !dtype_is_float(from) ? to : from);
  return NULL;
}

static Error infer_copy(Call *call) {
  if (!call->into) return fail("needs a tensor to write into");
  const Array *to = &call->into->array;
  Array *out = add_output(call, to->dtype, to->ndim, to->shape);
  if (call->in[0] && (!array_broadcast(out, input(call, 0)) || !array_same_shape(out, to))) {
    return fail("shape %s does not broadcast to %s", SHAPE(input(call, 0)), SHAPE(to));
  }
  return plan_copy(call);
}

static Error infer_clone(Call *call) {
  const Array *x = input(call, 0);
  add_output(call, x->dtype, x->ndim, x->shape);
  return plan_copy(call);
}

static Error infer_cast(Call *call) {
  TRY(broadcast_inputs(call, read_dtype(call, 0, input(call, 0)->dtype)));
  return plan_copy(call);
}

static Error infer_full(Call *call) {
  call->device = (Device)call->attr[1];
  if (call->in[0]) return fail("the value must be a number");
  TRY(read_shape(call, 2, read_dtype(call, 0, FLOAT32), &call->result[call->outputs++]));
  return plan_copy(call);
}

#define INPUTS_1 "a"
#define INPUTS_2 "a b"
#define INPUTS_3 "a b c"
#define RECORD(op, arity, rule, ...)                                                \
  {#op,                                                                             \
   INPUTS_##arity,                                                                  \
   "",                                                                              \
   "out",                                                                           \
   ROW_##op == ROW_copy ? infer_copy : infer_row,                                   \
   .flags = ELEMENTWISE | ((rule) == TESTS || (rule) == WHOLES ? NO_GRADIENT : 0) | \
            (ROW_##op == ROW_copy ? COPIES : 0),                                    \
   .kernel = "elementwise",                                                         \
   .variant = ROW_##op},

Op elementwise_ops[] = {
    {"clone", "x", "", "out", infer_clone, COPIES, .kernel = "elementwise", .variant = ROW_copy},
    {"cast", "x", "dtype", "out", infer_cast, COPIES, .kernel = "elementwise", .variant = ROW_copy},
    {"full", "value", "dtype device shape...", "out", infer_full,
     .flags = ELEMENTWISE | NO_GRADIENT | COPIES, .kernel = "elementwise", .variant = ROW_copy},
    ELEMENTWISE_OPS(RECORD){0},
};
