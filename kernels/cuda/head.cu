// The steps on either side of a product that leaves e^(logit - target's logit) in place of each
// logit; see lua/neap/compile/head.lua. The operands are bfloat16.
#include "cuda/cross_entropy.cuh"

namespace {

using Wide = Access<float, WIDE, BFLOAT16>;

// A row that is left out has a column of -1, and a logit that makes every term 0.
struct Aim {
  float logit, column;
};

// x [rows, depth] and weight [classes, depth].
struct Factors {
  RowFinder x, weight;
  int depth;

  explicit Factors(const Launch *launch)
      : x(launch->in[2]), weight(launch->in[3]), depth(size_back(launch->in[2], 1)) {}

  // By a whole warp.
  INLINE float logit(int64_t row, int64_t column) const {
    float sum = 0;
    for (int at = threadIdx.x % WARP * WIDE; at < depth; at += WARP * WIDE) {
      auto a = load<float, WIDE>(x[row].data, BFLOAT16, at);
      auto b = load<float, WIDE>(weight[column].data, BFLOAT16, at);
      UNROLL for (int i = 0; i < WIDE; i++) sum += a[i] * b[i];
    }
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) sum += exchange(sum, distance);
    return bfloat16_decode(bfloat16_encode(sum));
  }
};

__global__ void aim(const __grid_constant__ Job job, const __grid_constant__ Factors factors,
                    Aim *aims) {
  int64_t row = team_row(), target = job.target(row);
  Aim found = {target < 0 ? INFINITY : factors.logit(row, target), (float)target};
  if (row < job.rows && threadIdx.x == 0) aims[row] = found;
}

// Past this sum of terms, a row's scale could fall out of bfloat16's range.
constexpr float LARGEST_SUM = 0x1p70F;

// The whole block makes a row's logits again, and from them the gradient of its loss.
__device__ __noinline__ void repair(const Job &job, const Factors &factors, int64_t row,
                                    float *losses) {
  Line<Wide, 1> x = {Wide::typed(job.logits[row])};
  int64_t target = job.target(row);
  for (int64_t column = threadIdx.x / WARP; target >= 0 && column < job.width;
       column += BLOCK / WARP) {
    float logit = factors.logit(row, column);
    if (threadIdx.x % WARP == 0) write_float(x.row.data, BFLOAT16, column, logit);
  }
  __syncthreads();
  Sweeps<Wide, 1> sweep(job.width);
  Pack<float, 2> stats = score(job, row, target, x, sweep, losses);
  write_slopes(job, target >= 0, target, stats, 1.0F, x, sweep, x.row.data);
}

struct Finish {
  const Aim *aims;
  const float *sums;  // [tiles, rows], without the target's term, which is 1
  int tiles;
  const float *factor, *upstream;
  float *losses, *scales;
};

// A block for each WARP rows.
__global__ void __launch_bounds__(BLOCK)
    finish(const __grid_constant__ Job job, const __grid_constant__ Factors factors, Finish at) {
  __shared__ float shares[BLOCK / WARP][WARP];
  int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  int64_t first = (int64_t)blockIdx.x * WARP, row = smaller(first + lane, job.rows - 1);
  float rest = 0;
#pragma unroll 8
  for (int tile = warp; tile < at.tiles; tile += BLOCK / WARP)
    rest += at.sums[tile * job.rows + row];
  shares[warp][lane] = rest;
  __syncthreads();
  rest = 0;
  for (const auto &share : shares) rest += share[lane];
  Aim aim = at.aims[row];
  bool is_mine = first + lane < job.rows, is_counted = aim.column >= 0;
  bool is_sound = is_counted ? rest < LARGEST_SUM && isfinite(aim.logit) : rest == 0;
  if (warp == 0 && is_mine) {
    float g = at.upstream[job.reduction == EACH_LOSS ? row : 0] * *at.factor;
    at.scales[row] = !is_counted ? 0 : is_sound ? g / (1 + rest) : g;
    if (is_sound) at.losses[row] = log1pf(rest);
    if (is_sound && is_counted)
      write_float(job.logits[row].data, BFLOAT16, (int64_t)aim.column, -rest);
  }
  for (unsigned unsound = __ballot_sync(~0U, is_mine && !is_sound); unsound;
       unsound &= unsound - 1) {
    repair(job, factors, first + __ffs(unsound) - 1, at.losses);
  }
}

Error head_aim(const Launch *launch) {
  Job job(launch);
  return start(launch, aim, teams_for(job.rows, WARP, 1), job, Factors(launch),
               (Aim *)launch->out->data);
}

// The factor and a 0, then the losses.
size_t finish_workspace(const Launch *launch) {
  return (2 + array_count(launch->in[1])) * sizeof(float);
}

Error head_finish(const Launch *launch) {
  Job job(launch);
  float *out = (float *)launch->out->data, *factor = (float *)launch->workspace;
  Finish at = {(const Aim *)launch->in[5]->data,   (const float *)launch->in[6]->data,
               (int)launch->in[6]->shape[0],       factor,
               (const float *)launch->in[4]->data, job.reduction == EACH_LOSS ? out : factor + 2,
               (float *)launch->out[1].data};
  TRY(start(launch, total_losses<float>, {1, LARGEST_TEAM}, job, nullptr, factor, nullptr));
  TRY(start(launch, finish, {ceil_div(job.rows, WARP)}, job, Factors(launch), at));
  return start(launch, total_losses<float>, {1, LARGEST_TEAM}, job, at.losses, nullptr, out);
}

}  // namespace

extern const Kernel head_kernels[] = {
    {"head_aim", head_aim}, {"head_finish", head_finish, finish_workspace}, {}};
