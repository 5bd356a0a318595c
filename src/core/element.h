// Reads and writes one element of any dtype, with the same bits on the host and on a device.
#pragma once

#include <string.h>

#include "core/dtype.h"

ANYWHERE uint32_t float_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

ANYWHERE float bits_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

ANYWHERE float bfloat16_decode(uint16_t bits) { return bits_float((uint32_t)bits << 16); }

ANYWHERE uint16_t bfloat16_encode(float x) {
  uint32_t bits = float_bits(x);
  return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// float16 and the two float8 types: a sign, `e` exponent bits and `m` mantissa bits. The type
// with 4 exponent bits has no infinity: its top exponent holds numbers, and all ones is NaN.
ANYWHERE float narrow_decode(uint32_t bits, int e, int m) {
  uint32_t all = (1U << (e + m)) - 1, size = bits & all, top = all >> m << m;
  float x = bits_float(size << (23 - m)) * bits_float((255U - (1U << (e - 1))) << 23);
  if (e == 4 ? size == all : size > top) x = bits_float(0x7fc00000);
  if (e != 4 && size == top) x = bits_float(0x7f800000);
  return bits_float(float_bits(x) | bits >> (e + m) << 31);
}

// Rounds to nearest, ties to even.
ANYWHERE uint32_t narrow_encode(float x, int e, int m) {
  uint32_t size = float_bits(x) & 0x7fffffff, all = (1U << (e + m)) - 1;
  uint32_t shift = 23 - m, rebias = 128 - (1U << (e - 1)), overflow = e == 4 ? all : all >> m << m;
  uint32_t code = (size - (rebias << 23) + (1U << (shift - 1)) - 1 + (size >> shift & 1)) >> shift;
  if (code > overflow) code = overflow;
  if (size < (rebias + 1) << 23) {  // subnormal: a float addition does the rounding
    uint32_t anchor = (rebias + 1 + shift) << 23;
    code = float_bits(bits_float(size) + bits_float(anchor)) - anchor;
  }
  if (x != x) code = all;
  return code | float_bits(x) >> 31 << (e + m);
}

// Drops the fraction. NaN gives 0, and what is out of range gives the nearest end.
ANYWHERE int64_t double_to_integer(double x) {
  if (x != x) return 0;
  if (x >= 9223372036854775808.0) return INT64_MAX;
  return x <= -9223372036854775808.0 ? INT64_MIN : (int64_t)x;
}

// `dtype` must be an integer type or bool.
ANYWHERE int64_t read_integer(const void *data, DType dtype, int64_t i) {
  switch (dtype) {
    case INT64: return ((const int64_t *)data)[i];
    case INT32: return ((const int32_t *)data)[i];
    case INT16: return ((const int16_t *)data)[i];
    case INT8: return ((const int8_t *)data)[i];
    default: return ((const uint8_t *)data)[i];
  }
}

ANYWHERE float read_float(const void *data, DType dtype, int64_t i) {
  switch (dtype) {
    case FLOAT32: return ((const float *)data)[i];
    case FLOAT64: return (float)((const double *)data)[i];
    case BFLOAT16: return bfloat16_decode(((const uint16_t *)data)[i]);
    case FLOAT16: return narrow_decode(((const uint16_t *)data)[i], 5, 10);
    case FLOAT8_E4M3: return narrow_decode(((const uint8_t *)data)[i], 4, 3);
    case FLOAT8_E5M2: return narrow_decode(((const uint8_t *)data)[i], 5, 2);
    default: return (float)read_integer(data, dtype, i);
  }
}

ANYWHERE double read_double(const void *data, DType dtype, int64_t i) {
  if (dtype == FLOAT64) return ((const double *)data)[i];
  return dtype_is_float(dtype) ? read_float(data, dtype, i) : (double)read_integer(data, dtype, i);
}

// `dtype` must be an integer type or bool. A value too wide for it wraps.
ANYWHERE void write_integer(void *data, DType dtype, int64_t i, int64_t x) {
  switch (dtype) {
    case INT64: ((int64_t *)data)[i] = x; break;
    case INT32: ((int32_t *)data)[i] = (int32_t)x; break;
    case INT16: ((int16_t *)data)[i] = (int16_t)x; break;
    case BOOL: ((uint8_t *)data)[i] = x != 0; break;
    default: ((uint8_t *)data)[i] = (uint8_t)x;
  }
}

ANYWHERE void write_float(void *data, DType dtype, int64_t i, float x) {
  switch (dtype) {
    case FLOAT32: ((float *)data)[i] = x; break;
    case FLOAT64: ((double *)data)[i] = x; break;
    case BFLOAT16: ((uint16_t *)data)[i] = bfloat16_encode(x); break;
    case FLOAT16: ((uint16_t *)data)[i] = (uint16_t)narrow_encode(x, 5, 10); break;
    case FLOAT8_E4M3: ((uint8_t *)data)[i] = (uint8_t)narrow_encode(x, 4, 3); break;
    case FLOAT8_E5M2: ((uint8_t *)data)[i] = (uint8_t)narrow_encode(x, 5, 2); break;
    default: write_integer(data, dtype, i, dtype == BOOL ? x != 0 : double_to_integer(x));
  }
}

ANYWHERE void write_double(void *data, DType dtype, int64_t i, double x) {
  if (dtype == FLOAT64) {
    ((double *)data)[i] = x;
  } else if (dtype_is_float(dtype)) {
    write_float(data, dtype, i, (float)x);
  } else {
    write_integer(data, dtype, i, dtype == BOOL ? x != 0 : double_to_integer(x));
  }
}
