// The kernels of linear algebra. They have one build, since LAPACK chooses its own instructions.
#pragma once

#include "core/backend.h"

extern const Kernel factor_kernels[], spectral_kernels[];

const Kernel *linalg_kernel(const char *name);
