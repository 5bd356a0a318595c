// softmax and log_softmax, with a row group for each row.
#include "cuda/normaliser.cuh"
#include "ops/variants.h"

namespace {

template <typename A, int K>
__global__ void __launch_bounds__(LARGEST_ROW_GROUP, 1)
    forward(RowFinder from, Span out, int64_t rows, int64_t width, bool is_log, bool is_masked) {
  using real = typename A::real;
  using Values = typename A::Values;
  int64_t row = own_row();
  Line<A, K> x = {A::typed(from[row])};
  Sweeps<A, K> sweep(row < rows ? width : 0);
  Normaliser<real> normaliser;
  sweep([&](int64_t, Values v) { normaliser.add(v); }, x);
  normaliser.join_row_group();
  if (is_masked && normaliser.sum == 0) normaliser = {0, 1};
  real top = normaliser.top, rest = is_log ? log(normaliser.sum) : 1 / normaliser.sum;
  sweep(
      [&](int64_t at, Values v) {
        if (is_log) {
          UNROLL for (real &each : v.value) each = each - top - rest;
        } else {
          UNROLL for (real &each : v.value) each = share_of(each - top) * rest;
        }
        store(out.data, x.row.dtype, row * width + at, v);
      },
      x);
}

template <typename A, int K>
__global__ void __launch_bounds__(LARGEST_ROW_GROUP, 1)
    backward(RowFinder result, RowFinder gradient, Span out, int64_t rows, int64_t width,
             bool is_log) {
  using real = typename A::real;
  using Values = typename A::Values;
  int64_t row = own_row();
  Line<A, K> y = {result[row]}, upstream = {gradient[row]};
  Sweeps<A, K> sweep(row < rows ? width : 0);
  real total = 0;
  sweep(
      [&](int64_t, Values v, Values g) {
        UNROLL for (int i = 0; i < A::N; i++) total += is_log || g[i] == 0 ? g[i] : g[i] * v[i];
      },
      y, upstream);
  total = row_group_sum(total);
  sweep(
      [&](int64_t at, Values v, Values g) {
        UNROLL for (int i = 0; i < A::N; i++) {
          if (g[i] == 0 && total == 0) {
            v[i] = 0;  // even from the NaN of a row of -inf
          } else {
            v[i] = is_log ? g[i] - share_of(v[i]) * total : v[i] * (g[i] - total);
          }
        }
        store(out.data, out.dtype, row * width + at, v);
      },
      y, upstream);
}

Error softmax(const Launch *launch) {
  const Array *x = launch->in[0];
  Rows rows = rows_of(x);
  return with_row_groups<4>(
      launch, x, rows_fit(x), LARGEST_ROW_GROUP, [&](auto access, auto held, Grid grid) {
        return start(launch, forward<decltype(access), decltype(held)::value>, grid, RowFinder(x),
                     span_of(launch->out), rows.count, rows.width, launch->variant == LOG_SOFTMAX,
                     launch->attr[0] != 0);
      });
}

// With two rows to hold, a thread keeps half as much of each.
Error softmax_backward(const Launch *launch) {
  const Array *y = launch->in[0], *upstream = launch->in[1];
  Rows rows = rows_of(y);
  return with_real_access(launch, rows_fit(y) && rows_fit(upstream), [&](auto access) {
    return start(launch, backward<decltype(access), 2>,
                 row_groups_for(rows.count, rows.width / access.N, 2), RowFinder(y),
                 RowFinder(upstream), span_of(launch->out), rows.count, rows.width,
                 launch->variant == LOG_SOFTMAX);
  });
}

}  // namespace

extern const Kernel softmax_kernels[] = {
    {"softmax", softmax}, {"softmax_backward", softmax_backward}, {}};
