// A row's largest value and its sum of exponentials beyond that, found in one pass.
#pragma once

#include "cuda/maths.cuh"
#include "cuda/row_group.cuh"

// A NaN leaves `top` alone and spoils `sum`.
template <typename real>
struct Normaliser {
  real top = -INFINITY, sum = 0;

  INLINE real shift() const { return top == -INFINITY ? 0 : top; }

  INLINE void lift(real to) {
    real before = top;
    top = to;
    sum *= share_of(before - shift());
  }

  template <int N>
  INLINE void add(const Pack<real, N> &x) {
    real most = top;
    UNROLL for (real each : x.value) most = fmax(most, each);
    lift(most);
    UNROLL for (real each : x.value) sum += share_of(each - shift());
  }

  INLINE void join_row_group() {
    lift(row_group_join(top, real(-INFINITY), [](real a, real b) { return fmax(a, b); }));
    sum = row_group_sum(sum);
  }
};
