// Unfolding and pooling. Each thread gathers the pack of channels that it writes, so no two add to
// the same element.
#include "cuda/pixels.cuh"

namespace {

struct Job {
  Span in, out, taps;
  Window w;
  int64_t channels;
  Pixels pixels;
};

template <typename A>
INLINE typename A::Values seen_at(const Job &job, int64_t row, const Spot &spot) {
  return load<typename A::real, A::N>(job.in.data, A::typed(job.in).dtype,
                                      row * job.channels + spot.pack * A::N);
}

template <typename A>
__global__ void unfold_stops(const __grid_constant__ Job job) {
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    int64_t next = 0, start = (item - spot.pack) * job.w.taps * A::N + spot.pack * A::N;
    auto put = [&](typename A::Values values) {
      store(job.out.data, A::typed(job.out).dtype, start + next++ * job.channels, values);
    };
    EACH_TAP(job.w, spot, false) {
      while (next < tap) put({});
      put(seen_at<A>(job, pixel, spot));
    }
    while (next < job.w.taps) put({});
  }
}

// With IS_UNFOLDED, each tap has channels of its own; otherwise the result is a mean.
template <typename A, bool FROM_PLACE, bool IS_UNFOLDED>
__global__ void sum_taps(const __grid_constant__ Job job) {
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    typename A::Values sum = {};
    EACH_TAP(job.w, spot, FROM_PLACE) {
      auto seen = seen_at<A>(job, IS_UNFOLDED ? pixel * job.w.taps + tap : pixel, spot);
      UNROLL for (int i = 0; i < A::N; i++) sum[i] += seen[i];
    }
    UNROLL for (int i = 0; i < A::N; i++) sum[i] /= IS_UNFOLDED ? 1 : job.w.taps;
    store(job.out.data, A::typed(job.out).dtype, item * A::N, sum);
  }
}

template <typename Tap, int N>
struct alignas(N * sizeof(Tap)) Taps {
  Tap at[N];
};

template <typename A, typename Tap>
__global__ void pool_stops(const __grid_constant__ Job job) {
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    typename A::Values top = {};
    int winners[A::N] = {};
    bool is_first = true;
    EACH_TAP(job.w, spot, false) {
      auto seen = seen_at<A>(job, pixel, spot);
      UNROLL for (int i = 0; i < A::N; i++) {
        bool wins = is_first | (!(seen[i] <= top[i]) & (top[i] == top[i]));
        top[i] = wins ? seen[i] : top[i];
        winners[i] = wins ? (int)tap : winners[i];
      }
      is_first = false;
    }
    store(job.out.data, A::typed(job.out).dtype, item * A::N, top);
    Taps<Tap, A::N> taps;
    UNROLL for (int i = 0; i < A::N; i++) taps.at[i] = (Tap)winners[i];
    ((Taps<Tap, A::N> *)job.taps.data)[item] = taps;
  }
}

template <typename A, typename Tap>
__global__ void unpool_places(const __grid_constant__ Job job) {
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    typename A::Values sum = {};
    EACH_TAP(job.w, spot, true) {
      auto taps =
          ((const Taps<Tap, A::N> *)job.taps.data)[pixel * job.pixels.across.by + spot.pack];
      auto g = seen_at<A>(job, pixel, spot);
      UNROLL for (int i = 0; i < A::N; i++) sum[i] += taps.at[i] == (Tap)tap ? g[i] : 0;
    }
    store(job.out.data, A::typed(job.out).dtype, item * A::N, sum);
  }
}

// `choose` gives the kernel for an Access.
template <typename Choose>
Error slide(const Launch *launch, const Array *taps, Choose choose) {
  const Array *in = launch->in[0], *out = launch->out;
  Job job = {span_of(in), span_of(out), span_of(taps), window_of(launch->attr),
             smaller(in->shape[4], out->shape[4])};
  bool fits = job.channels % WIDE == 0 && packs_fit(in) && packs_fit(out) && in->dtype != BOOL &&
              job.taps.dtype != INT32;
  auto run = [&](auto access) {
    job.pixels = {out->shape, job.channels / access.N};
    return start(launch, choose(access), grid_for(job.pixels.items), job);
  };
  return launch->compute == INT64 ? run(Access<int64_t, 1>())
                                  : with_typed_access(launch, fits, run);
}

Error unfold(const Launch *launch) {
  return slide(launch, nullptr, [](auto a) { return unfold_stops<decltype(a)>; });
}

template <bool FROM_PLACE, bool IS_UNFOLDED>
Error sum(const Launch *launch) {
  return slide(launch, nullptr,
               [](auto a) { return sum_taps<decltype(a), FROM_PLACE, IS_UNFOLDED>; });
}

Error max_pool(const Launch *launch) {
  return slide(launch, &launch->out[1], [&](auto a) {
    using A = decltype(a);
    return launch->out[1].dtype == INT32 ? pool_stops<A, int32_t> : pool_stops<A, uint8_t>;
  });
}

Error max_pool_backward(const Launch *launch) {
  return slide(launch, launch->in[1], [&](auto a) {
    using A = decltype(a);
    return launch->in[1]->dtype == INT32 ? unpool_places<A, int32_t> : unpool_places<A, uint8_t>;
  });
}

}  // namespace

extern const Kernel window_kernels[] = {{"unfold", unfold},
                                        {"fold", sum<true, true>},
                                        {"avg_pool", sum<false, false>},
                                        {"avg_pool_backward", sum<true, false>},
                                        {"max_pool", max_pool},
                                        {"max_pool_backward", max_pool_backward},
                                        {}};
