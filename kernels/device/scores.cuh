// What attention's kernels share. Each walks over squares of 64 queries by 64 keys, and keeps a
// square's scores in registers. A head of up to D features is padded to D with zeros.
//   q [B, H, T, D]    k and v [B, G, S, D]
//
// The kernels are templates of a Form and a Mask. A Mask has `Use`s named HIDES and ADDS, and
// for those, `shows` and `addend` of a batch, a head, a query and a key.
#pragma once

#include "device/barrier.cuh"
#include "device/mma.cuh"
#include "ops/attention.h"

// Whether a kernel has some feature. With MAYBE, its arguments say.
enum Use { NEVER, MAYBE, ALWAYS };

template <Use USE>
INLINE bool uses(bool is_asked) {
  return USE == ALWAYS || (USE == MAYBE && is_asked);
}

// SKIPS is for a window, documents or a mask. A block makes W columns of its results.
template <DType HALF_, int D_, Use DROPS_, Use CAPS_, bool SKIPS_>
struct Form {
  static constexpr DType HALF = HALF_;
  static constexpr int D = D_, W = D_ < 128 ? D_ : 128, TILE_BYTES = SQUARE * D_ * 2;
  static constexpr Use DROPS = DROPS_, CAPS = CAPS_;
  static constexpr bool SKIPS = SKIPS_;

  static INLINE int left() { return D > W ? blockIdx.y * W : 0; }
};

struct NoMask {
  static constexpr Use HIDES = NEVER, ADDS = NEVER;
  INLINE bool shows(int, int, int, int) const { return true; }
  INLINE float addend(int, int, int, int) const { return 0; }
};

struct Heads {
  char *data;
  int64_t batch, head, row;  // strides in bytes

  INLINE char *at(int b, int h, int i) const { return data + b * batch + h * head + i * row; }
};

struct Source : Heads {
  TensorMap map;  // only on Hopper
  int rows, width;
};

// Has TMA copy the 64 rows from `first` on. This and the next are Hopper's.
template <int D>
INLINE void copy_rows(Tile tile, const Source &from, int b, int h, int first, Barrier filled) {
  UNROLL for (int panel = 0; panel < D / PANEL; panel++) {
    PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.from_panel(panel).start),
        "l"(&from.map), "r"(panel * PANEL), "r"(first), "r"(h), "r"(b), "r"(filled.at)
        : "memory");
  }
}

INLINE void copy_run(uint32_t to, const void *from, int bytes, Barrier filled) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(filled.at)
      : "memory");
}

// Fills tiles a batch at a time: on Hopper by TMA, at the word of one thread. The whole block makes
// the same calls.
template <int D, int THREADS>
struct Loader {
  static constexpr int BYTES = SQUARE * D * 2;

  Barrier filled;
  bool asks;
  int turn = 0, bytes = 0;

  // Its barrier takes 8 bytes of shared memory.
  INLINE explicit Loader(uint32_t at) : filled{at} {
    asks = __shfl_sync(~0U, threadIdx.x / WARP, 0) == THREADS / WARP - 1;
#if HOPPER
    if (threadIdx.x == 0) {
      filled.init(1);
      PTX("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
#endif
  }

  // Calls `start`, which may use the next two functions, and closes the batch.
  template <typename Start>
  INLINE void batch(Start start) {
    if constexpr (HOPPER) {
      if (!asks || !is_elected()) return;
    }
    bytes = 0;
    start();
    if constexpr (HOPPER) filled.expect(bytes);
    if constexpr (!HOPPER) commit_copies();
  }

  // The 64 rows from `first` on.
  INLINE void rows(Tile tile, const Source &from, int b, int h, int first) {
    bytes += BYTES;
#if HOPPER
    copy_rows<D>(tile, from, b, h, first, filled);
#else
    fill<SQUARE, D, THREADS>(tile, from.at(b, h, first), from.row, from.rows - first, from.width);
#endif
  }

  // A multiple of 16 bytes, with no more than that for each thread.
  INLINE void run(uint32_t to, const char *from, int count) {
    bytes += count;
#if HOPPER
    copy_run(to, from, count, filled);
#else
    if (int at = 16 * threadIdx.x; at < count) copy_chunk(to + at, from + at);
#endif
  }

  // Waits for the last batch, and until no thread is using what the next will replace.
  INLINE void await() {
    if constexpr (!HOPPER) return await_copies();
    if constexpr (HOPPER) filled.await(turn++);
    __syncthreads();
  }
};

// Deals out the tiles of each head, whose ranks go from the most work to the least. Heads go in
// sections whose data fits in cache, and a section goes rank by rank.
struct Schedule {
  int heads, tiles, section;
  bool in_pairs;  // see `each`

  INLINE void find(int at, int &head, int &rank) const {
    int first = at / (section * tiles) * section, place = at - first * tiles;
    int size = min(section, heads - first);
    head = first + place % size;
    rank = place / size;
  }

  // Calls visit(head, rank) on the tiles of a block that takes many. To even out the work, the deal
  // goes back and forth over the blocks, or else in pairs of a head's ranks from both ends.
  template <typename Visit>
  INLINE void each(Visit visit) const {
    for (int turn = 0, head, rank;; turn++) {
      if (in_pairs) {
        int pair = turn / 2 * gridDim.x + blockIdx.x, pairs = (tiles + 1) / 2;
        head = pair / pairs, rank = pair % pairs;
        if (head >= heads) return;
        if (turn % 2 && 2 * rank + 1 == tiles) continue;
        if (turn % 2) rank = tiles - 1 - rank;
      } else {
        int at = turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (at >= heads * tiles) return;
        find(at, head, rank);
      }
      visit(head, rank);
    }
  }
};

struct Attention {
  int B, H, G, T, S, width;
  Band band;
  int masking;
  const int64_t *documents;
  int64_t document_row, document_step;
  uint8_t *squares;
  int64_t squares_batch, squares_head;
  int down, across;  // how many squares
  Schedule schedule;
  Source q, k, v, upstream, result;
  Heads y, dq, dk, dv;
  float *lse, *dmask;
  void *notes;
  float scale, softcap;
  const void *key;
  uint64_t draw;
  uint32_t threshold;
  float gain;

  INLINE int last_key(int query) const { return min(S - 1, query + band.high); }

  template <typename F>
  INLINE int state_of(int b, int h, int query, int key) const {
    if (!F::SKIPS) return CHANGES_NONE;
    if (query >= T || !band_crosses(band, query, key)) return HIDES_ALL;
    int64_t at = b * squares_batch + h * squares_head + (int64_t)(query / SQUARE) * across;
    return squares ? squares[at + key / SQUARE] : +CHANGES_NONE;
  }

  INLINE int64_t document(int b, int key) const {
    return documents[b * document_row + key * document_step];
  }
};

// Starts to fill two tiles with the keys and the values from `first` on.
template <int D, int THREADS>
INLINE void load_keys(Loader<D, THREADS> &loader, const Attention &job, Tile to, int b, int g,
                      int first) {
  loader.rows(to, job.k, b, g, first);
  loader.rows(to.moved(loader.BYTES), job.v, b, g, first);
}

// The same with the queries and their results' gradient.
template <int D, int THREADS>
INLINE void load_queries(Loader<D, THREADS> &loader, const Attention &job, Tile to, int b, int h,
                         int first) {
  loader.rows(to, job.q, b, h, first);
  loader.rows(to.moved(loader.BYTES), job.upstream, b, h, first);
}

// The first of `first`, `first + SQUARE` and so on that is wanted, or one from `end` on.
template <typename F, typename IsWanted>
INLINE int next_square(int first, int end, IsWanted is_wanted) {
  for (; F::SKIPS && first < end; first += WARP * SQUARE) {
    int mine = first + threadIdx.x % WARP * SQUARE;
    uint32_t wanted = __ballot_sync(~0U, mine < end && is_wanted(mine));
    if (wanted) return first + (__ffs(wanted) - 1) * SQUARE;
  }
  return first;
}

// Sets value[n][i] of the square that starts at column `left`, wherever `bits` has bit 4 n + i.
template <int N>
INLINE void replace(Sums<N> &s, uint32_t bits, float x, int left = 0) {
  EACH_SUM(n, i, SQUARE) if (bits >> (4 * n + i) & 1) s.value[left / 8 + n][i] = x;
}

// Those bits for one i, and every n whose column is `first` or more past the thread's first.
INLINE uint32_t bits_from(int first, int i) {
  return __funnelshift_lc(0, 0x11111111U << i, max(first - i % 2 + 7, 0) / 8 * 4);
}

// A thread's share of the square that starts at `query` and `key`. Its rows are queries, or with
// BY_KEY, keys.
template <typename F, typename Mask, bool BY_KEY>
struct Share {
  static constexpr bool IS_SHAPED = F::CAPS != NEVER || Mask::ADDS != NEVER;

  const Attention &job;
  const Mask &mask;
  int b, h, query, key, state;

  INLINE int query_of(int n, int i) const {
    return query + (BY_KEY ? 8 * n + my_column() + i % 2 : my_row() + i / 2 * 8);
  }

  INLINE int key_of(int n, int i) const {
    return key + (BY_KEY ? my_row() + i / 2 * 8 : 8 * n + my_column() + i % 2);
  }

  INLINE bool is_changed() const { return F::SKIPS && state == CHANGES_SOME; }

  // Whether `hidden` may give anything.
  INLINE bool is_cut() const {
    return key + SQUARE - 1 > (BY_KEY ? query + job.band.high : job.last_key(query)) ||
           (F::SKIPS && key < query + (SQUARE - 1) + job.band.low) || is_changed();
  }

  // The bits for `replace`.
  INLINE uint32_t hidden() const {
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      int row = my_row() + i / 2 * 8, start = (BY_KEY ? query : key) + my_column();
      int first = BY_KEY ? key + row - job.band.high : query + row + job.band.low;
      int last = BY_KEY ? key + row - job.band.low : job.last_key(query + row);
      if (F::SKIPS || BY_KEY) bits |= bits_from(first - start, i) ^ 0x11111111U << i;
      if (F::SKIPS || !BY_KEY) bits |= bits_from(last + 1 - start, i);
    }
    bool is_masked = uses<Mask::HIDES>(job.masking == HIDING_MASK);
    if (!is_changed() || !(is_masked || job.documents)) return bits;
#pragma unroll 2
    for (int n = 0; n < SQUARE / 8; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        int seer = min(query_of(n, i), job.T - 1), seen = min(key_of(n, i), job.S - 1);
        bool shows =
            !job.documents || job.document(b, seer + job.S - job.T) == job.document(b, seen);
        if (is_masked) shows &= mask.shows(b, h, seer, seen);
        bits |= (uint32_t)!shows << (4 * n + i);
      }
    }
    return bits;
  }

  // Turns products of queries and keys into scores. With a cap, it calls visit(n, i, the
  // derivative of the score by the scaled product).
  template <typename Visit>
  INLINE void shape(Sums<SQUARE> &s, Visit visit) const {
    bool caps = uses<F::CAPS>(job.softcap > 0);
    float factor = caps ? job.scale / job.softcap : job.scale;
    EACH_SUM(n, i, SQUARE) s.value[n][i] *= factor;
    if (caps) {
      EACH_SUM(n, i, SQUARE) {
        float &t = s.value[n][i];
        if (F::HALF == BFLOAT16) asm("tanh.approx.f32 %0, %0;" : "+f"(t));
        if (F::HALF == FLOAT16) t = 1 - __fdividef(2, 1 + power_of_two(t * (2 * LOG2_E)));
        visit(n, i, 1 - t * t);
        t *= job.softcap;
      }
    }
    if (!(is_changed() && uses<Mask::ADDS>(job.masking >= ADDED_MASK))) return;
    EACH_SUM(n, i, SQUARE) {
      float addend =
          mask.addend(b, h, min(query_of(n, i), job.T - 1), min(key_of(n, i), job.S - 1));
      s.value[n][i] = addend == -INFINITY ? addend : s.value[n][i] + addend;
    }
  }

  // Calls visit(n, i, whether dropout keeps it). See `attention_tile` for the layout of the bits.
  template <typename Visit>
  INLINE void each_kept(Draw draw, Visit visit) const {
    int mine = threadIdx.x % GROUP / WARP * 16;
    uint64_t first =
        attention_tile(b * job.H + h, job.T, job.S, query + !BY_KEY * mine, key + BY_KEY * mine);
    uint64_t step = BY_KEY ? attention_tile(0, job.T, job.S, 16, 0) : WARP;
    UNROLL for (int tile = 0; tile < SQUARE / 16; tile++) {
      Bits128 bits = philox(draw, first + tile * step + threadIdx.x % WARP);
      UNROLL for (int w = 0; w < 4; w++) {
        uint32_t word = bits.word[w];
        if (BY_KEY) PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
        int n = 2 * tile + (BY_KEY ? w % 2 : w / 2), i = 2 * (BY_KEY ? w / 2 : w % 2);
        visit(n, i, (word & 0xffff) >= job.threshold);
        visit(n, i + 1, word >> 16 >= job.threshold);
      }
    }
  }
};

// Joins the four threads that share a row.
INLINE float row_sum(float x) {
  x += __shfl_xor_sync(~0U, x, 1);
  return x + __shfl_xor_sync(~0U, x, 2);
}

INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0U, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0U, x, 2));
}

INLINE int state_for(bool shows, bool changes) {
  return !shows ? HIDES_ALL : changes ? CHANGES_SOME : CHANGES_NONE;
}

// What the documents do to a square, found by a warp. Most squares have one on each side.
INLINE int state_by_documents(const Attention &job, int b, int query, int key) {
  int64_t own[2], seen[2];
  UNROLL for (int half = 0; half < 2; half++) {
    int at = half * WARP + threadIdx.x % WARP;
    own[half] = job.document(b, min(query + at, job.T - 1) + job.S - job.T);
    seen[half] = job.document(b, min(key + at, job.S - 1));
  }
  int64_t first = __shfl_sync(~0U, own[0], 0);
  bool is_one = __all_sync(~0U, own[0] == first && own[1] == first);
  bool shows = false, changes = false;
  for (int lane = 0; lane < (is_one ? 1 : WARP); lane++) {
    UNROLL for (int pair = 0; pair < 4; pair++) {
      bool is_same = __shfl_sync(~0U, own[pair / 2], lane) == seen[pair % 2];
      shows |= is_same, changes |= !is_same;
    }
  }
  return state_for(__any_sync(~0U, shows), __any_sync(~0U, changes));
}

// The same for the mask. It stops once it knows.
template <typename Mask>
INLINE int state_by_mask(const Attention &job, const Mask &mask, int b, int h, int query, int key) {
  bool shows = false, changes = false, adds = uses<Mask::ADDS>(job.masking >= ADDED_MASK);
  for (int top = 0; top < SQUARE && !(shows && changes); top += 8) {
    UNROLL for (int place = 0; place < 8 * SQUARE; place += WARP) {
      int i = min(query + top + place / SQUARE, job.T - 1);
      int j = min(key + place % SQUARE + (int)threadIdx.x % WARP, job.S - 1);
      float addend = adds ? mask.addend(b, h, i, j) : mask.shows(b, h, i, j) ? 0 : -INFINITY;
      shows |= addend != -INFINITY, changes |= addend != 0;
    }
    shows = __any_sync(~0U, shows), changes = __any_sync(~0U, changes);
  }
  return state_for(shows, changes);
}

// The kernel of `attention_squares`. A warp has one square.
template <typename Mask>
INLINE void find_squares(const Attention &job, const Mask &mask) {
  int64_t at = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP, row = at / job.across;
  int head = row / job.down, b = head / job.H, h = head % job.H;
  int query = row % job.down * SQUARE, key = at % job.across * SQUARE;
  if (b >= job.B) return;
  int state = band_crosses(job.band, query, key) ? CHANGES_NONE : HIDES_ALL;
  if (state != HIDES_ALL && job.documents) state = state_by_documents(job, b, query, key);
  if (state != HIDES_ALL && job.masking != NO_MASK)
    state = min(state, state_by_mask(job, mask, b, h, query, key));
  if (threadIdx.x % WARP == 0) job.squares[at] = state;
}
