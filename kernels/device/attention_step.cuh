// The template for attention of one query a head to a cache, whose length is on the device. Such a
// step only reads, so it needs no tensor cores: a block takes the queries that share a head of the
// cache, and a row group each key. Where that leaves too few blocks, a cluster shares the keys, and
// for a long cache several clusters do.
//
// The hole gives the queries, and the key and value that the step appends. It has three functions
// of (batch, head, float *to), each called by a warp, which call `await_earlier` before they need to.
#pragma once

#include "device/barrier.cuh"
#include "device/early.cuh"
#include "device/error_flag.cuh"
#include "ops/attention.h"

// Blocks are small, so that they find room beside the kernels that are still running.
#ifndef TUNE_THREADS
#define TUNE_THREADS 256
#define TUNE_AHEAD 4
#endif
enum { STEP_THREADS = TUNE_THREADS, STEP_WARPS = STEP_THREADS / WARP, AHEAD = TUNE_AHEAD };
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
  int warm, debug;
  bool appends;
  float scale, softcap;  // times log2(e)
  ErrorFlag flag;
};

// WIDE elements as they are stored.
template <bool IS_HALF, DType HALF>
struct alignas(16) Piece {
  uint32_t word[IS_HALF ? WIDE / 2 : WIDE];

  INLINE float operator[](int i) const {
    if (!IS_HALF) return __uint_as_float(word[i]);
    float2 pair = decode_pair(HALF, word[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  static INLINE Piece of(const float *x) {
    Piece piece;
    UNROLL for (int i = 0; i < (int)sizeof piece / 4; i++) {
      piece.word[i] = IS_HALF ? encode_pair(HALF, x[2 * i], x[2 * i + 1]) : __float_as_uint(x[i]);
    }
    return piece;
  }

  static INLINE void write_one(char *to, int i, float x) {
    if (IS_HALF) ((uint16_t *)to)[i] = encode_pair(HALF, x, x);
    if (!IS_HALF) ((float *)to)[i] = x;
  }
};

// One feature of the values of some keys, weighed by 2^(score - top), and the sum of those weights.
// In memory, a mixture is `top`, `sum` and then all its features.
struct Mixed {
  float top, sum, value;

  // Of up to MOST mixtures that are `step` floats apart.
  template <int MOST>
  static INLINE Mixed of(const volatile float *first, int count, int step, int feature) {
    Mixed each[MOST], all = {-INFINITY, 0, 0};
    UNROLL for (int i = 0; i < MOST; i++) {
      const volatile float *at = first + i * step;
      each[i] = i < count ? Mixed{at[0], at[1], at[2 + feature]} : Mixed{-INFINITY, 0, 0};
      all.top = fmaxf(all.top, each[i].top);
    }
    UNROLL for (Mixed &one : each) {
      float share = power_of_two(one.top - (all.top == -INFINITY ? 0 : all.top));
      all.sum += share * one.sum, all.value += share * one.value;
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
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  INLINE void send(float &to, float x) const {
    asm volatile(
        "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, 0;"
        "mapa.shared::cluster.u32 barrier, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %2, [barrier];}" ::"r"(
            (uint32_t)__cvta_generic_to_shared(&to)),
        "r"(barrier.at), "f"(x)
        : "memory");
  }

  INLINE void await() const { barrier.await(0); }
#else
  INLINE void open(int) const {}
  INLINE void send(float &, float) const {}
  INLINE void await() const {}
#endif
};

// What an instance knows. IS_EARLY: no earlier step of the graph writes the cache, or says which of
// it is used. MAY_CHANGE_SCORES: by a mask or a cap.
enum { IS_EARLY = 1, MAY_HAVE_PAGES = 2, MAY_CHANGE_SCORES = 4 };

// A block has HEADS queries of up to WIDTH features.
template <typename Stored, int WIDTH, int HEADS, int FORM>
struct StepBlock {
  static constexpr int GROUP = WIDTH / WIDE, GROUPS = STEP_THREADS / GROUP, MIXTURE = 2 + WIDTH;
  static constexpr int RESIDENT = (HEADS > 2 || sizeof(Stored) > 16 ? 256 : 512) / STEP_THREADS;

  const Step &job;
  int unit, b, h, part, rank, parts, at = threadIdx.x % GROUP * WIDE;
  int first, length, apart;  // the block's next key, the end of the keys, and its stride
  bool has_new;              // the key that is appended is among the block's
  char *key_rows, *value_rows;
  const int64_t *pages;
  float q[HEADS][WIDE], top[HEADS], sum[HEADS] = {}, value[HEADS][WIDE] = {};

  INLINE explicit StepBlock(const Step &step) : job(step) {
    int worker = blockIdx.x % (job.cluster * job.parts), units = job.H / HEADS;
    unit = blockIdx.x / (job.cluster * job.parts), b = unit / units, h = unit % units * HEADS;
    part = worker / job.cluster, rank = worker % job.cluster;
    key_rows = job.keys.at(b, h / job.sharers) + at / WIDE * sizeof(Stored);
    value_rows = job.values.at(b, h / job.sharers) + at / WIDE * sizeof(Stored);
    pages = FORM & MAY_HAVE_PAGES && job.pages ? job.pages + b * job.pages_stride[0] : nullptr;
    int64_t given = job.lengths[b * job.length_stride];
    length = (given != 0 || job.appends) && job.flag.admits(given, job.most_keys) ? given : 0;
    int begin = job.window > 0 && length > job.window ? length - job.window : 0;
    parts = length - begin > job.unparted ? job.parts : 1;
    first = begin + worker * GROUPS, apart = parts * job.cluster * GROUPS;
    has_new = job.appends && length > first && (length - 1 - first) % apart < GROUPS;
    UNROLL for (float &each : top) each = -INFINITY;
  }

  INLINE void check_pages() const {
#pragma unroll 1
    for (int i = threadIdx.x; i * PAGE_KEYS < length; i += STEP_THREADS) {
      job.flag.admits(pages[i * job.pages_stride[1]], job.cache_pages);
    }
  }

  // A key's row of the cache, or -1 if it has a bad page.
  INLINE int place_of(uint32_t key) const {
    if (!pages) return key;
    uint64_t page = pages[key / PAGE_KEYS * job.pages_stride[1]] - 1;
    return page < job.cache_pages ? (int)(page * PAGE_KEYS + key % PAGE_KEYS) : -1;
  }

  INLINE int key_at(int from, int n) const { return from + n * apart + threadIdx.x / GROUP; }

  // The row group's keys in the turn that starts at `from`; -1 for one that it does not see. It has
  // no branch, so that its loads are in flight together.
  INLINE void find(int from, int (&places)[AHEAD]) const {
    UNROLL for (int n = 0; n < AHEAD; n++) {
      int key = min(key_at(from, n), length - 1), place = place_of(key);
      bool is_hidden = FORM & MAY_CHANGE_SCORES && job.mask.data &&
                       !job.mask.at(b, h)[key * job.mask.stride[3]];
      places[n] = is_hidden || key_at(from, n) >= length ? -1 : place;
    }
  }

  INLINE void fetch(Stored (&to)[AHEAD], const char *rows, int stride,
                    const int (&places)[AHEAD]) const {
    __builtin_assume(__isGlobal(rows));
    UNROLL for (int n = 0; n < AHEAD; n++) {
      to[n] = {};
      if (places[n] >= 0 && at < job.width) {
        to[n] = *(const Stored *)(rows + (int64_t)places[n] * stride);
      }
    }
  }

  // Asks the L2 cache for the turns after the first.
  INLINE void warm() const {
#pragma unroll 1
    for (int turn = 1; turn <= job.warm && first + turn * AHEAD * apart < length; turn++) {
      int places[AHEAD];
      find(first + turn * AHEAD * apart, places);
      UNROLL for (int64_t place : places) {
        if (place < 0 || at >= job.width) continue;
        asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(
                         key_rows + place * (int)job.keys.stride[2]),
                     "l"(value_rows + place * (int)job.values.stride[2]));
      }
    }
  }

  INLINE void score(float (&scores)[HEADS], const Stored &key, bool is_seen) const {
    UNROLL for (int head = 0; head < HEADS; head++) {
      float total = 0;
      UNROLL for (int i = 0; i < WIDE; i++) total += q[head][i] * key[i];
      UNROLL for (int gap = 1; gap < GROUP; gap *= 2) total += __shfl_xor_sync(~0U, total, gap);
      scores[head] = is_seen ? total * job.scale : -INFINITY;
    }
  }

  // Turns scores into weights. A warp's row groups keep one top, so that their mixtures add up.
  INLINE void weigh(float (&scores)[AHEAD][HEADS]) {
    if (FORM & MAY_CHANGE_SCORES && job.softcap > 0) {
      UNROLL for (int i = 0; i < AHEAD * HEADS; i++) {
        float &each = scores[i / HEADS][i % HEADS];
        if (each != -INFINITY) each = job.softcap * tanhf(__fdividef(each, job.softcap));
      }
    }
    UNROLL for (int head = 0; head < HEADS; head++) {
      float before = top[head], best = before;
      UNROLL for (int n = 0; n < AHEAD; n++) best = fmaxf(best, scores[n][head]);
      UNROLL for (int gap = GROUP; gap < WARP; gap *= 2) {
        best = fmaxf(best, __shfl_xor_sync(~0U, best, gap));
      }
      float shift = best == -INFINITY ? 0 : best, shrink = power_of_two(before - shift);
      top[head] = best, sum[head] *= shrink;
      UNROLL for (float &each : value[head]) each *= shrink;
      UNROLL for (int n = 0; n < AHEAD; n++) {
        sum[head] += scores[n][head] = power_of_two(scores[n][head] - shift);
      }
    }
  }

  INLINE void mix(const float (&weights)[HEADS], const Stored &row) {
    UNROLL for (int i = 0; i < WIDE; i++) {
      UNROLL for (int head = 0; head < HEADS; head++) value[head][i] += weights[head] * row[i];
    }
  }

  // The next turn's keys are on their way while this turn's values are used, and the reverse.
  INLINE void attend(Stored (&keys)[AHEAD], Stored (&values)[AHEAD], int (&places)[AHEAD],
                     const Stored (&appended)[2][GROUP]) {
#pragma unroll 1
    while (first < length) {
      bool goes_on = first + AHEAD * apart < length;
      UNROLL for (int n = 0; n < AHEAD && has_new && !goes_on; n++) {
        if (key_at(first, n) != length - 1 || places[n] < 0 || at >= job.width) continue;
        keys[n] = appended[0][at / WIDE], values[n] = appended[1][at / WIDE];
      }
      float scores[AHEAD][HEADS];
      UNROLL for (int n = 0; n < AHEAD; n++) score(scores[n], keys[n], places[n] >= 0);
      first += AHEAD * apart;
      if (goes_on) find(first, places), fetch(keys, key_rows, job.keys.stride[2], places);
      weigh(scores);
      UNROLL for (int n = 0; n < AHEAD; n++) mix(scores[n], values[n]);
      if (goes_on) fetch(values, value_rows, job.values.stride[2], places);
    }
  }

  INLINE void offer(float (&of_warp)[HEADS][MIXTURE]) {
    UNROLL for (int head = 0; head < HEADS; head++) {
      UNROLL for (int gap = GROUP; gap < WARP; gap *= 2) {
        sum[head] += __shfl_xor_sync(~0U, sum[head], gap);
        UNROLL for (float &each : value[head]) each += __shfl_xor_sync(~0U, each, gap);
      }
      if (threadIdx.x % WARP == 0) of_warp[head][0] = top[head], of_warp[head][1] = sum[head];
      UNROLL for (int i = 0; i < WIDE; i++) {
        if (threadIdx.x % WARP < GROUP) of_warp[head][2 + at + i] = value[head][i];
      }
    }
  }

  // Calls `visit(head, feature)` for the thread's share of the block's results.
  template <typename Visit>
  static INLINE void each_result(Visit visit) {
    UNROLL for (int from = 0; from < HEADS * WIDTH; from += STEP_THREADS) {
      int i = from + threadIdx.x;
      if (i < HEADS * WIDTH) visit(i / WIDTH, i % WIDTH);
    }
  }

  INLINE float *partial(int head) const {
    return job.partials + ((int64_t)unit * HEADS + head) * job.parts * MIXTURE;
  }

  INLINE void write(int head, int feature, Mixed mixed) const {
    float result = mixed.sum == 0 ? 0 : __fdividef(mixed.value, mixed.sum);
    if (feature < job.width) Stored::write_one(job.out.at(b, h + head), feature, result);
  }

  // Gives a part's mixture to whoever joins the parts.
  INLINE void deliver(int head, int feature, Mixed mixed) const {
    if (parts == 1) return write(head, feature, mixed);
    float *to = partial(head) + part * MIXTURE;
    if (feature == 0) to[0] = mixed.top, to[1] = mixed.sum;
    to[2 + feature] = mixed.value;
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

  INLINE void finish(Inbox inbox) {
    __shared__ float of_warp[STEP_WARPS][HEADS][MIXTURE], of_block[LARGEST_CLUSTER][HEADS][MIXTURE];
    offer(of_warp[threadIdx.x / WARP]);
    __syncthreads();
    each_result([&](int head, int feature) {
      auto mixed = Mixed::of<STEP_WARPS>(of_warp[0][head], STEP_WARPS, HEADS * MIXTURE, feature);
      if (job.cluster == 1) return deliver(head, feature, mixed);
      float *to = of_block[rank][head];
      if (feature == 0) inbox.send(to[0], mixed.top), inbox.send(to[1], mixed.sum);
      inbox.send(to[2 + feature], mixed.value);
    });
    if (rank > 0) return;
    if (job.cluster > 1) {
      inbox.await();
      each_result([&](int head, int feature) {
        deliver(head, feature,
                Mixed::of<LARGEST_CLUSTER>(of_block[0][head], job.cluster, HEADS * MIXTURE, feature));
      });
    }
    if (parts > 1) join_parts();
  }

  // A warp makes each query, and two more make the new key and value and store them.
  template <typename Hole>
  INLINE void prepare(const Hole &hole, Stored (&appended)[2][GROUP]) {
    static_assert(HEADS + 2 <= STEP_WARPS, "a warp for each");
    __shared__ __align__(16) float rows[HEADS + 2][WIDTH];
    int warp = threadIdx.x / WARP, is_value = warp - HEADS;
    if (warp < HEADS) {
      hole.query(b, h + warp, rows[warp]);
    } else if (warp < HEADS + 2 && has_new) {
      int64_t place = place_of(length - 1);
      char *to = is_value ? value_rows + place * job.values.stride[2]
                          : key_rows + place * job.keys.stride[2];
      is_value ? hole.value(b, h / job.sharers, rows[warp]) : hole.key(b, h / job.sharers, rows[warp]);
      __syncwarp();
      if (threadIdx.x % WARP < GROUP && at < job.width) {
        Stored piece = appended[is_value][at / WIDE] = Stored::of(rows[warp] + at);
        if (place >= 0 && h % job.sharers == 0) *(Stored *)to = piece;
      }
    }
    await_earlier();
    __syncthreads();
    UNROLL for (int i = 0; i < HEADS * WIDE; i++) {
      q[i / WIDE][i % WIDE] = at < job.width ? rows[i / WIDE][at + i % WIDE] : 0;
    }
  }

  template <typename Hole>
  static INLINE void run(const Step &job, const Hole &hole) {
    __shared__ Stored appended[2][GROUP];
    __shared__ uint64_t barrier;
    if (!(job.debug & 2)) admit_next();
    if (!(FORM & IS_EARLY)) await_earlier();
    if (job.debug & 1) return await_earlier();
    StepBlock block(job);
    if (block.part >= block.parts) return;
    Inbox inbox = {{(uint32_t)__cvta_generic_to_shared(&barrier)}};
    if (job.cluster > 1) inbox.open(job.cluster * HEADS * MIXTURE * sizeof(float));
    Stored keys[AHEAD], values[AHEAD];
    int places[AHEAD];
    if (block.length > 0) {
      block.find(block.first, places);
      block.fetch(keys, block.key_rows, job.keys.stride[2], places);
      block.fetch(values, block.value_rows, job.values.stride[2], places);
    }
    if (FORM & IS_EARLY) block.warm();
    if (block.pages && block.h == 0 && block.part + block.rank == 0) block.check_pages();
    block.prepare(hole, appended);
    if (job.debug & 2) admit_next();
    if (job.debug & 4) return;
    if (!(job.debug & 8)) block.attend(keys, values, places, appended);
    block.finish(inbox);
  }
};
