// The matmul kernel, for kernels that are built on it.
#pragma once

#include "cuda/launch.cuh"

size_t matmul_workspace(const Launch *launch);
Error matmul(const Launch *launch);

// Whether those two can take a launch of `scaled_linear` as it is.
bool multiplies_float8(const Launch *launch);
