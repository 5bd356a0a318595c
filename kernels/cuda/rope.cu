// Turns pairs of features by the angles of their position.
#include "cuda/row_group.cuh"

namespace {

// An item is N pairs, which lie in two packs: neighbours if interleaved, and else half a row apart.
template <typename A>
__global__ void turn(RowFinder from, const typename A::real *angles, Span out, int64_t items,
                     Divider per_row, Divider positions, bool is_interleaved, bool is_inverse) {
  using real = typename A::real;
  constexpr int N = A::N;
  EACH_ITEM(item, items) {
    int64_t row = item, pair = per_row.split(row) * N, half = per_row.by * N, rest = row;
    int64_t angle = positions.split(rest) * 2 * half + pair;
    int64_t first = is_interleaved ? 2 * pair : pair, second = first + (is_interleaved ? N : half);
    Span x = from[row];
    Fetched<real, N> fetched[2];
    fetched[0].fetch(x.data, x.dtype, first);
    fetched[1].fetch(x.data, x.dtype, second);
    auto cosines = load<real, N>(angles, DTYPE<real>, angle);
    auto sines = load<real, N>(angles, DTYPE<real>, angle + half);
    Pack<real, N> v[2] = {fetched[0].decode(x.dtype), fetched[1].decode(x.dtype)};
    auto rotate = [&](real &a, real &b, int i) {
      real sine = is_inverse ? -sines[i] : sines[i], turned = a * cosines[i] - b * sine;
      b = b * cosines[i] + a * sine;
      a = turned;
    };
    if (is_interleaved) {
      UNROLL for (int i = 0; i < 2 * N; i += 2) {
        rotate(v[i / N][i % N], v[(i + 1) / N][(i + 1) % N], i / 2);
      }
    } else {
      UNROLL for (int i = 0; i < N; i++) rotate(v[0][i], v[1][i], i);
    }
    store(out.data, out.dtype, row * 2 * half + first, v[0]);
    store(out.data, out.dtype, row * 2 * half + second, v[1]);
  }
}

Error rope(const Launch *launch) {
  const Array *x = launch->in[0], *angles = launch->in[1];
  Rows rows = rows_of(x);
  bool fits = rows_fit(x) && rows.width % (2 * WIDE) == 0 && packs_fit(angles);
  return with_real_access(launch, fits, [&](auto access) {
    using A = decltype(access);
    int64_t per_row = rows.width / 2 / A::N, items = rows.count * per_row;
    return start(launch, turn<A>, grid_for(items), RowFinder(x),
                 (const typename A::real *)angles->data, span_of(launch->out), items,
                 Divider(per_row), Divider(angles->shape[0]), launch->attr[0] != 0,
                 launch->attr[1] != 0);
  });
}

}  // namespace

extern const Kernel rope_kernels[] = {{"rope", rope}, {}};
