#include "io/exchange.h"

#include <stdio.h>

#include "core/device.h"

enum { PACK_CPU = 1, PACK_CUDA = 2 };

// DLPack's code for each kind of number. That of the signed integers is 0.
static const uint8_t CODES[DTYPE_COUNT] = {
    [UINT8] = 1, [FLOAT64] = 2,      [FLOAT32] = 2,      [FLOAT16] = 2,   [BFLOAT16] = 4,
    [BOOL] = 6,  [FLOAT8_E4M3] = 10, [FLOAT8_E5M2] = 12, [COMPLEX64] = 5, [COMPLEX128] = 5};

typedef struct Loan {
  Pack pack;
  Array array;
  Storage *storage;
} Loan;

Error tensor_borrow(Heap *heap, Device device, const Array *array, Lender lender, Tensor **out) {
  TRY(array_check_size(array));
  Array a = *array;
  double span = 1;
  for (int d = 0; d < a.ndim; d++) {
    if (a.stride[d] < 0) return fail("a stride is negative; make the source contiguous");
    span += (double)(a.shape[d] - 1) * (double)a.stride[d];
  }
  if (array_count(&a) == 0) {
    array_init(&a, array->dtype, array->ndim, array->shape);
    a.data = NOWHERE;
  } else if (span > (double)MAX_ELEMENTS) {
    return fail("the strides reach past 2^48 elements");
  }
  size_t size = (size_t)dtype_size(a.dtype);
  if (!a.data) return fail("the pointer is null");
  DType unit = device_has_host_memory(device) ? dtype_real(a.dtype) : a.dtype;
  if ((uintptr_t)a.data % (size_t)dtype_size(unit)) {
    return fail("the address is not a multiple of %d, the size of %s", dtype_size(unit),
                dtype_name(unit));
  }
  Storage *storage = NULL;
  TRY(storage_borrow(heap, device, a.data, (size_t)array_span(&a) * size, &storage));
  Error error = tensor_alias(storage, &a, out);
  if (!error) *storage_lender(storage) = lender;
  storage_release(storage);
  return error;
}

static void end_loan(Pack *pack) {
  storage_end_loan(((Loan *)pack)->storage);
  free(pack);
}

Error tensor_to_pack(Tensor *x, Pack **out) {
  Device device = tensor_device(x);
  if (device != CPU && device_backend_number(device) != CUDA_BACKEND) {
    return fail("only tensors on cpu and cuda can be shared, not those on %s", device_name(device));
  }
  Loan *loan = malloc(sizeof *loan);
  if (!loan) return OUT_OF_HOST_MEMORY;
  Array *a = &loan->array;
  *a = x->array;
  loan->storage = x->storage;
  loan->pack = (Pack){.data = a->data,
                      .device_type = device == CPU ? PACK_CPU : PACK_CUDA,
                      .device_id = device == CPU ? 0 : device - FIRST_CUDA,
                      .ndim = a->ndim,
                      .code = CODES[a->dtype],
                      .bits = (uint8_t)(8 * dtype_size(a->dtype)),
                      .lanes = 1,
                      .shape = a->shape,
                      .strides = a->stride,
                      .deleter = end_loan};
  storage_lend(x->storage);
  *out = &loan->pack;
  return NULL;
}

static Error read_pack(const Pack *pack, Array *a) {
  DType dtype = NO_DTYPE;
  for (DType each = 0; each < DTYPE_COUNT && pack->lanes == 1; each++) {
    if (CODES[each] == pack->code && 8 * dtype_size(each) == pack->bits) dtype = each;
  }
  if (dtype == NO_DTYPE) {
    return fail("there is no dtype for code %d with %d bits and %d lane(s)", pack->code, pack->bits,
                pack->lanes);
  }
  if (pack->ndim < 0 || pack->ndim > MAX_DIMS) {
    return fail("it has %d dimensions; the limit is %d", pack->ndim, MAX_DIMS);
  }
  array_init(a, dtype, pack->ndim, pack->shape);
  for (int d = 0; pack->strides && d < a->ndim; d++) {
    if (a->shape[d] != 1) a->stride[d] = pack->strides[d];
  }
  a->data = pack->data ? (char *)pack->data + pack->byte_offset : NULL;
  return NULL;
}

static void delete_pack(void *loan) {
  Pack *pack = loan;
  if (pack->deleter) pack->deleter(pack);
}

// Memory that this heap lent and still shows keeps its storage, so that overlaps are seen.
static Storage *own_storage(const Heap *heap, const Pack *pack) {
  Storage *storage = pack->deleter == end_loan ? ((const Loan *)pack)->storage : NULL;
  return storage && storage->spares == &heap->spares && storage->references > 0 ? storage : NULL;
}

Error tensor_from_pack(Heap *heap, Pack *pack, Tensor **out) {
  Array a = {0};
  TRY(read_pack(pack, &a));
  Storage *own = own_storage(heap, pack);
  if (own) {
    TRY(tensor_alias(own, &a, out));
    end_loan(pack);
    return NULL;
  }
  Device device = CPU;
  if (pack->device_type == PACK_CUDA) {
    char name[32];
    snprintf(name, sizeof name, "cuda:%ld", pack->device_id + 1L);
    TRY(device_open(name, &device));
  } else if (pack->device_type != PACK_CPU) {
    return fail("device type %d is neither the CPU (1) nor CUDA (2)", pack->device_type);
  }
  return tensor_borrow(heap, device, &a, (Lender){delete_pack, pack}, out);
}
