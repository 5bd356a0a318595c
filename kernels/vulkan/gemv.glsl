// A few vectors times a weight whose rows run along the summed dimension. A block has VECTORS of
// them, HEIGHT rows and `span` columns. Past the last vector or row it repeats that one.
#include "vulkan/weights.glsl"
const uint WARPS = THREADS / WARP, PACKS = RUN / 8;
#define row_of(r) (weight_data + uint64_t(min(top + (r), rows - 1)) * stride)
#define x_at(n, at) (x_data + uint64_t(min(first + (n), count - 1) * depth + at) * SIZE(X))

#ifndef HALF
shared float of_warps[WARPS][VECTORS][HEIGHT];
#define sum_of(warp, n, r) of_warps[warp][n][r]

void multiply(Index top, Index first, Index begin, Index end) {
  float sums[VECTORS][HEIGHT];
  EACH_OF(n, VECTORS) EACH_OF(r, HEIGHT) sums[n][r] = 0;
  ROLLED for (Index column = begin + threadIdx.x * RUN; column < end; column += THREADS * RUN) {
    Run runs[HEIGHT];
    EACH_OF(r, HEIGHT) runs[r] = run_at(row_of(r), column);
    EACH_OF(p, PACKS) EACH_OF(n, VECTORS) {
      const mat2x4 given = floats_at(X, x_at(n, column) + 8 * p * SIZE(X));
      EACH_OF(r, HEIGHT) sums[n][r] = add_pack(sums[n][r], runs[r], p, given);
    }
  }
  EACH_OF(n, VECTORS) EACH_OF(r, HEIGHT) sums[n][r] = subgroupAdd(sums[n][r]);
  if (subgroupElect()) of_warps[gl_SubgroupID] = sums;
}
#else
// With cooperative matrices of M x N x K. The tile holds 256 columns of the rows and then of the
// vectors, as HALF, with the packs of a run far apart so that no two writes share a bank.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
const int RUNS = 256 / RUN, PITCH = 33, BY_ROWS = 0, BY_COLUMNS = 1;
shared uvec4 tile[(HEIGHT + VECTORS) * PITCH];
#define Matrix(type, down, across, use) coopmat<type, gl_ScopeSubgroup, down, across, use>
#define sums_at(warp, n, r) (((warp) * VECTORS + (n)) * HEIGHT + (r)) / 4
#define sum_of(warp, n, r) uintBitsToFloat(tile[sums_at(warp, n, r)][(r) % 4])
#define EACH_SUM EACH_OF(i, HEIGHT / M) EACH_OF(j, VECTORS / N)

// A bfloat16 is cut from a float that was made about half a last place too large, at no cost.
const float GAIN = X == bfloat16 ? 1 + 0.36 / 128 : 1;
uvec2 halves(vec4 x) {
  if (X == float16) return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
  return floatBitsToUint(x.xz) >> 16 | floatBitsToUint(x.yw) & 0xffff0000u;
}

void multiply(Index top, Index first, Index begin, Index end) {
  Matrix(float, M, N, gl_MatrixUseAccumulator) sums[HEIGHT / M][VECTORS / N];
  EACH_SUM sums[i][j] = Matrix(float, M, N, gl_MatrixUseAccumulator)(0);
  ROLLED for (Index left = begin; left < end; left += 256) {
    EACH_OF(turn, VECTORS * 32 / THREADS) {
      const uint n = (turn * THREADS + threadIdx.x) / 32, at = threadIdx.x % 32;
      const Index column = left + at % RUNS * RUN + at / RUNS * 8;
      const uvec4 given = column < end && n < count ? load16(x_at(n, column)) : uvec4(0);
      if (n < count) tile[(HEIGHT + n) * PITCH + at] = given;
    }
    EACH_OF(turn, HEIGHT * RUNS / THREADS) {
      const uint r = (turn * THREADS + threadIdx.x) / RUNS, at = threadIdx.x % RUNS;
      const Run own = run_at(row_of(r), min(left + at * RUN, end - RUN));
      EACH_OF(p, PACKS) {
        const mat2x4 values = pack_of(own, p, GAIN);
        tile[r * PITCH + p * RUNS + at] = uvec4(halves(values[0]), halves(values[1]));
      }
      if (left + at * RUN >= end) EACH_OF(p, PACKS) tile[r * PITCH + p * RUNS + at] = uvec4(0);
    }
    barrier();
    for (uint k = 0; k < 256 / K / WARPS; k++) EACH_SUM {
      Matrix(HALF, M, K, gl_MatrixUseA) weights;
      Matrix(HALF, K, N, gl_MatrixUseB) given;
      const uint at = (k * WARPS + gl_SubgroupID) * (K / 8);
      coopMatLoad(weights, tile, i * M * PITCH + at, PITCH, BY_ROWS);
      coopMatLoad(given, tile, (HEIGHT + j * N) * PITCH + at, PITCH, BY_COLUMNS);
      sums[i][j] = coopMatMulAdd(weights, given, sums[i][j]);
    }
    barrier();
  }
  EACH_SUM
    coopMatStore(sums[i][j], tile, sums_at(gl_SubgroupID, j * N, i * M), HEIGHT / 4, BY_COLUMNS);
}
#endif

// `result` is [splits, count, rows]. See ops/quantized.h for interleaved rows.
void run(const uint block) {
  const Index first = block % groups * VECTORS, split = block / groups % splits;
  const Index top = block / groups / splits * HEIGHT;
  multiply(top, first, split * span, min(split * span + span, depth));
  barrier();
  for (uint item = threadIdx.x; item < VECTORS * HEIGHT; item += THREADS) {
    const uint n = item / HEIGHT, r = item % HEIGHT;
    if (first + n >= count || top + r >= rows) continue;
    float sum = 0;
    EACH_OF(warp, WARPS) sum += sum_of(warp, n, r);
    const Index within = head > 0 ? (top + r) % head : 0;
    const Index place = top + r - within + within % 2 * (head / 2) + within / 2;
    const Index at = (split * count + first + n) * pitch + place;
    set_result(at, sum * factor + (split == 0 ? ADDED : 0));
  }
}
