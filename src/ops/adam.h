// Adam's arithmetic on one number, shared by the kernels of every backend. See scalar.h for SCALAR.
#pragma once

#include <math.h>

#include "core/dtype.h"

enum { ADAM_BETA1, ADAM_BETA2, ADAM_EPS, ADAM_DECAY, ADAM_DECOUPLED, ADAM_ATTRS };

// What one step does to every element of one parameter.
typedef struct AdamStep {
  double keep1, keep2, eps;
  double pull;    // of the weight on the gradient: plain Adam's decay
  double shrink;  // of the weight: AdamW's decay
  double rate, root;
} AdamStep;

// `step` counts this step too.
ANYWHERE AdamStep adam_step(const double *attr, double lr, double step) {
  double beta1 = attr[ADAM_BETA1], beta2 = attr[ADAM_BETA2], decay = attr[ADAM_DECAY];
  bool decoupled = attr[ADAM_DECOUPLED] != 0;
  AdamStep s = {beta1,
                beta2,
                attr[ADAM_EPS],
                decoupled ? 0 : decay,
                decoupled ? 1 - lr * decay : 1,
                lr / (1 - pow(beta1, step)),
                1 / sqrt(1 - pow(beta2, step))};
  return s;
}

// What clipping multiplies gradients of this norm by.
ANYWHERE double clip_factor(double norm, double limit) {
  double factor = limit / (norm + 1e-6);
  return factor >= 1 ? 1 : factor;
}

// Updates the two averages, and returns the new weight.
SCALAR real adam_update(AdamStep s, real weight, real grad, real *mean, real *square) {
  grad += (real)s.pull * weight;
  *mean = (real)s.keep1 * *mean + (real)(1 - s.keep1) * grad;
  *square = (real)s.keep2 * *square + (real)(1 - s.keep2) * grad * grad;
  return weight * (real)s.shrink -
         (real)s.rate * *mean / (sqrt(*square) * (real)s.root + (real)s.eps);
}
