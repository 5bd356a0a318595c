// What the ops' `infer` functions share.
#pragma once

#include <inttypes.h>

#include "ops/op.h"

static inline const Array *input(const Call *call, int i) {
  return call->in[i] ? &call->in[i]->array : NULL;
}

// Declares the next output as a row-major array.
Array *add_output(Call *call, DType dtype, int ndim, const int64_t *shape);

// Declares the next output as a view that starts as a copy of the first input's layout.
Array *add_view(Call *call);

// Replaces input `i` by a copy with this dtype, shape and dense strides.
Error convert_input(Call *call, int i, const Array *layout);

// Each of these converts input `i` unless it is as asked already. An absent input is left alone.
Error want_dtype(Call *call, int i, DType dtype);
Error want_contiguous(Call *call, int i);
Error want_rows(Call *call, int i);  // see `Rows`

// Checks of input `i`, which pass if it is absent.
Error need_float(const Call *call, int i);
Error need_integer(const Call *call, int i);
Error need_dims(const Call *call, int i, int least);
Error need_shape(const Call *call, int i, const Array *like);
Error need_key(const Call *call, int i);  // the generator's

// Declares that the op writes into input `i`, which must be contiguous.
Error will_write(Call *call, int i);

// Reads a position that counts from 1, or back from -1, as an index from 0 below `count`.
// `what` is "dimension" or "position".
Error read_position(const char *what, double position, int64_t count, int64_t *index);

// Reads attribute `i` as one of `ndim` dimensions, and leaves it there as a positive number.
Error read_dim(Call *call, int i, int ndim, int *dim);

// Reads the attributes from `first` on as the shape of a row-major array.
Error read_shape(const Call *call, int first, DType dtype, Array *out);

// Attribute `i` as a dtype, or `otherwise` if none was given.
static inline DType read_dtype(const Call *call, int i, DType otherwise) {
  return call->attr[i] == NO_DTYPE ? otherwise : (DType)call->attr[i];
}
