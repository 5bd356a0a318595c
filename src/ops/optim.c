// Steps of an optimizer, each over many tensors in one launch.
#include "ops/infer.h"
#include "ops/variants.h"

static Error need_scalar(const Call *call, int i, DType dtype) {
  const Array *a = input(call, i);
  if (a && a->dtype == dtype && array_count(a) == 1) return NULL;
  return fail("input %d must be one %s value", i + 1, dtype_name(dtype));
}

static Error check_parameter(Call *call, int first) {
  const Array *weight = input(call, first);
  for (int slot = 0; slot < ADAM_INPUTS; slot++) {
    int i = first + slot;
    if (!call->in[i] && slot == ADAM_MASTER && !dtype_is_half(weight->dtype)) continue;
    if (!call->in[i]) return fail("input %d is missing", i + 1);
    TRY(need_float(call, i));
    DType dtype = input(call, i)->dtype;
    if (slot == ADAM_STEP) {
      TRY(need_scalar(call, i, FLOAT64));
    } else if ((slot <= ADAM_GRAD ? dtype_compute(dtype) : dtype) != call->compute) {
      return fail("a %s tensor is among %s ones", dtype_name(dtype), dtype_name(call->compute));
    } else {
      TRY(need_shape(call, i, weight));
    }
    TRY(slot == ADAM_GRAD ? want_contiguous(call, i) : will_write(call, i));
  }
  return NULL;
}

// The rate and the step counts are tensors, so that a replayed step sees them change. `decoupled`
// makes it AdamW. A half-precision weight has a float32 master, which takes the small updates.
static Error infer_adam(Call *call) {
  if (call->inputs % ADAM_INPUTS != 1 || call->inputs == 1 || !call->in[1]) {
    return fail("needs %d inputs for each parameter", ADAM_INPUTS);
  }
  TRY(need_scalar(call, 0, FLOAT64));
  call->compute = input(call, 1)->dtype == FLOAT64 ? FLOAT64 : FLOAT32;
  for (int i = 1; i < call->inputs; i += ADAM_INPUTS) TRY(check_parameter(call, i));
  return NULL;
}

// Checks the list from input `first` on, and computes in float64 if any of it is that.
static Error check_list(Call *call, int first) {
  call->compute = FLOAT32;
  for (int i = first; i < call->inputs; i++) {
    if (!call->in[i]) return fail("input %d is missing", i + 1);
    TRY(need_float(call, i));
    if (input(call, i)->dtype == FLOAT64) call->compute = FLOAT64;
  }
  return NULL;
}

static Error infer_sum_squares(Call *call) {
  TRY(check_list(call, 0));
  for (int i = 0; i < call->inputs; i++) TRY(want_contiguous(call, i));
  add_output(call, FLOAT64, 0, NULL);
  return NULL;
}

// Multiplies the tensors by limit / (norm + 1e-6), unless that is 1 or more.
static Error infer_clip(Call *call) {
  TRY(need_scalar(call, 0, FLOAT64));
  TRY(check_list(call, 1));
  for (int i = 1; i < call->inputs; i++) TRY(will_write(call, i));
  return NULL;
}

// False if a kernel before it has flagged a fault that is not yet reported. It reads nothing of its
// input, which only says what it must follow.
static Error infer_is_sound(Call *call) {
  add_output(call, BOOL, 0, NULL);
  return NULL;
}

Op optim_ops[] = {
    {"adam", "lr tensors...", "beta1 beta2 eps decay decoupled?", "", infer_adam},
    {"sum_squares", "tensors...", "", "out", infer_sum_squares, .flags = NO_GRADIENT},
    {"clip", "norm tensors...", "limit", "", infer_clip},
    {"is_sound", "after", "", "out", infer_is_sound, .flags = NO_GRADIENT},
    {0},
};
