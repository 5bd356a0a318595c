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
  tensor->history = 0;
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

void tensor_release(Tensor *tensor) {
  while (tensor && --tensor->references == 0) {
    Tensor *base = tensor->base;
    origin_release(tensor->origin);
    Storage *storage = tensor->storage;
    spares_give(storage->spares, tensor, sizeof *tensor);
    storage_release(storage);
    tensor = base;
  }
}

void origin_release(Origin *origin) {
  if (origin && --origin->references == 0) origin->destroy(origin);
}
