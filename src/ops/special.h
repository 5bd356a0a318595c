// Special functions of doubles, the same on every backend. Section numbers are those of NIST's
// Digital Library of Mathematical Functions. Every loop is bounded, whatever its arguments.
#pragma once

#include <math.h>

#include "core/backend.h"

#define EPSILON 0x1p-54
#define SQRT_PI 1.7724538509055160273
#define SQRT_2PI 2.5066282746310005024

// ---- Gamma and zeta

ANYWHERE double log_gamma(double x) {
#ifdef __CUDACC__
  return lgamma(x);
#else
  int sign = 0;
  return lgamma_r(x, &sign);  // lgamma writes to a global
#endif
}

// The sum over k from 1 of B(2k) / (2k)! · s (s + 1) ... (s + 2k - 2) / (s x^(2k - 1)), which ends
// Euler and Maclaurin's formula. It needs x to be well above s / 2π.
ANYWHERE double bernoulli_tail(double s, double x) {
  const double numbers[] = {1. / 6,       -1. / 30, 1. / 42,      -1. / 30,     5. / 66,
                            -691. / 2730, 7. / 6,   -3617. / 510, 43867. / 798, -174611. / 330};
  double factor = 1 / (2 * x), sum = 0;
  for (int k = 1; k <= 10; k++) {
    sum += numbers[k - 1] * factor;
    factor *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * x * x);
  }
  return sum;
}

ANYWHERE double digamma(double x) {
  if (x == 0) return -1 / x;
  double sum = 0;
  if (x < 0) {
    double part = x - rint(x);
    if (part == 0) return NAN;
    if (fabs(part) != 0.5) sum = -M_PI / tan(M_PI * part);
    x = 1 - x;
  }
  for (int k = 0; k < 10 && x < 10; k++) sum -= 1 / x++;
  return sum + log(x) - (0.5 + bernoulli_tail(1, x)) / x;
}

// The sum over k from 0 of (unit / (q + k))^s, for s above 1 and q above 0.
ANYWHERE double zeta_sum(double s, double q, double unit) {
  double sum = 0, term = pow(unit / q, s);
  for (int k = 0; k < 100 && q < s + 10; k++) {
    sum += term;
    term = pow(unit / ++q, s);
    if (term <= EPSILON * sum) return sum;
  }
  return term == 0 ? sum : sum + term * (q / (s - 1) + 0.5 + s * bernoulli_tail(s, q));
}

// Hurwitz's zeta function, times unit^s.
ANYWHERE double zeta(double s, double q, double unit) {
  if (s == 1) return INFINITY;
  if (!(s > 1) || q != q) return NAN;
  if (q > 0) return zeta_sum(s, q, unit);
  if (q == floor(q)) return INFINITY;
  if (s != floor(s)) return NAN;
  // The terms of negative numbers are the difference of two sums.
  double sign = fmod(s, 2.) == 0 ? 1 : -1;
  double poles = zeta_sum(s, q - floor(q), unit) + sign * zeta_sum(s, ceil(q) - q, unit);
  return poles - sign * zeta_sum(s, 1 - q, unit);
}

// n! overflows past 170, and so goes into the terms as its root.
ANYWHERE double polygamma(double n, double x) {
  if (n == 0) return digamma(x);
  return (fmod(n, 2.) == 0 ? -1 : 1) * zeta(n + 1, x, exp(log_gamma(n + 1) / (n + 1)));
}

// log Γ(x), less Stirling's (x - 1/2) log x - x + log √(2π).
ANYWHERE double stirling_rest(double x) {
  if (x < 10) return log_gamma(x) - (x - 0.5) * log(x) + x - log(SQRT_2PI);
  double r = 1 / (x * x), sum = 1. / 1188 + r * (-691. / 360360 + r / 156);
  return (1. / 12 + r * (-1. / 360 + r * (1. / 1260 + r * (-1. / 1680 + r * sum)))) / x;
}

ANYWHERE double log_beta(double a, double b) {
  double small = a < b ? a : b, large = a < b ? b : a, sum = a + b;
  if (!(small > 0 && large >= 10)) return log_gamma(a) + log_gamma(b) - log_gamma(sum);
  if (large == INFINITY) return -INFINITY;
  double rest = stirling_rest(large) - stirling_rest(sum) - (large - 0.5) * log1p(small / large);
  if (small < 10) return rest + log_gamma(small) + small * (1 - log(sum));
  return rest + stirling_rest(small) + small * log(small / sum) + log(SQRT_2PI / sqrt(small));
}

// ---- The error function

ANYWHERE double scaled_erfc(double x) {
  if (x < -27) return INFINITY;
  if (x < 25) return exp(x * x) * erfc(x) * (1 + fma(x, x, -(x * x)));
  double term = 1, sum = 1;  // 7.12.1
  for (int k = 1; k <= 8; k++) sum += term *= (0.5 - k) / (x * x);
  return sum / SQRT_PI / x;
}

ANYWHERE double log_normal_cdf(double x) {
  if (x > 0) return log1p(-erfc(x * M_SQRT1_2) / 2);
  return log(scaled_erfc(-x * M_SQRT1_2) / 2) - x / 2 * x;
}

// The x whose erf is `centre` and whose erfc is `tail`, of which the smaller is taken as exact.
ANYWHERE double erf_root(double centre, double tail) {
  if (tail <= 0) return tail == 0 ? INFINITY : NAN;
  if (centre <= 0.5) {
    double x = SQRT_PI / 2 * centre * (1 + M_PI / 12 * centre * centre);
    for (int k = 0; k < 3; k++) x -= (erf(x) - centre) * exp(x * x) * (SQRT_PI / 2);
    return x;
  }
  double wanted = log(tail), x = sqrt(-wanted - log(1 - M_PI * wanted) / 2.5);
  for (int k = 0; k < 4; k++) {  // Newton's method on the logarithm, which cannot underflow
    double scaled = scaled_erfc(x);
    x += (log(scaled) - x * x - wanted) * scaled * (SQRT_PI / 2);
  }
  return x;
}

ANYWHERE double inverse_erf(double y) { return copysign(erf_root(fabs(y), 1 - fabs(y)), y); }

ANYWHERE double normal_quantile(double p) {
  return copysign(M_SQRT2 * erf_root(fabs(2 * p - 1), 2 * (p < 0.5 ? p : 1 - p)), p - 0.5);
}

// ---- Incomplete gamma and beta functions

// Past this shape, the series and the fraction would take thousands of terms.
#define LARGE_SHAPE 1e5
enum { MOST_TERMS = 1 << 17 };

// x - a - a log(x / a), given x - a too. The terms cancel when x is near a.
ANYWHERE double deviance(double a, double x, double gap) {
  double v = gap / (x + a);
  if (!(fabs(v) < 0.2)) return gap - a * (fabs(log(x / a)) < 700 ? log(x / a) : log(x) - log(a));
  double sum = gap * v, power = 2 * a * v;
  for (int k = 3; k <= 25; k += 2) sum -= (power *= v * v) / k;
  return sum;
}

// x^a e^-x / Γ(a)
ANYWHERE double gamma_weight(double a, double x) {
  if (a < 10) return a * exp(a * log(x) - x - log_gamma(a + 1));
  return sqrt(a) / SQRT_2PI * exp(-deviance(a, x, x - a) - stirling_rest(a));
}

// A value, and the derivative of its logarithm in the shape.
typedef struct Sloped {
  double value, slope;
} Sloped;

// P(a, x) / gamma_weight(a, x), for x below a + 1: 8.7.1.
ANYWHERE Sloped gamma_series(double a, double x) {
  double term = 1 / a, rate = -term, sum = term, slope = rate;
  for (int n = 1; n < MOST_TERMS && term > EPSILON * sum; n++) {
    double step = 1 / (a + n);
    rate -= step;
    sum += term *= x * step;
    slope += (rate - slope) * (term / sum);
  }
  Sloped series = {sum, slope};
  return series;
}

// Q(a, x) / gamma_weight(a, x), for any other x: Legendre's fraction, by Lentz's method.
ANYWHERE Sloped gamma_fraction(double a, double x) {
  double b = x + 1 - a, c = INFINITY, d = 1 / b, c_slope = 0, d_slope = d;
  Sloped fraction = {d, d_slope};
  for (int n = 1; n < MOST_TERMS; n++) {
    double top = n * (a - n), next_c = (b += 2) + top / c, next_d = 1 / (b + top * d);
    c_slope = ((n - top * c_slope) / c - 1) / next_c;
    d_slope = (1 - (n + top * d_slope) * d) * next_d;
    c = next_c, d = next_d;
    fraction.value *= c * d;
    fraction.slope += c_slope + d_slope;
    if (fabs(c * d - 1) + fabs(c_slope + d_slope) <= 8 * EPSILON) break;
  }
  return fraction;
}

// Temme's expansion, 8.12. The tail underflows before its power series lose their accuracy.
ANYWHERE double large_incomplete_gamma(double a, double x, bool upper) {
  double exponent = deviance(a, x, x - a), root = copysign(sqrt(exponent), x - a), rest = 0;
  if (exponent < 750) {
    double e = root * sqrt(2 / a);
    double c0 = 1. / 864 + e * (1. / 2835 + e * (-139. / 777600 + e / 25515));
    c0 = -1. / 3 + e * (1. / 12 + e * (-2. / 135 + e * c0));
    double c1 = -1. / 540 + e * (-1. / 288 + e * (1. / 378 - e * 77 / 77760));
    rest = (c0 + (c1 + 25. / 6048 / a) / a) * exp(-exponent) / (SQRT_2PI * sqrt(a));
  }
  return upper ? erfc(root) / 2 + rest : erfc(-root) / 2 - rest;
}

// Q(a, x) for a below 1 and x below 2, where 1 - P(a, x) would cancel: 8.7.3.
ANYWHERE double small_upper_gamma(double a, double x) {
  double near = 1 + a, term = 1, sum = 0;
  double exponent = a * log(x) - log_gamma(near) - digamma(near) * (a - (near - 1));
  for (int n = 1; n <= 25; n++) sum += (term *= -x / n) / (a + n);
  return -expm1(exponent) - exp(exponent) * a * sum;
}

// The regularised P(a, x), or if `upper`, Q(a, x).
ANYWHERE double incomplete_gamma(double a, double x, bool upper) {
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || a == INFINITY))) return NAN;
  if (x == 0 || a == INFINITY) return upper;
  if (a == 0 || x == INFINITY) return !upper;
  if (a > LARGE_SHAPE) return large_incomplete_gamma(a, x, upper);
  bool is_high = x >= a + 1;
  if (upper && !is_high && a < 1) return small_upper_gamma(a, x);
  double tail = gamma_weight(a, x) * (is_high ? gamma_fraction(a, x) : gamma_series(a, x)).value;
  return is_high == upper ? tail : 1 - tail;
}

// The derivative of log x in a, with P(a, x) held fixed.
ANYWHERE double gamma_shift(double a, double log_x) {
  double x = exp(log_x);
  if (!(a > 0 && isfinite(a + x + log_x))) return NAN;
  if (a > LARGE_SHAPE) return (x == a ? 1 / a : log1p((x - a) / a) / (x - a)) * (1 + 1 / (6 * a));
  Sloped tail = x >= a + 1 ? gamma_fraction(a, x) : gamma_series(a, x);
  return (x >= a + 1 ? 1 : -1) * tail.value * (log_x - digamma(a) + tail.slope);
}

// I(x; a, b), where y is 1 - x and `gap` is x (a + b) - a: the fraction 8.17.22, with its terms
// taken in pairs so that each is written in the gap and does not cancel.
ANYWHERE double beta_fraction(double a, double b, double x, double y, double gap) {
  double sum = a + b, value = a * (1 - gap) / (a + 1), c = value, d = 0;
  for (int m = 1; m < MOST_TERMS; m++) {
    double odd = a + (2 * m - 1), even = m * (b - m) * x / odd;
    double top = (a + (m - 1)) / odd * (sum + (m - 1)) * x * even;
    double bottom = m + even + (a + m) / (odd + 2) * (1 - gap + m * (1 + y));
    c = bottom + top / c, d = 1 / (bottom + top * d);
    value *= c * d;
    if (!(fabs(c * d - 1) <= 4 * EPSILON)) continue;
    double exponent = stirling_rest(sum) - stirling_rest(a) - stirling_rest(b) -
                      deviance(a, x * sum, gap) - deviance(b, y * sum, -gap);
    return sqrt(a / sum * b) / SQRT_2PI * exp(exponent) / value;
  }
  return NAN;
}

ANYWHERE double incomplete_beta(double a, double b, double x) {
  if (!(a > 0 && b > 0 && a + b < INFINITY && x >= 0 && x <= 1)) return NAN;
  if (x == 0 || x == 1) return x;
  double y = 1 - x, gap = x < 0.5 ? fma(x, b, fma(x, a, -a)) : fma(x, b, -y * a);
  return gap < y - x ? beta_fraction(a, b, x, y, gap) : 1 - beta_fraction(b, a, y, x, -gap);
}

// ---- Bessel and Airy functions. Orders are small: those above 1 are for derivatives.

// e^-|x| I(n, x)
ANYWHERE double scaled_bessel_i(int n, double x) {
  double size = fabs(x), term = 1, sum = 1, sign = x < 0 && n % 2 ? -1 : 1;
  if (size > 20) {  // 10.40.1
    for (int k = 1; k < 40 && fabs(term) > EPSILON; k++)
      sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * n * n) / (8 * k * size);
    return sign * sum / (SQRT_2PI * sqrt(size));
  }
  for (int k = 1; term > EPSILON * sum; k++) sum += term *= x * x / (4 * k * (k + n));
  for (int k = 1; k <= n; k++) sum *= x / (2 * k);
  return sum * exp(-size);
}

ANYWHERE double bessel_i(int n, double x) {
  double root = exp(fmin(fabs(x), 1e3) / 2), scaled = scaled_bessel_i(n, fmax(fmin(x, 1e3), -1e3));
  return x != x ? x : scaled * root * root;
}

// e^x K(order, x). On the integral 10.32.9, the trapezoid rule's error falls exponentially.
ANYWHERE double scaled_bessel_k(double order, double x) {
  if (!(x > 0)) return x == 0 ? INFINITY : NAN;
  if (x == INFINITY) return 0;
  double step = fmin(0.1875, 0.6 / sqrt(x)), term = 1, sum = 1;
  for (int k = 1; term > EPSILON * sum; k++) {
    double t = k * step, half = sinh(t / 2);
    sum += term = exp(order * t - x * half * half * 2) * (1 + exp(-2 * order * t));
  }
  return sum * step / 2;
}

// Ai(x), or with `n` of 1 its derivative, by Taylor steps of y'' = x y from 0.
ANYWHERE double airy_by_steps(int n, double x) {
  double value = 0.35502805388781723926, slope = -0.25881940379280679841;
  int steps = (int)ceil(fabs(x));
  for (int i = 0; i < steps; i++) {
    double h = x / steps, before = 0, last = value, term = slope * h, moved = term;
    value += term;
    for (int k = 2; k < 36; k++) {
      double next = h * h * h * (i * last + before) / (k * (k - 1));
      before = last, last = term, term = next;
      value += term, moved += k * term;
    }
    if (fabs(h) > EPSILON) slope = moved / h;
  }
  return n ? slope : value;
}

ANYWHERE double airy(int n, double x) {
  if (x >= -10 && x <= 1) return airy_by_steps(n, x);
  if (x > 200) return 0;
  double root = sqrt(fabs(x)), z = fabs(x) * root * 2 / 3;
  if (x > 0)  // 9.6.1 and 9.6.2
    return (n ? -x : root) / (M_PI * sqrt(3.)) * scaled_bessel_k((n + 1) / 3., z) * exp(-z);
  double term = 1, sums[2] = {1, 0};  // 9.7.9 and 9.7.10
  for (int k = 1; k < 30; k++) {
    term *= (k % 2 ? 1 : -1) * (6 * k - 5) * (6 * k - 1) / (72 * k * z);
    sums[k % 2] += n ? term * (6 * k + 1) / (1 - 6 * k) : term;
  }
  double c = cos(z) + sin(z), s = sin(z) - cos(z);
  return (n ? (s * sums[0] - c * sums[1]) * root : c * sums[0] + s * sums[1]) /
         (SQRT_2PI * sqrt(root));
}

// ---- Orthogonal polynomials

enum {
  CHEBYSHEV_T,
  CHEBYSHEV_U,
  CHEBYSHEV_V,
  CHEBYSHEV_W,
  HERMITE_H,
  HERMITE_HE,
  LAGUERRE,
  LEGENDRE
};
enum { MOST_DEGREE = 1 << 20, MOST_DERIVATIVES = 3 };

// P(m + 1) = ((a x + b) P(m) - c P(m - 1)) / d, where P(0) is 1 and P(-1) is 0: 18.9.1.
typedef struct Recurrence {
  double a, b, c, d;
} Recurrence;

ANYWHERE Recurrence recurrence_of(int family, double m) {
  Recurrence r = {2, 0, 1, 1};
  switch (family) {
    case CHEBYSHEV_T: r.a = m == 0 ? 1 : 2; break;
    case CHEBYSHEV_V: r.b = m == 0 ? -1 : 0; break;
    case CHEBYSHEV_W: r.b = m == 0 ? 1 : 0; break;
    case HERMITE_H: r.c = 2 * m; break;
    case HERMITE_HE: r.a = 1, r.c = m; break;
    case LAGUERRE: r.a = -1, r.b = 2 * m + 1, r.c = m, r.d = m + 1; break;
    case LEGENDRE: r.a = 2 * m + 1, r.c = m, r.d = m + 1; break;
    default: break;
  }
  return r;
}

// The nth derivative of a polynomial, whose degree is truncated.
ANYWHERE double polynomial(int family, int n, double x, double degree) {
  if (!(degree <= MOST_DEGREE)) return NAN;
  if (degree <= -1) return 0;
  double now[MOST_DERIVATIVES + 1] = {1}, before[MOST_DERIVATIVES + 1] = {0};
  for (int m = 0; m < (int)degree; m++) {
    Recurrence r = recurrence_of(family, m);
    for (int k = n; k >= 0; k--) {
      double next = (r.a * x + r.b) * now[k] - r.c * before[k] + (k ? k * r.a * now[k - 1] : 0);
      before[k] = now[k], now[k] = next / r.d;
    }
  }
  return now[n];
}

// ---- The ops. A row is a name, its inputs and attributes, and its value in those.

#define SPECIAL_OPS(X)                                    \
  X(gamma, "a", "", tgamma(a))                            \
  X(gammaln, "a", "", log_gamma(a))                       \
  X(polygamma, "a", "n", polygamma(n, a))                 \
  X(zeta, "a b", "", zeta(a, b, 1))                       \
  X(betaln, "a b", "", log_beta(a, b))                    \
  X(gammainc, "a b", "upper?", incomplete_gamma(a, b, n)) \
  X(gamma_shift, "a b", "", gamma_shift(a, b))            \
  X(betainc, "a b c", "", incomplete_beta(a, b, c))       \
  X(erfcx, "a", "", scaled_erfc(a))                       \
  X(erfinv, "a", "", inverse_erf(a))                      \
  X(log_ndtr, "a", "", log_normal_cdf(a))                 \
  X(ndtri, "a", "", normal_quantile(a))                   \
  X(bessel_j, "a", "n", jn(n, a))                         \
  X(bessel_y, "a", "n", yn(n, a))                         \
  X(bessel_i, "a", "n", bessel_i(n, a))                   \
  X(scaled_bessel_i, "a", "n", scaled_bessel_i(n, a))     \
  X(scaled_bessel_k, "a", "n", scaled_bessel_k(n, a))     \
  X(airy, "a", "n", airy(n, a))                           \
  X(polynomial, "a b", "n family", polynomial(family, n, a, b))

#define SPECIAL_ROW(name, inputs, attrs, value) SPECIAL_##name,
enum { SPECIAL_OPS(SPECIAL_ROW) };

// One launch: contiguous float64 arrays of one shape. An absent input is the first again.
typedef struct Special {
  const double *a, *b, *c;
  double *out;
  int n, family;
} Special;

#define SPECIAL_CASE(name, inputs, attrs, value) \
  case SPECIAL_##name: return value;

ANYWHERE double special_at(int row, const Special *job, int64_t i) {
  double a = job->a[i], b = job->b[i], c = job->c[i];
  int n = job->n, family = job->family;
  switch (row) {
    SPECIAL_OPS(SPECIAL_CASE)
    default: return NAN;
  }
}

static inline Special special_of(const Launch *launch) {
  const double *in[3];
  for (int i = 0; i < 3; i++) in[i] = (const double *)launch->in[i < launch->inputs ? i : 0]->data;
  Special job = {in[0], in[1], in[2], (double *)launch->out->data, 0, 0};
  if (launch->attrs > 0) job.n = (int)launch->attr[0];
  if (launch->attrs > 1) job.family = (int)launch->attr[1];
  return job;
}
