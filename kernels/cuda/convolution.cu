// Convolutions. Depthwise ones are bound by memory, and have kernels of our own. The others go to
// cuDNN, or to the direct kernels if it has no engine for them.
#include "cuda/cudnn.cuh"
#include "cuda/depthwise.cuh"
#include "cuda/reduce.cuh"
#include "cuda/regrouped.cuh"

namespace {

using Job = ConvolutionJob;

// Many bands are first added up to a few, which keeps more SMs busy than one long sum would.
enum { MANY_BANDS = 128, FEW_BANDS = 16 };

template <typename A>
INLINE typename A::Values pack_at(Span span, int64_t at) {
  return load<typename A::real, A::N>(span.data, A::typed(span).dtype, at);
}

// Any convolution, with a thread for each element, or for each pack of a depthwise one.
template <typename A, bool TO_PLACE>
__global__ void convolve_directly(const __grid_constant__ Job job) {
  Span from = TO_PLACE ? job.stops : job.places, to = TO_PLACE ? job.places : job.stops;
  int64_t terms = TO_PLACE ? job.outputs : job.inputs, pitch = TO_PLACE ? job.width : job.channels;
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    int64_t channel = spot.pack * A::N;
    int64_t group = A::N > 1 ? channel : channel / (TO_PLACE ? job.inputs : job.outputs);
    int64_t first =
        TO_PLACE ? group * (terms * job.filter - job.inputs) + channel : channel * job.filter;
    typename A::Values sum = {};
    EACH_TAP(job.w, spot, TO_PLACE) {
      for (int64_t k = 0; k < (A::N > 1 ? 1 : terms); k++) {
        add_product(
            sum, pack_at<A>(from, pixel * pitch + group * terms + k),
            pack_at<A>(job.weight, first + tap * job.tap + k * (TO_PLACE ? job.filter : 1)));
      }
    }
    store(to.data, to.dtype, item * A::N, sum);
  }
}

// A thread adds up one band's share of an element or a pack of the weight. Bands take turns at
// stops.
template <typename A>
__global__ void sum_directly(const __grid_constant__ Job job) {
  const Window &w = job.w;
  EACH_ITEM(item, job.bands * job.weights / A::N) {
    int64_t at = item * A::N % job.weights, output = at / job.filter % job.width;
    int64_t channel = output / job.outputs * job.inputs + at % job.inputs;
    int tap = (int)(at / job.tap % w.taps), line = tap / w.x.size;
    int i = line / w.y.size, j = line % w.y.size, k = tap % w.x.size;
    typename A::Values sum = {};
    for (int64_t stop = item * A::N / job.weights; stop < job.pixels.items; stop += job.bands) {
      Spot p = job.pixels.spot(stop);
      int z = axis_across(&w.z, p.z, i, false), y = axis_across(&w.y, p.y, j, false);
      int x = axis_across(&w.x, p.x, k, false);
      if ((z | y | x) < 0) continue;
      add_product(sum, pack_at<A>(job.stops, stop * job.width + output),
                  pack_at<A>(job.places,
                             (line_start(&w, p.sample, z, y, true) + x) * job.channels + channel));
    }
    store(job.weight.data, job.weight.dtype, item * A::N, sum);
  }
}

struct Choice {
  void (*kernel)(Job);
  int lanes, taps, height, width;  // that a thread has: channels, taps of a weight, and pixels
};

template <DType STORED, int SIZE, int STRIDE>
Choice tiles_for(int variant) {
  using A = Access<float, 4, STORED>;
  constexpr int LINES = SIZE == 3 ? 3 : 1, HEIGHT = SIZE == 3 && STRIDE == 1 ? 2 : 1;
  constexpr int TALL = SIZE == 3 ? 4 : 2, STOPS = STRIDE == 1 ? TALL : 2;
  if (variant == TO_STOPS)
    return {convolve_tiles<A, STOPS, SIZE, STRIDE, false>, 4, 0, STOPS, TILE_WIDTH};
  if (variant == TO_PLACES)
    return {convolve_tiles<A, TALL, SIZE, STRIDE, true>, 4, 0, TALL, TILE_WIDTH};
  return {sum_tiles<A, HEIGHT, LINES, SIZE, STRIDE>, 4, LINES * SIZE, HEIGHT, TILE_WIDTH};
}

template <int SIZE, int STRIDE>
Choice tiles_for(int variant, DType dtype) {
  return dtype == BFLOAT16  ? tiles_for<BFLOAT16, SIZE, STRIDE>(variant)
         : dtype == FLOAT16 ? tiles_for<FLOAT16, SIZE, STRIDE>(variant)
                            : tiles_for<FLOAT32, SIZE, STRIDE>(variant);
}

bool has_square_window(const Convolution &c) {
  const Axis &z = c.w.z, &y = c.w.y, &x = c.w.x;
  return z.size == 1 && z.stride == 1 && z.padding == 0 && y.size == x.size &&
         y.stride == x.stride && y.dilation == 1 && x.dilation == 1 &&
         larger(larger(x.extent, x.stops), 8) * c.groups < 1 << 28;
}

Choice choose(const Launch *launch, const Convolution &c) {
  int variant = launch->variant, size = c.w.x.size, stride = c.w.x.stride;
  bool has_packs = is_depthwise(&c) && launch->compute == FLOAT32;
  if (DType dtype = c.stops->dtype; has_packs && c.groups % 4 == 0 && has_square_window(c)) {
    if (size == 3 && stride == 1) return tiles_for<3, 1>(variant, dtype);
    if (size == 3 && stride == 2) return tiles_for<3, 2>(variant, dtype);
    if (size == 5 && stride == 1) return tiles_for<5, 1>(variant, dtype);
    if (size == 5 && stride == 2) return tiles_for<5, 2>(variant, dtype);
    if (size == 7 && stride == 1) return tiles_for<7, 1>(variant, dtype);
  }
  return with_real_access(launch, has_packs && c.groups % WIDE == 0, [&](auto access) {
    using A = decltype(access);
    return Choice{variant == TO_WEIGHT   ? sum_directly<A>
                  : variant == TO_PLACES ? convolve_directly<A, true>
                                         : convolve_directly<A, false>,
                  A::N, 1, 1, 1};
  });
}

// A weight's bands fill the card once.
Job job_of(const Launch *launch, const Convolution &c, Choice choice) {
  Job job = {span_of(c.stops),    span_of(c.places),    span_of(c.weight), c.w,
             c.groups * c.inputs, c.groups * c.outputs, c.inputs,          c.outputs};
  job.filter = is_depthwise(&c) ? 1 : c.w.taps * c.inputs;
  job.tap = is_depthwise(&c) ? c.groups : c.inputs;
  job.weights = array_count(c.weight);
  bool of_places = launch->variant == TO_PLACES, sums = launch->variant == TO_WEIGHT;
  auto tiles = [&](const Axis &a, int length) {
    int before = of_places && choice.width > 1 ? a.padding % a.stride : 0;
    return ceil_div(axis_length(&a, of_places) + before, length);
  };
  int64_t shape[] = {c.samples, axis_length(&c.w.z, of_places), tiles(c.w.y, choice.height),
                     tiles(c.w.x, choice.width)};
  job.pixels = {shape, sums ? 1 : launch->out->shape[4] / choice.lanes};
  if (!sums) return job;
  int64_t threads = (int64_t)gpu_of(launch->device).processors * TILE_BLOCKS * TILE_THREADS;
  job.bands = threads * (choice.width > 1 ? 1 : 3) / (job.weights / choice.lanes / choice.taps);
  job.bands = larger(smaller(job.bands, job.pixels.items / 4), 1);
  if (job.bands > MANY_BANDS) job.bands -= job.bands % FEW_BANDS;
  return job;
}

size_t own_workspace(const Launch *launch, const Convolution &c) {
  if (launch->variant != TO_WEIGHT) return 0;
  Job job = job_of(launch, c, choose(launch, c));
  int64_t rows = job.bands + (job.bands > MANY_BANDS ? FEW_BANDS : 0);
  return rows * job.weights * dtype_size(launch->compute);
}

Error own_convolution(const Launch *launch, const Convolution &c) {
  Choice choice = choose(launch, c);
  Job job = job_of(launch, c, choice);
  auto run = [&](int64_t items) {
    return start(launch, choice.kernel, {ceil_div(items, TILE_THREADS), TILE_THREADS}, job);
  };
  if (launch->variant != TO_WEIGHT) return run(job.pixels.items);
  Span sums = job.weight = {launch->workspace, launch->compute};
  TRY(run(job.bands * job.weights / choice.lanes / choice.taps));
  if (job.bands <= MANY_BANDS)
    return sum_rows(launch, sums.data, job.bands, job.weights, span_of(launch->out));
  sums.data += job.bands * job.weights * dtype_size(launch->compute);
  TRY(sum_rows(launch, launch->workspace, job.bands / FEW_BANDS, FEW_BANDS * job.weights, sums));
  return sum_rows(launch, sums.data, FEW_BANDS, job.weights, span_of(launch->out));
}

size_t workspace(const Launch *launch) {
  Convolution c = convolution_of(launch);
  if (is_depthwise(&c)) return own_workspace(launch, c);
  if (Regrouped wider(launch, c); wider.plan) return wider.workspace();
  auto plan = cudnn_plan(launch, c);
  return plan ? cudnn_workspace(*plan) : own_workspace(launch, c);
}

Error convolution(const Launch *launch) {
  Convolution c = convolution_of(launch);
  if (is_depthwise(&c)) return own_convolution(launch, c);
  if (Regrouped wider(launch, c); wider.plan) return wider.run();
  auto plan = cudnn_plan(launch, c);
  return plan ? cudnn_convolve(launch, c, *plan) : own_convolution(launch, c);
}

}  // namespace

extern const Kernel convolution_kernels[] = {{"convolution", convolution, workspace}, {}};
