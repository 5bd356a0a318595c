// OpenBLAS, opened at the first GEMM and kept on one thread: our own pool shares out the work.
#pragma once

#include "core/error.h"

// The values of CBLAS's enumerations.
enum { BLAS_ROW_MAJOR = 101, BLAS_PLAIN = 111, BLAS_TRANSPOSED = 112 };

typedef struct Blas {
  void *library;
  void (*sgemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride);
  void (*dgemm)(int order, int a_form, int b_form, int m, int n, int k, double alpha,
                const double *a, int a_stride, const double *b, int b_stride, double beta,
                double *c, int c_stride);
} Blas;

extern Blas blas;  // usable once `blas_open` has succeeded

Error blas_open(void);

// Gives OpenBLAS's own threads to one large factorisation, until a call with 1.
void blas_spread(int threads);
