#include <complex.h>

#include "cpu/linalg/batch.h"

typedef double complex Scalar;

#define conjugate conj
#define real_part creal
#define imaginary_part cimag
#define from_parts __builtin_complex
#define PARTS 2
#define SMALL_METHODS small_complex
#include "cpu/linalg/small.h"
