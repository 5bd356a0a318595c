// Draws that take an unknown number of random bits, the same on every backend. A parameter that is
// out of range gives NaN.
#pragma once

#include <math.h>

#include "core/philox.h"

enum { LOG_GAMMA_VARIATE, POISSON_VARIATE, BINOMIAL_VARIATE };

// One element's random numbers. Its place is below 2^48, and the bits above count its requests.
typedef struct Source {
  Draw draw;
  uint64_t place;
} Source;

// Two values inside (0, 1).
ANYWHERE void next_uniforms(Source *source, double u[2]) {
  Bits128 bits = philox(source->draw, source->place);
  source->place += (uint64_t)1 << 48;
  u[0] = ((double)(((uint64_t)bits.word[0] << 32 | bits.word[1]) >> 12) + 0.5) * 0x1p-52;
  u[1] = ((double)(((uint64_t)bits.word[2] << 32 | bits.word[3]) >> 12) + 0.5) * 0x1p-52;
}

// Marsaglia and Tsang's method (2000), for a finite shape from 1 on.
ANYWHERE double gamma_variate(Source *source, double shape) {
  double d = shape - 1. / 3, c = 1 / (3 * sqrt(d)), u[2];
  for (int attempt = 0; attempt < 64; attempt++) {  // each succeeds 95 times in 100 or more
    next_uniforms(source, u);
    if (shape == 1) return -log(u[0]);
    double x = sqrt(-2 * log(u[0])) * cos(2 * M_PI * u[1]), t = c * x;
    if (t <= -1) continue;
    double growth = t * (3 + t * (3 + t));
    next_uniforms(source, u);
    if (u[0] < 1 - 0.0331 * x * x * x * x || log(u[0]) < x * x / 2 + d * (3 * log1p(t) - growth))
      return d * (1 + t) * (1 + t) * (1 + t);
  }
  return NAN;
}

// The logarithm, since the draw itself underflows for a small shape.
ANYWHERE double log_gamma_variate(Source *source, double shape) {
  if (!(shape > 0 && shape < INFINITY)) return NAN;
  double u[2] = {1, 1};
  if (shape < 1) next_uniforms(source, u);
  return log(gamma_variate(source, shape < 1 ? shape + 1 : shape)) + log(u[0]) / shape;
}

// Counts how many of n uniform values are below p. The kth smallest has a beta distribution, and
// settles all on one side of it. With k near the mean, about log log n such steps settle them all.
ANYWHERE double binomial_variate(Source *source, double n, double p) {
  if (!(n >= 0 && n <= 0x1p53 && n == floor(n) && p >= 0 && p <= 1)) return NAN;
  double count = 0;
  while (n > 0 && p > 0 && p < 1) {
    double k = fmin(floor(n * p) + 1, n), below = gamma_variate(source, k);
    double x = below / (below + gamma_variate(source, n - k + 1));
    if (x < p) {
      count += k, n -= k, p = (p - x) / (1 - x);
    } else {
      n = k - 1, p /= x;
    }
  }
  return p > 0 ? count + n : count;
}

// Counts the arrivals before a time. The kth has a gamma distribution, and those before it are
// uniform.
ANYWHERE double poisson_variate(Source *source, double time) {
  if (!(time >= 0 && time <= 0x1p53)) return NAN;
  for (double count = 0;;) {
    double k = time < 8 ? 1 : floor(time), x = gamma_variate(source, k);
    if (!(x < time)) return count + binomial_variate(source, k - 1, time / x);
    count += k, time -= x;
  }
}

ANYWHERE double variate_at(int kind, Draw draw, const double *a, const double *b, int64_t i) {
  Source source = {draw, (uint64_t)i};
  if (kind == LOG_GAMMA_VARIATE) return log_gamma_variate(&source, a[i]);
  if (kind == POISSON_VARIATE) return poisson_variate(&source, a[i]);
  return binomial_variate(&source, a[i], b[i]);
}
