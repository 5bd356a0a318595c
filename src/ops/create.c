// Ops that make a tensor from numbers, from parts, or from one on another device.
#include "core/device.h"
#include "ops/infer.h"

static Error infer_empty(Call *call) {
  call->device = (Device)call->attr[1];
  return read_shape(call, 2, read_dtype(call, 0, FLOAT32), &call->result[call->outputs++]);
}

static Error run_nothing(Call *call) {
  (void)call;
  return NULL;
}

// Element i, from 0, is first + i step.
static Error infer_ramp(Call *call) {
  call->device = (Device)call->attr[3];
  call->compute = FLOAT64;
  Array *out = &call->result[call->outputs++];
  TRY(read_shape(call, 4, read_dtype(call, 2, FLOAT32), out));
  TRY(array_check_size(out));
  double first = call->attr[0], last = first + call->attr[1] * (double)(array_count(out) - 1);
  if (array_count(out) > 0 && !(dtype_holds(out->dtype, first) && dtype_holds(out->dtype, last))) {
    return fail("%.17g..%.17g does not fit in %s", first, last, dtype_name(out->dtype));
  }
  return NULL;
}

static Error infer_cat(Call *call) {
  if (call->inputs == 0) return fail("needs at least one tensor");
  for (int i = 0; i < call->inputs; i++) {
    if (!call->in[i]) return fail("entry %d is not a tensor", i + 1);
  }
  const Array *first = input(call, 0);
  int dim = 0;
  TRY(read_dim(call, 0, first->ndim, &dim));
  Array joined = *first;
  for (int i = 1; i < call->inputs; i++) {
    const Array *part = input(call, i);
    int64_t before = joined.shape[dim];
    if (part->ndim == first->ndim) joined.shape[dim] = part->shape[dim];
    if (!array_same_shape(&joined, part)) {
      return fail("shapes %s and %s differ outside dimension %d", SHAPE(first), SHAPE(part),
                  dim + 1);
    }
    joined.shape[dim] += before;
    joined.dtype = dtype_promote(joined.dtype, part->dtype);
  }
  add_output(call, joined.dtype, joined.ndim, joined.shape);
  return NULL;
}

static Error run_cat(Call *call) {
  int dim = (int)call->attr[0] - 1;
  Array slot = call->out[0]->array;
  for (int i = 0; i < call->inputs; i++) {
    Tensor *part = NULL;
    slot.shape[dim] = input(call, i)->shape[dim];
    TRY(tensor_alias(call->out[0]->storage, &slot, &part));
    Error error = copy_into(call->context, part, call->in[i]);
    tensor_release(part);
    TRY(error);
    slot.data += slot.shape[dim] * slot.stride[dim] * dtype_size(slot.dtype);
  }
  return NULL;
}

// The second attribute is set to the device that it comes from.
static Error infer_transfer(Call *call) {
  TRY(want_contiguous(call, 0));
  const Array *x = input(call, 0);
  call->device = (Device)call->attr[0];
  if (device_has_host_memory(call->device) == device_has_host_memory(tensor_device(call->in[0]))) {
    return fail("exactly one side must be the CPU");
  }
  call->attr[call->attrs++] = tensor_device(call->in[0]);
  add_output(call, x->dtype, x->ndim, x->shape);
  return NULL;
}

static Error transfer(const Launch *launch) {
  const Array *from = launch->in[0], *to = launch->out;
  size_t bytes = (size_t)(array_count(from) * dtype_size(from->dtype));
  Device source = (Device)launch->attr[1], target = launch->device;
  if (device_has_host_memory(source)) {
    return device_backend(target)->upload(target, launch->stream, to->data, from->data, bytes);
  }
  return device_backend(source)->download(source, launch->stream, to->data, from->data, bytes);
}

const Kernel transfer_kernel = {"transfer", transfer};

Op create_ops[] = {
    {"empty", "", "dtype device shape...", "out", infer_empty, NO_GRADIENT | TAKES_COMPLEX,
     .run = run_nothing},
    {"ramp", "", "first step dtype device shape...", "out", infer_ramp, NO_GRADIENT},
    {"cat", "parts...", "dim", "out", infer_cat, TAKES_COMPLEX, .run = run_cat},
    {"transfer", "x", "device", "out", infer_transfer, TAKES_COMPLEX},
    {0},
};
