#include "ops/nan.h"

#include <string.h>

#include "ops/complex.h"

// Replaces `*x` by an op of it.
static Error transform(Context *context, const char *op, Tensor **x, int attrs,
                       const double *attr) {
  Tensor *result = NULL;
  TRY(apply_one(context, op_find(op), *x, attrs, attr, &result));
  tensor_replace(x, result);
  return NULL;
}

static Error any_nan(Context *context, Tensor *x, bool *found) {
  Error error = NULL;
  tensor_retain(x);
  if (dtype_is_float8(x->array.dtype))
    error = transform(context, "cast", &x, 1, (double[]){FLOAT16});
  if (!error) error = transform(context, "isnan", &x, 0, NULL);
  if (!error) error = transform(context, "max", &x, 2, (double[]){false, NO_DTYPE});
  if (!error && !device_has_host_memory(tensor_device(x)))
    error = transform(context, "transfer", &x, 1, (double[]){CPU});
  if (!error) *found = *x->array.data;
  tensor_release(x);
  return error;
}

Error has_nan(Context *context, Tensor *x, bool *found) {
  *found = false;
  if (!x || !dtype_has_gradient(x->array.dtype) || array_count(&x->array) == 0) return NULL;
  if (x->examples) return has_nan(context, x->examples, found);
  Error (*observe)(Call *) = context->observe;
  context->observe = NULL;
  Error error = any_nan(context, x, found);
  context->observe = observe;
  return error;
}

// Views compute nothing, and the elements of `empty` mean nothing.
static bool is_exempt(const Op *op) { return op->flags & VIEW || strcmp(op->name, "empty") == 0; }

static Error passed_on(const Call *call) {
  return fail("%s was given a NaN, and passed it on", call->op->name);
}

Error nan_watch_begin(NanWatch *watch, const Call *call) {
  for (int i = 0; !is_exempt(call->op) && i < call->inputs; i++) {
    Tensor *x = call->given[i];
    TRY(has_nan(call->context, x, &watch->had_nan[i]));
    watch->version[i] = x ? x->storage->version : 0;
    if (!x && call->op->flags & ELEMENTWISE) watch->had_nan[i] = call->number[i] != call->number[i];
  }
  // Autograd records a copy only after it is made, so it must not fail once it has written.
  if (call->op == known_ops.copy && watch->had_nan[0] &&
      dtype_has_gradient(call->into->array.dtype)) {
    return passed_on(call);
  }
  return NULL;
}

Error nan_watch_end(const NanWatch *watch, const Call *call) {
  if (is_exempt(call->op)) return NULL;
  bool found = false, was_given = false;
  for (int k = 0; !found && k < call->outputs; k++)
    TRY(has_nan(call->context, call->out[k], &found));
  for (int i = 0; i < call->inputs; i++) {
    Tensor *x = call->given[i];
    was_given = was_given || watch->had_nan[i];
    if (found || !x || watch->had_nan[i] || x->storage->version == watch->version[i]) continue;
    TRY(has_nan(call->context, x, &found));
  }
  if (!found) return NULL;
  return was_given ? passed_on(call) : fail("a NaN first appears in %s", call->op->name);
}
