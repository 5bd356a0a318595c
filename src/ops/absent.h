// Calls with operands whose values lie elsewhere. Only the launch sees real memory: views, and
// whatever the tape saves, stay absent, so backward fetches the values again.
#pragma once

#include "ops/op.h"

static inline bool is_absent(const Tensor *x) { return x && x->storage->trace == ABSENT_TRACE; }

bool has_absent(const Call *call);

// Has an absent input be fetched in another dtype, in place of casting it.
Error absent_cast(Call *call, int i, DType dtype);

// Runs `launch` with the values in place of each absent operand, and stores any that it writes.
Error absent_launch(Call *call, Error (*launch)(Call *call));
