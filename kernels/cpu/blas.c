#include "cpu/blas.h"

#include <dlfcn.h>
#include <pthread.h>

Blas blas;

static void load(void) {
  void *library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!library) return;
  void (*set_threads)(int) = (void (*)(int))dlsym(library, "openblas_set_num_threads");
  if (set_threads) set_threads(1);
  *(void **)&blas.sgemm = dlsym(library, "cblas_sgemm");
  *(void **)&blas.dgemm = dlsym(library, "cblas_dgemm");
}

Error blas_open(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  if (blas.sgemm && blas.dgemm) return NULL;
  return fail("needs OpenBLAS (libopenblas.so.0); on Debian or Ubuntu, install libopenblas0");
}
