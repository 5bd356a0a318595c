#include "cpu/linalg/batch.h"

typedef double Scalar;

#define conjugate(x) (x)
#define real_part(x) (x)
#define imaginary_part(x) 0.0
#define from_parts(real, imaginary) (real)
#define PARTS 1
#define SMALL_METHODS small_real
#include "cpu/linalg/small.h"
