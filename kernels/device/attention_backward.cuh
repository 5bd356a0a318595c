// Attention's backward pass. One kernel owns queries and another owns keys, and each makes the
// weights again. That costs seven products in place of five, and needs no atomic additions.
#pragma once

#include "device/scores.cuh"

// What the first kernel leaves for the second about each query. Rows are padded to whole squares.
struct alignas(16) Note {
  float offset;  // a weight is 2^(factor (score - top) + offset)
  float along;   // the output's product with its gradient
  float top;     // which is 0 and not stored, unless the mask adds
};

template <typename Mask>
constexpr int NOTE_BYTES = Mask::ADDS == NEVER ? 8 : 16;

// Turns the products of a square into its weights, and the weights' gradient `ds` into that of the
// scaled products. Both are still being multiplied. `note(n, i)` gives the query's.
template <typename F, typename Mask, bool BY_KEY, typename NoteOf>
INLINE Sums<SQUARE> differentiate(const Share<F, Mask, BY_KEY> &share, Draw draw, Sums<SQUARE> &s,
                                  Sums<SQUARE> &ds, NoteOf note) {
  constexpr bool IS_SHAPED = Share<F, Mask, BY_KEY>::IS_SHAPED;
  const Attention &job = share.job;
  bool is_cut = share.is_cut();
  uint32_t hidden = is_cut ? share.hidden() : 0;
  finish<1>(s);
  Sums<SQUARE> p;
  auto weigh = [&](float factor) {
    EACH_SUM(n, i, SQUARE) {
      float score = Mask::ADDS == NEVER ? s.value[n][i] : s.value[n][i] - note(n, i).top;
      p.value[n][i] = power_of_two(score * factor + note(n, i).offset);
    }
  };
  if (!IS_SHAPED) weigh(job.scale * LOG2_E);
  finish(ds);
  uint32_t dropped = 0;
  if (uses<F::DROPS>(job.key)) {
    share.each_kept(draw, [&](int n, int i, bool is_kept) {
      ds.value[n][i] = is_kept ? ds.value[n][i] * job.gain : 0;
      if (!is_kept) dropped |= 1U << (4 * n + i);
    });
  }
  EACH_SUM(n, i, SQUARE) ds.value[n][i] -= note(n, i).along;
  if (IS_SHAPED) {
    share.shape(s, [&](int n, int i, float derivative) { ds.value[n][i] *= derivative; });
    weigh(LOG2_E);
  }
  if (is_cut) replace(p, hidden, 0);
  EACH_SUM(n, i, SQUARE) ds.value[n][i] *= p.value[n][i];
  if (BY_KEY && F::DROPS != NEVER) replace(p, dropped, 0);
  return p;
}

template <typename F, typename Mask>
struct ForQueries {
  static constexpr int THREADS = GROUP, STAGE = 2 * F::TILE_BYTES;
  static constexpr int RESIDENT = F::D > 64 || !HOPPER ? 2 : F::SKIPS || F::CAPS != NEVER ? 3 : 4;

  static INLINE Note make_note(const Attention &job, int b, int h, int row) {
    int64_t head = b * job.H + h, at = head * job.T + row;
    Note note = {-INFINITY, 0, 0};
    if (row < job.T) {
      bool has_two = uses<Mask::ADDS>(job.masking >= ADDED_MASK);
      note.top = has_two ? job.lse[2 * at] : 0;
      note.offset = -job.lse[has_two ? 2 * at + 1 : at] * LOG2_E;
      UNROLL for (int first = 0; first < F::D; first += 4 * WIDE) {
        int column = first + threadIdx.x % 4 * WIDE;
        if (column >= job.width) break;
        uint4 y = *(const uint4 *)(job.y.at(b, h, row) + 2 * column);
        uint4 g = *(const uint4 *)(job.upstream.at(b, h, row) + 2 * column);
        uint32_t ys[] = {y.x, y.y, y.z, y.w}, gs[] = {g.x, g.y, g.z, g.w};
        UNROLL for (int i = 0; i < 4; i++) {
          float2 left = decode_pair(F::HALF, ys[i]), right = decode_pair(F::HALF, gs[i]);
          note.along += left.x * right.x;
          note.along += left.y * right.y;
        }
      }
    }
    note.along = row_sum(note.along);
    char *to = (char *)job.notes + (head * job.down * SQUARE + row) * NOTE_BYTES<Mask>;
    if (my_column() == 0 && F::left() == 0) {
      *(float2 *)to = {note.offset, note.along};
      if (Mask::ADDS != NEVER) ((float2 *)to)[1] = {note.top, 0};
    }
    return note;
  }

  static INLINE void store_gradients(const Share<F, Mask, false> &share, const Sums<SQUARE> &ds) {
    const Attention &job = share.job;
    float *head = job.dmask + (int64_t)(share.b * job.H + share.h) * job.T * job.S;
    EACH_SUM(n, i, SQUARE) {
      int row = share.query_of(n, i), column = share.key_of(n, i);
      if (row < job.T && column < job.S) head[(int64_t)row * job.S + column] = ds.value[n][i];
    }
  }

  static INLINE void run(const Attention &job, const Mask &mask) {
    int head, rank;
    job.schedule.find(blockIdx.x, head, rank);
    int b = head / job.H, h = head % job.H, g = h / (job.H / job.G);
    int first = (job.schedule.tiles - 1 - rank) * SQUARE,
        end = job.last_key(first + SQUARE - 1) + 1;
    Tile keys = {shared_start(), SQUARE * ROW_BYTES}, values = keys.moved(F::TILE_BYTES);
    Tile queries = keys.moved(2 * STAGE), upstream = values.moved(2 * STAGE);
    auto state_of = [&](int key) { return job.state_of<F>(b, h, first, key); };
    Loader<F::D, THREADS> loader(keys.start + 3 * STAGE);
    int key = F::SKIPS ? max(first + job.band.low, 0) / SQUARE * SQUARE : 0;
    key = next_square<F>(key, end, state_of);
    loader.batch([&] {
      load_queries(loader, job, queries, b, h, first);
      if (key < end) load_keys(loader, job, keys, b, g, key);
    });
    Note notes[2];
    UNROLL for (int r = 0; r < 2; r++) notes[r] = make_note(job, b, h, first + my_row() + 8 * r);

    Draw draw = uses<F::DROPS>(job.key) ? draw_open(job.key, job.draw) : Draw();
    Sums<F::W> dq = {};
    for (int stage = 0; key < end; stage ^= STAGE) {
      Share<F, Mask, false> share = {job, mask, b, h, first, key, state_of(key)};
      loader.await();
      Sums<SQUARE> s, ds;
      multiply<F::HALF, F::D, K_ACROSS, K_ACROSS>(s, queries, keys.moved(stage), false);
      multiply<F::HALF, F::D, K_ACROSS, K_ACROSS>(ds, upstream, values.moved(stage), false);
      key = next_square<F>(key + SQUARE, end, state_of);
      loader.batch([&] {
        if (key < end) load_keys(loader, job, keys.moved(stage ^ STAGE), b, g, key);
      });
      differentiate(share, draw, s, ds, [&](int, int i) { return notes[i / 2]; });
      if (Mask::ADDS != NEVER && job.dmask && F::left() == 0) store_gradients(share, ds);
      Halves<SQUARE> gradients = to_halves<F::HALF>(ds);
      multiply<F::HALF, K_DOWN>(dq, gradients, keys.moved(stage).from_panel(F::left() / PANEL),
                                true);
      finish(dq);
    }
    EACH_SUM(n, i, F::W) dq.value[n][i] *= job.scale;
    loader.await();
    store_sums<F::HALF>(dq, queries, job.dq.at(b, h, first) + 2 * F::left(), job.dq.row,
                        job.T - first, job.width - F::left());
  }
};

// The rows of its squares are keys. It goes through every head that shares them.
template <typename F, typename Mask>
struct ForKeys {
  static constexpr int THREADS = GROUP,
                       RESIDENT = F::D == 64 && HOPPER && Mask::ADDS == NEVER ? 3 : 2;
  static constexpr int STAGE = 2 * F::TILE_BYTES, NOTES_BYTES = SQUARE * NOTE_BYTES<Mask>;

  static INLINE Note read_note(uint32_t notes, int n, int i) {
    uint32_t at = notes + (8 * n + my_column()) * NOTE_BYTES<Mask>;
    if (Mask::ADDS != NEVER) return shared_at<Note>(at + i % 2 * sizeof(Note));
    float4 two = shared_at<float4>(at);
    return i % 2 ? Note{two.z, two.w, 0} : Note{two.x, two.y, 0};
  }

  static INLINE void run(const Attention &job, const Mask &mask) {
    int shared_head, rank;
    job.schedule.find(blockIdx.x, shared_head, rank);
    int b = shared_head / job.G, g = shared_head % job.G, sharers = job.H / job.G;
    int first = rank * SQUARE, begin = max(first - job.band.high, 0) / SQUARE * SQUARE;
    int end = F::SKIPS ? min(job.T, first + SQUARE - job.band.low) : job.T;
    Tile start = {shared_start(), SQUARE * ROW_BYTES};
    Tile keys = start.moved(2 * STAGE), values = keys.moved(F::TILE_BYTES);
    uint32_t notes = start.start + 3 * STAGE + 16;
    int h = g * sharers, query = begin, past = h + sharers;
    auto state_of = [&](int query) { return job.state_of<F>(b, h, query, first); };
    Loader<F::D, THREADS> loader(start.start + 3 * STAGE);
    auto fetch = [&](int stage, bool is_first) {  // moves on to the first square that is wanted
      while (h < past && (query = next_square<F>(query, end, state_of)) >= end) h++, query = begin;
      loader.batch([&] {
        if (is_first) load_keys(loader, job, keys, b, g, first);
        if (h >= past) return;
        int64_t row = (int64_t)(b * job.H + h) * job.down * SQUARE + query;
        load_queries(loader, job, start.moved(stage * STAGE), b, h, query);
        loader.run(notes + stage * NOTES_BYTES, (char *)job.notes + row * NOTE_BYTES<Mask>,
                   NOTES_BYTES);
      });
    };
    fetch(0, true);

    Draw draw = uses<F::DROPS>(job.key) ? draw_open(job.key, job.draw) : Draw();
    Sums<F::W> dk = {}, dv = {};
    for (int stage = 0; h < past; stage ^= 1) {
      Share<F, Mask, true> share = {job, mask, b, h, query, first, state_of(query)};
      Tile queries = start.moved(stage * STAGE), upstream = queries.moved(F::TILE_BYTES);
      loader.await();
      Sums<SQUARE> s, ds;
      multiply<F::HALF, F::D, K_ACROSS, K_ACROSS>(s, keys, queries, false);
      multiply<F::HALF, F::D, K_ACROSS, K_ACROSS>(ds, values, upstream, false);
      query += SQUARE;
      fetch(stage ^ 1, false);
      auto note = [&](int n, int i) { return read_note(notes + stage * NOTES_BYTES, n, i); };
      Halves<SQUARE> weights = to_halves<F::HALF>(differentiate(share, draw, s, ds, note));
      Halves<SQUARE> gradients = to_halves<F::HALF>(ds);
      multiply<F::HALF, K_DOWN>(dv, weights, upstream.from_panel(F::left() / PANEL), true);
      multiply<F::HALF, K_DOWN>(dk, gradients, queries.from_panel(F::left() / PANEL), true);
      finish(dv, dk);
    }
    EACH_SUM(n, i, F::W) {
      dk.value[n][i] *= job.scale;
      dv.value[n][i] *= job.gain;
    }
    loader.await();
    int rows = job.S - first, columns = job.width - F::left();
    store_sums<F::HALF>(dk, keys, job.dk.at(b, g, first) + 2 * F::left(), job.dk.row, rows,
                        columns);
    store_sums<F::HALF>(dv, values, job.dv.at(b, g, first) + 2 * F::left(), job.dv.row, rows,
                        columns);
  }
};
