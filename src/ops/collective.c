// Ops that every rank of a job calls together.
#include "ops/collective.h"

#include "ops/infer.h"

static int rank_count;  // 0 until a job is attached
static const Kernel *kernel;

void collective_attach(int ranks, const Kernel *carrier) {
  rank_count = ranks;
  kernel = carrier;
}

const Kernel *collective_kernel(void) { return kernel; }

static Error check_operands(Call *call) {
  if (rank_count == 0) return fail("this process has joined no job");
  int variant = call->op->variant;
  for (int i = 1; i < call->inputs; i++) {
    if (!call->in[i]) return fail("input %d is missing", i + 1);
    if (variant == BROADCAST || variant == ALL_GATHER) continue;
    if (input(call, i)->dtype != INT64 && input(call, i)->dtype != INT32) TRY(need_float(call, i));
  }
  call->compute = FLOAT32;
  return will_write(call, 0);
}

static Error infer_in_place(Call *call) {
  TRY(check_operands(call));
  if (call->attrs != call->inputs - 1) return fail("needs an attribute for each tensor");
  for (int i = 1; i < call->inputs; i++) TRY(will_write(call, i));
  return NULL;
}

// The ranks' shares lie one after another along the first dimension.
static Error infer_shares(Call *call) {
  TRY(check_operands(call));
  TRY(need_dims(call, 1, 1));
  const Array *x = input(call, 1);
  int64_t *rows = add_output(call, x->dtype, x->ndim, x->shape)->shape, size = rank_count;
  if (call->op->variant == REDUCE_SCATTER && *rows % size != 0) {
    return fail("%" PRId64 " rows do not divide among %" PRId64 " ranks", *rows, size);
  }
  *rows = call->op->variant == ALL_GATHER ? *rows * size : *rows / size;
  return want_contiguous(call, 1);
}

Op collective_ops[] = {
    {"all_reduce", "token tensors...", "ways...", "", infer_in_place, COLLECTIVE, NULL, ALL_REDUCE},
    {"broadcast", "token tensors...", "roots...", "", infer_in_place, COLLECTIVE, NULL, BROADCAST},
    {"all_gather", "token x", "", "out", infer_shares, COLLECTIVE | NO_GRADIENT, NULL, ALL_GATHER},
    {"reduce_scatter", "token x", "way", "out", infer_shares, COLLECTIVE | NO_GRADIENT, NULL,
     REDUCE_SCATTER},
    {0},
};
