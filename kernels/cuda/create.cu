// Ramps, random draws and dropout.
#include "cuda/pack.cuh"
#include "ops/random.h"

namespace {

__global__ void fill_ramp(Span out, int64_t count, double first, double step) {
  EACH_ITEM(i, count) write_double(out.data, out.dtype, i, fma(step, (double)i, first));
}

Error ramp(const Launch *launch) {
  int64_t count = array_count(launch->out);
  return start(launch, fill_ramp, grid_for(count), span_of(launch->out), count, launch->attr[0],
               launch->attr[1]);
}

__global__ void draw_pairs(Span out, int64_t count, const void *key, uint64_t number, int variant,
                           double a, double b) {
  Draw draw = draw_open(key, number);
  EACH_ITEM(pair, ceil_div(count, 2)) {
    draw_pair(draw, variant, a, b, out.data, out.dtype, pair, count);
  }
}

Error draw(const Launch *launch) {
  int64_t count = array_count(launch->out);
  return start(launch, draw_pairs, grid_for(ceil_div(count, 2)), span_of(launch->out), count,
               launch->in[0]->data, (uint64_t)launch->attr[0], launch->variant, launch->attr[1],
               launch->attr[2]);
}

// An item is a pack, or the four elements that share a random value.
template <typename A>
__global__ void drop(Span x, Span out, int64_t count, const void *key, uint64_t number,
                     uint32_t threshold, typename A::real gain, const void *chance) {
  constexpr int N = A::N, SPAN = N < 4 ? 4 : N;
  if (chance) {
    double p = *(const double *)chance;
    threshold = dropout_threshold(p);
    gain = p < 1 ? 1 / (1 - p) : 0;
  }
  Draw draw = draw_open(key, number);
  EACH_ITEM(item, ceil_div(count, SPAN)) {
    Bits128 bits[SPAN / 4];
    UNROLL for (int i = 0; i < SPAN / 4; i++) bits[i] = philox(draw, item * (SPAN / 4) + i);
    UNROLL for (int first = 0; first < SPAN; first += N) {
      if (item * SPAN + first >= count) break;
      auto pack = load<typename A::real, N>(x.data, x.dtype, item * SPAN + first);
      UNROLL for (int i = first; i < first + N; i++) {
        pack[i - first] *= bits[i / 4].word[i % 4] >= threshold ? gain : 0;
      }
      store(out.data, out.dtype, item * SPAN + first, pack);
    }
  }
}

Error dropout(const Launch *launch) {
  int64_t count = array_count(launch->out);
  double p = launch->attr[1];
  return with_real_access(launch, packs_fit(launch->in[0]) && count % WIDE == 0, [&](auto access) {
    return start(launch, drop<decltype(access)>, grid_for(ceil_div(count, larger(access.N, 4))),
                 span_of(launch->in[0]), span_of(launch->out), count, launch->in[1]->data,
                 (uint64_t)launch->attr[0], dropout_threshold(p), p < 1 ? 1 / (1 - p) : 0,
                 launch->in[2] ? launch->in[2]->data : nullptr);
  });
}

}  // namespace

extern const Kernel create_kernels[] = {{"ramp", ramp}, {"draw", draw}, {"dropout", dropout}, {}};
