// Conversions between stored elements and tiles.
#include "cpu/tile.h"

INLINE real read_real(const char *data, DType dtype, int64_t i) {
  if (COMPUTE == FLOAT32) return (real)read_float(data, dtype, i);
  if (IS_WHOLE && !dtype_is_float(dtype)) return (real)read_integer(data, dtype, i);
  return (real)read_double(data, dtype, i);
}

INLINE void write_real(char *data, DType dtype, int64_t i, real x) {
  if (comes_in_pairs(dtype)) {
    ((uint16_t *)data)[i] = (uint16_t)(round_high((float)x) >> 16);
  } else if (COMPUTE == FLOAT32) {
    write_float(data, dtype, i, (float)x);
  } else if (IS_WHOLE && !dtype_is_float(dtype)) {
    write_integer(data, dtype, i, (int64_t)x);
  } else {
    write_double(data, dtype, i, (double)x);
  }
}

// With a constant dtype and stride, the switches inside fold away and the loop is vectorised. The
// parts of complex numbers lie 2 apart.
#define CASES(LOOP)                          \
  switch (stride == 1 ? dtype : NO_DTYPE) {  \
    case FLOAT32: LOOP(FLOAT32, 1); break;   \
    case FLOAT64: LOOP(FLOAT64, 1); break;   \
    case FLOAT16: LOOP(FLOAT16, 1); break;   \
    case BFLOAT16: LOOP(BFLOAT16, 1); break; \
    case INT32: LOOP(INT32, 1); break;       \
    case UINT8: LOOP(UINT8, 1); break;       \
    case BOOL: LOOP(BOOL, 1); break;         \
    default:                                 \
      if (dtype == COMPUTE && stride == 2) { \
        LOOP(COMPUTE, 2);                    \
      } else if (dtype == COMPUTE) {         \
        LOOP(COMPUTE, stride);               \
      } else {                               \
        LOOP(dtype, stride);                 \
      }                                      \
  }

void tile_read(real *restrict to, const char *restrict from, DType dtype, int64_t stride,
               int64_t n) {
  if (stride == 0 && n > 0) {
    real value = read_real(from, dtype, 0);
    for (int64_t i = 0; i < n; i++) to[i] = value;
    return;
  }
#define READ(type, step) \
  for (int64_t i = 0; i < n; i++) to[i] = read_real(from, type, i * (step))
  CASES(READ)
}

void tile_write(char *restrict to, DType dtype, int64_t stride, const real *restrict from,
                int64_t n) {
#define WRITE(type, step) \
  for (int64_t i = 0; i < n; i++) write_real(to, type, i *(step), from[i])
  CASES(WRITE)
}
