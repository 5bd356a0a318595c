// Fourier transforms over the last dimensions, as their kernels see them.
#pragma once

#include "core/backend.h"

typedef enum FftKind { COMPLEX_FFT, REAL_TO_HALF, HALF_TO_REAL } FftKind;

enum { FFT_MOST_DIMS = 3 };

// In memory, both operands are [outer][size...][inner] with no gaps. A real transform has no inner
// lines, and the last size of its complex side is size / 2 + 1. A GPU is faster if it
// writes each transform together, so its output is [inner][size...].
typedef struct Fft {
  FftKind kind;
  bool is_inverse;
  bool is_conjugated;  // the half spectrum, as the direction is not the usual one for this kind
  bool is_mirrored;    // the output of REAL_TO_HALF is whole, with the other half filled in
  int rank;
  int64_t outer, size[FFT_MOST_DIMS], inner;
  double scale;
} Fft;

static inline Fft fft_of(const Launch *launch) {
  Fft f = {(FftKind)launch->variant};
  const Array *whole = f.kind == HALF_TO_REAL ? launch->out : launch->in[0];
  f.is_mirrored = f.kind == COMPLEX_FFT && !dtype_is_complex(whole->dtype);
  if (f.is_mirrored) f.kind = REAL_TO_HALF;
  f.is_inverse = launch->attr[2] != 0;
  f.is_conjugated = f.kind != COMPLEX_FFT && f.is_inverse != (f.kind == HALF_TO_REAL);
  f.rank = (int)launch->attr[0];
  f.scale = launch->attr[1];
  f.outer = array_count(whole);
  f.inner = 1;
  for (int d = 0; d < f.rank; d++) {
    f.size[d] = size_back(whole, f.rank - d);
    f.outer /= f.size[d];
    if (f.size[d] > 1 && f.kind == COMPLEX_FFT) f.inner = stride_back(whole, f.rank - d);
  }
  f.outer /= f.inner;
  return f;
}
