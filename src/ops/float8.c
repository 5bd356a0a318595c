// Rounding a matrix to float8, transposing it, and multiplying two; see float8.h.
#include "ops/float8.h"

#include "ops/infer.h"
#include "ops/matmul.h"

static Error need_matrix(Call *call, int i) {
  const Array *x = input(call, i);
  if (x->ndim != 2 || array_count(x) == 0 || x->shape[1] % FLOAT8_MULTIPLE != 0 ||
      larger(x->shape[0], x->shape[1]) > INT32_MAX - FLOAT8_MULTIPLE) {
    return fail("the shape %s is not a matrix's with a multiple of %d columns", SHAPE(x),
                FLOAT8_MULTIPLE);
  }
  return want_contiguous(call, i);
}

static Error need_rounded(Call *call, int values, int units, bool is_lone) {
  TRY(need_matrix(call, values));
  if (!dtype_is_float8(input(call, values)->dtype)) return fail("the values must be float8");
  Array column;
  array_init(&column, FLOAT32, 2, (int64_t[]){is_lone ? 1 : input(call, values)->shape[0], 1});
  TRY(need_shape(call, units, &column));
  TRY(want_dtype(call, units, FLOAT32));
  return want_contiguous(call, units);
}

static void add_rounded(Call *call, DType dtype, int64_t rows, int64_t columns) {
  add_output(call, dtype, 2, (int64_t[]){rows, columns});
  add_output(call, FLOAT32, 2, (int64_t[]){rows, 1});
}

static Error infer_round(Call *call) {
  DType dtype = read_dtype(call, 0, FLOAT8_E4M3);
  TRY(need_float(call, 0));
  TRY(need_matrix(call, 0));
  if (call->compute != FLOAT32 || !dtype_is_float8(dtype)) {
    return fail("cannot round %s to %s", dtype_name(input(call, 0)->dtype), dtype_name(dtype));
  }
  add_rounded(call, dtype, input(call, 0)->shape[0], input(call, 0)->shape[1]);
  return NULL;
}

// Every new row has the largest of the old units, and ends in zeros to make up its length.
static Error infer_transpose(Call *call) {
  TRY(need_rounded(call, 0, 1, false));
  const Array *x = input(call, 0);
  add_rounded(call, x->dtype, x->shape[1], round_up(x->shape[0], FLOAT8_MULTIPLE));
  return NULL;
}

// The result is bfloat16, or float32 if that is asked for and there is no bias.
static Error infer_scaled_linear(Call *call) {
  bool is_lone = array_count(input(call, SCALED_A_UNITS)) == 1 &&
                 array_count(input(call, SCALED_B_UNITS)) == 1;
  TRY(need_rounded(call, SCALED_A, SCALED_A_UNITS, is_lone));
  TRY(need_rounded(call, SCALED_B, SCALED_B_UNITS, is_lone));
  const Array *a = input(call, SCALED_A), *b = input(call, SCALED_B);
  if (a->shape[1] != b->shape[1]) {
    return fail("shapes %s and %s do not multiply", SHAPE(a), SHAPE(b));
  }
  Array row;
  array_init(&row, BFLOAT16, 1, b->shape);
  TRY(need_shape(call, SCALED_BIAS, &row));
  TRY(want_dtype(call, SCALED_BIAS, BFLOAT16));
  TRY(want_contiguous(call, SCALED_BIAS));
  bool widens = read_dtype(call, 1, BFLOAT16) == FLOAT32 && !call->in[SCALED_BIAS];
  call->attr[1] = widens ? FLOAT32 : BFLOAT16;
  add_output(call, (DType)call->attr[1], 2, (int64_t[]){a->shape[0], b->shape[0]});
  return array_check_size(call->result);
}

Op float8_ops[] = {
    {"float8_round", "x", "dtype", "values units", infer_round, .flags = NO_GRADIENT},
    {"float8_transpose", "x x_units", "", "values units", infer_transpose, .flags = NO_GRADIENT},
    {"scaled_linear", "a b bias? a_units b_units", "scale dtype", "out", infer_scaled_linear,
     .flags = NO_GRADIENT, .variant = TRANSPOSED_B},
    {0},
};
