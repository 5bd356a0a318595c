// Attention's forward pass, with the softmax taken as the keys go by.
#pragma once

#include "device/scores.cuh"

// For each of a thread's two rows: a score near the largest, and its share of the sum beyond that.
// A weight is 2^(factor (score - top)). `top` moves only when one would pass 2^8, which is seldom.
struct Running {
  float top[2] = {-INFINITY, -INFINITY}, sum[2] = {};
  float offset[2] = {};  // -factor top, unless its rounding would show
  bool is_far = false;   // it would, for some row of the warp
  float shrink[2] = {};  // what the last move of `top` does to the sums so far
  bool has_moved = false;
  bool has_offsets = false;  // every row of the warp has a top, and none is far

  INLINE float shift(int r) const { return top[r] == -INFINITY ? 0 : top[r]; }

  INLINE void move_top(const float (&most)[2], float factor) {
    is_far = false;
    UNROLL for (int r = 0; r < 2; r++) {
      float old = top[r], largest = row_max(most[r]);
      if ((largest - old) * factor > 8) top[r] = largest;
      shrink[r] = power_of_two((old - shift(r)) * factor);
      offset[r] = -shift(r) * factor;
      if (fabsf(offset[r]) > 1024) offset[r] = 0, is_far = true;
      sum[r] *= shrink[r];
    }
    is_far = __any_sync(~0U, is_far);
    has_offsets = !is_far && __all_sync(~0U, fminf(top[0], top[1]) > -INFINITY);
  }

  // Turns scores into weights. `rescale` must follow, before their values are added.
  template <int N>
  INLINE void weigh(Sums<N> &s, float factor) {
    float four[4] = {s.value[0][0], s.value[0][1], s.value[0][2], s.value[0][3]};
    EACH_SUM(n, i, N) if (n > 0) four[i] = fmaxf(four[i], s.value[n][i]);
    float most[2] = {fmaxf(four[0], four[1]), fmaxf(four[2], four[3])};
    has_moved = __any_sync(~0U, fmaxf(most[0] - top[0], most[1] - top[1]) * factor > 8);
    if (has_moved) move_top(most, factor);
    if (is_far) EACH_SUM(n, i, N) s.value[n][i] -= offset[i / 2] == 0 ? shift(i / 2) : 0;
    EACH_SUM(n, i, N) {
      sum[i / 2] += s.value[n][i] = power_of_two(s.value[n][i] * factor + offset[i / 2]);
    }
  }

  // The same with no search for the largest, which is a quarter of the work. It fails, and the
  // weights are void, if one may be too large for float16.
  template <DType HALF, int N>
  INLINE bool weigh_at_once(const Sums<N> &s, float factor, Halves<N> &weights) {
    if (!has_offsets) return false;
    float more[2] = {};
    EACH_SUM(k, i, N / 2) {
      const float *pair = &s.value[2 * k + i / 2][i % 2 * 2];
      float first = power_of_two(pair[0] * factor + offset[i % 2]);
      float second = power_of_two(pair[1] * factor + offset[i % 2]);
      more[i % 2] += first + second;
      weights.word[k][i] = encode_pair(HALF, first, second);
    }
    if (!__all_sync(~0U, more[0] + more[1] < 1 << 15)) return false;
    sum[0] += more[0], sum[1] += more[1];
    return true;
  }

  template <int W>
  INLINE void rescale(Sums<W> &out) const {
    if (has_moved) EACH_SUM(n, i, W) out.value[n][i] *= shrink[i / 2];
  }
};

template <typename F, typename Mask>
struct Forward {
  // Two groups share each tile of keys.
  static constexpr int GROUPS = 2, THREADS = GROUPS * GROUP, QUERIES = GROUPS * SQUARE;
  static constexpr int RESIDENT = HOPPER && F::D <= 128 ? 2 : 1, STAGE = 2 * F::TILE_BYTES;
  using Mine = Share<F, Mask, false>;

  // A scale that is not positive would turn the maximum round.
  static INLINE bool scales_early(const Attention &job) {
    return Mine::IS_SHAPED || !(job.scale > 0);
  }

  // Adds a square's weighted values to `out`, and calls `meanwhile` during the first product.
  template <typename Meanwhile>
  static INLINE void add_square(const Mine &share, Tile queries, Tile keys, Draw draw,
                                Running &running, Sums<F::W> &out, Meanwhile meanwhile) {
    const Attention &job = share.job;
    bool is_cut = share.is_cut();
    uint32_t hidden = is_cut ? share.hidden() : 0;
    Sums<SQUARE> s;
    multiply<F::HALF, F::D, K_ACROSS, K_ACROSS>(s, queries, keys, false);
    meanwhile();
    finish(s);
    if (scales_early(job)) share.shape(s, [](int, int, float) {});
    if (is_cut) replace(s, hidden, -INFINITY);
    running.weigh(s, scales_early(job) ? LOG2_E : job.scale * LOG2_E);
    running.rescale(out);
    if (uses<F::DROPS>(job.key)) {
      share.each_kept(draw, [&](int n, int i, bool is_kept) {
        if (!is_kept) s.value[n][i] = 0;
      });
    }
    Halves<SQUARE> weights = to_halves<F::HALF>(s);
    Tile values = keys.moved(F::TILE_BYTES).from_panel(F::left() / PANEL);
    multiply<F::HALF, K_DOWN>(out, weights, values, true);
    finish(out);
  }

  static INLINE void normalise(const Attention &job, int head, int first, const Running &running,
                               Sums<F::W> &out) {
    UNROLL for (int r = 0; r < 2; r++) {
      float sum = row_sum(running.sum[r]), share = sum == 0 ? 0 : __fdividef(job.gain, sum);
      EACH_SUM(n, i, F::W) if (i / 2 == r) out.value[n][i] *= share;
      int row = first + my_row() + 8 * r;
      if (row >= job.T || my_column() != 0 || F::left() != 0) continue;
      float top = sum == 0 ? 0 : running.top[r] * (scales_early(job) ? 1 : job.scale);
      float rest = sum == 0 ? INFINITY : __logf(sum);
      int64_t at = (int64_t)head * job.T + row;
      if (uses<Mask::ADDS>(job.masking >= ADDED_MASK)) {
        ((float2 *)job.lse)[at] = {top, rest};
      } else {
        job.lse[at] = top + rest;
      }
    }
  }

  static INLINE void run(const Attention &job, const Mask &mask) {
    int head, rank;
    job.schedule.find(blockIdx.x, head, rank);
    int b = head / job.H, h = head % job.H, g = h / (job.H / job.G);
    int group = __shfl_sync(~0U, threadIdx.x / GROUP, 0);
    int first = (job.schedule.tiles - 1 - rank) * QUERIES, mine = first + group * SQUARE;
    int end = job.last_key(first + QUERIES - 1) + 1;
    Tile keys = {shared_start(), SQUARE * ROW_BYTES};
    Tile queries = {keys.start + 2 * STAGE, QUERIES * ROW_BYTES};
    Loader<F::D, THREADS> loader(keys.start + 3 * STAGE);
    auto next = [&](int from) {
      return next_square<F>(from, end, [&](int key) {
        return job.state_of<F>(b, h, first, key) | job.state_of<F>(b, h, first + SQUARE, key);
      });
    };
    int key = next(F::SKIPS ? max(first + job.band.low, 0) / SQUARE * SQUARE : 0);
    loader.batch([&] {
      UNROLL for (int row = 0; row < QUERIES; row += SQUARE)
          loader.rows(queries.from_row(row), job.q, b, h, first + row);
      if (key < end) load_keys(loader, job, keys, b, g, key);
    });
    queries = queries.from_row(group * SQUARE);

    Draw draw = uses<F::DROPS>(job.key) ? draw_open(job.key, job.draw) : Draw();
    Running running;
    Sums<F::W> out = {};
    for (int stage = 0; key < end; stage ^= STAGE) {
      Mine share = {job, mask, b, h, mine, key, job.state_of<F>(b, h, mine, key)};
      loader.await();
      if (!F::SKIPS && key > job.last_key(mine + SQUARE - 1)) break;  // the block's last turn
      auto fetch = [&] {
        key = next(key + SQUARE);
        loader.batch([&] {
          if (key < end) load_keys(loader, job, keys.moved(stage ^ STAGE), b, g, key);
        });
      };
      if (F::SKIPS && __all_sync(~0U, share.state == HIDES_ALL)) {
        fetch();
      } else {
        add_square(share, queries, keys.moved(stage), draw, running, out, fetch);
      }
    }
    normalise(job, head, mine, running, out);
    loader.await();
    store_sums<F::HALF>(out, queries, job.y.at(b, h, mine) + 2 * F::left(), job.y.row, job.T - mine,
                        job.width - F::left());
  }
};
