// Attention's forward pass, with the softmax taken as the keys go by.
#include "cuda/attention.cuh"

namespace {

// Two groups share each tile of keys.
enum { GROUPS = 2, THREADS = GROUPS * GROUP, QUERIES = GROUPS * SQUARE };

// For each of a thread's two rows: the largest score, and its share of the sum beyond that.
struct Running {
  float top[2] = {-INFINITY, -INFINITY}, sum[2] = {};

  // Turns scores into weights, and shrinks the sums so far to match. A weight is 2^(factor score).
  template <int D>
  INLINE void weigh(Sums<SQUARE> &s, Sums<D> &out, float factor) {
    UNROLL for (int r = 0; r < 2; r++) {
      float most = top[r];
      EACH_SUM(n, i, SQUARE) if (i / 2 == r) most = fmaxf(most, s.value[n][i]);
      most = fmaxf(most, exchange(most, 1));
      most = fmaxf(most, exchange(most, 2));
      float shift = most == -INFINITY ? 0 : most, offset = -shift * factor;
      float shrink = power_of_two((top[r] - shift) * factor);
      if (fabsf(offset) > 1024) {  // its rounding would show
        EACH_SUM(n, i, SQUARE) if (i / 2 == r) s.value[n][i] -= shift;
        offset = 0;
      }
      top[r] = most;
      sum[r] *= shrink;
      EACH_SUM(n, i, SQUARE) {
        if (i / 2 == r) sum[r] += s.value[n][i] = power_of_two(s.value[n][i] * factor + offset);
      }
      EACH_SUM(n, i, D) if (i / 2 == r) out.value[n][i] *= shrink;
    }
  }
};

template <typename F>
__global__ void __launch_bounds__(THREADS, HOPPER ? 2 : 1)
    attend(const __grid_constant__ Attention job, Schedule schedule, Heads y, float *lse) {
  constexpr int D = F::D, STAGE = 2 * F::TILE_BYTES;
  int head, rank;
  schedule.find(head, rank);
  int b = head / job.H, h = head % job.H, g = h / (job.H / job.G);
  int group = __shfl_sync(~0U, threadIdx.x / GROUP, 0);
  int first = (schedule.tiles - 1 - rank) * QUERIES, mine = first + group * SQUARE;
  int end = job.last_key(first + QUERIES - 1) + 1;
  Tile keys = {shared_start(), SQUARE * ROW_BYTES}, values = keys.moved(F::TILE_BYTES);
  Tile queries = {keys.start + 2 * STAGE, QUERIES * ROW_BYTES};
  fill<QUERIES, D, THREADS>(queries, job.q.at(b, h, first), job.q.row, job.T - first, job.width);
  job.fill_keys<D, THREADS>(keys, values, b, g, 0);
  commit_copies();
  queries = queries.from_row(group * SQUARE);

  // A scale that is not positive would turn the maximum round, so it is applied with the mask.
  bool scales_early = !(job.scale > 0);
  float factor = scales_early ? LOG2_E : job.scale * LOG2_E, early = scales_early ? job.scale : 1;
  Draw draw = F::DROPS ? draw_open(job.key, job.draw) : Draw();
  Running running;
  Sums<D> out = {};
  for (int key = 0, stage = 0; key < end; key += SQUARE, stage ^= STAGE) {
    await_copies();
    if (key > job.last_key(mine + SQUARE - 1)) break;  // the block's last turn
    if (key + SQUARE < end) {
      int next = stage ^ STAGE;
      job.fill_keys<D, THREADS>(keys.moved(next), values.moved(next), b, g, key + SQUARE);
      commit_copies();
    }
    Sums<SQUARE> s;
    multiply<F::HALF, D, K_ACROSS, K_ACROSS>(s, queries, keys.moved(stage), false);
    finish(s);
    if (key + SQUARE - 1 > job.last_key(mine) || scales_early) {
      EACH_SUM(n, i, SQUARE) {
        int last = job.last_key(mine + my_row() + i / 2 * 8) - key - my_column();
        s.value[n][i] = 8 * n + i % 2 <= last ? s.value[n][i] * early : -INFINITY;
      }
    }
    running.weigh(s, out, factor);
    if (F::DROPS) {
      each_kept<false>(job, draw, head, mine, key, [&](int n, int i, bool is_kept) {
        if (!is_kept) s.value[n][i] = 0;
      });
    }
    Halves<SQUARE> weights = to_halves<F::HALF>(s);
    multiply<F::HALF, K_DOWN>(out, weights, values.moved(stage), true);
    finish(out);
  }

  UNROLL for (int r = 0; r < 2; r++) {
    float sum = row_sum(running.sum[r]), share = sum == 0 ? 0 : job.gain / sum;
    EACH_SUM(n, i, D) if (i / 2 == r) out.value[n][i] *= share;
    int row = mine + my_row() + 8 * r;
    if (row >= job.T || my_column() != 0) continue;
    float top = running.top[r] * (scales_early ? 1 : job.scale);
    lse[(int64_t)head * job.T + row] = sum == 0 ? INFINITY : top + logf(sum);
  }
  await_copies();
  store_sums<F::HALF>(out, queries, y.at(b, h, mine), y.row, job.T - mine, job.width);
}

Error attention(const Launch *launch) {
  Attention job(launch);
  Schedule schedule(job.B * job.H, ceil_div(job.T, QUERIES), (int64_t)4 * job.S * job.width);
  return with_form(launch, [&](auto form) {
    Grid grid = {schedule.blocks(), THREADS, (4 + GROUPS) * form.TILE_BYTES};
    return start(launch, attend<decltype(form)>, grid, job, schedule, heads_of(launch->out),
                 (float *)launch->out[1].data);
  });
}

}  // namespace

extern const Kernel attention_kernels[] = {
    {"attention", attention},
    {"attention_backward", attention_backward, attention_backward_workspace},
    {}};
