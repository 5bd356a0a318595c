// Rows out of a table, and sums of rows into one.
#include <math.h>

#include "cpu/tile.h"

static void look_up(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  const Array *ids = launch->in[0];
  Rows table = rows_of(launch->in[1]);
  int64_t bytes = table.width * dtype_size(table.dtype);
  for (int64_t i = begin; i < end; i++) {
    const char *row = row_at(&table, read_integer(ids->data, ids->dtype, i) - 1);
    memcpy(launch->out->data + i * bytes, row, (size_t)bytes);
  }
}

static Error embedding(const Launch *launch) {
  TRY(check_ids(launch->in[0], launch->in[1]->shape[0], NAN));
  parallel_for(array_count(launch->in[0]), launch->in[1]->shape[1], look_up, launch);
  return NULL;
}

// Each part owns a range of the table's rows, and adds to them in the order of the ids.
static void add_rows(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  const Array *ids = launch->in[0], *out = launch->out;
  Rows upstream = rows_of(launch->in[1]);
  int64_t width = upstream.width;
  real *sums = (real *)(out->dtype == COMPUTE ? out->data : launch->workspace);
  _Alignas(64) real buffer[TILE];
  if (!launch->accumulates) {
    memset(sums + begin * width, 0, (size_t)((end - begin) * width) * sizeof *sums);
  }
  for (int64_t i = 0; i < upstream.count; i++) {
    int64_t row = read_integer(ids->data, ids->dtype, i) - 1;
    for (int64_t at = 0; row >= begin && row < end && at < width; at += TILE) {
      int64_t n = smaller(TILE, width - at);
      char *data = row_at(&upstream, i) + at * dtype_size(upstream.dtype);
      const real *x = tile_load(buffer, data, upstream.dtype, 1, n);
      for (int64_t j = 0; j < n; j++) sums[row * width + at + j] += x[j];
    }
  }
  span_store(out, begin * width, sums + begin * width, (end - begin) * width);
}

static size_t backward_workspace(const Launch *launch) {
  return launch->out->dtype == COMPUTE ? 0 : (size_t)array_count(launch->out) * sizeof(real);
}

static Error embedding_backward(const Launch *launch) {
  int64_t rows = launch->out->shape[0];
  TRY(check_ids(launch->in[0], rows, NAN));
  parallel_for(rows, launch->out->shape[1] + array_count(launch->in[1]) / rows, add_rows, launch);
  return NULL;
}

const Kernel BUILT(embedding_kernels)[] = {
    {"embedding", embedding},
    {"embedding_backward", embedding_backward, backward_workspace},
    {0},
};
