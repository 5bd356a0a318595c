// Shares tensors' memory with the host and with other libraries.
#pragma once

#include "core/tensor.h"

// DLPack's DLManagedTensor, whose layout is fixed for every library.
typedef struct Pack {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;  // in elements; no strides means row-major
  uint64_t byte_offset;
  void *context;
  void (*deleter)(struct Pack *self);
} Pack;

// A tensor that shows `array`. The lender is told only after a success.
Error tensor_borrow(Heap *heap, Device device, const Array *array, Lender lender, Tensor **out);

// Whoever takes the pack calls its deleter once.
Error tensor_to_pack(Tensor *x, Pack **out);

// A success takes the pack over.
Error tensor_from_pack(Heap *heap, Pack *pack, Tensor **out);
