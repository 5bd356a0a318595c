#include "cpu/blas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

Blas blas;
static void (*set_threads)(int);

void blas_spread(int threads) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static int spread;  // calls that are under way on several threads
  pthread_mutex_lock(&lock);
  spread = threads > 1 ? spread + 1 : spread - (spread > 0);
  if (set_threads && spread == (threads > 1)) set_threads(threads);
  pthread_mutex_unlock(&lock);
}

// OpenBLAS chooses its kernels by the processor's model, and takes SSE3 for one newer than itself.
static const char *core_type(void) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return "SkylakeX";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "Haswell";
#endif
  return NULL;
}

static void load(void) {
  const char *type = getenv("OPENBLAS_CORETYPE") ? NULL : core_type();
  if (type) setenv("OPENBLAS_CORETYPE", type, 1);
  void *library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (type) unsetenv("OPENBLAS_CORETYPE");
  if (!library) return;
  blas.library = library;
  *(void **)&set_threads = dlsym(library, "openblas_set_num_threads");
  blas_spread(1);
  *(void **)&blas.sgemm = dlsym(library, "cblas_sgemm");
  *(void **)&blas.dgemm = dlsym(library, "cblas_dgemm");
}

Error blas_open(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
  if (blas.sgemm && blas.dgemm) return NULL;
  return fail("needs OpenBLAS (libopenblas.so.0); on Debian or Ubuntu, install libopenblas0");
}
