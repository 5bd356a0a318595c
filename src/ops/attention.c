// Attention that never stores its scores, and rotary positions.
//   q [B, H, T, D]    k [B, G, S, D]    v [B, G, S, E]    out [B, H, T, E]    lse [B, H, T, 1]
//   mask, which broadcasts to [B, H, T, S]    documents [B or 1, S]
// With an added mask, whose numbers may be large, lse has two terms: the top score, and the rest.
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

// `batch` is that of the keys and values.
static Error check_heads(Call *call, int64_t batch) {
  const Array *q = input(call, 0), *k = input(call, 1), *v = input(call, 2);
  TRY(need_float(call, 0));
  if (k->dtype != q->dtype || v->dtype != q->dtype) {
    return fail("q, k and v are %s, %s and %s; they must have one dtype", dtype_name(q->dtype),
                dtype_name(k->dtype), dtype_name(v->dtype));
  }
  bool fits = q->ndim == 4 && k->ndim == 4 && v->ndim == 4;
  fits = fits && k->shape[0] == batch && k->shape[3] == q->shape[3];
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

static bool broadcasts(const Array *a, int ndim, const int64_t *shape) {
  bool fits = a->ndim == ndim;
  for (int d = 0; fits && d < ndim; d++) fits = a->shape[d] == shape[d] || a->shape[d] == 1;
  return fits;
}

// Checks the mask at input `i` and the documents after it, and lays out their squares.
static Error check_visibility(Call *call, int i, int64_t batch, int64_t heads, Array *squares) {
  const Array *mask = input(call, i), *documents = input(call, i + 1);
  const double *attr = call->attr;
  int64_t queries = (int64_t)attr[ATTENTION_QUERIES], keys = (int64_t)attr[ATTENTION_KEYS];
  int kind = !mask ? NO_MASK : mask->dtype == BOOL ? HIDING_MASK : ADDED_MASK;
  if (call->attrs != ATTENTION_CODE || kind != smaller((int)attr[ATTENTION_MASKING], ADDED_MASK) ||
      (attr[ATTENTION_MASKING] == LEARNED_MASK && attr[ATTENTION_SOFTCAP] != 0) ||
      smaller(queries, keys) < 1 || larger(queries, keys) >= INT32_MAX / 2) {
    return fail("the settings do not suit the operands");
  }
  int64_t scores[] = {batch, heads, queries, keys};
  if (mask && !broadcasts(mask, 4, scores)) return fail("the mask %s does not fit", SHAPE(mask));
  if (documents && !(broadcasts(documents, 2, (int64_t[]){batch, keys}) && queries <= keys))
    return fail("the documents %s do not fit", SHAPE(documents));
  bool has_rows = (mask && stride_back(mask, 4)) || (documents && stride_back(documents, 2));
  int64_t shape[] = {has_rows ? batch : 1, mask && stride_back(mask, 3) ? heads : 1,
                     ceil_div(queries, SQUARE), ceil_div(keys, SQUARE)};
  array_init(squares, UINT8, 4, shape);
  TRY(need_integer(call, i + 1));
  return want_dtype(call, i + 1, INT64);
}

// Says of each square of scores what the mask and the documents do to it.
static Error infer_attention_squares(Call *call) {
  const Array *mask = input(call, SQUARES_MASK), *documents = input(call, SQUARES_DOCUMENTS);
  if (!mask && !documents) return fail("there is neither a mask nor documents");
  int64_t batch = larger(mask ? size_back(mask, 4) : 1, documents ? size_back(documents, 2) : 1);
  call->compute = mask && mask->dtype == FLOAT64 ? FLOAT64 : FLOAT32;
  return check_visibility(call, SQUARES_MASK, batch, mask ? size_back(mask, 3) : 1,
                          &call->result[call->outputs++]);
}

static Error check_operands(Call *call) {
  TRY(check_heads(call, size_back(input(call, 0), 4)));
  const Array *q = input(call, 0), *mask = input(call, ATTENTION_MASK);
  Array squares;
  TRY(check_visibility(call, ATTENTION_MASK, q->shape[0], q->shape[1], &squares));
  const Array *given = input(call, ATTENTION_SQUARES);
  if (call->attr[ATTENTION_QUERIES] != (double)q->shape[2] ||
      call->attr[ATTENTION_KEYS] != (double)input(call, 1)->shape[2] ||
      !given != !(mask || call->in[ATTENTION_DOCUMENTS]) || (given && given->dtype != UINT8)) {
    return fail("the settings do not suit the operands");
  }
  if (mask && mask->dtype != BOOL && mask->dtype != q->dtype && mask->dtype != call->compute)
    return fail("the mask is %s, and q is %s", dtype_name(mask->dtype), dtype_name(q->dtype));
  TRY(need_shape(call, ATTENTION_SQUARES, &squares));
  TRY(want_contiguous(call, ATTENTION_SQUARES));
  double p = call->attr[ATTENTION_DROPOUT];
  if (!(p >= 0 && p <= 1)) return fail("dropout is %.14g; it must be from 0 to 1", p);
  if (p > 0 && !call->in[ATTENTION_KEY]) return fail("dropout needs the generator's key");
  TRY(need_key(call, ATTENTION_KEY));
  for (int i = 0; i < 3; i++) TRY(want_heads(call, i));
  return NULL;
}

// The shape of q, with another last size.
static Array for_each_query(const Call *call, int64_t last) {
  Array a = *input(call, 0);
  a.shape[3] = last;
  return a;
}

static Array lse_of(const Call *call) {
  return for_each_query(call, call->attr[ATTENTION_MASKING] >= ADDED_MASK ? 2 : 1);
}

static Error infer_attention(Call *call) {
  TRY(check_operands(call));
  Array lse = lse_of(call);
  add_heads(call, input(call, 0), input(call, 2)->shape[3]);
  add_output(call, call->compute, 4, lse.shape);
  return NULL;
}

static Error infer_attention_backward(Call *call) {
  TRY(check_operands(call));
  Array out = for_each_query(call, input(call, 2)->shape[3]), lse = lse_of(call);
  for (int i = ATTENTION_OUT; i <= ATTENTION_UPSTREAM; i += 2) {
    TRY(need_shape(call, i, &out));
    TRY(want_dtype(call, i, out.dtype));
    TRY(want_heads(call, i));
  }
  TRY(need_shape(call, ATTENTION_LSE, &lse));
  TRY(want_dtype(call, ATTENTION_LSE, call->compute));
  TRY(want_contiguous(call, ATTENTION_LSE));
  for (int i = 0; i < 3; i++) add_heads(call, input(call, i), input(call, i)->shape[3]);
  Array scores = for_each_query(call, input(call, 1)->shape[2]);
  if (call->attr[ATTENTION_MASKING] == LEARNED_MASK)
    add_output(call, call->compute, 4, scores.shape);
  return NULL;
}

// One query for each head, over the first `length` keys of a cache. `mask` is bool [B, H, 1, S].
// With pages, the cache is [1, G, S, D], and row b uses the first `length[b]` keys of the pages
// that row b of `pages` names, counting from 1.
static Error check_step(Call *call, const Array *pages) {
  const Array *q = input(call, ATTENTION_Q), *lengths = input(call, STEP_LENGTH);
  TRY(check_heads(call, pages ? 1 : size_back(q, 4)));
  Array scores = *q;
  scores.shape[3] = input(call, ATTENTION_K)->shape[2];
  if (q->shape[2] != 1) return fail("q %s must have one query for each head", SHAPE(q));
  if (!pages && array_count(lengths) != 1) return fail("length must be one integer");
  if (pages && (pages->ndim != 2 || pages->shape[0] != q->shape[0] || lengths->ndim != 1 ||
                lengths->shape[0] != q->shape[0] || input(call, STEP_MASK) ||
                pages->shape[1] >= INT32_MAX / 2 / PAGE_KEYS)) {
    return fail("each row of q %s needs a length and a row of pages, and no mask", SHAPE(q));
  }
  if (!(call->attr[STEP_WINDOW] >= 0)) return fail("the window must not be negative");
  TRY(need_integer(call, STEP_LENGTH));
  TRY(want_dtype(call, STEP_LENGTH, INT64));
  TRY(need_shape(call, STEP_MASK, &scores));
  TRY(want_dtype(call, STEP_MASK, BOOL));
  for (int i = 0; i < 3; i++) TRY(want_heads(call, i));
  add_heads(call, input(call, ATTENTION_Q), input(call, ATTENTION_V)->shape[3]);
  return NULL;
}

static Error infer_attention_step(Call *call) { return check_step(call, NULL); }

// The same, where each row's last key and value are new, and go into the cache. `tickets` is
// TICKETS zeros of int32, which the kernel may count with and leaves as they were.
static Error infer_attention_append(Call *call) {
  TRY(check_step(call, input(call, STEP_PAGES)));
  TRY(need_integer(call, STEP_PAGES));
  TRY(want_dtype(call, STEP_PAGES, INT64));
  const Array *q = input(call, ATTENTION_Q), *tickets = input(call, STEP_TICKETS);
  if (tickets->dtype != INT32 || array_count(tickets) != TICKETS) {
    return fail("it needs %d tickets of int32", TICKETS);
  }
  for (int i = 0; i < 2; i++) {
    Array row = *input(call, ATTENTION_K + i);
    row.shape[0] = q->shape[0], row.shape[2] = 1;
    if (call->in[ATTENTION_K + i] != call->given[ATTENTION_K + i]) {
      return fail("the cache must be contiguous and aligned");
    }
    TRY(need_shape(call, STEP_NEW_KEY + i, &row));
    TRY(want_dtype(call, STEP_NEW_KEY + i, q->dtype));
    TRY(want_heads(call, STEP_NEW_KEY + i));
    TRY(will_write(call, ATTENTION_K + i));
  }
  return will_write(call, STEP_TICKETS);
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
    {"attention_squares", "mask? documents?", "settings...", "squares", infer_attention_squares,
     .flags = NO_GRADIENT},
    {"attention", "q k v key? mask? documents? squares?", "settings...", "out lse",
     infer_attention},
    {"attention_backward", "q k v key? mask? documents? squares? y lse upstream", "settings...",
     "dq dk dv dmask", infer_attention_backward},
    {"attention_step", "q k v length mask?", "scale window softcap", "out", infer_attention_step},
    {"attention_append", "q k v length mask? pages? new_k new_v tickets", "scale window softcap",
     "out", infer_attention_append, NO_GRADIENT, "attention_step", APPENDING_STEP},
    {"rope", "x angles", "interleaved? inverse?", "out", infer_rope},
    {0},
};
