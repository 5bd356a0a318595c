// Products of sparse and dense matrices. No sum is atomic, so results repeat exactly.
#include "cuda/pack.cuh"

extern "C" {
#include "ops/sparse.h"
}

namespace {

// A row of more entries than a chunk is summed in parts, one for each chunk of all the entries that
// it meets. At most two such rows meet a chunk: those of its first and last entries. A small matrix
// takes as long as its longest chain of loads, so its chunks are short.
int chunk_of(const Pattern &a) { return a.count < 1 << 21 ? 64 : 256; }

int64_t chunks_of(const Launch *launch) {
  Pattern a = pattern_at(launch, 0);
  return launch->attr[1] > chunk_of(a) ? ceil_div(a.count, chunk_of(a)) : 0;
}

template <typename real, int N>
struct alignas(N * sizeof(real)) Unit {
  real at[N];

  INLINE void add(real factor, Unit other) {
    UNROLL for (int i = 0; i < N; i++) at[i] += factor * other.at[i];
  }
};

// Lanes of a warp that share a sum: 2^across over a dense row's units, 2^along over the entries.
struct Team {
  int across, along;
  Divider tiles, items;

  struct Place {
    int64_t batch, item, unit;
    int turn;
  };

  INLINE Place place() const {
    int64_t thread = (int64_t)blockIdx.x * BLOCK + threadIdx.x, rest = thread >> (across + along);
    int64_t unit = (tiles.split(rest) << across) + (thread & ((1 << across) - 1));
    int64_t item = items.split(rest);
    return {rest, item, unit, (int)(thread >> across) & ((1 << along) - 1)};
  }

  // Every lane of the warp must call this.
  template <typename U>
  INLINE U total(U sum) const {
    for (int bit = across; bit < across + along; bit++) sum.add(1, exchange(sum, 1 << bit));
    return sum;
  }

  Grid grid(int64_t batch) const {
    return {ceil_div(batch * items.by * tiles.by << (across + along), BLOCK)};
  }
};

int bits_for(int64_t n, int most) { return __builtin_ctz(power_of_two_above(n, 1 << most)); }

template <typename real, int N>
struct Product {
  using U = Unit<real, N>;
  Pattern a;
  const real *values;
  const U *x;
  U *parts, *out;
  int64_t batch, units, values_step, x_step, chunks;
  int chunk;

  INLINE bool holds(Team::Place p) const { return p.batch < batch && p.unit < units; }

  INLINE U *part(Team::Place p, int64_t slot) const {
    return parts + (p.batch * 2 * chunks + slot) * units + p.unit;
  }

  INLINE U sum(Team::Place p, int begin, int end, int step) const {
    const real *factors = values + p.batch * values_step;
    const U *column = x + p.batch * x_step + p.unit - units;
    U sum = {};
    for (int at = begin + p.turn; at < end; at += 4 * step) {
      int ids[4];
      real found[4];
      U terms[4];
      UNROLL for (int i = 0; i < 4; i++) {
        bool is_in = at + i * step < end;
        ids[i] = is_in ? a.columns[at + i * step] : 0;
        found[i] = is_in ? factors[at + i * step] : 0;
      }
      UNROLL for (int i = 0; i < 4; i++) terms[i] = ids[i] ? column[ids[i] * units] : U{};
      UNROLL for (int i = 0; i < 4; i++) sum.add(found[i], terms[i]);
    }
    return sum;
  }
};

// A chunk's first slot is for the row that holds its first entry, and its second for one that
// starts later.
template <typename real, int N>
__global__ void sum_parts(Product<real, N> job, Team team) {
  Team::Place p = team.place();
  int begin = 0, end = 0;
  if (job.holds(p)) {
    int first = p.item / 2 * job.chunk, past = min(first + job.chunk, job.a.count),
        is_late = p.item % 2;
    int row = job.a.rows[is_late ? past - 1 : first] - 1;
    int from = row_start(&job.a, row), to = row_start(&job.a, row + 1);
    if (to - from > job.chunk && (from > first) == is_late)
      begin = max(from, first), end = min(to, past);
  }
  auto sum = team.total(job.sum(p, begin, end, 1 << team.along));
  if (begin < end && p.turn == 0) *job.part(p, p.item) = sum;
}

template <typename real, int N>
__global__ void sum_whole_rows(Product<real, N> job, Team team) {
  Team::Place p = team.place();
  int begin = 0, end = 0, step = 1 << team.along;
  if (job.holds(p)) begin = row_start(&job.a, p.item), end = row_start(&job.a, p.item + 1);
  Unit<real, N> sum = {};
  if (end - begin <= job.chunk) {
    sum = job.sum(p, begin, end, step);
  } else {
#pragma unroll 8
    for (int chunk = begin / job.chunk + p.turn; chunk <= (end - 1) / job.chunk; chunk += step) {
      sum.add(1, *job.part(p, 2 * chunk + (begin > chunk * job.chunk)));
    }
  }
  sum = team.total(sum);
  if (job.holds(p) && p.turn == 0)
    job.out[(p.batch * job.a.height + p.item) * job.units + p.unit] = sum;
}

template <typename real, int N>
Error multiply(const Launch *launch, Unit<real, N>) {
  using U = Unit<real, N>;
  const Array *values = launch->in[3], *x = launch->in[4], *out = launch->out;
  Pattern a = pattern_at(launch, 0);
  int64_t units = size_back(x, 1) / N, batch = array_count(out) / (a.height * units * N);
  Product<real, N> job = {a,
                          (real *)values->data,
                          (U *)x->data,
                          (U *)launch->workspace,
                          (U *)out->data,
                          batch,
                          units,
                          values->ndim > 1 ? a.count : 0,
                          size_back(x, 2) * units,
                          chunks_of(launch),
                          chunk_of(a)};
  int across = bits_for(units, 5);
  Divider tiles(ceil_div(units, 1 << across));
  if (job.chunks) {
    Team team = {across, 5 - across, tiles, Divider(2 * job.chunks)};
    TRY(start(launch, sum_parts<real, N>, team.grid(batch), job, team));
  }
  int each = across ? 4 : 2;  // entries for a lane; a vector's wait most for the entries themselves
  Team team = {across, bits_for(a.count / a.height / each, 5 - across), tiles, Divider(a.height)};
  return start(launch, sum_whole_rows<real, N>, team.grid(batch), job, team);
}

// Calls `run` with the widest unit that the rows of these two arrays are made of.
template <typename Run>
Error with_unit(const Launch *launch, const Array *a, const Array *b, Run run) {
  if (array_count(launch->out) == 0) return nullptr;
  return with_real(launch, [&](auto zero) {
    using real = decltype(zero);
    size_t low_bits = (size_t)a->data | (size_t)b->data | size_back(a, 1) * sizeof zero;
    return low_bits % 16 ? run(Unit<real, 1>()) : run(Unit<real, 16 / sizeof zero>());
  });
}

size_t parts_workspace(const Launch *launch) {
  Pattern a = pattern_at(launch, 0);
  int64_t row = array_count(launch->out) / larger(a.height, 1);
  return 2 * chunks_of(launch) * row * dtype_size(launch->compute);
}

Error sparse_mm(const Launch *launch) {
  return with_unit(launch, launch->in[4], launch->out,
                   [&](auto unit) { return multiply(launch, unit); });
}

template <typename real, int N>
__global__ void dot_rows(Pattern at, const Unit<real, N> *a, const Unit<real, N> *b, real *out,
                         int64_t batch, int64_t width, int64_t units, Team team) {
  Team::Place p = team.place();
  Unit<real, 1> sum = {};
  if (p.batch < batch) {
    a += (p.batch * at.height + at.rows[p.item] - 1) * units;
    b += (p.batch * width + at.columns[p.item] - 1) * units;
#pragma unroll 4
    for (int64_t unit = p.turn; unit < units; unit += 1 << team.along) {
      Unit<real, N> left = a[unit], right = b[unit];
      UNROLL for (int i = 0; i < N; i++) sum.at[0] += left.at[i] * right.at[i];
    }
  }
  sum = team.total(sum);
  if (p.batch < batch && p.turn == 0) out[p.batch * at.count + p.item] = sum.at[0];
}

template <typename real, int N>
Error sample(const Launch *launch, Unit<real, N>) {
  using U = Unit<real, N>;
  const Array *a = launch->in[3], *b = launch->in[4];
  Pattern at = pattern_at(launch, 0);
  int64_t units = size_back(a, 1) / N, batch = array_count(launch->out) / at.count;
  Team team = {0, bits_for(units / 4, 5), Divider(1), Divider(at.count)};
  return start(launch, dot_rows<real, N>, team.grid(batch), at, (U *)a->data, (U *)b->data,
               (real *)launch->out->data, batch, size_back(b, 2), units, team);
}

Error sampled_mm(const Launch *launch) {
  return with_unit(launch, launch->in[3], launch->in[4],
                   [&](auto unit) { return sample(launch, unit); });
}

}  // namespace

extern const Kernel sparse_kernels[] = {
    {"sparse_mm", sparse_mm, parts_workspace}, {"sampled_mm", sampled_mm}, {}};
