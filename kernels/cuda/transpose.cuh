// A copy whose source and target run along different dimensions.
#pragma once

#include "cuda/launch.cuh"

// `walk` is over the launch's output and its one input.
bool is_transposition(const Launch *launch, const Walk &walk);
Error transpose(const Launch *launch, const Walk &walk);
