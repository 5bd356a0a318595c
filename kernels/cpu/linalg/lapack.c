#include "cpu/linalg/lapack.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "cpu/blas.h"

typedef const void *Word;
typedef void (*Fortran)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                        Word, Word, Word, Word, Word, Word);

static Fortran routines[ROUTINE_COUNT][4];

static void find_routines(void) {
#define NAMES(real, complex) {#real, #complex},
  static const char *const names[][2] = {ROUTINES(NAMES)};
  for (int routine = 0; routine < ROUTINE_COUNT; routine++) {
    for (int type = 0; type < 4; type++) {
      char name[16];
      snprintf(name, sizeof name, "%c%s_", "sdcz"[type], names[routine][type / 2]);
      *(void **)&routines[routine][type] = dlsym(blas.library, name);
    }
  }
}

Error lapack_open(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  TRY(blas_open());
  pthread_once(&once, find_routines);
  return routines[LAPACK_gesdd][0] ? NULL : "this OpenBLAS was built without LAPACK";
}

// Fortran takes the length of each string after the last argument. Ours are all 1.
void lapack_call(Routine routine, DType dtype, const void *arguments[MOST_ARGUMENTS]) {
  Word *a = arguments;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  for (int i = MOST_ARGUMENTS - 1; !a[i]; i--) a[i] = (Word)1;
  routines[routine][2 * dtype_is_complex(dtype) + (dtype_real(dtype) == FLOAT64)](
      a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14],
      a[15], a[16], a[17]);
}
