// Random draws and dropout.
#include "ops/random.h"

#include "cpu/tile.h"

static void draw_pairs(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  const Array *out = launch->out;
  Draw draw = draw_open(launch->in[0]->data, (uint64_t)launch->attr[0]);
  for (int64_t pair = begin, count = array_count(out); pair < end; pair++) {
    draw_pair(draw, launch->variant, launch->attr[1], launch->attr[2], out->data, out->dtype, pair,
              count);
  }
}

static Error draw(const Launch *launch) {
  parallel_for(ceil_div(array_count(launch->out), 2), 64, draw_pairs, launch);
  return NULL;
}

static void drop_tiles(const void *job, int64_t begin, int64_t end, int part) {
  (void)part;
  const Launch *launch = job;
  Draw draw = draw_open(launch->in[1]->data, (uint64_t)launch->attr[0]);
  double p = launch->in[2] ? *(const double *)launch->in[2]->data : launch->attr[1];
  uint32_t threshold = dropout_threshold(p), words[TILE];
  real gain = p < 1 ? (real)(1 / (1 - p)) : 0;
  _Alignas(64) real from[TILE], to[TILE];
  for (int64_t first = begin * TILE, count = array_count(launch->out); first < end * TILE;
       first += TILE) {
    int64_t n = smaller(TILE, count - first);
    for (int64_t i = 0; i < ceil_div(n, 4); i++) {
      Bits128 bits = philox(draw, (uint64_t)(first / 4 + i));
      for (int w = 0; w < 4; w++) words[4 * i + w] = bits.word[w];
    }
    const real *x = span_load(from, launch->in[0], first, n);
    real *y = span_target(to, launch->out, first);
    for (int64_t i = 0; i < n; i++) y[i] = x[i] * (words[i] >= threshold ? gain : 0);
    span_store(launch->out, first, y, n);
  }
}

static Error dropout(const Launch *launch) {
  parallel_for(ceil_div(array_count(launch->out), TILE), (int64_t)4 * TILE, drop_tiles, launch);
  return NULL;
}

const Kernel BUILT(random_kernels)[] = {{"draw", draw}, {"dropout", dropout}, {0}};
