// The shared scalar formulas, for a device.
#pragma once

#include "cuda/pack.cuh"

#define SCALAR             \
  template <typename real> \
  static INLINE
#define WHOLE [[maybe_unused]] static __device__

INLINE float exponential(float x) { return expf(x); }
INLINE double exponential(double x) { return exp(x); }
INLINE float inverse(float x) { return __fdividef(1, x); }
INLINE double inverse(double x) { return 1 / x; }

#include "ops/scalar.h"

// e^x for a term of a softmax, where x is at most 0. The error grows only as the term shrinks.
INLINE float share_of(float x) { return power_of_two(x * LOG2_E); }
INLINE double share_of(double x) { return exp(x); }
