// Runs a chain of elementwise steps a tile at a time, for lua/neap/compile/tiles.lua.
//
// The first two attributes are the rows and the width of every operand. Then step s has output s,
// inputs 3s to 3s + 2, and four attributes: its row of elementwise.h, and a value for each input.
// An absent input is that value. An operand with no dimensions lives only in a tile, and as an
// input its value is the step that made it.
#include "cpu/loops.h"

enum { MAX_STEPS = 16, OPERANDS = 3, SPAN = TILE / 2 };

// A tile of any dtype.
typedef struct Slot {
  _Alignas(64) char bytes[SPAN * sizeof(double)];
} Slot;

typedef struct Scratch {
  Slot made[MAX_STEPS];
  real operands[MAX_STEPS][OPERANDS][SPAN], result[SPAN];
} Scratch;

static const double *attrs_of(const Launch *launch, int64_t s) {
  return launch->attr + 2 + s * (OPERANDS + 1);
}

static void run_step(const Launch *launch, int s, Scratch *scratch, int64_t row, int64_t column,
                     int64_t n) {
  const double *attr = attrs_of(launch, s);
  const real *in[OPERANDS];
  for (int k = 0; k < OPERANDS; k++) {
    const Array *a = launch->in[s * OPERANDS + k];
    real *buffer = scratch->operands[s][k];
    if (!a) {
      in[k] = buffer;
    } else if (a->ndim == 0) {
      in[k] = tile_load(buffer, scratch->made[(int)attr[1 + k]].bytes, a->dtype, 1, n);
    } else {
      char *data = element_at(a, row * a->stride[0] + column * a->stride[1]);
      in[k] = tile_load(buffer, data, a->dtype, a->stride[1], n);
    }
  }
  const Array *out = &launch->out[s];
  char *data = out->ndim ? element_at(out, row * out->stride[0] + column) : scratch->made[s].bytes;
  real *values = tile_target(scratch->result, data, out->dtype, 1);
  loops[(int)attr[0]](n, values, in[0], in[1], in[2]);
  tile_store(data, out->dtype, 1, values, n);
}

static void run_range(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  Scratch scratch;
  int64_t width = (int64_t)launch->attr[1], longest = smaller(SPAN, width);
  for (int i = 0; i < launch->inputs; i++) {
    int s = i / OPERANDS, k = i % OPERANDS;
    real number = (real)attrs_of(launch, s)[1 + k];
    for (int64_t j = 0; !launch->in[i] && j < longest; j++) scratch.operands[s][k][j] = number;
  }
  for (int64_t row = begin / width, column = begin % width, n; begin < end; begin += n) {
    n = smaller(smaller(SPAN, end - begin), width - column);
    for (int s = 0; s < launch->outputs; s++) run_step(launch, s, &scratch, row, column, n);
    column += n;
    if (column == width) row++, column = 0;
  }
}

static Error tiles(const Launch *launch) {
  parallel_for((int64_t)launch->attr[0] * (int64_t)launch->attr[1], 1, run_range, launch);
  return NULL;
}

const Kernel BUILT(tiles_kernels)[] = {{"tiles", tiles}, {0}};
