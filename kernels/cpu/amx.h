// GEMMs in bfloat16 on the matrix unit of Intel's processors.
#pragma once

#include "core/backend.h"

// Whether a matmul should go to `amx_matmul`. The first that could asks Linux for the registers.
bool amx_suits(const Launch *launch);

extern const Kernel amx_matmul;

// What `amx_matmul` needs at most.
size_t amx_most_workspace(void);
