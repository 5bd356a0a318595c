// The template for attention of one query a head to a cache, whose length is on the device. A block
// takes queries that share a head of the cache, and its warps take turns at tiles of keys. Where
// that leaves too few blocks, a cluster shares the keys, and for a long cache several clusters do.
//
// The hole gives the queries, and the key and value that the step appends. It has three functions
// of (batch, head, float *to), each for a warp, which call `await_earlier` before they need to.
#pragma once

#include "device/barrier.cuh"
#include "device/early.cuh"
#include "device/error_flag.cuh"
#include "device/step_warps.cuh"
#include "ops/attention.h"

enum { LARGEST_CLUSTER = 8, MOST_PARTS = 16 };

// [B, H, 1 or S, ...], in bytes. A size of 1 has a stride of 0.
struct Strided {
  char *data;
  int64_t stride[4];

  INLINE char *at(int64_t b, int64_t h) const { return data + b * stride[0] + h * stride[1]; }
};

struct Step {
  Strided keys, values, mask, out;
  const int64_t *lengths, *pages;
  int64_t length_stride, pages_stride[2];
  float *partials;    // a mixture for each query and part
  unsigned *tickets;  // count the parts that have ended, and come back to 0
  int H, sharers, width, most_keys, cache_pages, window;
  int cluster, parts, unparted;  // up to so many keys are left to the first part
  bool appends;
  float scale, softcap;  // times log2(e)
  ErrorFlag flag;
};

// Two features of the values of some keys, weighed by 2^(score - top), and the sum of those
// weights. In memory, a mixture is `top`, `sum` and then all its features.
struct Mixed {
  float top, sum;
  float2 value;

  // Of up to MOST mixtures that are `step` floats apart.
  template <int MOST>
  static INLINE Mixed of(const float *first, int count, int step, int feature) {
    Mixed each[MOST], all = {-INFINITY};
    UNROLL for (int i = 0; i < MOST; i++) {
      const float2 *at = (const float2 *)(first + i * step);
      each[i] = i < count ? Mixed{at[0].x, at[0].y, at[1 + feature / 2]} : Mixed{-INFINITY};
      all.top = fmaxf(all.top, each[i].top);
    }
    UNROLL for (Mixed &one : each) {
      float share = power_of_two(one.top - shift_for(all.top));
      all.sum += share * one.sum;
      all.value.x += share * one.value.x, all.value.y += share * one.value.y;
    }
    return all;
  }
};

// Where a cluster's blocks send their mixtures: the first block's shared memory. A barrier there
// counts the bytes, so the senders need no fence and do not wait.
struct Inbox {
  Barrier barrier;

#if __CUDA_ARCH__ >= 900
  INLINE void open(int bytes) const {
    if (threadIdx.x == 0) {
      barrier.init(1), barrier.expect(bytes);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  INLINE void await_open() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  INLINE void send(float &to, float2 x) const {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, 0;"
        "mapa.shared::cluster.u32 barrier, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%2, %3}, "
        "[barrier];}" ::"r"((uint32_t)__cvta_generic_to_shared(&to)),
        "r"(barrier.at), "f"(x.x), "f"(x.y)
        : "memory");
  }

  INLINE void await() const { barrier.await(0); }
#else
  INLINE void open(int) const {}
  INLINE void await_open() const {}
  INLINE void send(float &, float2) const {}
  INLINE void await() const {}
#endif
};

// What an instance knows. IS_EARLY: no earlier step of the graph writes the cache, or says which of
// it is used. MAY_CHANGE_SCORES: by a mask or a cap.
enum { IS_EARLY = 1, MAY_HAVE_PAGES = 2, MAY_CHANGE_SCORES = 4, IS_FULL_WIDTH = 8 };

template <typename Warp, int WARPS, int FORM>
struct StepBlock {
  using Stored = typename Warp::Stored;
  static constexpr int THREADS = WARPS * WARP, HEADS = Warp::HEADS, WIDTH = Warp::WIDTH;
  static constexpr int TILE = Warp::TILE, MIXTURE = 2 + WIDTH;
  static_assert(PAGE_KEYS % TILE == 0, "a tile lies in one page");
  static_assert(HEADS + 2 <= WARPS, "a warp makes each query, and the new key and value");
  using Made = Stored[HEADS + 2][WIDTH / WIDE];

  struct Tile {
    int place;  // in the cache
    uint32_t seen;
  };

  const Step &job;
  int unit, b, h, part, rank, parts, warp = threadIdx.x / WARP;
  int begin, length;  // of the keys that count
  int first, apart;   // the warp's next tile, and its stride
  bool has_new;       // the key that is appended is among the block's
  char *keys, *values;
  const int64_t *pages;

  INLINE explicit StepBlock(const Step &step) : job(step) {
    int worker = blockIdx.x % (job.cluster * job.parts), units = job.H / HEADS;
    unit = blockIdx.x / (job.cluster * job.parts), b = unit / units, h = unit % units * HEADS;
    part = worker / job.cluster, rank = worker % job.cluster;
    keys = job.keys.at(b, h / job.sharers), values = job.values.at(b, h / job.sharers);
    pages = FORM & MAY_HAVE_PAGES && job.pages ? job.pages + b * job.pages_stride[0] : nullptr;
    int64_t given = job.lengths[b * job.length_stride];
    length = (given != 0 || job.appends) && job.flag.admits(given, job.most_keys) ? given : 0;
    begin = job.window > 0 && length > job.window ? length - job.window : 0;
    parts = length - begin > job.unparted ? job.parts : 1;
    int workers = parts * job.cluster;
    first = (begin / TILE + warp * workers + worker) * TILE, apart = WARPS * workers * TILE;
    has_new = job.appends && length > 0 && ((length - 1) / TILE - begin / TILE) % workers == worker;
  }

  INLINE void check_pages() const {
#pragma unroll 1
    for (int i = threadIdx.x; i * PAGE_KEYS < length; i += THREADS) {
      job.flag.admits(pages[i * job.pages_stride[1]], job.cache_pages);
    }
  }

  // A key's row of the cache, or -1 if it has a bad page.
  INLINE int place_of(uint32_t key) const {
    if (!pages) return key;
    uint64_t page = pages[key / PAGE_KEYS * job.pages_stride[1]] - 1;
    return page < job.cache_pages ? (int)(page * PAGE_KEYS + key % PAGE_KEYS) : -1;
  }

  INLINE Tile tile_at(int from) const {
    int key = from + lane_number(), place = from < length ? place_of(from) : -1;
    bool is_seen = lane_number() < TILE && key >= begin && key < length;
    if (FORM & MAY_CHANGE_SCORES && job.mask.data && is_seen) {
      is_seen = job.mask.at(b, h)[key * job.mask.stride[3]];
    }
    return {place, __ballot_sync(~0U, is_seen && place >= 0)};
  }

  // What is not seen becomes zeros, as it may be NaN.
  INLINE auto fetcher(const char *rows, int stride, Tile tile) const {
    rows += (int64_t)tile.place * stride;
    return [=](Stored &piece, int key, int which) {
      __builtin_assume(__isGlobal(rows));
      piece = {};
      if (tile.seen >> key & 1 && (FORM & IS_FULL_WIDTH || which * WIDE < job.width)) {
        piece = ((const Stored *)(rows + (int64_t)key * stride))[which];
      }
    };
  }

  // The next tile's keys are on their way while this one's values are used, and the reverse.
  // Fetching further ahead, through shared memory, is slower.
  INLINE void attend(Warp &own, Tile tile, const Made &made) {
#pragma unroll 1
    for (; first < length; first += apart) {
      bool goes_on = first + apart < length;
      Tile next = goes_on ? tile_at(first + apart) : Tile{};
      if (has_new && first + TILE >= length && tile.seen >> (length - 1 - first) & 1) {
        auto replacer = [&](const Stored *row) {
          return [=](Stored &piece, int key, int which) {
            if (first + key == length - 1) piece = row[which];
          };
        };
        own.each_key(replacer(made[HEADS])), own.each_value(replacer(made[HEADS + 1]));
      }
      float scores[Warp::SCORES];
      own.score(scores);
      if (goes_on) own.each_key(fetcher(keys, job.keys.stride[2], next));
      UNROLL for (int i = 0; i < Warp::SCORES; i++) {
        float score = scores[i] * job.scale;
        if (FORM & MAY_CHANGE_SCORES && job.softcap > 0) {
          score = job.softcap * tanhf(__fdividef(score, job.softcap));
        }
        scores[i] = tile.seen >> Warp::key_of(i) & 1 ? score : -INFINITY;
      }
      own.mix(scores);
      if (!goes_on) break;
      own.each_value(fetcher(values, job.values.stride[2], next));
      tile = next;
    }
  }

  // Calls `visit(head, feature)` for the thread's pairs among the block's results.
  template <typename Visit>
  static INLINE void each_result(Visit visit) {
    UNROLL for (int from = 0; from < HEADS * WIDTH; from += 2 * THREADS) {
      int i = from + 2 * threadIdx.x;
      if (i < HEADS * WIDTH) visit(i / WIDTH, i % WIDTH);
    }
  }

  INLINE float *partial(int head) const {
    return job.partials + ((int64_t)unit * HEADS + head) * job.parts * MIXTURE;
  }

  INLINE void write(int head, int feature, Mixed mixed) const {
    float share = mixed.sum == 0 ? 0 : __fdividef(1, mixed.sum);
    if (feature >= job.width) return;
    Stored::write_one(job.out.at(b, h + head), feature, mixed.value.x * share);
    Stored::write_one(job.out.at(b, h + head), feature + 1, mixed.value.y * share);
  }

  // Gives a part's mixture to whoever joins the parts.
  INLINE void deliver(int head, int feature, Mixed mixed) const {
    if (parts == 1) return write(head, feature, mixed);
    float *to = partial(head) + part * MIXTURE;
    if (feature == 0) to[0] = mixed.top, to[1] = mixed.sum;
    *(float2 *)(to + 2 + feature) = mixed.value;
  }

  // The last part to end joins them all, in their own order.
  INLINE void join_parts() const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicInc(job.tickets + unit, parts - 1) == parts - 1;
      __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    each_result([&](int head, int feature) {
      write(head, feature, Mixed::of<MOST_PARTS>(partial(head), parts, MIXTURE, feature));
    });
  }

  INLINE void finish(Warp &own, Inbox inbox) {
    __shared__ __align__(8) float of_warp[WARPS][HEADS][MIXTURE];
    __shared__ __align__(8) float of_block[LARGEST_CLUSTER][HEADS][MIXTURE];
    own.finish(of_warp[warp]);
    __syncthreads();
    each_result([&](int head, int feature) {
      auto mixed = Mixed::of<WARPS>(of_warp[0][head], WARPS, HEADS * MIXTURE, feature);
      if (job.cluster == 1) return deliver(head, feature, mixed);
      float *to = of_block[rank][head];
      if (feature == 0) inbox.send(to[0], {mixed.top, mixed.sum});
      inbox.send(to[2 + feature], mixed.value);
    });
    if (rank > 0) return;
    if (job.cluster > 1) {
      inbox.await();
      each_result([&](int head, int feature) {
        deliver(
            head, feature,
            Mixed::of<LARGEST_CLUSTER>(of_block[0][head], job.cluster, HEADS * MIXTURE, feature));
      });
    }
    if (parts > 1) join_parts();
  }

  // A warp makes each query, and two more make the new key and value and store them.
  template <typename Hole>
  INLINE void prepare(const Hole &hole, Made &made) const {
    __shared__ __align__(16) float rows[HEADS + 2][WIDTH];
    bool is_new = warp >= HEADS, is_value = warp > HEADS;
    if (warp < HEADS + (has_new ? 2 : 0)) {
      int64_t place = is_new && h % job.sharers == 0 ? place_of(length - 1) : -1;
      char *to =
          is_value ? values + place * job.values.stride[2] : keys + place * job.keys.stride[2];
      if (!is_new) hole.query(b, h + warp, rows[warp]);
      if (is_new && !is_value) hole.key(b, h / job.sharers, rows[warp]);
      if (is_value) hole.value(b, h / job.sharers, rows[warp]);
      __syncwarp();
      bool is_inside = lane_number() * WIDE < job.width;
      Stored piece = is_inside ? Stored::of(rows[warp] + lane_number() * WIDE) : Stored{};
      if (lane_number() < WIDTH / WIDE) made[warp][lane_number()] = piece;
      if (is_inside && place >= 0) ((Stored *)to)[lane_number()] = piece;
    }
    await_earlier();
    __syncthreads();
  }

  template <typename Hole>
  static INLINE void run(const Step &job, const Hole &hole) {
    __shared__ Made made;
    __shared__ uint64_t barrier;
    admit_next();
    if (!(FORM & IS_EARLY)) await_earlier();
    StepBlock block(job);
    if (block.part >= block.parts) return;
    Inbox inbox = {{(uint32_t)__cvta_generic_to_shared(&barrier)}};
    if (job.cluster > 1) inbox.open(job.cluster * HEADS * MIXTURE * sizeof(float));
    Warp own;
    Tile tile = block.tile_at(block.first);
    own.each_key(block.fetcher(block.keys, job.keys.stride[2], tile));
    own.each_value(block.fetcher(block.values, job.values.stride[2], tile));
    if (block.pages && block.h == 0 && block.part + block.rank == 0) block.check_pages();
    if (job.cluster > 1) inbox.await_open();
    block.prepare(hole, made);
    own.start(made);
    block.attend(own, tile, made);
    block.finish(own, inbox);
  }
};
