#include "ops/absent.h"

// The inputs, and then the destination of an op in place.
static Tensor **operand(Call *call, int i) { return i < call->inputs ? &call->in[i] : call->out; }

bool has_absent(const Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    if (is_absent(call->in[i])) return true;
  }
  return call->into && is_absent(call->out[0]);
}

Error absent_cast(Call *call, int i, DType dtype) {
  const Tensor *x = call->given[i];
  Array cast = x->array;
  char *start = x->storage->data;
  cast.data = start + (cast.data - start) / dtype_size(cast.dtype) * dtype_size(dtype);
  cast.dtype = dtype;
  return tensor_alias(x->storage, &cast, &call->in[i]);
}

static Need need_of(Call *call, int i) {
  if (i < call->inputs) return call->writes[i / 64] >> i % 64 & 1 ? TO_EDIT : TO_READ;
  const Tensor *x = call->out[0];
  size_t bytes = (size_t)(array_count(&x->array) * dtype_size(x->array.dtype));
  return bytes == x->storage->bytes ? TO_OVERWRITE : TO_EDIT;
}

// Replaces one operand, and leaves the rest to the launch, which finds them in turn.
Error absent_launch(Call *call, Error (*launch)(Call *call)) {
  int i = 0;
  while (!is_absent(*operand(call, i))) i++;
  Context *context = call->context;
  Tensor **place = operand(call, i), *x = *place, *whole = NULL, *present = NULL;
  Need need = need_of(call, i);
  TRY(context->fetch(context, x->storage, x->array.dtype, need, &whole));
  Array shown = x->array;
  shown.data = whole->array.data + (shown.data - x->storage->data);
  Error error = tensor_alias(whole->storage, &shown, &present);
  if (!error) {
    whole->storage->version += need != TO_READ;
    *place = present;
    error = launch(call);
    *place = x;
  }
  if (!error && need != TO_READ) error = context->store(context, x->storage, whole);
  tensor_release(present);
  tensor_release(whole);
  return error;
}
