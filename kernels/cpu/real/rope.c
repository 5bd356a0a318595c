// Turns pairs of features by the angles of their position.
#include "cpu/tile.h"

static void turn_rows(const void *job, int64_t begin, int64_t end, int part) {
  const Launch *launch = job;
  Rows rows = rows_of(launch->in[0]);
  int64_t n = rows.width, half = n / 2, positions = launch->in[1]->shape[0];
  real *scratch = scratch_of(launch, part, 2 * n), sign = launch->attr[1] != 0 ? -1 : 1;
  for (int64_t row = begin, position = begin % positions; row < end; row++) {
    const real *restrict x = row_load(scratch, &rows, row);
    const real *cosines = (const real *)launch->in[1]->data + position * n, *sines = cosines + half;
    real *restrict y = span_target(scratch + n, launch->out, row * n);
    if (launch->attr[0] != 0) {
      for (int64_t i = 0; i < half; i++) {
        y[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sign * sines[i];
        y[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sign * sines[i];
      }
    } else {
#pragma omp simd
      for (int64_t i = 0; i < half; i++) {
        y[i] = x[i] * cosines[i] - x[half + i] * sign * sines[i];
        y[half + i] = x[half + i] * cosines[i] + x[i] * sign * sines[i];
      }
    }
    span_store(launch->out, row * n, y, n);
    if (++position == positions) position = 0;
  }
}

static size_t rope_workspace(const Launch *launch) { return row_scratch_bytes(launch, 2); }

static Error rope(const Launch *launch) {
  parallel_rows(launch, turn_rows);
  return NULL;
}

const Kernel BUILT(rope_kernels)[] = {{"rope", rope, rope_workspace}, {0}};
