// Attention's backward pass. One kernel owns queries and another owns keys, and each makes the
// weights again. That costs seven products in place of five, and needs no atomic additions.
#include "cuda/attention.cuh"

namespace {

// What the first kernel leaves for the second about each query. Rows are padded to whole squares.
struct Note {
  float offset;  // a weight is 2^(factor score + offset)
  float along;   // the output's product with its gradient
};

struct Gradients {
  Heads y, upstream, dq, dk, dv;
  const float *lse;
  Note *notes;
  int padded;
};

template <typename F>
INLINE Note make_note(const Attention &job, const Gradients &grads, int b, int h, int row) {
  int64_t head = b * job.H + h;
  Note note = {-INFINITY, 0};
  if (row < job.T) {
    note.offset = -grads.lse[head * job.T + row] * LOG2_E;
    UNROLL for (int first = 0; first < F::D; first += 4 * WIDE) {
      int at = first + threadIdx.x % 4 * WIDE;
      if (at >= job.width) break;
      auto y = load<float, WIDE>(grads.y.at(b, h, row), F::HALF, at);
      auto g = load<float, WIDE>(grads.upstream.at(b, h, row), F::HALF, at);
      UNROLL for (int i = 0; i < WIDE; i++) note.along += y[i] * g[i];
    }
  }
  note.along = row_sum(note.along);
  if (my_column() == 0) grads.notes[head * grads.padded + row] = note;
  return note;
}

template <typename F>
__global__ void __launch_bounds__(GROUP, F::D == 64 && HOPPER ? 4 : 2)
    for_queries(const __grid_constant__ Attention job, const __grid_constant__ Gradients grads,
                Schedule schedule) {
  constexpr int D = F::D, STAGE = 2 * F::TILE_BYTES;
  int head, rank;
  schedule.find(head, rank);
  int b = head / job.H, h = head % job.H, g = h / (job.H / job.G);
  int first = (schedule.tiles - 1 - rank) * SQUARE, end = job.last_key(first + SQUARE - 1) + 1;
  Tile keys = {shared_start(), SQUARE * ROW_BYTES}, values = keys.moved(F::TILE_BYTES);
  Tile queries = keys.moved(2 * STAGE), upstream = values.moved(2 * STAGE);
  fill<SQUARE, D, GROUP>(queries, job.q.at(b, h, first), job.q.row, job.T - first, job.width);
  fill<SQUARE, D, GROUP>(upstream, grads.upstream.at(b, h, first), grads.upstream.row,
                         job.T - first, job.width);
  job.fill_keys<D, GROUP>(keys, values, b, g, 0);
  commit_copies();
  Note notes[2];
  UNROLL for (int r = 0; r < 2; r++) notes[r] =
      make_note<F>(job, grads, b, h, first + my_row() + 8 * r);

  float factor = job.scale * LOG2_E;
  Draw draw = F::DROPS ? draw_open(job.key, job.draw) : Draw();
  Sums<D> dq = {};
  for (int key = 0, stage = 0; key < end; key += SQUARE, stage ^= STAGE) {
    await_copies();
    Sums<SQUARE> s, ds;
    multiply<F::HALF, D, K_ACROSS, K_ACROSS>(s, queries, keys.moved(stage), false);
    multiply<F::HALF, D, K_ACROSS, K_ACROSS>(ds, upstream, values.moved(stage), false);
    if (key + SQUARE < end) {
      int next = stage ^ STAGE;
      job.fill_keys<D, GROUP>(keys.moved(next), values.moved(next), b, g, key + SQUARE);
      commit_copies();
    }
    finish<1>(s);
    Sums<SQUARE> p;
    EACH_SUM(n, i, SQUARE)
    p.value[n][i] = power_of_two(s.value[n][i] * factor + notes[i / 2].offset);
    finish(ds);
    if (key + SQUARE - 1 > job.last_key(first)) {
      EACH_SUM(n, i, SQUARE) {
        int last = job.last_key(first + my_row() + i / 2 * 8) - key - my_column();
        if (8 * n + i % 2 > last) p.value[n][i] = 0;
      }
    }
    if (F::DROPS) {
      each_kept<false>(job, draw, head, first, key, [&](int n, int i, bool is_kept) {
        ds.value[n][i] = is_kept ? ds.value[n][i] * job.gain : 0;
      });
    }
    EACH_SUM(n, i, SQUARE) p.value[n][i] *= ds.value[n][i] - notes[i / 2].along;
    Halves<SQUARE> slopes = to_halves<F::HALF>(p);
    multiply<F::HALF, K_DOWN>(dq, slopes, keys.moved(stage), true);
    finish(dq);
  }
  EACH_SUM(n, i, D) dq.value[n][i] *= job.scale;
  await_copies();
  store_sums<F::HALF>(dq, queries, grads.dq.at(b, h, first), grads.dq.row, job.T - first,
                      job.width);
}

enum { NOTES_BYTES = SQUARE * sizeof(Note) };

// The rows of its squares are keys. It goes through every head that shares them.
template <typename F>
__global__ void __launch_bounds__(GROUP, F::D == 64 && HOPPER ? 3 : 2)
    for_keys(const __grid_constant__ Attention job, const __grid_constant__ Gradients grads,
             Schedule schedule) {
  constexpr int D = F::D, STAGE = 2 * F::TILE_BYTES;
  int shared_head, rank;
  schedule.find(shared_head, rank);
  int b = shared_head / job.G, g = shared_head % job.G, sharers = job.H / job.G;
  int first = rank * SQUARE, begin = max(first - job.reach, 0) / SQUARE * SQUARE;
  Tile queries = {shared_start(), SQUARE * ROW_BYTES}, upstream = queries.moved(F::TILE_BYTES);
  Tile keys = queries.moved(2 * STAGE), values = upstream.moved(2 * STAGE);
  uint32_t notes = queries.start + 3 * STAGE;
  auto fill_queries = [&](int stage, int h, int query) {
    fill<SQUARE, D, GROUP>(queries.moved(stage * STAGE), job.q.at(b, h, query), job.q.row,
                           job.T - query, job.width);
    fill<SQUARE, D, GROUP>(upstream.moved(stage * STAGE), grads.upstream.at(b, h, query),
                           grads.upstream.row, job.T - query, job.width);
    const Note *from = grads.notes + (int64_t)(b * job.H + h) * grads.padded + query;
    if (threadIdx.x < SQUARE / 2) {
      copy_chunk(notes + stage * NOTES_BYTES + 16 * threadIdx.x, from + 2 * threadIdx.x);
    }
    commit_copies();
  };
  job.fill_keys<D, GROUP>(keys, values, b, g, first);
  fill_queries(0, g * sharers, begin);

  float factor = job.scale * LOG2_E;
  Draw draw = F::DROPS ? draw_open(job.key, job.draw) : Draw();
  Sums<D> dk = {}, dv = {};
  for (int h = g * sharers, query = begin, stage = 0; h < (g + 1) * sharers; stage ^= 1) {
    await_copies();
    Sums<SQUARE> s, ds;
    multiply<F::HALF, D, K_ACROSS, K_ACROSS>(s, keys, queries.moved(stage * STAGE), false);
    multiply<F::HALF, D, K_ACROSS, K_ACROSS>(ds, values, upstream.moved(stage * STAGE), false);
    bool is_last = query + SQUARE >= job.T;
    int next_h = h + is_last, next_query = is_last ? begin : query + SQUARE;
    if (next_h < (g + 1) * sharers) fill_queries(stage ^ 1, next_h, next_query);
    auto note = [&](int n, int i) {
      float4 two = shared_at<float4>(notes + stage * NOTES_BYTES + (8 * n + my_column()) * 8);
      return i % 2 ? Note{two.z, two.w} : Note{two.x, two.y};
    };
    finish<1>(s);
    Sums<SQUARE> p;
    EACH_SUM(n, i, SQUARE) p.value[n][i] = power_of_two(s.value[n][i] * factor + note(n, i).offset);
    finish(ds);
    if (first + SQUARE - 1 > query + job.reach) {
      EACH_SUM(n, i, SQUARE) {
        int earliest = first + my_row() + i / 2 * 8 - job.reach - query - my_column();
        if (8 * n + i % 2 < earliest) p.value[n][i] = 0;
      }
    }
    auto differentiate = [&](int n, int i, bool is_kept) {
      float slope = !F::DROPS ? ds.value[n][i] : is_kept ? ds.value[n][i] * job.gain : 0;
      ds.value[n][i] = p.value[n][i] * (slope - note(n, i).along);
      if (!is_kept) p.value[n][i] = 0;
    };
    if (F::DROPS) {
      each_kept<true>(job, draw, b * job.H + h, query, first, differentiate);
    } else {
      EACH_SUM(n, i, SQUARE) differentiate(n, i, true);
    }
    Halves<SQUARE> weights = to_halves<F::HALF>(p), slopes = to_halves<F::HALF>(ds);
    multiply<F::HALF, K_DOWN>(dv, weights, upstream.moved(stage * STAGE), true);
    multiply<F::HALF, K_DOWN>(dk, slopes, queries.moved(stage * STAGE), true);
    finish(dv, dk);
    h = next_h;
    query = next_query;
  }
  EACH_SUM(n, i, D) {
    dk.value[n][i] *= job.scale;
    dv.value[n][i] *= job.gain;
  }
  __syncthreads();
  store_sums<F::HALF>(dk, keys, grads.dk.at(b, g, first), grads.dk.row, job.S - first, job.width);
  store_sums<F::HALF>(dv, values, grads.dv.at(b, g, first), grads.dv.row, job.S - first, job.width);
}

}  // namespace

size_t attention_backward_workspace(const Launch *launch) {
  Attention job(launch);
  return (size_t)job.B * job.H * round_up(job.T, SQUARE) * sizeof(Note);
}

Error attention_backward(const Launch *launch) {
  Attention job(launch);
  Gradients grads = {
      heads_of(launch->in[ATTENTION_OUT]), heads_of(launch->in[ATTENTION_UPSTREAM]),
      heads_of(&launch->out[0]),           heads_of(&launch->out[1]),
      heads_of(&launch->out[2]),           (const float *)launch->in[ATTENTION_LSE]->data,
      (Note *)launch->workspace,           (int)round_up(job.T, SQUARE)};
  int64_t row_bytes = 4 * job.width;
  Schedule queries(job.B * job.H, ceil_div(job.T, SQUARE), job.S * row_bytes);
  Schedule keys(job.B * job.G, ceil_div(job.S, SQUARE), job.H / job.G * job.T * row_bytes);
  return with_form(launch, [&](auto form) {
    size_t tiles = 6 * form.TILE_BYTES;
    TRY(start(launch, for_queries<decltype(form)>, {queries.blocks(), GROUP, tiles}, job, grads,
              queries));
    return start(launch, for_keys<decltype(form)>, {keys.blocks(), GROUP, tiles + 2 * NOTES_BYTES},
                 job, grads, keys);
  });
}
