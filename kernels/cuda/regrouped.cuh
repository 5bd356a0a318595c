// Tensor cores want channels in multiples of 8, and an image has 3. So each block of pixels that
// one stride covers becomes one pixel, with all their channels and then zeros, in the places and
// the weight alike. A 7 by 7 window with a stride of 2 on 3 channels is then 4 by 4 on 16.
#pragma once

#include "cuda/cudnn.cuh"
#include "cuda/pixels.cuh"

struct Regrouping {
  uint16_t *plain, *blocked;
  int64_t shape[5];                // of the plain operand
  int block[AXES], padding[AXES];  // the padding becomes part of the blocked one
  Pixels pixels;
  struct Source {
    int8_t z, y, x, channel;  // -1 for a channel of zeros
  } sources[64];
};

// Fills the blocked operand, or with IS_BACK, the plain one.
template <bool IS_BACK>
__global__ void regroup(const __grid_constant__ Regrouping job) {
  struct alignas(16) Halves {
    uint16_t at[WIDE];
  };
  EACH_ITEM(item, job.pixels.items) {
    Spot spot = job.pixels.spot(item);
    Halves halves = IS_BACK ? ((Halves *)job.blocked)[item] : Halves{};
    UNROLL for (int i = 0; i < WIDE; i++) {
      Regrouping::Source from = job.sources[spot.pack * WIDE + i];
      unsigned z = spot.z * job.block[0] + from.z - job.padding[0];
      unsigned y = spot.y * job.block[1] + from.y - job.padding[1];
      unsigned x = spot.x * job.block[2] + from.x - job.padding[2];
      if (from.channel < 0 || z >= job.shape[1] || y >= job.shape[2] || x >= job.shape[3]) continue;
      int64_t pixel = ((spot.sample * job.shape[1] + z) * job.shape[2] + y) * job.shape[3] + x;
      uint16_t &plain = job.plain[pixel * job.shape[4] + from.channel];
      (IS_BACK ? plain : halves.at[i]) = IS_BACK ? halves.at[i] : plain;
    }
    if (!IS_BACK) ((Halves *)job.blocked)[item] = halves;
  }
}

// The same convolution on blocked operands. It has no plan unless that helps, and cuDNN can run it.
struct Regrouped {
  const Launch *launch;
  const Convolution &c;
  double attr[WINDOW_ATTRS + 1];
  Regrouping job = {};
  Array places, weight;
  std::shared_ptr<CudnnPlan> plan;

  Regrouped(const Launch *launch, const Convolution &c) : launch(launch), c(c) {
    bool is_narrow = c.groups == 1 && c.inputs < WIDE && dtype_is_half(c.stops->dtype);
    if (!is_narrow || launch->variant == TO_PLACES) return;
    memcpy(attr, launch->attr, sizeof attr);
    places = *c.places, weight = *c.weight;
    int64_t channels = c.inputs;
    for (int axis = AXES - 1; axis >= 0; axis--) {
      Axis a = axis_of(attr, axis);
      bool joins =
          a.dilation == 1 && a.stride > 1 && a.stride <= a.size && channels * a.stride <= 64;
      channels *= job.block[axis] = joins ? a.stride : 1;
      if (!joins) continue;
      job.padding[axis] = a.padding;
      attr[WINDOW_SIZE * AXES + axis] = weight.shape[1 + axis] = ceil_div(a.size, a.stride);
      attr[WINDOW_EXTENT * AXES + axis] = places.shape[1 + axis] =
          a.stops - 1 + weight.shape[1 + axis];
      attr[WINDOW_STRIDE * AXES + axis] = 1, attr[WINDOW_PADDING * AXES + axis] = 0;
    }
    places.shape[4] = weight.shape[4] = round_up(channels, WIDE);
    for (int i = 0; i < places.shape[4]; i++) {
      int pixel = i / c.inputs, line = pixel / job.block[2];
      job.sources[i] = {(int8_t)(line / job.block[1]), (int8_t)(line % job.block[1]),
                        (int8_t)(pixel % job.block[2]), (int8_t)(i < channels ? i % c.inputs : -1)};
    }
    Launch inner = blocked_launch();
    plan = cudnn_plan(&inner, blocked());
  }

  size_t workspace() const { return bytes_of(places) + bytes_of(weight) + cudnn_workspace(*plan); }

  Error run() {
    Launch inner = blocked_launch();
    places.data = launch->workspace, weight.data = places.data + bytes_of(places);
    inner.workspace = weight.data + bytes_of(weight);
    TRY(move(regroup<false>, *c.places, places));
    memset(job.padding, 0, sizeof job.padding);
    if (launch->variant == TO_STOPS) TRY(move(regroup<false>, *c.weight, weight));
    TRY(cudnn_convolve(&inner, blocked(), *plan));
    return launch->variant == TO_STOPS ? nullptr : move(regroup<true>, *c.weight, weight);
  }

 private:
  static size_t bytes_of(const Array &a) { return round_up(2 * array_count(&a), 256); }

  Convolution blocked() const {
    return {window_of(attr), c.stops, &places, &weight, c.samples, 1, places.shape[4], c.outputs};
  }

  Launch blocked_launch() const {
    Launch inner = *launch;
    inner.attr = attr;
    return inner;
  }

  Error move(void (*kernel)(Regrouping), const Array &plain, const Array &wide) {
    job.plain = (uint16_t *)plain.data, job.blocked = (uint16_t *)wide.data;
    memcpy(job.shape, plain.shape, sizeof job.shape);
    job.pixels = {wide.shape, wide.shape[4] / WIDE};
    return start(launch, kernel, grid_for(job.pixels.items), job);
  }
};
