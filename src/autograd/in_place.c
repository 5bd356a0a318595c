// Gradients through writes in place. A write is recorded as if it had made a new value of the
// whole base tensor; that tensor's views then take their history from it again when next used.
#include "autograd/node.h"
#include "ops/complex.h"

enum { LAYOUT_ATTRS = 3 + 3 * MAX_DIMS };

// Where `view` lies in its base: its offset in real numbers, ndim, sizes and strides, then the
// base's strides, and whether the view is complex.
static int describe(const Tensor *view, double *attr) {
  const Array *a = &view->array, *base = &view->base->array;
  int64_t offset = (a->data - base->data) / dtype_size(dtype_real(a->dtype));
  int count = 0;
  attr[count++] = (double)offset;
  attr[count++] = a->ndim;
  for (int d = 0; d < a->ndim; d++) attr[count++] = (double)a->shape[d];
  for (int d = 0; d < a->ndim; d++) attr[count++] = (double)a->stride[d];
  for (int d = 0; d < base->ndim; d++) attr[count++] = (double)base->stride[d];
  attr[count++] = dtype_is_complex(a->dtype);
  return count;
}

// Makes `x` the result of `op` on `given`. `view`, if any, is the one that the op concerns.
static Error rewrite_origin(Tape *tape, Tensor *x, Op *op, Tensor *const *given,
                            const Tensor *view) {
  double attr[LAYOUT_ATTRS];
  Node *node = NULL;
  TRY(node_new(tape, op, op->input.count, given, 1, view ? describe(view, attr) : 0, attr, &node));
  set_origin(x, node, 0);
  node_release(node);
  return NULL;
}

static Error check_base(const Tensor *base) {
  if (!array_repeats(&base->array)) return NULL;
  return fail("gradients cannot follow a change to a broadcast tensor; clone it first");
}

Error tape_refresh(Tape *tape, Tensor *x) {
  Tensor *base = x->base;
  if (!base || x->history == base->history) return NULL;
  if (base->origin) {
    TRY(check_base(base));
    TRY(rewrite_origin(tape, x, known_ops.rebase, &base, x));
  } else {
    set_origin(x, NULL, 0);
  }
  x->history = base->history;
  return NULL;
}

// Records that `target` now holds `value`, which is NULL for a constant.
static Error record_write(Tape *tape, Tensor *target, Tensor *value) {
  Tensor *base = target->base ? target->base : target;
  if (base == target) {
    TRY(rewrite_origin(tape, base, known_ops.copy, &value, NULL));
  } else {
    TRY(rewrite_origin(tape, base, known_ops.overwrite, (Tensor *[]){base, value}, target));
  }
  base->history++;
  return NULL;
}

// Computes the call's result apart, from clones of any inputs that the write would spoil for
// backward, and then copies it in.
static Error write_through_copy(Tape *tape, Call *call) {
  Tensor *target = call->into, *clones[MAX_NUMBERS] = {NULL};
  Error error = NULL;
  bool saves = false;
  for (int i = 0; i < call->inputs; i++) saves = saves || tape->rules[call->op->id].saves[i];
  for (int i = 0; saves && !error && i < call->inputs; i++) {
    if (!call->given[i] || call->given[i]->storage != target->storage) continue;
    error = apply_one(&tape->context, known_ops.clone, call->given[i], 0, NULL, &clones[i]);
    call->given[i] = clones[i];
  }
  call->into = NULL;
  if (!error) error = apply(call);
  for (int i = 0; i < MAX_NUMBERS; i++) tensor_release(clones[i]);
  TRY(error);
  error = check_destination(call, target);
  if (!error) error = copy_into(&tape->context, target, call->out[0]);
  if (!error) error = record_write(tape, target, call->out[0]);
  tensor_replace(&call->out[0], error ? NULL : tensor_retain(target));
  return error;
}

Error tape_write(Call *call) {
  Tape *tape = (Tape *)call->context;
  Tensor *target = call->into, *base = target->base ? target->base : target;
  if (!tape->recording || !dtype_has_gradient(target->array.dtype)) return apply(call);
  bool flows = base->origin != NULL;
  for (int i = 0; i < call->inputs; i++) {
    if (call->given[i]) TRY(tape_refresh(tape, call->given[i]));
    flows = flows || (call->given[i] && call->given[i]->origin);
  }
  if (!flows) return apply(call);
  if (is_leaf(base)) {
    return fail("a leaf that requires a gradient cannot be changed in place; use neap.no_grad");
  }
  if (base != target) TRY(check_base(base));
  if (call->op != known_ops.copy) return write_through_copy(tape, call);
  TRY(apply(call));
  Error error = record_write(tape, target, call->given[0]);
  if (error) tensor_release(call->out[0]);
  return error;
}
