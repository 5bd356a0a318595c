// Matrices in float8. Each row has a unit, a power of two, and stands for its values times that.
#pragma once

#include <math.h>

#include "core/backend.h"
#include "core/element.h"

enum { FLOAT8_MULTIPLE = 16 };  // of a row's length, as tensor cores need

// The inputs of `scaled_linear`. The first three are a matmul's.
enum { SCALED_A, SCALED_B, SCALED_BIAS, SCALED_A_UNITS, SCALED_B_UNITS };

// Whether each operand of `scaled_linear` has one unit for all its rows.
static inline bool has_lone_units(const Launch *launch) {
  return launch->in[SCALED_A_UNITS]->shape[0] == 1 && launch->in[SCALED_B_UNITS]->shape[0] == 1;
}

// The least unit in which a row's largest size fits, or NaN if that is not finite.
// lua/neap/compile/passes/expand.lua has the same as a formula.
ANYWHERE float float8_unit(float largest, DType dtype) {
  float exact = largest * (dtype == FLOAT8_E4M3 ? 1.0F / 448 : 1.0F / 57344);
  uint32_t bits = float_bits(exact < 0x1p-100F ? 0x1p-100F : exact) & 0x7fffffff;
  return bits_float(bits < 0x7f800000 ? (bits + 0x7fffff) & 0x7f800000 : 0x7fc00000);
}

// What `scaled_linear` means: a matmul of the matrices that its operands stand for, which bfloat16
// holds exactly. They lie at the start of the workspace.
typedef struct Widened {
  Array matrix[2];
  const Array *in[3];
  Launch matmul;
  size_t bytes;
} Widened;

static inline void widened_init(Widened *w, const Launch *launch) {
  w->bytes = 0;
  for (int i = SCALED_A; i <= SCALED_B; i++) {
    w->matrix[i] = *launch->in[i];
    w->matrix[i].dtype = BFLOAT16;
    w->matrix[i].data = launch->workspace ? launch->workspace + w->bytes : NULL;
    w->in[i] = &w->matrix[i];
    w->bytes += (size_t)round_up(2 * array_count(launch->in[i]), 256);
  }
  w->in[SCALED_BIAS] = launch->in[SCALED_BIAS];
  w->matmul = *launch;
  w->matmul.in = w->in;
  w->matmul.inputs = 3;
  w->matmul.workspace = launch->workspace ? launch->workspace + w->bytes : NULL;
}
