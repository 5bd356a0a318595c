// Calls on batched tensors. Such a call is checked, described and observed as if it were on one
// example, and `Context.batch` does its work by other calls, on all the examples. So the tape holds
// two graphs: one for gradients that are taken inside a vmap, and one for those taken outside.
#pragma once

#include "ops/op.h"

// The innermost level among the operands, or 0 if none is batched.
static inline uint32_t call_level(const Call *call) {
  uint32_t level = call->into ? call->into->level : 0;
  for (int i = 0; i < call->inputs; i++) {
    if (call->given[i] && call->given[i]->level > level) level = call->given[i]->level;
  }
  return level;
}

// Sets the outputs, and `*made` to their number.
Error execute_batched(Call *call, uint32_t level, int *made);
