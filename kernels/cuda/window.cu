// Sliding windows. Each thread gathers what it writes, so no two add to the same element.
#include "cuda/pack.cuh"
#include "ops/window.h"

namespace {

// An item is an element of [N, C, height, width]: a place or a stop, as the kernel says.
struct Job {
  Span in, out;
  int32_t *places;
  Window w;
  int64_t items, samples;
  Divider channels, height, width, y_stride, x_stride;
};

struct Item {
  int64_t plane, y, x;
};

INLINE Item item_of(const Job &job, int64_t i) {
  int64_t x = job.width.split(i), y = job.height.split(i);
  return {i, y, x};
}

// Where, in [C, T, N, Y, X], the stops of one tap on one plane begin.
INLINE int64_t tap_start(const Job &job, int64_t plane, int64_t tap) {
  int64_t sample = plane, channel = job.channels.split(sample);
  return ((channel * job.w.taps + tap) * job.samples + sample) * job.w.stops;
}

// The stop at which a tap lies on a place, or -1 if there is none.
INLINE int64_t stop_of(const Axis &a, const Divider &stride, int64_t place, int64_t tap) {
  int64_t stop = place + a.padding - tap * a.dilation;
  if (stop < 0) return -1;
  int64_t rest = stride.split(stop);
  return rest == 0 && stop < a.stops ? stop : -1;
}

// The stops at which a window with no dilation covers a place.
INLINE Range stops_over(const Axis &a, const Divider &stride, int64_t place) {
  int64_t padded = place + a.padding;
  return {padded < a.size ? 0 : stride.quotient(padded - a.size) + 1,
          smaller(a.stops, stride.quotient(padded) + 1)};
}

template <typename real>
__global__ void unfold_stops(const __grid_constant__ Job job) {
  const Window &w = job.w;
  EACH_ITEM(item, job.items) {
    Item stop = item_of(job, item);
    int64_t to = tap_start(job, stop.plane, 0) + stop.y * w.x.stops + stop.x;
    for (int64_t i = 0; i < w.y.size; i++) {
      for (int64_t j = 0; j < w.x.size; j++, to += job.samples * w.stops) {
        int64_t y = axis_place(&w.y, stop.y, i), x = axis_place(&w.x, stop.x, j);
        real seen = 0;
        if (y >= 0 && y < w.y.extent && x >= 0 && x < w.x.extent) {
          seen = read_as<real>(job.in.data, job.in.dtype, stop.plane * w.area + y * w.x.extent + x);
        }
        write_as(job.out.data, job.out.dtype, to, seen);
      }
    }
  }
}

template <typename real>
__global__ void fold_places(const __grid_constant__ Job job) {
  const Window &w = job.w;
  EACH_ITEM(item, job.items) {
    Item place = item_of(job, item);
    int64_t first = tap_start(job, place.plane, 0);
    real sum = 0;
    for (int64_t i = 0; i < w.y.size; i++) {
      int64_t y = stop_of(w.y, job.y_stride, place.y, i);
      for (int64_t j = 0; y >= 0 && j < w.x.size; j++) {
        int64_t x = stop_of(w.x, job.x_stride, place.x, j);
        int64_t from = first + (i * w.x.size + j) * job.samples * w.stops + y * w.x.stops + x;
        if (x >= 0) sum += read_as<real>(job.in.data, job.in.dtype, from);
      }
    }
    write_as(job.out.data, job.out.dtype, item, sum);
  }
}

template <typename real>
__global__ void pool_stops(const __grid_constant__ Job job) {
  const Window &w = job.w;
  EACH_ITEM(item, job.items) {
    Item stop = item_of(job, item);
    Range rows = axis_covered(&w.y, stop.y), columns = axis_covered(&w.x, stop.x);
    int64_t best = -1;
    real top = 0;
    for (int64_t y = rows.begin; y < rows.end; y++) {
      for (int64_t at = y * w.x.extent + columns.begin; at < y * w.x.extent + columns.end; at++) {
        real value = read_as<real>(job.in.data, job.in.dtype, stop.plane * w.area + at);
        if (best >= 0 && (value <= top || top != top)) continue;
        best = at;
        top = value;
      }
    }
    write_as(job.out.data, job.out.dtype, item, top);
    job.places[item] = (int32_t)best + 1;
  }
}

template <typename real>
__global__ void unpool_places(const __grid_constant__ Job job) {
  const Window &w = job.w;
  EACH_ITEM(item, job.items) {
    Item place = item_of(job, item);
    Range rows = stops_over(w.y, job.y_stride, place.y);
    Range columns = stops_over(w.x, job.x_stride, place.x);
    real sum = 0;
    for (int64_t y = rows.begin; y < rows.end; y++) {
      for (int64_t x = columns.begin; x < columns.end; x++) {
        int64_t stop = place.plane * w.stops + y * w.x.stops + x;
        if (job.places[stop] != place.y * w.x.extent + place.x + 1) continue;
        sum += read_as<real>(job.in.data, job.in.dtype, stop);
      }
    }
    write_as(job.out.data, job.out.dtype, item, sum);
  }
}

// `planes` is an operand of shape [N, C, ...]. The items have the last two sizes of the output.
Error slide(const Launch *launch, void (*kernel)(Job), const Array *planes, const Array *places) {
  Window w = window_of(launch->attr);
  int64_t height = size_back(launch->out, 2), width = size_back(launch->out, 1);
  Job job = {span_of(launch->in[0]),
             span_of(launch->out),
             places ? (int32_t *)places->data : nullptr,
             w,
             planes->shape[0] * planes->shape[1] * height * width,
             planes->shape[0],
             Divider(planes->shape[1]),
             Divider(height),
             Divider(width),
             Divider(w.y.stride),
             Divider(w.x.stride)};
  return start(launch, kernel, grid_for(job.items), job);
}

Error unfold(const Launch *launch) {
  return with_number(launch, [&](auto zero) {
    return slide(launch, unfold_stops<decltype(zero)>, launch->in[0], nullptr);
  });
}

Error fold(const Launch *launch) {
  return with_number(launch, [&](auto zero) {
    return slide(launch, fold_places<decltype(zero)>, launch->out, nullptr);
  });
}

Error max_pool(const Launch *launch) {
  return with_number(launch, [&](auto zero) {
    return slide(launch, pool_stops<decltype(zero)>, launch->out, &launch->out[1]);
  });
}

Error max_pool_backward(const Launch *launch) {
  return with_number(launch, [&](auto zero) {
    return slide(launch, unpool_places<decltype(zero)>, launch->out, launch->in[1]);
  });
}

}  // namespace

extern const Kernel window_kernels[] = {{"unfold", unfold},
                                        {"fold", fold},
                                        {"max_pool", max_pool},
                                        {"max_pool_backward", max_pool_backward},
                                        {}};
