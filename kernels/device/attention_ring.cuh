// Attention on Hopper, with no option but `causal`; see ring.cuh. The arithmetic is that of
// attention.cuh and attention_backward.cuh. A turn starts the products for the next scores together
// with the one that uses the last, also across tiles.
//
// ptxas does not always protect the registers that a running product reads, so an operand gets no
// new value before its `finish`. spec/cuda/attention_spec.lua shows such a race.
#pragma once

#include "device/attention.cuh"
#include "device/ring.cuh"

// Begins a tile of queries. It goes over one square of keys even if it sees none.
template <typename Slot>
INLINE Work fetch_queries(const Attention &job, Slot slot, int head, int rank) {
  int first = (job.schedule.tiles - 1 - rank) * 2 * SQUARE;
  Work w = {head / job.H, head % job.H, first, max(job.last_key(first + 2 * SQUARE - 1) + 1, 1)};
  slot.await_empty();
  slot.work() = w;
  slot.fill(job.q, w.b, w.h, first);
  return w;
}

template <typename F>
struct RingForward {
  using Slots = Ring<F::D>;
  using Slot = typename Slots::Slot;
  static constexpr int KEYS = Slots::ROWS;

  static INLINE void fetch(const Attention &job, Slots &ring, int head, int rank) {
    Slot queries = ring.keep();
    auto [b, h, first, end] = fetch_queries(job, queries, head, rank);
    int g = h / (job.H / job.G);
    for (int key = 0; key < end; key += KEYS) {
      UNROLL for (int i = 0; i < 2; i++) {
        Slot slot = ring.template take<1>();
        slot.await_empty();
        slot.fill(i == 0 ? job.k : job.v, b, g, key);
      }
    }
    ring.template put_back<1>(queries);
  }

  // The groups take turns, so that one's softmax runs beside the other's products.
  static INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group)); }
  static INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group)); }

  static INLINE void store(const Attention &job, Work w, Slot queries, int group,
                           const Running &running, Sums<F::D> &out) {
    int mine = w.first + group * SQUARE;
    Forward<F, NoMask>::normalise(job, w.b * job.H + w.h, mine, running, out);
    store_sums<F::HALF>(out, queries.tile().from_row(group * SQUARE), job.y.at(w.b, w.h, mine),
                        job.y.row, job.T - mine, job.width);
    queries.release();
  }

  static INLINE void compute(const Attention &job, Slots &ring, int group) {
    Sums<F::D> out = {};
    Halves<KEYS> weights = {};
    Running running;
    Work last = {-1};
    Slot last_queries = {}, values = {};
    bool adds = false;
    if (group == 1) pass_turn(group);
    for (;;) {
      Slot queries = ring.keep();
      Work w = queries.await_work();
      if (w.b < 0) break;
      OwnRows<F::HALF, F::D, F::D == 64> q(queries.tile().from_row(group * SQUARE));
      if (last.b < 0) values = queries;  // any slot will do, as the first sum is thrown away
      auto turn = [&](int key, bool is_first) {
        Slot keys = ring.template take<1>();
        Sums<KEYS> s;
        keys.await();
        await_turn(group);
        q.multiply_by(s, keys.tile());
        multiply<F::HALF, K_DOWN>(out, weights, values.tile(), adds);
        pass_turn(group);
        finish<1>(s);
        keys.release();
        UNROLL for (int half = 0; half < 2; half++) {
          Share<F, NoMask, false> share = {
              job, {}, w.b, w.h, w.first + group * SQUARE, key + half * SQUARE};
          if (share.is_cut()) replace(s, share.hidden(), -INFINITY, half * SQUARE);
        }
        float factor = job.scale * LOG2_E;
        Slot next = ring.template take<1>();
        if (is_first) {
          running.weigh(s, factor);
          pin(s);
          next.await();  // its loop keeps ptxas from moving the softmax past `finish`
          finish(out);
          if (last.b >= 0) values.release();
          weights = to_halves<F::HALF>(s);
        } else {
          next.await();
          finish(out);
          values.release();
          if (!running.template weigh_at_once<F::HALF>(s, factor, weights)) {
            running.weigh(s, factor), running.rescale(out);
            weights = to_halves<F::HALF>(s);
          }
        }
        values = next;
      };
      Running done = running;
      running = {};
      turn(0, true);
      if (last.b >= 0) store(job, last, last_queries, group, done, out);
      last = w, last_queries = queries, adds = false;
      for (int key = KEYS; key < w.limit; key += KEYS, adds = true) turn(key, false);
      ring.template put_back<1>(queries);
    }
    if (last.b < 0) return;
    multiply<F::HALF, K_DOWN>(out, weights, values.tile(), adds);
    finish(out);
    store(job, last, last_queries, group, running, out);
  }
};

// What the first kernel of backward leaves for the second about a square of queries; see Note.
struct Notes {
  float offset[SQUARE], along[SQUARE];
};

template <typename F>
struct RingForQueries {
  using Slots = Ring<F::D>;
  using Slot = typename Slots::Slot;

  static INLINE void fetch(const Attention &job, Slots &ring, int head, int rank) {
    Slot queries = ring.keep();
    auto [b, h, first, end] = fetch_queries(job, queries, head, rank);
    int g = h / (job.H / job.G);
    UNROLL for (int i = 0; i < 2; i++) {
      Slot slot = ring.template take<1>();
      slot.await_empty();
      slot.fill(i == 0 ? job.upstream : job.result, b, h, first);
    }
    for (int key = 0; key < end; key += SQUARE) {
      Slot slot = ring.template take<1>();
      slot.await_empty();
      slot.filled().expect(Slots::SLOT_BYTES);
      slot.fill(0, job.k, b, g, key), slot.fill(1, job.v, b, g, key);
    }
    ring.template put_back<1>(queries);
  }

  static INLINE Halves<F::D> take_rows(Slots &ring, int group) {
    Slot slot = ring.template take<1>();
    slot.await();
    Halves<F::D> rows = load_halves<F::D>(slot.tile().from_row(group * SQUARE));
    pin(rows);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // or TMA could overtake the loads
    slot.release();
    return rows;
  }

  // The product of each of a thread's two rows of y and of g.
  static INLINE void find_along(const Halves<F::D> &y, const Halves<F::D> &g, float (&along)[2]) {
    float sums[4] = {};
    EACH_SUM(k, i, F::D / 2) {
      float2 left = decode_pair(F::HALF, y.word[k][i]), right = decode_pair(F::HALF, g.word[k][i]);
      sums[i] += left.x * right.x;
      sums[i] += left.y * right.y;
    }
    UNROLL for (int r = 0; r < 2; r++) along[r] = row_sum(sums[r] + sums[r + 2]);
  }

  static INLINE void store(const Attention &job, Work w, Slot queries, int group, Sums<F::D> &dq) {
    int mine = w.first + group * SQUARE;
    EACH_SUM(n, i, F::D) dq.value[n][i] *= job.scale;
    store_sums<F::HALF>(dq, queries.tile().from_row(group * SQUARE), job.dq.at(w.b, w.h, mine),
                        job.dq.row, job.T - mine, job.width);
    queries.release();
  }

  static INLINE void compute(const Attention &job, Slots &ring, int group) {
    Sums<F::D> dq = {};
    Halves<SQUARE> gradients = {};
    Work last = {-1};
    Slot last_queries = {}, last_keys = {};
    bool adds = false;
    for (;;) {
      Slot queries = ring.keep();
      Work w = queries.await_work();
      if (w.b < 0) break;
      int mine = w.first + group * SQUARE;
      int64_t head = w.b * job.H + w.h;
      float lse[2], along[2];
      UNROLL for (int r = 0; r < 2; r++) {
        int row = mine + my_row() + 8 * r;
        lse[r] = row < job.T ? job.lse[head * job.T + row] : INFINITY;
      }
      Halves<F::D> q = load_halves<F::D>(queries.tile().from_row(group * SQUARE));
      Halves<F::D> g = take_rows(ring, group);
      find_along(take_rows(ring, group), g, along);
      if (last.b < 0) last_keys = queries;  // any slot will do, as the first sum is thrown away
      auto turn = [&](int key) {
        Slot keys = ring.template take<1>();
        Share<F, NoMask, false> share = {job, {}, w.b, w.h, mine, key};
        Sums<SQUARE> s, ds;
        keys.await();
        multiply<F::HALF, K_ACROSS>(s, q, keys.tile(), false);
        multiply<F::HALF, K_ACROSS>(ds, g, keys.tile().from_row(SQUARE), false);
        multiply<F::HALF, K_DOWN>(dq, gradients, last_keys.tile(), adds);
        finish<2>(s);
        EACH_SUM(n, i, SQUARE) {
          s.value[n][i] = power_of_two(s.value[n][i] * (job.scale * LOG2_E) + lse[i / 2] * -LOG2_E);
        }
        if (share.is_cut()) replace(s, share.hidden(), 0);
        pin(s);
        finish<1>(ds);
        EACH_SUM(n, i, SQUARE) s.value[n][i] *= ds.value[n][i] - along[i / 2];
        pin(s), keys.await();  // as in forward
        finish(dq);
        if (key > 0 || last.b >= 0) last_keys.release();
        gradients = to_halves<F::HALF>(s);
        last_keys = keys;
      };
      turn(0);
      if (last.b >= 0) store(job, last, last_queries, group, dq);
      if (mine < job.T && my_column() == 0) {
        Notes &notes = ((Notes *)job.notes)[head * job.down + mine / SQUARE];
        UNROLL for (int r = 0; r < 2; r++) {
          notes.offset[my_row() + 8 * r] = lse[r] * -LOG2_E;
          notes.along[my_row() + 8 * r] = along[r];
        }
      }
      last = w, last_queries = queries, adds = false;
      int key = SQUARE, end = job.last_key(mine + SQUARE - 1) + 1;
      for (; key < end; key += SQUARE, adds = true) turn(key);
      if (key < w.limit) {  // a square that only the other group sees
        Slot keys = ring.template take<1>();
        keys.await(), keys.release();
      }
      ring.template put_back<1>(queries);
    }
    if (last.b < 0) return;
    multiply<F::HALF, K_DOWN>(dq, gradients, last_keys.tile(), adds);
    finish(dq);
    store(job, last, last_queries, group, dq);
  }
};

// The rows of its squares are keys. It goes through every head that shares them.
template <typename F>
struct RingForKeys {
  // Notes come with each slot of queries, and have a shorter ring, as two slots are always kept.
  struct Slots : Ring<F::D> {
    static constexpr int NOTES = Ring<F::D>::SLOTS - 2;
    static constexpr int BYTES = Ring<F::D>::BYTES + NOTES * sizeof(Notes);
    int square = 0;

    INLINE uint32_t next_notes() {
      square = square == NOTES - 1 ? 0 : square + 1;
      return shared_start() + Ring<F::D>::BYTES + square * sizeof(Notes);
    }
  };
  using Slot = typename Slots::Slot;

  static INLINE void fetch(const Attention &job, Slots &ring, int head, int rank) {
    int b = head / job.G, g = head % job.G, sharers = job.H / job.G, first = rank * Slots::ROWS;
    int begin = max(first - job.band.high, 0) / SQUARE * SQUARE;
    Slot keys = ring.keep(), values = ring.keep();
    keys.await_empty();
    keys.work() = {b, g, first, begin};
    keys.fill(job.k, b, g, first);
    values.await_empty();
    values.fill(job.v, b, g, first);
    for (int h = g * sharers; h < (g + 1) * sharers; h++) {
      for (int query = begin; query < job.T; query += SQUARE) {
        Slot slot = ring.template take<2>();
        slot.await_empty();
        slot.filled().expect(Slots::SLOT_BYTES + sizeof(Notes));
        slot.fill(0, job.q, b, h, query), slot.fill(1, job.upstream, b, h, query);
        Notes *notes = (Notes *)job.notes + (int64_t)(b * job.H + h) * job.down + query / SQUARE;
        copy_run(ring.next_notes(), notes, sizeof(Notes), slot.filled());
      }
    }
    ring.template put_back<2>(keys), ring.template put_back<1>(values);
  }

  // Calls visit(n, i, what a row of the notes has for that sum's query).
  template <typename Visit>
  static INLINE void each_note(uint32_t row, Visit visit) {
    UNROLL for (int n = 0; n < SQUARE / 8; n++) {
      float2 two = shared_at<float2>(row + (8 * n + my_column()) * sizeof(float));
      UNROLL for (int i = 0; i < 4; i++) visit(n, i, i % 2 ? two.y : two.x);
    }
  }

  static INLINE void compute(const Attention &job, Slots &ring, int group) {
    for (;;) {
      Slot keys = ring.keep(), values = ring.keep(), last = {};
      Work w = keys.await_work();
      if (w.b < 0) break;
      values.await();
      int mine = w.first + group * SQUARE;
      Tile key_rows = keys.tile().from_row(group * SQUARE);
      Tile value_rows = values.tile().from_row(group * SQUARE);
      OwnRows<F::HALF, F::D, F::D == 64> k(key_rows), v(value_rows);
      Sums<F::D> dk = {}, dv = {};
      for (int h = 0; h < job.H; h += job.G) {
        int query = w.limit;
        if (query + SQUARE - 1 + job.band.high < mine) {  // a square that only the other group sees
          Slot slot = ring.template take<2>();
          ring.next_notes(), slot.await(), slot.release();
          query += SQUARE;
        }
        int begin = query;
        // With one copy of this body, ptxas 13.0 writes over the registers of k and v.
#pragma unroll(F::D == 64 ? 2 : 1)
        for (; query < job.T; query += SQUARE) {
          Slot slot = ring.template take<2>();
          uint32_t notes = ring.next_notes();
          Tile queries = slot.tile(), upstream = queries.from_row(SQUARE);
          Share<F, NoMask, true> share = {job, {}, w.b, w.h, query, mine};
          Sums<SQUARE> s, ds;
          slot.await();
          k.multiply_by(s, queries);
          finish<1>();
          if (query > begin) last.release();
          v.multiply_by(ds, upstream);
          finish<1>(s);
          each_note(notes, [&](int n, int i, float offset) {
            s.value[n][i] = power_of_two(s.value[n][i] * (job.scale * LOG2_E) + offset);
          });
          if (share.is_cut()) replace(s, share.hidden(), 0);
          Halves<SQUARE> weights = to_halves<F::HALF>(s);
          multiply<F::HALF, K_DOWN>(dv, weights, upstream, true);
          finish<1>(ds);
          each_note(notes + sizeof(Notes::offset),
                    [&](int n, int i, float along) { s.value[n][i] *= ds.value[n][i] - along; });
          Halves<SQUARE> gradients = to_halves<F::HALF>(s);
          multiply<F::HALF, K_DOWN>(dk, gradients, queries, true);
          last = slot;
        }
        finish(dk, dv);
        if (query > begin) last.release();
      }
      asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
      EACH_SUM(n, i, F::D) dk.value[n][i] *= job.scale;
      int rows = job.S - mine;
      store_sums<F::HALF>(dk, key_rows, job.dk.at(w.b, w.h, mine), job.dk.row, rows, job.width);
      store_sums<F::HALF>(dv, value_rows, job.dv.at(w.b, w.h, mine), job.dv.row, rows, job.width);
      keys.release(), values.release();
      ring.template put_back<2>(keys), ring.template put_back<1>(values);
    }
  }
};
