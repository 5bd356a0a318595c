// Softmax over the last dimension, and cross-entropy fused with it.
#include "ops/infer.h"
#include "ops/variants.h"

// With `masked`, a row that is all -inf gives zeros and not NaN. Either way, its gradient is 0
// where the upstream one is.
static Error infer_softmax(Call *call) {
  for (int i = 0; i < call->inputs; i++) {
    TRY(need_float(call, i));
    TRY(need_shape(call, i, input(call, 0)));
    TRY(want_rows(call, i));
  }
  const Array *x = input(call, 0);
  add_output(call, x->dtype, x->ndim, x->shape);
  return NULL;
}

// Describes the loss: one number, or one for each target.
static Error check_loss(Call *call, Array *loss) {
  TRY(need_float(call, 0));
  TRY(need_dims(call, 0, 1));
  TRY(need_integer(call, 1));
  const Array *logits = input(call, 0);
  array_init(loss, call->compute, logits->ndim - 1, logits->shape);
  if (!array_same_shape(loss, input(call, 1))) {
    return fail("logits of shape %s need targets of shape %s, not %s", SHAPE(logits), SHAPE(loss),
                SHAPE(input(call, 1)));
  }
  if (size_back(logits, 1) == 0) return fail("logits of shape %s have no classes", SHAPE(logits));
  if (!(call->attr[LOSS_SMOOTHING] >= 0 && call->attr[LOSS_SMOOTHING] <= 1)) {
    return fail("smoothing is %.14g; it must be from 0 to 1", call->attr[LOSS_SMOOTHING]);
  }
  if (call->attr[LOSS_REDUCTION] != EACH_LOSS) loss->ndim = 0;
  TRY(want_rows(call, 0));
  return want_contiguous(call, 1);
}

// `stats` is [rows + 1, 2]: each row's largest logit and the log of its sum of exponentials beyond
// that, and last the factor that the reduction gave each loss. The two are kept apart because
// their sum would round away the second when the logits are large.
static Error infer_cross_entropy(Call *call) {
  TRY(check_loss(call, &call->result[call->outputs++]));
  add_output(call, call->compute, 2, (int64_t[]){array_count(input(call, 1)) + 1, 2});
  return NULL;
}

static Error infer_cross_entropy_backward(Call *call) {
  Array loss, stats;
  TRY(check_loss(call, &loss));
  array_init(&stats, call->compute, 2, (int64_t[]){array_count(input(call, 1)) + 1, 2});
  TRY(need_shape(call, 2, &stats));
  TRY(need_shape(call, 3, &loss));
  for (int i = 2; i < 4; i++) {
    TRY(want_dtype(call, i, call->compute));
    TRY(want_contiguous(call, i));
  }
  const Array *logits = input(call, 0);
  add_output(call, logits->dtype, logits->ndim, logits->shape);
  return NULL;
}

Op softmax_ops[] = {
    {"softmax", "x", "masked?", "out", infer_softmax, .variant = SOFTMAX},
    {"log_softmax", "x", "masked?", "out", infer_softmax, .kernel = "softmax",
     .variant = LOG_SOFTMAX},
    {"softmax_backward", "y upstream", "masked?", "out", infer_softmax, .variant = SOFTMAX},
    {"log_softmax_backward", "y upstream", "", "out", infer_softmax, .kernel = "softmax_backward",
     .variant = LOG_SOFTMAX},
    {"cross_entropy", "logits targets", "ignore reduction smoothing", "out stats",
     infer_cross_entropy},
    {"cross_entropy_backward", "logits targets stats upstream", "ignore reduction smoothing", "out",
     infer_cross_entropy_backward},
    {0},
};
