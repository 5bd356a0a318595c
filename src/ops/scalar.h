// Formulas on one number, shared by the kernels of every backend. The includer defines SCALAR (how
// to declare a function of the float type `real`), WHOLE (the same for integers), int64_t and
// uint64_t, the type-generic functions of <math.h>, `exponential` and `inverse`.
#pragma once

#define R(constant) ((real)(constant))

// NaN wins.
SCALAR real greatest(real a, real b) { return a > b || a != a ? a : b; }
SCALAR real least(real a, real b) { return a < b || a != a ? a : b; }

SCALAR real sigmoid(real x) { return inverse(1 + exponential(-x)); }

SCALAR real silu_derivative(real x) {
  real s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

SCALAR real normal_cdf(real x) {
#ifdef FLOAT_NORMAL_CDF  // the includer has a faster one
  if (sizeof x == sizeof(float)) return R(FLOAT_NORMAL_CDF((float)x));
#endif
  return R(0.5) * (1 + erf(x * R(0.70710678118654752)));
}

SCALAR real gelu_derivative(real x) {
  return normal_cdf(x) + x * R(0.39894228040143268) * exponential(R(-0.5) * x * x);
}

// GELU's tanh form is x (1 + tanh(u)) / 2, which is x sigmoid(2u). This is 2u.
SCALAR real gelu_logit(real x) {
  return x * (R(1.5957691216057308) + R(0.07135481627260025) * x * x);
}

SCALAR real gelu_tanh_derivative(real x) {
  real s = sigmoid(gelu_logit(x)), bell = s * (1 - s);
  return bell == 0 ? s : s + bell * x * (R(1.5957691216057308) + R(0.21406444881780075) * x * x);
}

// Takes the sign of b, as Lua's % does.
SCALAR real floor_remainder(real a, real b) {
  real rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// floor(a / b) without the quotient's rounding, so that it agrees with `floor_remainder`.
SCALAR real floor_quotient(real a, real b) {
  real rest = fmod(a, b), whole = rint((a - rest) / b);
  if (b == 0) return a / b;
  return rest != 0 && (rest < 0) != (b < 0) ? whole - 1 : whole;
}

// a 2^b, also where 2^b alone is out of range.
SCALAR real times_power_of_two(real a, real b) {
  real power = least(greatest(b, R(-4096)), R(4096));
  int whole = power == power ? (int)power : 0;
  return ldexp(a * exp2(power - R(whole)), whole);
}

// Rounds down. Never traps: the kernel reports a zero divisor itself.
WHOLE int64_t whole_quotient(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return (int64_t)(0 - (unsigned long long)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

WHOLE int64_t whole_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
  unsigned long long power = 1, factor = (unsigned long long)base;
  for (; exponent > 0; exponent /= 2, factor *= factor) {
    if (exponent % 2) power *= factor;
  }
  return (int64_t)power;
}

WHOLE uint64_t whole_magnitude(int64_t a) { return a < 0 ? 0 - (uint64_t)a : (uint64_t)a; }

WHOLE int64_t common_divisor(int64_t a, int64_t b) {
  uint64_t x = whole_magnitude(a), y = whole_magnitude(b);
  while (y != 0) {
    uint64_t rest = x % y;
    x = y, y = rest;
  }
  return (int64_t)x;
}

WHOLE int64_t common_multiple(int64_t a, int64_t b) {
  if (a == 0) return 0;
  return (int64_t)(whole_magnitude(a) / (uint64_t)common_divisor(a, b) * whole_magnitude(b));
}
