// The one road from a call to a kernel.
#include <string.h>

#include "core/device.h"
#include "ops/absent.h"
#include "ops/batch.h"
#include "ops/collective.h"
#include "ops/complex.h"
#include "ops/infer.h"
#include "ops/nan.h"
#include "ops/profile.h"

static inline Error find_device(Call *call) {
  const Tensor *first = call->into;
  for (int i = 0; i < call->inputs; i++) {
    const Tensor *x = call->in[i];
    if (!x) continue;
    if (!first) first = x;
    if (tensor_device(x) != tensor_device(first)) {
      return fail("the tensors are on %s and %s; move one with :to(device)",
                  device_name(tensor_device(first)), device_name(tensor_device(x)));
    }
  }
  call->device = first ? tensor_device(first) : CPU;
  return NULL;
}

static Error autocast(Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (a && (a->dtype == FLOAT32 || dtype_is_half(a->dtype))) {
      DType half = autocast_dtype(call->context);
      bool is_fetched = is_absent(call->in[i]) && !call->in[i]->level;
      TRY(is_fetched ? absent_cast(call, i, half) : want_dtype(call, i, half));
    }
  }
  return NULL;
}

Error check_destination(const Call *call, const Tensor *into) {
  const Array *result = &call->result[0], *target = &into->array;
  if (!array_same_shape(result, target)) {
    return fail("a result of shape %s does not fit a tensor of shape %s", SHAPE(result),
                SHAPE(target));
  }
  if (dtype_kind(result->dtype) > dtype_kind(target->dtype)) {
    return fail("a %s result cannot be written into a tensor of %s", dtype_name(result->dtype),
                dtype_name(target->dtype));
  }
  if (array_repeats(target)) {
    return fail(
        "cannot write into a broadcast view or overlapping windows, whose elements share "
        "memory; clone it first");
  }
  return NULL;
}

// Whether writing `target` element by element could change `a` before it has been read.
static bool clashes(const Array *a, const Array *target) {
  const char *a_end = a->data + array_span(a) * dtype_size(a->dtype);
  const char *target_end = target->data + array_span(target) * dtype_size(target->dtype);
  if (a_end <= target->data || target_end <= a->data) return false;
  if (a->data != target->data || a->dtype != target->dtype) return true;
  for (int back = 1; back <= target->ndim; back++) {
    if (stride_back(a, back) != stride_back(target, back)) return true;
  }
  return false;
}

static Error use_destination(Call *call) {
  Tensor *into = call->into;
  if (!(call->op->flags & ELEMENTWISE)) return fail("this op cannot work in place");
  TRY(check_destination(call, into));
  for (int i = 0; i < call->inputs; i++) {
    const Array *a = input(call, i);
    if (!a || call->in[i]->storage != into->storage || !clashes(a, &into->array)) continue;
    Array layout;
    array_init(&layout, a->dtype, a->ndim, a->shape);
    TRY(convert_input(call, i, &layout));
  }
  TRY(call->context->before_write(call->context, into));
  into->storage->version++;
  call->out[0] = tensor_retain(into);
  call->result[0] = into->array;
  return NULL;
}

static Error make_output(Call *call, int k) {
  const Array *result = &call->result[k];
  if (k == 0 && call->into) return use_destination(call);
  if (!(call->op->flags & VIEW)) {
    return tensor_new(&call->context->heap, call->device, result, &call->out[k]);
  }
  TRY(array_check_size(result));
  return tensor_alias(call->in[0]->storage, result, &call->out[k]);
}

Error find_kernel(Op *op, Device device, DType compute, const Kernel **kernel) {
  int backend = device_backend_number(device);
  *kernel = op == known_ops.transfer ? &transfer_kernel : op->kernels[backend][compute];
  if (op->flags & COLLECTIVE) *kernel = collective_kernel();
  if (*kernel) return NULL;
  *kernel = device_backend(device)->find(op->kernel ? op->kernel : op->name, compute);
  if (!*kernel)
    return fail("there is no %s kernel on %s", dtype_name(compute), device_name(device));
  op->kernels[backend][compute] = *kernel;
  return NULL;
}

Error run_kernel(Context *context, const Kernel *kernel, const Launch *launch) {
  return context->profile ? profile_launch(context->profile, kernel, launch) : kernel->run(launch);
}

static Error use_operands(const Call *call) {
  const Heap *heap = &call->context->heap;
  for (int i = -call->outputs; i < call->inputs; i++) {
    const Tensor *x = i < 0 ? call->out[-i - 1] : call->in[i];
    if (!x) continue;
    if (x->storage->trace && x->storage->trace != heap->trace) return storage_lack(x->storage);
    if (!heap->trace && device_has_streams(tensor_device(x)))
      TRY(storage_use(x->storage, heap->stream));
  }
  return NULL;
}

static Error launch(Call *call) {
  bool has_work = call->outputs == 0;
  for (int k = 0; k < call->outputs; k++) {
    call->result[k].data = call->out[k]->array.data;
    has_work = has_work || array_count(&call->result[k]) > 0;
  }
  if (!has_work) return NULL;
  Error lack = use_operands(call);
  if (lack) return has_absent(call) ? absent_launch(call, launch) : lack;
  if (call->op->run) return call->op->run(call);
  if (call->op->flags & COPIES && call_is_complex(call)) return copy_complex(call);

  const Kernel *kernel = NULL;
  TRY(find_kernel(call->op, call->device, call->compute, &kernel));
  if (call->context->heap.trace) return call->context->intercept(call);
  if (!kernel->run) return call->context->generate(call);
  const Array *in[MAX_INPUTS];
  for (int i = 0; i < call->inputs; i++) in[i] = input(call, i);
  Launch launch = {
      .name = call->op->name,
      .variant = call->op->variant,
      .device = call->device,
      .stream = call->context->heap.stream,
      .matmul = call->context->matmul,
      .compute = call->compute,
      .inputs = call->inputs,
      .outputs = call->outputs,
      .attrs = call->attrs,
      .in = in,
      .number = call->number,
      .out = call->result,
      .attr = call->attr,
  };
  size_t bytes = kernel->workspace ? kernel->workspace(&launch) : 0;
  Storage *workspace = NULL;
  if (bytes > 0) {
    TRY(storage_new(&call->context->heap, call->device, bytes, &workspace));
    launch.workspace = workspace->data;
  }
  Error error = run_kernel(call->context, kernel, &launch);
  storage_release(workspace);  // the next user of this memory is queued behind the kernel
  return error;
}

static inline __attribute__((always_inline)) Error infer(Call *call) {
  TRY(find_device(call));
  if ((call->op->flags & AUTOCAST) && call->context->autocast != NO_DTYPE) TRY(autocast(call));
  call->compute = call->inputs && call->in[0] ? dtype_compute(input(call, 0)->dtype) : FLOAT32;
  return call->op->infer(call);
}

Error infer_call(Call *call) { return infer(call); }

static Error execute(Call *call, int *made) {
  uint32_t level = call->context->batch ? call_level(call) : 0;
  if (level) return execute_batched(call, level, made);
  TRY(infer(call));
  for (; *made < call->outputs; ++*made) TRY(make_output(call, *made));
  return call->op->flags & VIEW ? NULL : launch(call);
}

// The calls of the formula are the ones that the observer is told of.
static Error follow_formula(Call *call) {
  TRY(find_device(call));
  TRY(call->context->run_complex(call));
  if (!call->into) return NULL;
  Error error = check_destination(call, call->into);
  if (!error) error = copy_into(call->context, call->into, call->out[0]);
  tensor_replace(&call->out[0], error ? NULL : tensor_retain(call->into));
  return error;
}

static Error perform(Call *call, Error (*observe)(Call *)) {
  int made = 0;
  call->outputs = 0;
  memset(call->writes, 0, sizeof call->writes);
  for (int i = 0; i < call->inputs; i++) call->in[i] = call->given[i];
  if (!(call->op->flags & (VIEW | COPIES | TAKES_COMPLEX)) && call_is_complex(call))
    return follow_formula(call);
  Error error = execute(call, &made);
  if (!error && observe) error = observe(call);
  for (int i = 0; i < call->inputs; i++) {
    if (call->in[i] != call->given[i]) tensor_release(call->in[i]);
  }
  while (error && made > 0) tensor_release(call->out[--made]);
  return error;
}

// Kept out of line, so that other calls do not pay for its stack.
static __attribute__((noinline)) Error perform_watched(Call *call) {
  NanWatch watch;
  TRY(nan_watch_begin(&watch, call));
  TRY(perform(call, call->context->observe));
  Error error = nan_watch_end(&watch, call);
  for (int k = 0; error && k < call->outputs; k++) tensor_release(call->out[k]);
  return error;
}

Error apply(Call *call) {
  const Context *context = call->context;
  if (context->detects_nan && context->observe && !context->heap.trace)
    return perform_watched(call);
  return perform(call, context->observe);
}

Error apply_one(Context *context, Op *op, Tensor *x, int attrs, const double *attr, Tensor **out) {
  Call call;
  call_init(&call, context, op);
  call.given[call.inputs++] = x;
  for (; call.attrs < attrs; call.attrs++) call.attr[call.attrs] = attr[call.attrs];
  TRY(apply(&call));
  *out = call.out[0];
  return NULL;
}

static Error store(Context *context, Tensor *to, Tensor *from, double number) {
  Call call;
  call_init(&call, context, known_ops.copy);
  call.given[call.inputs++] = from;
  call.number[0] = number;
  call.into = to;
  TRY(perform(&call, NULL));
  tensor_release(call.out[0]);
  return NULL;
}

Error copy_into(Context *context, Tensor *to, Tensor *from) { return store(context, to, from, 0); }

Error fill_with(Context *context, Tensor *to, double number) {
  return store(context, to, NULL, number);
}

Error copy_as(Context *context, Tensor *from, const Array *layout, Tensor **out) {
  Tensor *copy = NULL;
  TRY(tensor_new(&context->heap, tensor_device(from), layout, &copy));
  Error error = copy_into(context, copy, from);
  if (error) {
    tensor_release(copy);
  } else {
    *out = copy;
  }
  return error;
}
