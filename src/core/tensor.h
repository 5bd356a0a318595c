// A tensor is an array that shares the ownership of a storage, and knows where it came from.
#pragma once

#include "core/storage.h"

// A tensor's place in the gradient graph. The core only counts references to it.
typedef struct Origin {
  int references;
  void (*destroy)(struct Origin *origin);
} Origin;

typedef struct Tensor {
  Array array;
  Storage *storage;
  int references;
  int output;           // which of its origin's outputs this is
  Origin *origin;       // NULL unless gradients flow through this tensor
  struct Tensor *base;  // of a view: the tensor, itself no view, whose memory it shows
  uint32_t history;     // counts changes of origin; a view holds the count it last saw in its base
  uint32_t level;       // of the vmap that it is batched by, or 0; an inner one's is larger
  // Of a batched tensor: all the examples, along the first dimension. `array` shows the first.
  struct Tensor *examples;
} Tensor;

// A tensor with the dtype, shape and dense strides of `layout`, and elements not yet written.
Error tensor_new(Heap *heap, Device device, const Array *layout, Tensor **out);

// A tensor with no origin that shows `array`, which lies in `storage`.
Error tensor_alias(Storage *storage, const Array *array, Tensor **out);

// A tensor with no origin that shows what `x` does. If that is batched, the examples keep theirs.
Error tensor_twin(const Tensor *x, Tensor **out);

// The same with no history at any level.
Error tensor_detach(const Tensor *x, Tensor **out);

// A tensor with no origin that stands for each slice of the first dimension of `examples`.
Error tensor_batch(Tensor *examples, uint32_t level, Tensor **out);

// Whether the host may read the elements now.
Error tensor_check_readable(const Heap *heap, const Tensor *x);

static inline Tensor *tensor_retain(Tensor *tensor) {
  if (tensor) tensor->references++;
  return tensor;
}

void tensor_release(Tensor *tensor);

// Releases what `*slot` held, and stores `tensor`, whose reference the slot takes over.
static inline void tensor_replace(Tensor **slot, Tensor *tensor) {
  Tensor *old = *slot;
  *slot = tensor;
  tensor_release(old);
}

static inline Device tensor_device(const Tensor *tensor) { return tensor->storage->device; }

void origin_release(Origin *origin);
