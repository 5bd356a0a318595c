// Functions of `real` in forms that the compiler can vectorise.
#pragma once

#include <tgmath.h>

#include "cpu/loops.h"

// glibc's libmvec has vector forms of these, but declares them only under -ffast-math.
#if defined(HAVE_LIBMVEC) && defined(__AVX2__) && !defined(__clang__)
#define VECTORISED(name, ...)                                             \
  __attribute__((simd("notinbranch"))) double(name)(__VA_ARGS__(double)); \
  __attribute__((simd("notinbranch"))) float name##f(__VA_ARGS__(float));
#define ONE(type) type
#define TWO(type) type, type
// clang-format off
VECTORISED(exp, ONE) VECTORISED(expm1, ONE) VECTORISED(log, ONE) VECTORISED(log2, ONE)
VECTORISED(log10, ONE) VECTORISED(log1p, ONE) VECTORISED(sin, ONE) VECTORISED(cos, ONE)
VECTORISED(tan, ONE) VECTORISED(asin, ONE) VECTORISED(acos, ONE) VECTORISED(atan, ONE)
VECTORISED(sinh, ONE) VECTORISED(cosh, ONE) VECTORISED(tanh, ONE) VECTORISED(erf, ONE)
VECTORISED(erfc, ONE) VECTORISED(exp2, ONE) VECTORISED(asinh, ONE) VECTORISED(acosh, ONE)
VECTORISED(atanh, ONE) VECTORISED(hypot, TWO) VECTORISED(pow, TWO) VECTORISED(atan2, TWO)
// clang-format on
#endif

#define SCALAR static inline __attribute__((always_inline))
#define WHOLE static inline

    // e^x = 2^n e^r with |r| <= ln(2) / 2, to about one unit in the last place.
    SCALAR float exponential_float(float x) {
  // What vanishes is masked out first, since arithmetic on subnormal numbers is slow.
  uint32_t kept = x < -104 ? 0 : UINT32_MAX;
  float bounded = bits_float(float_bits(x) & kept);
  const float anchor = 0x1.8p23F + 2 * 127;  // leaves n, and the bias twice, in the low bits
  float shifted = bounded * 1.442695041F + anchor, whole = shifted - anchor;
  float r = bounded - whole * 0.693145752F - whole * 1.42860677e-6F, series = 1.F / 5040;
  series = series * r + 1.F / 720;
  series = series * r + 1.F / 120;
  series = series * r + 1.F / 24;
  series = series * r + 1.F / 6;
  series = series * r + 0.5F;
  series = (series * r + 1) * r + 1;
  // 2^n may be out of range, so it comes as two factors.
  uint32_t first = float_bits(shifted) >> 1 << 23, second = (float_bits(shifted) << 23) - first;
  float power = series * bits_float(first) * bits_float(second & kept);
  return x > 89 ? INFINITY : power;
}

SCALAR real exponential(real x) {
  return COMPUTE == FLOAT32 ? (real)exponential_float((float)x) : (real)exp((double)x);
}

// The library's exp differs in the last bit between its vector and scalar forms, and this does not.
SCALAR double share_of_double(double x) {
  const double anchor = 0x1.8p52 + 1023;  // leaves the exponent of 2^n in the low bits
  double shifted = x * 1.4426950408889634 + anchor, whole = shifted - anchor;
  double r = x - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33, r2 = r * r, r4 = r2 * r2;
  double high =
      (r * (1. / 6227020800) + 1. / 479001600) * r2 + (r * (1. / 39916800) + 1. / 3628800);
  double middle = (r * (1. / 362880) + 1. / 40320) * r2 + (r * (1. / 5040) + 1. / 720);
  double low = (r * (1. / 120) + 1. / 24) * r2 + (r * (1. / 6) + 0.5);
  union {
    double value;
    uint64_t bits;
  } power = {shifted};
  power.bits <<= 52;
  return x < -708 ? 0 : (((high * r4 + middle) * r4 + low) * r2 + r + 1) * power.value;
}

// e^x for a term of a softmax, where x is at most 0. What is below the normal numbers becomes 0.
SCALAR real share_of(real x) {
  if (COMPUTE != FLOAT32) return (real)share_of_double((double)x);
  uint32_t kept = x < -87 ? 0 : UINT32_MAX;
  float bounded = bits_float(float_bits((float)x) & kept);
  const float anchor = 0x1.8p23F + 127;  // leaves the exponent of 2^n in the low bits
  float shifted = bounded * 1.442695041F + anchor, whole = shifted - anchor;
  float r = bounded - whole * 0.693145752F - whole * 1.42860677e-6F, r2 = r * r;
  float upper = (r * (1.F / 720) + 1.F / 120) * r2 + (r * (1.F / 24) + 1.F / 6);
  float series = (upper * r + 0.5F) * r2 + (r + 1);
  return series * bits_float(float_bits(shifted) << 23 & kept);
}

// The same in a backward pass, where x is the logarithm of a share.
SCALAR real share_from_log(real x) { return COMPUTE == FLOAT32 ? exponential(x) : share_of(x); }

SCALAR real inverse(real x) { return 1 / x; }

// The normal distribution's tail beyond t is 2^(t p(t)) / 2, to within 3e-8. The polynomial p is a
// minimax fit on [0, 7], and t p(t) keeps falling beyond it. NaN gives 1.
SCALAR float normal_cdf_float(float x) {
  float t = fabsf(x), square = t * t;
  // The polynomials come in parts that run side by side.
  float high =
      (-2.00676846e-08F * t + 6.38969413e-07F) * square + (-8.65660815e-06F * t + 6.32405263e-05F);
  float middle =
      (-0.000234956139F * t - 9.10154988e-05F) * square + (0.0070556111F * t - 0.0525123012F);
  float p = (high * (square * square) + middle) * square + (-0.45919888F * t - 1.15110645F);
  const float anchor = 0x1.8p23F + 126;  // leaves the exponent of 2^n / 2 in the low bits
  float y = t * p > -126 ? t * p : -126, shifted = y + anchor;
  float r = y - (shifted - anchor), r2 = r * r;
  float upper = (0.000153707048F * r + 0.00133998483F) * r2 + (0.00961837325F * r + 0.0555032904F);
  float series = (upper * r2 + (0.240226485F * r + 0.693147206F)) * r + 1;
  float tail = series * bits_float(float_bits(shifted) << 23);
  return x < 0 ? tail : 1 - tail;
}

#define FLOAT_NORMAL_CDF normal_cdf_float

#include "ops/scalar.h"

// Writes e^(x - shift), where no x is above the shift, and returns the sum.
static inline double exponentials(real *to, const real *x, real shift, int64_t n) {
#pragma omp simd
  for (int64_t i = 0; i < n; i++) to[i] = share_of(x[i] - shift);
  return (double)sum_of(to, n);
}
