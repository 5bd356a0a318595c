// Rounding matrices to blocks, expanding them, and multiplying by them as they are.
#include "ops/quantized.h"

#include "ops/infer.h"

static Error read_type(const Call *call, int i, const WeightType **type) {
  if (!(call->attr[i] >= 0 && call->attr[i] < WEIGHT_TYPES)) return fail("there is no such type");
  *type = &weight_types[(int)call->attr[i]];
  return NULL;
}

// Checks that input `i` is rows of blocks, and gives the values in a row.
static Error read_width(Call *call, int i, const WeightType *type, int64_t *width) {
  const Array *blocks = input(call, i);
  if (!blocks || blocks->dtype != UINT8 || blocks->ndim < 1 || size_back(blocks, 1) % type->bytes) {
    return fail("the rows of %s must be uint8, in blocks of %d", type->name, type->bytes);
  }
  if (type->dtype != NO_DTYPE && (uintptr_t)blocks->data % (size_t)type->bytes) {
    return fail("the rows of %s must start at a multiple of %d bytes", type->name, type->bytes);
  }
  *width = size_back(blocks, 1) / type->bytes * type->values;
  return want_contiguous(call, i);
}

static Error infer_quantize(Call *call) {
  const WeightType *type = weight_types;
  TRY(read_type(call, 0, &type));
  TRY(need_float(call, 0));
  TRY(need_dims(call, 0, 1));
  Array shape = *input(call, 0);
  int64_t *width = &shape.shape[shape.ndim - 1];
  if (*width % type->values) {
    return fail("%s needs a width that %d divides, not %" PRId64, type->name, type->values, *width);
  }
  *width = *width / type->values * type->bytes;
  add_output(call, UINT8, shape.ndim, shape.shape);
  call->compute = FLOAT32;
  return want_contiguous(call, 0);
}

static Error infer_dequantize(Call *call) {
  const WeightType *type = weight_types;
  int64_t width = 0;
  TRY(read_type(call, 0, &type));
  TRY(read_width(call, 0, type, &width));
  DType dtype = read_dtype(call, 1, FLOAT32);
  if (!dtype_is_float(dtype)) return fail("the dtype must be a float, not %s", dtype_name(dtype));
  Array shape = *input(call, 0);
  shape.shape[shape.ndim - 1] = width;
  add_output(call, dtype, shape.ndim, shape.shape);
  call->compute = FLOAT32;
  return NULL;
}

// Adds the rows of a part to `rows`.
static Error check_part(Call *call, int part, int64_t *rows) {
  const WeightType *type = weight_types;
  int64_t width = 0;
  TRY(read_type(call, part * PART_ATTRS + PART_TYPE, &type));
  TRY(read_width(call, QUANTIZED_PARTS + part, type, &width));
  const Array *x = input(call, QUANTIZED_X), *blocks = input(call, QUANTIZED_PARTS + part);
  if (blocks->ndim != 2 || width == 0) return fail("each part must be a matrix with columns");
  if (size_back(x, 1) != width) {
    return fail("x has shape %s, and the weight takes %" PRId64 " inputs", SHAPE(x), width);
  }
  double head = call->attr[part * PART_ATTRS + PART_INTERLEAVED];
  if (!(head >= 0 && head <= INT32_MAX) || (int)head % 2 ||
      ((int)head && blocks->shape[0] % (int)head)) {
    return fail("%" PRId64 " rows are not interleaved heads of %g", blocks->shape[0], head);
  }
  *rows += blocks->shape[0];
  return NULL;
}

static Error infer_quantized_linear(Call *call) {
  TRY(need_dims(call, QUANTIZED_X, 1));
  Array shape = *input(call, QUANTIZED_X), row;
  if (shape.dtype != FLOAT32 && !dtype_is_half(shape.dtype)) {
    return fail("x is %s; a quantised weight takes float32, float16 or bfloat16",
                dtype_name(shape.dtype));
  }
  int parts = call->inputs - QUANTIZED_PARTS;
  if (parts < 1 || parts > MOST_PARTS || call->attrs != parts * PART_ATTRS) {
    return fail("it takes 1 to %d parts, each with its layout", MOST_PARTS);
  }
  int64_t rows = 0;
  for (int part = 0; part < parts; part++) TRY(check_part(call, part, &rows));
  shape.shape[shape.ndim - 1] = rows;
  add_output(call, shape.dtype, shape.ndim, shape.shape);
  array_init(&row, shape.dtype, 1, &rows);
  TRY(need_float(call, QUANTIZED_BIAS));
  TRY(need_shape(call, QUANTIZED_BIAS, &row));
  TRY(want_dtype(call, QUANTIZED_BIAS, shape.dtype));
  TRY(want_contiguous(call, QUANTIZED_BIAS));
  return want_contiguous(call, QUANTIZED_X);
}

Op quantized_ops[] = {
    {"quantize", "x", "type", "blocks", infer_quantize, .flags = NO_GRADIENT},
    {"dequantize", "blocks", "type dtype", "out", infer_dequantize, .flags = NO_GRADIENT},
    {"quantized_linear", "x bias? parts...", "layouts...", "out", infer_quantized_linear,
     .flags = AUTOCAST},
    {0},
};
