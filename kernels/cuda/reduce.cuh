// Reductions, for the kernels that end in one.
#pragma once

#include "cuda/pack.cuh"

// Adds up `rows` rows of `width` values of the launch's compute type, in one launch.
Error sum_rows(const Launch *launch, const void *from, int64_t rows, int64_t width, Span to);
