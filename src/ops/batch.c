#include "ops/batch.h"

static Error skip_launch(Call *call) {
  (void)call;
  return NULL;
}

static Error skip_write(Context *context, Tensor *x) {
  (void)context;
  (void)x;
  return NULL;
}

// Infers as in a trace that keeps nothing, so that the inputs' conversions are not made.
static Error rehearse(Call *call) {
  Context *context = call->context, before = *context;
  context->batch = NULL;
  context->intercept = skip_launch;
  context->before_write = skip_write;
  if (!before.heap.trace) context->heap.trace = UINT64_MAX;
  Error error = infer_call(call);
  context->batch = before.batch;
  context->intercept = before.intercept;
  context->before_write = before.before_write;
  context->heap.trace = before.heap.trace;
  return error;
}

// Of the conversions, makes only the casts. The others suit a kernel that will see other shapes.
static Error cast_inputs(Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    Tensor *given = call->given[i];
    if (call->in[i] == given) continue;
    DType dtype = call->in[i]->array.dtype;
    tensor_release(call->in[i]);
    call->in[i] = given;
    if (dtype == given->array.dtype) continue;
    TRY(apply_one(call->context, known_ops.cast, given, 1, (double[]){dtype}, &call->in[i]));
  }
  return NULL;
}

Error execute_batched(Call *call, uint32_t level, int *made) {
  TRY(rehearse(call));
  if (call->into) TRY(check_destination(call, call->into));
  TRY(cast_inputs(call));
  Context *context = call->context;
  DType autocast = context->autocast;
  context->autocast = NO_DTYPE;
  Error error = context->batch(call, level);
  context->autocast = autocast;
  if (!error) *made = call->outputs;
  return error;
}
