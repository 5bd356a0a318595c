// Every elementwise op, a row each. A row yields the op's record, its CPU loop and its CUDA kernel.
//
//   X(name, inputs, dtype rule, expression on floats, expression on integers)
//
// The expressions see the inputs as a, b and c, of type `real`, and the functions of scalar.h.
#pragma once

#include <stdbool.h>

typedef enum DTypeRule {
  ANY,      // the promoted dtype of the inputs
  SIGNED,   // the same, but not bool
  DIVIDES,  // the same, and an integer b may not be zero
  WHOLES,   // the same, but not a float
  FLOATS,   // the same, but integers give float32
  TESTS,    // bool
  SELECTS,  // a is a mask; the promoted dtype of b and c
} DTypeRule;

// clang-format off
#define ELEMENTWISE_OPS(X) \
  X(copy,         1, ANY,     a, a) \
  X(add,          2, ANY,     a + b, a + b) \
  X(sub,          2, SIGNED,  a - b, a - b) \
  X(mul,          2, ANY,     (a) * (b), (a) * (b)) \
  X(div,          2, FLOATS,  a / b, 0) \
  X(floor_divide, 2, DIVIDES, floor_quotient(a, b), whole_quotient(a, b)) \
  X(remainder,    2, DIVIDES, floor_remainder(a, b), a - whole_quotient(a, b) * b) \
  X(fmod,         2, DIVIDES, fmod(a, b), b == 0 || b == -1 ? 0 : a % b) \
  X(pow,          2, SIGNED,  pow(a, b), whole_power(a, b)) \
  X(atan2,        2, FLOATS,  atan2(a, b), 0) \
  X(maximum,      2, ANY,     greatest(a, b), a > b ? a : b) \
  X(minimum,      2, ANY,     least(a, b), a < b ? a : b) \
  X(clamp,        3, SIGNED,  least(greatest(a, b), c), (a > b ? a : b) < c ? (a > b ? a : b) : c) \
  X(where,        3, SELECTS, a != 0 ? b : c, a != 0 ? b : c) \
  X(neg,          1, SIGNED,  -a, -a) \
  X(abs,          1, ANY,     fabs(a), a < 0 ? -a : a) \
  X(sign,         1, ANY,     a > 0 ? R(1) : a < 0 ? R(-1) : R(0), (a > 0) - (a < 0)) \
  X(square,       1, SIGNED,  (a) * (a), (a) * (a)) \
  X(floor,        1, SIGNED,  floor(a), a) \
  X(ceil,         1, SIGNED,  ceil(a), a) \
  X(round,        1, SIGNED,  rint(a), a) \
  X(trunc,        1, SIGNED,  trunc(a), a) \
  X(reciprocal,   1, FLOATS,  1 / a, 0) \
  X(sqrt,         1, FLOATS,  sqrt(a), 0) \
  X(rsqrt,        1, FLOATS,  1 / sqrt(a), 0) \
  X(exp,          1, FLOATS,  exponential(a), 0) \
  X(expm1,        1, FLOATS,  expm1(a), 0) \
  X(log,          1, FLOATS,  log(a), 0) \
  X(log2,         1, FLOATS,  log2(a), 0) \
  X(log10,        1, FLOATS,  log10(a), 0) \
  X(log1p,        1, FLOATS,  log1p(a), 0) \
  X(sin,          1, FLOATS,  sin(a), 0) \
  X(cos,          1, FLOATS,  cos(a), 0) \
  X(tan,          1, FLOATS,  tan(a), 0) \
  X(asin,         1, FLOATS,  asin(a), 0) \
  X(acos,         1, FLOATS,  acos(a), 0) \
  X(atan,         1, FLOATS,  atan(a), 0) \
  X(sinh,         1, FLOATS,  sinh(a), 0) \
  X(cosh,         1, FLOATS,  cosh(a), 0) \
  X(tanh,         1, FLOATS,  tanh(a), 0) \
  X(erf,          1, FLOATS,  erf(a), 0) \
  X(erfc,         1, FLOATS,  erfc(a), 0) \
  X(exp2,         1, FLOATS,  exp2(a), 0) \
  X(asinh,        1, FLOATS,  asinh(a), 0) \
  X(acosh,        1, FLOATS,  acosh(a), 0) \
  X(atanh,        1, FLOATS,  atanh(a), 0) \
  X(hypot,        2, FLOATS,  hypot(a, b), 0) \
  X(copysign,     2, FLOATS,  copysign(a, b), 0) \
  X(nextafter,    2, FLOATS,  nextafter(a, b), 0) \
  X(ldexp,        2, FLOATS,  times_power_of_two(a, b), 0) \
  X(exponent,     1, FLOATS,  a == 0 || a - a != 0 ? R(0) : logb(a) + 1, 0) \
  X(sigmoid,      1, FLOATS,  sigmoid(a), 0) \
  X(relu,         1, SIGNED,  a < 0 ? R(0) : a, a < 0 ? 0 : a) \
  X(softplus,     1, FLOATS,  greatest(a, R(0)) + log1p(exponential(-fabs(a))), 0) \
  X(silu,         1, FLOATS,  (a) * sigmoid(a), 0) \
  X(gelu,         1, FLOATS,  (a) * normal_cdf(a), 0) \
  X(gelu_tanh,    1, FLOATS,  (a) * sigmoid(gelu_logit(a)), 0) \
  X(swiglu,       2, FLOATS,  (a) * sigmoid(a) * b, 0) \
  X(eq,           2, TESTS,   a == b, a == b) \
  X(ne,           2, TESTS,   a != b, a != b) \
  X(lt,           2, TESTS,   a < b, a < b) \
  X(le,           2, TESTS,   a <= b, a <= b) \
  X(gt,           2, TESTS,   a > b, a > b) \
  X(ge,           2, TESTS,   a >= b, a >= b) \
  X(isnan,        1, TESTS,   a != a, 0) \
  X(isinf,        1, TESTS,   a == a && a - a != 0, 0) \
  X(isfinite,     1, TESTS,   a - a == 0, 1) \
  X(logical_not,  1, TESTS,   a == 0, a == 0) \
  X(logical_and,  2, TESTS,   (a != 0) & (b != 0), (a != 0) & (b != 0)) \
  X(logical_or,   2, TESTS,   (a != 0) | (b != 0), (a != 0) | (b != 0)) \
  X(logical_xor,  2, TESTS,   (a != 0) != (b != 0), (a != 0) != (b != 0)) \
  X(bitwise_and,         2, WHOLES, 0, (a) & (b)) \
  X(bitwise_or,          2, WHOLES, 0, a | b) \
  X(bitwise_xor,         2, WHOLES, 0, a ^ b) \
  X(bitwise_left_shift,  2, WHOLES, 0, b < 0 || b > 63 ? 0 : (int64_t)((uint64_t)a << b)) \
  X(bitwise_right_shift, 2, WHOLES, 0, a >> (b < 0 || b > 63 ? 63 : b)) \
  X(gcd,                 2, WHOLES, 0, common_divisor(a, b)) \
  X(lcm,                 2, WHOLES, 0, common_multiple(a, b)) \
  /* The value of a, with the gradient of b. */ \
  X(straight_through, 2, FLOATS, a, 0) \
  /* One pass for a gradient rule: a is the upstream gradient, and b what the op saved. */ \
  X(relu_backward,      2, FLOATS, b <= 0 ? R(0) : a, 0) \
  X(sigmoid_backward,   2, FLOATS, (a) * (b) * (1 - b), 0) \
  X(tanh_backward,      2, FLOATS, (a) * (1 - (b) * (b)), 0) \
  X(silu_backward,      2, FLOATS, (a) * silu_derivative(b), 0) \
  X(gelu_backward,      2, FLOATS, (a) * gelu_derivative(b), 0) \
  X(gelu_tanh_backward, 2, FLOATS, (a) * gelu_tanh_derivative(b), 0) \
  X(swiglu_backward,    3, FLOATS, (a) * (c) * silu_derivative(b), 0)
// clang-format on

#define ELEMENTWISE_ROW(name, ...) ROW_##name,
typedef enum ElementwiseRow { ELEMENTWISE_OPS(ELEMENTWISE_ROW) ROW_COUNT } ElementwiseRow;

static inline bool row_divides(int row) {
#define ELEMENTWISE_RULE(name, inputs, rule, ...) rule,
  static const DTypeRule rules[] = {ELEMENTWISE_OPS(ELEMENTWISE_RULE)};
  return rules[row] == DIVIDES;
}
