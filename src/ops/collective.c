// Ops that every rank of a job calls together.
#include "ops/collective.h"

#include "ops/infer.h"

static const Ranks *groups;  // NULL until a job is attached
static const Kernel *kernel;

void collective_attach(const Ranks *places, const Kernel *carrier) {
  groups = places;
  kernel = carrier;
}

const Kernel *collective_kernel(void) { return kernel; }

static Error check_operands(Call *call) {
  if (!groups) return fail("this process has joined no job");
  double group = call->attr[0];
  if (!(group >= 0 && group < MAX_GROUPS) || groups[(int)group].size == 0) {
    return fail("this rank is not in that group");
  }
  if (call->attrs != call->inputs) return fail("needs an attribute for each tensor");
  int variant = call->op->variant;
  for (int i = 1; i < call->inputs; i++) {
    if (!call->in[i]) return fail("input %d is missing", i + 1);
    if (variant == BROADCAST || variant == ALL_GATHER || variant == ALL_TO_ALL) continue;
    if (input(call, i)->dtype != INT64 && input(call, i)->dtype != INT32) TRY(need_float(call, i));
  }
  call->compute = FLOAT32;
  return will_write(call, 0);
}

static Error infer_in_place(Call *call) {
  TRY(check_operands(call));
  for (int i = 1; i < call->inputs; i++) TRY(will_write(call, i));
  return NULL;
}

// The ranks' shares lie one after another along the first dimension.
static Error infer_shares(Call *call) {
  TRY(check_operands(call));
  int variant = call->op->variant;
  int64_t size = groups[(int)call->attr[0]].size;
  if (call->inputs - 1 > MAX_OUTPUTS) return fail("takes at most %d tensors", MAX_OUTPUTS);
  for (int i = 1; i < call->inputs; i++) {
    TRY(need_dims(call, i, 1));
    const Array *x = input(call, i);
    int64_t *rows = add_output(call, x->dtype, x->ndim, x->shape)->shape;
    if (variant != ALL_GATHER && *rows % size != 0) {
      return fail("%" PRId64 " rows do not divide among %" PRId64 " ranks", *rows, size);
    }
    if (variant == ALL_GATHER) *rows *= size;
    if (variant == REDUCE_SCATTER) *rows /= size;
    TRY(want_contiguous(call, i));
  }
  return NULL;
}

#define IN_PLACE(name, attrs, variant) \
  { name, "token tensors...", attrs, "", infer_in_place, COLLECTIVE, NULL, variant }
#define SHARES(name, variant)                                                                     \
  {                                                                                               \
    name, "token tensors...", "group ways...", "outs...", infer_shares, COLLECTIVE | NO_GRADIENT, \
        NULL, variant                                                                             \
  }

Op collective_ops[] = {
    IN_PLACE("all_reduce", "group ways...", ALL_REDUCE),
    IN_PLACE("broadcast", "group roots...", BROADCAST),
    IN_PLACE("average_to", "group roots...", AVERAGE_TO),
    SHARES("all_gather", ALL_GATHER),
    SHARES("reduce_scatter", REDUCE_SCATTER),
    SHARES("all_to_all", ALL_TO_ALL),
    {0},
};
