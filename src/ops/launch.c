// Kernels that are made at run time: by a user, or by `compile`.
#include "ops/infer.h"
#include "ops/variants.h"

_Static_assert(LAUNCH_PARAMETERS + 2 * MOST_PARAMETERS <= MAX_ATTRS, "a launch must fit a call");

static Error infer_launch(Call *call) {
  if (call->device == CPU) return fail("a CUDA kernel needs tensors on a GPU");
  call->compute = FLOAT32;
  for (int at = LAUNCH_PARAMETERS; at + 1 < call->attrs; at += 2) {
    double kind = call->attr[at], i = call->attr[at + 1];
    if (kind > WRITTEN_TENSOR) continue;
    if (!(i >= 0 && i < call->inputs) || !call->in[(int)i]) return fail("a tensor is missing");
    TRY(kind != WRITTEN_TENSOR ? want_contiguous(call, (int)i) : will_write(call, (int)i));
  }
  return NULL;
}

static Error infer_compiled_only(Call *call) {
  (void)call;
  return fail("only compile makes this op");
}

Op launch_ops[] = {
    {"launch", "tensors...", "settings...", "", infer_launch},
    // What lua/neap/compile/codegen prints: a launch on a GPU, and code for the CPU's tile loops.
    {"generated", "tensors...", "code...", "", infer_compiled_only},
    {0},
};
