// The kernels of linear algebra. They have one build, since LAPACK chooses its own instructions.
#pragma once

#include "cpu/linalg/batch.h"

extern const Kernel factor_kernels[], spectral_kernels[];

const Kernel *linalg_kernel(const char *name);

// The two halves of a plan, for real/symmetric.c and real/singular.c, which take some sizes
// themselves.
void find_singular(Job *job);
Error plan_any_svd(Job *job);
void find_spectrum(Job *job);
Error plan_any_eigh(Job *job);
