#include "cpu/epilogue.h"

#include <math.h>

enum { FIRST_OPERAND = 3 };

static const real *operand(const Launch *launch, int i) {
  const Array *a = launch->in[FIRST_OPERAND + i];
  return a ? (const real *)a->data : NULL;
}

Epilogue epilogue_of(const Launch *launch) {
  if (COMPUTE != FLOAT32 || launch->inputs <= FIRST_OPERAND) return (Epilogue){0};
  return (Epilogue){(const real *)launch->out->data,
                    size_back(launch->out, 1),
                    operand(launch, 0),
                    operand(launch, 1),
                    operand(launch, 2),
                    operand(launch, 3),
                    (real)(launch->attr[launch->attrs - 1] != 0 || IS_WHOLE ? 0 : -INFINITY)};
}

// `parts` is a constant, with a bit for each operand that there is.
INLINE void finish(int parts, Epilogue e, real *c, int64_t m, int64_t n) {
  for (int64_t at = c - e.out, left = at % e.width; m > 0; m--, at += e.width, c += e.width) {
#pragma omp simd
    for (int64_t j = 0; j < n; j++) {
      real x = parts & 1 ? c[j] - e.centre[left + j] : c[j];
      if (parts & 2) x *= e.scale[left + j];
      if (parts & 4) x += e.shift[left + j];
      if (parts & 8) x += e.residual[at + j];
      c[j] = x < e.least ? e.least : x;
    }
  }
}

#define CASE(parts) \
  case parts:       \
    return finish(parts, *e, c, m, n);
#define CASES(first) CASE(first) CASE((first) + 1) CASE((first) + 2) CASE((first) + 3)

void epilogue_apply(const Epilogue *e, real *c, int64_t m, int64_t n) {
  if (COMPUTE != FLOAT32 || !e || !e->out) return;
  switch ((e->centre ? 1 : 0) | (e->scale ? 2 : 0) | (e->shift ? 4 : 0) | (e->residual ? 8 : 0)) {
    CASES(0) CASES(4) CASES(8) CASES(12)
  }
}
