// The C library's functions, to a few units in the last place, for a `real` with MANTISSA stored
// bits. Vulkan's own lack float64, or promise too little. Nothing here counts on `fma` being fused.
// Those that take one line are in compile/codegen/glsl_ops.lua.
#define TOP_POWER (MANTISSA == 23 ? 127 : 1023)
#define SIGN_BIT (~(~Word(0) >> 1))
#define HALF_PI real(1.5707963267948966lf)
#define HALF_PI_LOW real(MANTISSA == 23 ? -4.371139e-8lf : 6.123233995736766e-17lf)
#define LN2_HIGH 0.693145751953125  // short, so that its multiples are exact
#define LN2_LOW real(1.4286068203094173e-6lf)
#if MANTISSA == 23
#define Word uint
uint bits_of(float x) { return floatBitsToUint(x); }
float real_of(uint bits) { return uintBitsToFloat(bits); }
#else
#define Word uint64_t
uint64_t bits_of(double x) { return doubleBitsToUint64(x); }
double real_of(uint64_t bits) { return uint64BitsToDouble(bits); }
#endif
#define TWO_TO(n) real_of(Word((n) + TOP_POWER) << MANTISSA)
#define SMALL_REAL TWO_TO(2 * MANTISSA - TOP_POWER)  // below it, rounding errors may be flushed
#define IS_FINITE(x) (abs(x) < INFINITY)

real copysign(real x, real y) { return real_of(bits_of(x) & ~SIGN_BIT | bits_of(y) & SIGN_BIT); }

precise real nextafter(real x, real y) {
  const Word from = bits_of(x), to = bits_of(y);
  if (isnan(x) || isnan(y) || from == to || (from | to) << 1 == 0) return isnan(x) ? x : y;
  if (from << 1 == 0) return copysign(real_of(Word(1)), y);
  return real_of(from < to && (from ^ to) < SIGN_BIT ? from + 1 : from - 1);
}

// The m from 1 to 2 for which |x| is m 2^e.
real mantissa_of(real x, out int e) {
  Word bits = bits_of(x) & ~SIGN_BIT;
  const bool is_subnormal = bits >> MANTISSA == 0;
  bits = is_subnormal ? bits_of(real(bits)) : bits;
  e = int(bits >> MANTISSA) - (is_subnormal ? 2 * TOP_POWER + MANTISSA - 1 : TOP_POWER);
  return real_of(bits & (Word(1) << MANTISSA) - 1 | bits_of(real(1)));
}

int exponent_of(real x) {
  int e;
  return mantissa_of(x, e), e;
}

// x 2^n with one rounding, for an x that is not far from 1.
precise real times_two_to(real x, int n) {
  n = clamp(n, 8 - 2 * TOP_POWER, 2 * TOP_POWER);
  return x * TWO_TO(n >> 1) * TWO_TO(n - (n >> 1));
}

// z - x y, where they nearly cancel. The products of halves are exact.
precise real left_over(real z, real x, real y) {
  const Word top = ~Word(0) << MANTISSA / 2 + 1;
  const real x1 = real_of(bits_of(x) & top), y1 = real_of(bits_of(y) & top), x2 = x - x1;
  return z - x1 * y1 - x2 * y1 - x1 * (y - y1) - x2 * (y - y1);
}

// A device may divide by way of a reciprocal, which must then be a normal number.
precise real quotient_of(real x, real y, bool is_refined) {
  const real unit = abs(y) > TWO_TO(100) ? TWO_TO(-32) : abs(y) < TWO_TO(-90) ? TWO_TO(64) : 1.0;
  const real top = x * unit, under = y * unit, q = top / under;
  const real rest = left_over(top, q, under) / under;
  return is_refined && abs(top) > SMALL_REAL && abs(rest) < abs(q) ? q + rest : q;
}

precise real sqrt_of(real x) {
  const bool is_tiny = x < SMALL_REAL;
  const real y = is_tiny ? x * TWO_TO(120) : x, root = sqrt(y);
  const real better = root + left_over(y, root, root) / (2 * root);
  return x < 0 ? NAN : (IS_FINITE(better) ? better : y) * (is_tiny ? TWO_TO(-60) : 1.0);
}

precise real hypot(real x, real y) {
  const int e = clamp(exponent_of(max(abs(x), abs(y))), 1 - TOP_POWER, TOP_POWER - 1);
  x *= TWO_TO(-e), y *= TWO_TO(-e);
  return isinf(x) || isinf(y) ? INFINITY : sqrt_of(x * x + y * y) * TWO_TO(e);
}

// 1 / first! + z / (first + by)! + z^2 / (first + 2 by)! and so on. Coefficients fold to constants.
precise real taylor_sum(real z, const int first, const int by) {
  real sum = 0, factor = 1;
  UNROLL for (int k = (MANTISSA == 23 ? 5 : 11) + 3 * by; k > 0; factor *= k--)
    if (k >= first && (k - first) % by == 0) sum = fma(sum, z, factor);
  return sum * (1 / factor);
}

// 1/3 + z/5 + z^2/7 and so on.
precise real odd_sum(real z, const int terms) {
  real sum = 0;
  UNROLL for (int k = terms; k > 0; k--) sum = fma(sum, z, 1 / real(2 * k + 1));
  return sum;
}

// e^(x + low) 2^shift, where `low` is small.
precise real exp_of(real x, real low, int shift) {
  const real near = clamp(x, real(-TOP_POWER), real(TOP_POWER)), n = floor(near * 1.442695 + 0.5);
  const real high = near - n * LN2_HIGH, rest = low - n * LN2_LOW, r = high + rest;
  const real power = 1 + (high + fma(r * r, taylor_sum(r, 2, 1), rest));
  return mix(times_two_to(power, int(n) + shift), x, isnan(x));
}

precise real times_power_of_two(real x, real y) {
  int e;
  const real near = clamp(y, real(-4096), real(4096)), n = floor(near + 0.5);
  const real m = mantissa_of(x, e) * exp_of((near - n) * real(0.6931471805599453lf), 0.0, 0);
  if (bits_of(x) << 1 == 0 || !IS_FINITE(x) || isnan(y)) return isnan(y) ? y : x;
  return copysign(times_two_to(m, e + int(n)), x);
}

// The logarithm is the result plus `low`. That of a mantissa is 2 atanh(s).
precise real log_of(real x, precise out real low) {
  int e;
  real m = mantissa_of(x, e);
  if (m > 1.4142) m *= 0.5, e++;
  const real f = m - 1, share = 1 / (m + 1), s = f * share, z = s * s, whole = real(e) * LN2_HIGH;
  const real rest = left_over(f - 2 * s, s, f) * share, high = whole + 2 * s;
  const real tail = fma(s * z, odd_sum(z, MANTISSA / 5 + 1), fma(rest, z, rest));
  const real small = 2 * tail + (whole - high + 2 * s + real(e) * LN2_LOW), sum = high + small;
  low = high - sum + small;
  return bits_of(x) << 1 == 0 ? -INFINITY : bits_of(x) >= SIGN_BIT ? NAN : IS_FINITE(x) ? sum : x;
}

// The logarithm over (base + base_low), rounded once so that a base's powers give whole numbers.
precise real log_over(real x, real base, real base_low) {
  real low;
  const real high = log_of(x, low), unit = 1 / (base + base_low), q = high * unit;
  const real rest = left_over(high, q, base) + low - q * base_low;
  return base == 1 || !IS_FINITE(high) ? high : q + rest * unit;
}

precise real pow_of(real x, real y) {
  real low;
  const real high = log_of(real_of(bits_of(x) & ~SIGN_BIT), low), p = y * high;
  low = abs(p) < 1000 ? y * low - left_over(p, y, high) : 0.0;
  const real size = y == 0 || abs(x) == 1 ? 1.0 : exp_of(p, low, 0);
  if (floor(y) != y) return x < 0 && !isinf(x) ? NAN : size;
  return floor(y * 0.5) != y * 0.5 ? copysign(size, x) : size;
}

// Long division of the mantissas, which is exact.
precise real fmod(real x, real y) {
  int e, least;
  uint64_t rest = uint64_t(mantissa_of(x, e) * TWO_TO(MANTISSA));
  const uint64_t divisor = uint64_t(mantissa_of(y, least) * TWO_TO(MANTISSA));
  if (!IS_FINITE(x) || isnan(y) || y == 0) return NAN;
  if (abs(x) < abs(y)) return x;
  for (int shift = e - least; shift >= 0; shift -= 62 - MANTISSA)
    rest = (rest << min(shift, 62 - MANTISSA)) % divisor;
  return copysign(times_power_of_two(real(rest), real(least - MANTISSA)), x);
}

// The angle beyond a whole number of quarter turns: x 2/π modulo 4, by long multiplication (Payne
// and Hanek). Its digits of 10 bits are signed, so nothing cancels in their sum.
precise real beyond_quarters(real x, out int quarters) {
  const uint two_over_pi[] = {0, 0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599,
    0x3c439041, 0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c,
    0xb129a73e, 0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b,
    0xbdf9283b, 0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66,
    0x9e5fea2d, 0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046};
  int e;
  const int64_t m = int64_t(mantissa_of(x, e) * TWO_TO(MANTISSA));
  int64_t sum = 0;
  real r = 0;
  ROLLED for (int k = MANTISSA == 23 ? 9 : 18; k >= 0; k--) {
    const int at = e - MANTISSA + 54 + 10 * k;
    const uint64_t pair = packUint2x32(uvec2(two_over_pi[at / 32 + 1], two_over_pi[at / 32]));
    sum += m * int64_t(pair << at % 32 >> 54);
    const int digit = bitfieldExtract(int(sum), 0, 10);
    if (k > 0) sum = sum - digit >> 10, r = (r + digit) * (1.0 / 1024);
  }
  quarters = int(sum);
  return r * HALF_PI;
}

// The sine of x plus so many quarter turns, 0 or 1.
precise real sine_of(real x, int more) {
  const real size = abs(x), n = floor(size * real(0.6366197723675814lf) + 0.5);
  real r = left_over(size, n, HALF_PI) - n * HALF_PI_LOW;
  int quarters = int(n);
  if (IS_FINITE(x) && (size > TWO_TO(MANTISSA / 2) || abs(r) < size * TWO_TO(2 - MANTISSA)))
    r = beyond_quarters(size, quarters);
  quarters += more + (more == 0 && bits_of(x) >= SIGN_BIT ? 2 : 0);
  const real z = -r * r, sine = fma(r * z, taylor_sum(z, 3, 2), r);
  const real y = (quarters & 1) == 0 ? sine : 1 + z * taylor_sum(z, 2, 2);
  return !IS_FINITE(x) ? NAN : (quarters & 2) == 0 ? y : -y;
}

precise real atan2(real y, real x) {
  const real across = abs(x), up = abs(y);
  real t = up == 0 ? 0.0 : up == across ? 1.0 : quotient_of(min(across, up), max(across, up), true);
  const bool is_steep = t > 0.4143;
  t = is_steep ? quotient_of(t - 1, t + 1, true) : t;
  real angle = t - t * t * t * odd_sum(-t * t, MANTISSA * 2 / 5) + (is_steep ? HALF_PI / 2 : 0.0);
  angle = up > across ? HALF_PI - angle : angle;
  angle = bits_of(x) >= SIGN_BIT ? 2 * HALF_PI - angle : angle;
  return isnan(x) || isnan(y) ? NAN : copysign(angle, y);
}

// For |x| up to 1/2.
precise real erf_near(real x) {
  real sum = 0;
  UNROLL for (int k = MANTISSA / 5 + 2; k > 0; k--)
    sum = (sum + 1 / real(2 * k + 1)) * (x * x * (-1 / real(k)));
  return real(1.1283791670955126lf) * x * (1 + sum);
}

// erfc, for x from 1/2: the trapezoidal rule on its integral, plus the term of its poles.
precise real erfc_far(real x) {
  x = x > 28 ? 28.0 : x;
  const real z = x * x, q = real(0.7788007830714049lf), pi = 2 * HALF_PI;
  real sum = 0.5 / z, weight = 1, ratio = q;
  UNROLL for (int k = 1; k < MANTISSA / 7 + 6; k++, ratio *= real(0.6065306597126334lf))
    sum += (weight *= ratio) / (real(k * k) / 4 + z);
  const real poles = x < 6 ? 2 / (1 - exp_of(4 * pi * x, 0.0, 0)) : 0.0;
  return sum * x * (1 / pi) * exp_of(-z, left_over(z, x, x), 0) + poles;
}

#undef Word
#undef MANTISSA
#undef real
