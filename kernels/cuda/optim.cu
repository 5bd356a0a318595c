// Optimizer steps. One launch covers many tensors, and a block does a chunk of one of them.
#include "cuda/maths.cuh"
#include "cuda/row_group.cuh"
// These need the names above.
#include "ops/adam.h"
#include "ops/variants.h"

namespace {

enum { CHUNK = 4096, NARROW = 4 };

// As many groups of tensors as fit in a kernel's parameters. A group's tensors are of one size.
template <int TENSORS, int MOST>
struct Groups {
  struct Group {
    char *data[TENSORS];
    int64_t count;
    uint32_t first_block;
    uint8_t dtype[TENSORS];
    bool fits;
  } group[MOST];
  int count = 0;
  uint32_t blocks = 0;

  // Takes groups from input `next` on, and moves it past them.
  Groups(const Launch *launch, int &next) {
    for (; next + TENSORS <= launch->inputs && count < MOST; next += TENSORS) {
      Group &g = group[count++] = {{}, array_count(launch->in[next]), blocks, {}, true};
      for (int i = 0; i < TENSORS; i++) {
        const Array *a = launch->in[next + i];
        if (!a) continue;
        g.data[i] = a->data;
        g.dtype[i] = a->dtype;
        if (i != ADAM_STEP) g.fits = g.fits && packs_fit(a);
      }
      blocks += ceil_div(g.count, CHUNK);
    }
  }

  // Which group this block works on.
  INLINE int mine() const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      int middle = (low + high + 1) / 2;
      if (group[middle].first_block <= blockIdx.x) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Calls visit(access, place) on this thread's share of the block's chunk.
  template <typename real, typename Visit>
  static INLINE void each(const Group &g, Visit visit) {
    int64_t first = (int64_t)(blockIdx.x - g.first_block) * CHUNK;
    int count = (int)smaller(CHUNK, g.count - first), done = 0;
    if constexpr (DTYPE<real> == FLOAT32) {
      done = g.fits ? count / NARROW * NARROW : 0;
      for (int at = threadIdx.x * NARROW; at < done; at += BLOCK * NARROW) {
        visit(Access<real, NARROW>(), first + at);
      }
    }
    for (int at = done + threadIdx.x; at < count; at += BLOCK) visit(Access<real, 1>(), first + at);
  }
};

using Parameters = Groups<ADAM_INPUTS, 42>;
using Tensors = Groups<1, 128>;

__global__ void count_steps(const __grid_constant__ Parameters all, Pack<double, ADAM_ATTRS> attr,
                            const double *lr, AdamStep *steps, ErrorFlag flag) {
  if (threadIdx.x >= all.count || *flag.raised) return;
  double *count = (double *)all.group[threadIdx.x].data[ADAM_STEP];
  steps[threadIdx.x] = adam_step(attr.value, *lr, ++*count);
}

INLINE float rounded(DType half, float x) { return decode_pair(half, encode_pair(half, x, 0)).x; }

template <typename real>
__global__ void __launch_bounds__(BLOCK)
    update(const __grid_constant__ Parameters all, const AdamStep *steps, ErrorFlag flag) {
  if (*flag.raised) return;
  int index = all.mine();
  const Parameters::Group &g = all.group[index];
  AdamStep step = steps[index];
  DType dtype = (DType)g.dtype[ADAM_WEIGHT], grad_dtype = (DType)g.dtype[ADAM_GRAD];
  Parameters::each<real>(g, [&](auto access, int64_t at) {
    constexpr int N = decltype(access)::N;
    Fetched<real, N> old, gradient;
    old.fetch(g.data[ADAM_WEIGHT], dtype, at);
    gradient.fetch(g.data[ADAM_GRAD], grad_dtype, at);
    auto mean = load<real, N>(g.data[ADAM_MEAN], DTYPE<real>, at);
    auto square = load<real, N>(g.data[ADAM_SQUARE], DTYPE<real>, at);
    auto weight = old.decode(dtype), grad = gradient.decode(grad_dtype);
    if (dtype_is_half(dtype)) {
      // A weight that no longer rounds from its master was changed from outside, and replaces it.
      auto master = load<real, N>(g.data[ADAM_MASTER], DTYPE<real>, at);
      UNROLL for (int i = 0; i < N; i++) {
        if (rounded(dtype, master[i]) == weight[i]) weight[i] = master[i];
      }
    }
    UNROLL for (int i = 0; i < N; i++) {
      weight[i] = adam_update(step, weight[i], grad[i], &mean[i], &square[i]);
    }
    store(g.data[ADAM_MEAN], DTYPE<real>, at, mean);
    store(g.data[ADAM_SQUARE], DTYPE<real>, at, square);
    store(g.data[ADAM_WEIGHT], dtype, at, weight);
    if (g.data[ADAM_MASTER]) store(g.data[ADAM_MASTER], (DType)g.dtype[ADAM_MASTER], at, weight);
  });
}

size_t adam_workspace(const Launch *launch) {
  return launch->inputs / ADAM_INPUTS * sizeof(AdamStep);
}

Error adam(const Launch *launch) {
  Pack<double, ADAM_ATTRS> attr;
  memcpy(&attr, launch->attr, sizeof attr);
  AdamStep *steps = (AdamStep *)launch->workspace;
  for (int next = 1; next + ADAM_INPUTS <= launch->inputs;) {
    Parameters all(launch, next);
    TRY(start(launch, count_steps, {1, 2 * WARP}, all, attr, (const double *)launch->in[0]->data,
              steps, error_flag_of(launch)));
    TRY(with_real(launch, [&](auto zero) {
      return start(launch, update<decltype(zero)>, {all.blocks}, all, steps, error_flag_of(launch));
    }));
  }
  return nullptr;
}

// A thread whose squares may have overflowed or vanished adds them again in float64.
template <typename real>
__global__ void __launch_bounds__(BLOCK)
    square_chunks(const __grid_constant__ Tensors all, double *partials) {
  const Tensors::Group &g = all.group[all.mine()];
  auto each_value = [&](auto use) {
    Tensors::each<real>(g, [&](auto access, int64_t at) {
      auto x = load<real, decltype(access)::N>(g.data[0], (DType)g.dtype[0], at);
      UNROLL for (real each : x.value) use(each);
    });
  };
  real narrow = 0, top = 0;
  each_value([&](real x) {
    narrow += x * x;
    top = fmax(top, fabs(x));
  });
  double sum = narrow;
  if (top > (real)0x1p50 || (top > 0 && top < (real)0x1p-50)) {
    sum = 0;
    each_value([&](double x) { sum += x * x; });
  }
  sum = row_group_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// One block.
__global__ void __launch_bounds__(LARGEST_ROW_GROUP)
    total_chunks(const double *partials, int64_t count, double *out) {
  double sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
  sum = row_group_sum(sum);
  if (threadIdx.x == 0) *out = sum;
}

size_t squares_workspace(const Launch *launch) {
  int64_t chunks = 0;
  for (int i = 0; i < launch->inputs; i++) chunks += ceil_div(array_count(launch->in[i]), CHUNK);
  return chunks * sizeof(double);
}

Error sum_squares(const Launch *launch) {
  double *partials = (double *)launch->workspace;
  int64_t count = 0;
  for (int next = 0; next < launch->inputs;) {
    Tensors all(launch, next);
    TRY(with_real(launch, [&](auto zero) {
      return start(launch, square_chunks<decltype(zero)>, {all.blocks}, all, partials + count);
    }));
    count += all.blocks;
  }
  return start(launch, total_chunks, {1, LARGEST_ROW_GROUP}, partials, count,
               (double *)launch->out->data);
}

template <typename real>
__global__ void __launch_bounds__(BLOCK)
    shrink(const __grid_constant__ Tensors all, const double *norm, double limit) {
  real factor = (real)clip_factor(*norm, limit);
  if (factor == 1) return;
  const Tensors::Group &g = all.group[all.mine()];
  Tensors::each<real>(g, [&](auto access, int64_t at) {
    auto x = load<real, decltype(access)::N>(g.data[0], (DType)g.dtype[0], at);
    UNROLL for (real &each : x.value) each *= factor;
    store(g.data[0], (DType)g.dtype[0], at, x);
  });
}

Error clip(const Launch *launch) {
  for (int next = 1; next < launch->inputs;) {
    Tensors all(launch, next);
    TRY(with_real(launch, [&](auto zero) {
      return start(launch, shrink<decltype(zero)>, {all.blocks}, all,
                   (const double *)launch->in[0]->data, launch->attr[0]);
    }));
  }
  return nullptr;
}

__global__ void read_flag(bool *out, ErrorFlag flag) { *out = !*flag.raised; }

Error is_sound(const Launch *launch) {
  return start(launch, read_flag, {1, 1}, (bool *)launch->out->data, error_flag_of(launch));
}

}  // namespace

extern const Kernel optim_kernels[] = {{"adam", adam, adam_workspace},
                                       {"sum_squares", sum_squares, squares_workspace},
                                       {"clip", clip},
                                       {"is_sound", is_sound},
                                       {}};
