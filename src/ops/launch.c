// Ops that exist for speed alone: a kernel compiled at run time, and what `compile` joins into one.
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
    // cross_entropy and its backward in one pass. `dx` may be the logits' own memory.
    {"cross_entropy_both", "logits targets upstream", "ignore reduction smoothing", "out dx",
     infer_compiled_only},
    // The two ends of lua/neap/compile/head.lua.
    {"head_aim", "terms targets x weight", "ignore reduction smoothing", "aims",
     infer_compiled_only},
    {"head_finish", "terms targets x weight upstream aims sums", "ignore reduction smoothing",
     "out scales", infer_compiled_only},
    // Elementwise steps on the CPU, a tile at a time; see kernels/cpu/real/tiles.c.
    {"tiles", "operands...", "steps...", "", infer_compiled_only},
    {0},
};
