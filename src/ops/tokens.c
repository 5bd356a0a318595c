// Draws a language model's next tokens.
#include "ops/tokens.h"

#include "ops/infer.h"

// logits [B, V] and settings [B, DRAW_SETTINGS], without which every row is greedy, give ids [B, 1]
// and outcomes [B]. The two are equal, except that a row with no draw has the id 1.
static Error infer_draw_tokens(Call *call) {
  TRY(need_float(call, 0));
  const Array *logits = input(call, 0);
  if (logits->ndim != 2 || logits->shape[1] < 1 || logits->shape[1] > MOST_TOKENS) {
    return fail("the logits %s must be [B, V], with V from 1 to 2^23", SHAPE(logits));
  }
  Array settings;
  array_init(&settings, FLOAT64, 2, (int64_t[]){logits->shape[0], DRAW_SETTINGS});
  add_output(call, INT64, 2, (int64_t[]){logits->shape[0], 1});
  add_output(call, INT64, 1, logits->shape);
  TRY(need_shape(call, 1, &settings));
  TRY(want_dtype(call, 1, FLOAT64));
  TRY(want_contiguous(call, 1));
  return want_contiguous(call, 0);
}

Op tokens_ops[] = {
    {"draw_tokens", "logits settings?", "", "ids outcomes", infer_draw_tokens, NO_GRADIENT},
    {0},
};
