// Attention that never stores its scores, and rotary positions.
//   q [B, H, T, D]    k [B, G, S, D]    v [B, G, S, E]    out [B, H, T, E]    lse [B, H, T]
#include "ops/attention.h"

#include <math.h>

#include "ops/infer.h"

// The kernels load aligned rows, through any strides.
static Error want_heads(Call *call, int i) {
  const Array *a = input(call, i);
  int64_t grain = larger(device_info(call->device)->head_alignment, 1), size = dtype_size(a->dtype);
  bool fits = stride_back(a, 1) == (a->shape[3] > 1) && (intptr_t)a->data % grain == 0;
  for (int back = 2; back <= 4; back++) fits = fits && stride_back(a, back) * size % grain == 0;
  if (fits) return NULL;
  Array layout;
  array_init(&layout, a->dtype, 4, a->shape);
  return convert_input(call, i, &layout);
}

// Stored as [B, T, H, D], which is how the layers on either side want it.
static void add_heads(Call *call, const Array *like, int64_t width) {
  int64_t shape[] = {like->shape[0], like->shape[1], like->shape[2], width};
  array_order(add_output(call, like->dtype, 4, shape), (int[]){0, 2, 1, 3});
}

static Error check_heads(Call *call) {
  const Array *q = input(call, 0), *k = input(call, 1), *v = input(call, 2);
  TRY(need_float(call, 0));
  if (k->dtype != q->dtype || v->dtype != q->dtype) {
    return fail("q, k and v are %s, %s and %s; they must have one dtype", dtype_name(q->dtype),
                dtype_name(k->dtype), dtype_name(v->dtype));
  }
  bool fits = q->ndim == 4 && k->ndim == 4 && v->ndim == 4;
  fits = fits && k->shape[0] == q->shape[0] && k->shape[3] == q->shape[3];
  for (int d = 0; fits && d < 3; d++) fits = v->shape[d] == k->shape[d];
  if (!fits || array_count(k) == 0 || array_count(v) == 0 || array_count(q) == 0 ||
      q->shape[1] % k->shape[1] != 0) {
    return fail("q %s, k %s and v %s do not fit together", SHAPE(q), SHAPE(k), SHAPE(v));
  }
  if (larger(array_count(q), array_count(k)) / q->shape[3] >= INT32_MAX / 2) {
    return fail("q %s and k %s must each have under 2^30 rows", SHAPE(q), SHAPE(k));
  }
  return NULL;
}

static Error check_operands(Call *call) {
  TRY(check_heads(call));
  double p = call->attr[ATTENTION_DROPOUT];
  if (!(p >= 0 && p <= 1)) return fail("dropout is %.14g; it must be from 0 to 1", p);
  if (p > 0 && !call->in[ATTENTION_KEY]) return fail("dropout needs the generator's key");
  TRY(need_key(call, ATTENTION_KEY));
  for (int i = 0; i < 3; i++) TRY(want_heads(call, i));
  return NULL;
}

static Error infer_attention(Call *call) {
  TRY(check_operands(call));
  add_heads(call, input(call, 0), input(call, 2)->shape[3]);
  add_output(call, call->compute, 3, input(call, 0)->shape);
  return NULL;
}

static Error infer_attention_backward(Call *call) {
  TRY(check_operands(call));
  Array out = *input(call, 0);
  out.shape[3] = input(call, 2)->shape[3];
  for (int i = ATTENTION_OUT; i <= ATTENTION_UPSTREAM; i += 2) {
    TRY(need_shape(call, i, &out));
    TRY(want_dtype(call, i, out.dtype));
    TRY(want_heads(call, i));
  }
  out.ndim = 3;
  TRY(need_shape(call, ATTENTION_LSE, &out));
  TRY(want_dtype(call, ATTENTION_LSE, call->compute));
  TRY(want_contiguous(call, ATTENTION_LSE));
  for (int i = 0; i < 3; i++) add_heads(call, input(call, i), input(call, i)->shape[3]);
  return NULL;
}

// One query for each head, over the first `length` keys of a cache. `mask` is bool [B, H, 1, S].
static Error infer_attention_step(Call *call) {
  const Array *q = input(call, 0), *k = input(call, 1);
  TRY(check_heads(call));
  Array scores = *q;
  scores.shape[3] = k->shape[2];
  if (q->shape[2] != 1) return fail("q %s must have one query for each head", SHAPE(q));
  if (array_count(input(call, STEP_LENGTH)) != 1) return fail("length must be one integer");
  TRY(need_integer(call, STEP_LENGTH));
  TRY(want_dtype(call, STEP_LENGTH, INT64));
  TRY(need_shape(call, STEP_MASK, &scores));
  TRY(want_dtype(call, STEP_MASK, BOOL));
  for (int i = 0; i < 3; i++) TRY(want_heads(call, i));
  add_heads(call, input(call, 0), input(call, 2)->shape[3]);
  return NULL;
}

// `angles` is [T, D]: for each position, the cosines of its D / 2 angles and then the sines.
static Error infer_rope(Call *call) {
  TRY(need_float(call, 0));
  TRY(need_dims(call, 0, 2));
  const Array *x = input(call, 0);
  if (size_back(x, 1) % 2 != 0) return fail("the last size of %s must be even", SHAPE(x));
  Array angles;
  array_init(&angles, call->compute, 2, x->shape + x->ndim - 2);
  add_output(call, x->dtype, x->ndim, x->shape);
  TRY(need_shape(call, 1, &angles));
  TRY(want_dtype(call, 1, call->compute));
  TRY(want_contiguous(call, 1));
  return want_rows(call, 0);
}

Op attention_ops[] = {
    {"attention", "q k v key?", "draw dropout causal? scale", "out lse", infer_attention,
     .flags = AUTOCAST},
    {"attention_backward", "q k v key? y lse upstream", "draw dropout causal? scale", "dq dk dv",
     infer_attention_backward},
    {"attention_step", "q k v length mask?", "scale", "out", infer_attention_step},
    {"rope", "x angles", "interleaved? inverse?", "out", infer_rope},
    {0},
};
