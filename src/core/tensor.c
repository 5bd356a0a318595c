#include "core/tensor.h"

_Static_assert(sizeof(Tensor) <= SPARE_LARGEST, "a tensor must fit a spare");

Error tensor_alias(Storage *storage, const Array *array, Tensor **out) {
  Tensor *tensor = spares_take(storage->spares, sizeof *tensor);
  if (!tensor) return OUT_OF_HOST_MEMORY;
  tensor->array = *array;
  tensor->storage = storage;
  tensor->references = 1;
  tensor->output = 0;
  tensor->origin = NULL;
  tensor->base = NULL;
  tensor->history = tensor->level = 0;
  tensor->examples = NULL;
  storage->references++;
  *out = tensor;
  return NULL;
}

Error tensor_new(Heap *heap, Device device, const Array *layout, Tensor **out) {
  TRY(array_check_size(layout));
  Storage *storage = NULL;
  size_t bytes = (size_t)(array_count(layout) * dtype_size(layout->dtype));
  TRY(storage_new(heap, device, bytes, &storage));
  Error error = tensor_alias(storage, layout, out);
  if (!error) (*out)->array.data = storage->data;
  storage_release(storage);
  return error;
}

Error tensor_twin(const Tensor *x, Tensor **out) {
  TRY(tensor_alias(x->storage, &x->array, out));
  (*out)->level = x->level;
  (*out)->examples = tensor_retain(x->examples);
  return NULL;
}

Error tensor_detach(const Tensor *x, Tensor **out) {
  if (!x->examples) return tensor_twin(x, out);
  Tensor *examples = NULL;
  Error error = tensor_detach(x->examples, &examples);
  if (examples) error = tensor_batch(examples, x->level, out);
  tensor_release(examples);
  return error;
}

Error tensor_batch(Tensor *examples, uint32_t level, Tensor **out) {
  Array each = examples->array;
  if (each.ndim-- == 0) return fail("a tensor of 0 dimensions has no examples");
  for (int d = 0; d < each.ndim; d++) {
    each.shape[d] = each.shape[d + 1];
    each.stride[d] = each.stride[d + 1];
  }
  TRY(tensor_alias(examples->storage, &each, out));
  (*out)->level = level;
  (*out)->examples = tensor_retain(examples);
  return NULL;
}

Error tensor_check_readable(const Heap *heap, const Tensor *x) {
  if (!x->examples) return storage_check_readable(heap, x->storage);
  return "this tensor has other values for each example of a vmap, so the host cannot read it, and "
         "no shape can depend on it. Return it from the vmap and read it outside";
}

void tensor_release(Tensor *tensor) {
  while (tensor && --tensor->references == 0) {
    Tensor *base = tensor->base;
    origin_release(tensor->origin);
    if (tensor->examples) tensor_release(tensor->examples);
    Storage *storage = tensor->storage;
    spares_give(storage->spares, tensor, sizeof *tensor);
    storage_release(storage);
    tensor = base;
  }
}

void origin_release(Origin *origin) {
  if (origin && --origin->references == 0) origin->destroy(origin);
}
