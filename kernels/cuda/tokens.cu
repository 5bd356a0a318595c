// Draws tokens. A cluster of blocks has a row of logits, and each warp a stretch of it. top_k and
// top_p find their last token by radix selection. Weights are integers, so their sums are the same
// in any order, and a draw does not depend on the batch.
#include "cuda/maths.cuh"
#include "ops/tokens.h"

namespace {

enum { THREADS = 1024, WARPS = THREADS / WARP, LARGEST_CLUSTER = 8, AHEAD = 4 };
enum { DIGIT = 11, BINS = 1 << DIGIT };
static_assert(BINS == 2 * THREADS, "a thread has two bins");

using Weight = unsigned long long;
constexpr float TOP_WEIGHT = (Weight)1 << 40;  // MOST_TOKENS of which add up without overflow

struct Job {
  Span logits;
  const double *settings;
  int64_t *ids, *outcomes;
  int vocab, cluster;
};

// What one warp tells all the others of its row.
struct alignas(16) Note {
  Weight first, second;
};

struct Shared {
  Note best[LARGEST_CLUSTER * WARPS], kept[LARGEST_CLUSTER * WARPS];
  alignas(16) Weight bins[2][BINS];  // in turn, as other blocks may still be reading the last
  Weight of_warp[WARPS];
  Note chosen;
};

struct Cluster {
  int size, rank;

  INLINE void wait() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
    __syncthreads();
  }

  template <typename T>
  INLINE T &in_block([[maybe_unused]] int block, T &mine) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return *(T *)__cluster_map_shared_rank(&mine, block);
#endif
    return mine;
  }

  INLINE int warp() const { return rank * WARPS + threadIdx.x / WARP; }

  INLINE void tell(Note *notes, Note note) const {
    if (threadIdx.x % WARP < size) in_block(threadIdx.x % WARP, notes[warp()]) = note;
    wait();
  }
};

// The sum over this lane and those before it.
INLINE Weight running_sum(Weight x) {
  UNROLL for (int gap = 1; gap < WARP; gap *= 2) {
    Weight other = __shfl_up_sync(~0U, x, gap);
    if (threadIdx.x % WARP >= gap) x += other;
  }
  return x;
}

INLINE Weight of_lane(Weight x, int lane) { return __shfl_sync(~0U, x, lane); }
INLINE Weight total_of(Weight x) { return of_lane(running_sum(x), WARP - 1); }

// Shared memory has a fast atomic sum only for 32 bits.
INLINE void add_to(Weight &bin, Weight weight) {
  unsigned *halves = (unsigned *)&bin, low = weight, high = weight >> 32;
  if (low > 0) high += atomicAdd(halves, low) + low < low;
  if (high > 0) atomicAdd(halves + 1, high);
}

INLINE Note lower(Note a, Note b) {
  return a.first < b.first || (a.first == b.first && a.second < b.second) ? a : b;
}

INLINE Note lowest_in_warp(Note note) {
  UNROLL for (int gap = 1; gap < WARP; gap *= 2) note = lower(note, exchange(note, gap));
  return note;
}

template <typename A>
struct Row {
  using real = typename A::real;
  using Key = std::conditional_t<sizeof(real) == 4, uint32_t, uint64_t>;
  static constexpr int N = A::N, BITS = 8 * sizeof(Key);

  Shared &shared;
  Cluster cluster;
  Span logits;
  int first, past;  // the warp's packs
  int spare_bits;   // of a logit, which its dtype leaves at 0
  real top = 0, rate = 0;
  Key last = ~(Key)0;  // tokens with lower keys are kept, and the first `ties` with this one
  Weight ties = 0;
  int turn = 0;

  // It is its own inverse. The likelier token has the lower key.
  INLINE Key flip(Key bits) const {
    return (bits >> (BITS - 1) ? bits : bits ^ ~(Key)0 >> 1) & ~(Key)0 << spare_bits;
  }

  INLINE Key key_of(real logit) const {
    Key bits;
    logit += 0;  // -0 is 0
    memcpy(&bits, &logit, sizeof bits);
    return flip(bits);
  }

  INLINE real logit_of(Key key) const {
    real logit;
    key = flip(key);
    memcpy(&logit, &key, sizeof key);
    return logit;
  }

  INLINE Weight weight_of(real logit) const {
    return (Weight)(share_of((float)((logit - top) * rate)) * TOP_WEIGHT);
  }

  INLINE Weight tied_weight() const { return ties > 0 ? weight_of(logit_of(last)) : 0; }

  // Calls `visit(logit, place)` for the thread's tokens.
  template <typename Visit>
  INLINE void each(Visit visit) const {
    for (int at = first + threadIdx.x % WARP; at < past; at += AHEAD * WARP) {
      Fetched<real, N> packs[AHEAD];
      UNROLL for (int n = 0; n < AHEAD; n++) {
        packs[n].fetch(logits.data, logits.dtype, min(at + n * WARP, past - 1) * N);
      }
      UNROLL for (int n = 0; n < AHEAD; n++) {
        if (at + n * WARP >= past) break;
        auto pack = packs[n].decode(logits.dtype);
        UNROLL for (int i = 0; i < N; i++) visit(pack[i], (at + n * WARP) * N + i);
      }
    }
  }

  // Sets `top`, to NaN if there is one, and gives its first place.
  INLINE int find_top() {
    Key best = ~(Key)0;
    int place = 0;
    each([&](real logit, int at) {
      Key key = logit != logit ? 0 : key_of(logit);
      if (key < best) best = key, place = at;
    });
    cluster.tell(shared.best, lowest_in_warp({best, (Weight)place}));
    Note all = shared.best[threadIdx.x % WARP];
    for (int block = 1; block < cluster.size; block++) {
      all = lower(all, shared.best[block * WARPS + threadIdx.x % WARP]);
    }
    all = lowest_in_warp(all);
    top = logit_of(all.first);
    return all.second;
  }

  // Finds the bin in which the row's sums reach `bound`, or if that is 0, this share of them all.
  // Gives the bin, and what the earlier ones leave of the bound.
  INLINE Note choose(Weight *bins, int count, Weight bound, double share) const {
    Note pair = {};
    UNROLL for (int block = 0; block < LARGEST_CLUSTER; block++) {
      if (block >= cluster.size || 2 * threadIdx.x >= count) continue;
      Note theirs = cluster.in_block(block, ((Note *)bins)[threadIdx.x]);
      pair.first += theirs.first, pair.second += theirs.second;
    }
    Weight through = running_sum(pair.first + pair.second);
    if (threadIdx.x % WARP == WARP - 1) shared.of_warp[threadIdx.x / WARP] = through;
    __syncthreads();
    Weight own = shared.of_warp[threadIdx.x % WARP], warps = running_sum(own);
    Weight total = of_lane(warps, WARP - 1);
    if (bound == 0) bound = min(max((Weight)ceil(share * total), 1ULL), total);
    through += of_lane(warps - own, threadIdx.x / WARP);
    Weight middle = through - pair.second, before = middle - pair.first;
    if (before < bound && bound <= middle) shared.chosen = {2 * threadIdx.x, bound - before};
    if (middle < bound && bound <= through) shared.chosen = {2 * threadIdx.x + 1, bound - middle};
    __syncthreads();
    return shared.chosen;
  }

  // Keeps only the likeliest `count` tokens, or if that is 0, the fewest with this share of weight.
  INLINE void keep_likeliest(Weight count, double share) {
    Key prefix = 0, known = 0;
    Weight bound = count;
    for (int above = BITS; above > spare_bits; above -= DIGIT) {
      int shift = max(above - DIGIT, spare_bits), mask = (1 << (above - shift)) - 1;
      Weight *bins = shared.bins[turn ^= 1];
      ((Note *)bins)[threadIdx.x] = {};
      __syncthreads();
      each([&](real logit, int) {
        Key key = key_of(logit);
        if (key >= last || (key & known) != prefix) return;
        add_to(bins[key >> shift & mask], count > 0 ? 1 : weight_of(logit));
      });
      if (threadIdx.x == 0 && cluster.rank == 0 && (last & known) == prefix) {
        add_to(bins[last >> shift & mask], ties * tied_weight());
      }
      cluster.wait();
      Note chosen = choose(bins, mask + 1, bound, share);
      prefix |= (Key)chosen.first << shift, known |= (Key)mask << shift, bound = chosen.second;
    }
    last = prefix, ties = count > 0 ? bound : (bound - 1) / weight_of(logit_of(last)) + 1;
  }

  // Adds a token to the weight of those before the last key, or to the count of those with it.
  INLINE void tally(Note &note, real logit, Weight least) const {
    Key key = key_of(logit);
    Weight weight = weight_of(logit);
    note.first += key < last && weight >= least ? weight : 0, note.second += key == last;
  }

  // Gives the place of the draw to one thread, and -1 to the rest.
  INLINE int pick(Weight least, double uniform) const {
    Weight tied = tied_weight() >= least ? tied_weight() : 0;
    auto weigh = [&](Note note) { return note.first + min(note.second, ties) * tied; };
    Note own = {}, before = {}, all = {};
    each([&](real logit, int) { tally(own, logit, least); });
    own = {total_of(own.first), total_of(own.second)};
    cluster.tell(shared.kept, own);
    for (int warp = threadIdx.x % WARP; warp < cluster.size * WARPS; warp += WARP) {
      Note note = shared.kept[warp];
      all.first += note.first, all.second += note.second;
      if (warp < cluster.warp()) before.first += note.first, before.second += note.second;
    }
    before = {total_of(before.first), total_of(before.second)};
    Weight total = weigh({total_of(all.first), total_of(all.second)});
    Weight target = min((Weight)(uniform * total), total - 1);
    if (weigh({before.first + own.first, before.second + own.second}) <= target) return -1;
    for (int from = first; from < past && weigh(before) <= target; from += WARP) {
      int at = from + threadIdx.x % WARP;
      auto pack = load<real, N>(logits.data, logits.dtype, min(at, past - 1) * N);
      own = {};
      UNROLL for (int i = 0; i < N && at < past; i++) tally(own, pack[i], least);
      Note through = {before.first + running_sum(own.first),
                      before.second + running_sum(own.second)};
      before = {of_lane(through.first, WARP - 1), of_lane(through.second, WARP - 1)};
      Note so_far = {through.first - own.first, through.second - own.second};
      if (weigh(so_far) > target || weigh(through) <= target) continue;
      UNROLL for (int i = 0; i < N; i++) {
        tally(so_far, pack[i], least);
        if (weigh(so_far) > target) return at * N + i;
      }
    }
    return -1;
  }
};

template <typename A>
__global__ void __launch_bounds__(THREADS) draw(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  int64_t b = blockIdx.x / job.cluster;
  DType dtype = job.logits.dtype;
  Row<A> row = {shared, {job.cluster, (int)(blockIdx.x % job.cluster)}};
  row.logits = {job.logits.data + b * job.vocab * dtype_size(dtype), dtype};
  int packs = job.vocab / A::N, stretch = (packs - 1) / (job.cluster * WARPS) + 1;
  row.first = row.cluster.warp() * stretch, row.past = min(row.first + stretch, packs);
  row.spare_bits = dtype == BFLOAT16 ? 16 : dtype == FLOAT16 ? 13 : 0;
  const double *settings = job.settings + b * DRAW_SETTINGS;
  double temperature = job.settings ? settings[DRAW_TEMPERATURE] : 0;
  row.cluster.wait();  // until all its blocks have started
  int outcome = row.find_top() + 1;
  bool is_writer = threadIdx.x == 0 && row.cluster.rank == 0;
  if (row.top == -INFINITY) {
    outcome = NO_TOKEN_LEFT;
  } else if (row.top != row.top || (row.top == INFINITY && temperature > 0)) {
    outcome = BAD_LOGITS;
  } else if (temperature > 0) {
    double top_k = settings[DRAW_TOP_K], top_p = settings[DRAW_TOP_P];
    bool has_top_k = top_k >= 1 && top_k < job.vocab;
    row.rate = 1 / temperature;
#pragma unroll 1
    for (int filter = !has_top_k; filter < 1 + (top_p < 1); filter++) {
      row.keep_likeliest(filter == 0 ? top_k : 0, top_p);
    }
    outcome = row.pick(settings[DRAW_MIN_P] * TOP_WEIGHT, settings[DRAW_UNIFORM]) + 1;
    is_writer = outcome > 0;
  }
  if (is_writer) job.ids[b] = max(outcome, 1), job.outcomes[b] = outcome;
}

Error draw_tokens(const Launch *launch) {
  const Array *logits = launch->in[0], *settings = launch->in[1];
  const Gpu &gpu = gpu_of(launch->device);
  Job job = {span_of(logits), settings ? (const double *)settings->data : nullptr};
  job.ids = (int64_t *)launch->out[0].data, job.outcomes = (int64_t *)launch->out[1].data;
  job.vocab = logits->shape[1], job.cluster = 1;
  while (gpu.capability >= 90 && job.cluster < LARGEST_CLUSTER &&
         job.cluster * THREADS * WIDE < job.vocab &&
         logits->shape[0] * job.cluster * 2 <= gpu.processors) {
    job.cluster *= 2;
  }
  Grid grid = {logits->shape[0] * job.cluster, THREADS, 0, {false, job.cluster}};
  return with_real_access(launch, packs_fit(logits) && job.vocab % WIDE == 0, [&](auto access) {
    return start(launch, draw<decltype(access)>, grid, job);
  });
}

}  // namespace

extern const Kernel tokens_kernels[] = {{"draw_tokens", draw_tokens}, {}};
