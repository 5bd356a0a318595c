// A few vectors times a weight whose rows run along the summed dimension. A block has VECTORS of
// them, HEIGHT rows and `span` columns, in steps of COLUMNS. Past the last vector or row it repeats
// that one.
const uint WARPS = THREADS / WARP, PACKS = RUN / 8;
#define row_of(r) (weight_data + uint64_t(min(top + (r), rows - 1)) * stride)
#define x_at(n, at) (x_data + uint64_t(min(first + (n), count - 1) * depth + at) * SIZE(X))

#if RUN == 8 || !STAGED
#define fetch(top, left, end)
#define stash()
#define own_run(r, column) run_at(row_of(r), min(left + column, end - RUN))
#else
// A step's blocks go to shared memory as they are, while the step before it is decoded.
const uint WORDS = COLUMNS / VALUES * BYTES / 16 + (BYTES % 16 > 0 ? 2 : 0);
const uint TURNS = (HEIGHT * WORDS + THREADS - 1) / THREADS;
shared uvec4 staged[TURNS * THREADS];
uvec4 held[TURNS];
#define Place uint
#define read16(at) staged[(at) / 16]
#define read4(at) staged[(at) / 16][(at) / 4 % 4]
#define read2(at) (read4(at) >> ((at) & 2) * 8)
#define start_of(r) (row_of(r) + uint(left) / VALUES * BYTES)
#define own_run(r, column) run_at((r) * WORDS * 16 + (BYTES % 16 > 0 ? uint(start_of(r)) % 16 : 0), column)
#define stash() EACH_OF(turn, TURNS) staged[turn * THREADS + threadIdx.x] = held[turn]

void fetch(Index top, Index left, Index end) {
  UNROLL for (uint turn = 0; turn < TURNS; turn++) {
    const uint i = turn * THREADS + threadIdx.x, r = i / WORDS, at = i % WORDS * 16;
    const uint skew = BYTES % 16 > 0 ? uint(start_of(r)) % 16 : 0;
    if (r < HEIGHT && left < end && at < uint(end - left) / VALUES * BYTES + skew)
      held[turn] = load16(start_of(r) - skew + at);
  }
}
#endif
#include "vulkan/weights.glsl"

#ifndef HALF
shared float of_warps[WARPS][VECTORS][HEIGHT];
#define sum_of(warp, n, r) of_warps[warp][n][r]

void multiply(Index top, Index first, Index begin, Index end) {
  float sums[VECTORS][HEIGHT];
  EACH_OF(n, VECTORS) EACH_OF(r, HEIGHT) sums[n][r] = 0;
  fetch(top, begin, end);
  ROLLED for (Index left = begin; left < end; left += COLUMNS) {
    const Index column = threadIdx.x * RUN;
    Run runs[HEIGHT];
#if STAGED && RUN == 32
    barrier();
    stash();
    fetch(top, left + COLUMNS, end);
    barrier();
#endif
    EACH_OF(r, HEIGHT) runs[r] = own_run(r, column);
#if FENCE
    barrier();
#endif
    if (left + column < end) EACH_OF(p, PACKS) EACH_OF(n, VECTORS) {
      const mat2x4 given = floats_at(X, x_at(n, left + column) + 8 * p * SIZE(X));
#if IDLE
      EACH_OF(r, HEIGHT) sums[n][r] += runs[r].scale.x * uintBitsToFloat(runs[r].bytes[p / 2][p]);
#else
      EACH_OF(r, HEIGHT) sums[n][r] = add_pack(sums[n][r], runs[r], p, given);
#endif
    }
  }
  EACH_OF(n, VECTORS) EACH_OF(r, HEIGHT) {
    const float sum = subgroupAdd(sums[n][r]);
    if (subgroupElect()) of_warps[gl_SubgroupID][n][r] = sum;
  }
}
#else
// With cooperative matrices of M x N x K. The tile holds 256 columns of the rows and then of the
// vectors, as HALF, with the packs of a run far apart so that no two writes share a bank.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
const uint RUNS = 256 / RUN, PITCH = 33;
shared uvec4 tile[(HEIGHT + VECTORS) * PITCH];
#define Matrix(type, down, across, use) coopmat<type, gl_ScopeSubgroup, down, across, use>
#define sums_at(warp, n, r) (((warp) * VECTORS + (n)) * HEIGHT + (r)) / 4
#define sum_of(warp, n, r) uintBitsToFloat(tile[sums_at(warp, n, r)][(r) % 4])
#define EACH_VECTOR EACH_OF(i, VECTORS * 32 / THREADS)
#define VECTOR ((i * THREADS + threadIdx.x) / 32)
#define EACH_SUM EACH_OF(i, HEIGHT / M) EACH_OF(j, VECTORS / N)

// A bfloat16 is cut from a float that is about half a last place too large, which costs nothing.
const float GAIN = X == bfloat16 ? 1 + 0.36 / 128 : 1;
uvec2 halves(vec4 x) {
  if (X == float16) return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
  return floatBitsToUint(x.xz) >> 16 | floatBitsToUint(x.yw) & 0xffff0000u;
}

void multiply(Index top, Index first, Index begin, Index end) {
  Matrix(float, M, N, gl_MatrixUseAccumulator) sums[HEIGHT / M][VECTORS / N];
  EACH_SUM sums[i][j] = Matrix(float, M, N, gl_MatrixUseAccumulator)(0);
  fetch(top, begin, end);
  stash();
  ROLLED for (Index left = begin; left < end; left += 256) {
    uvec4 vectors[VECTORS * 32 / THREADS];
    const Index column = left + threadIdx.x % RUNS * RUN + threadIdx.x % 32 / RUNS * 8;
    EACH_VECTOR vectors[i] = column < end ? load16(x_at(VECTOR, column)) : uvec4(0);
    fetch(top, left + 256, end);
    barrier();
    EACH_OF(turn, HEIGHT * RUNS / THREADS) {
      const uint r = (turn * THREADS + threadIdx.x) / RUNS, at = threadIdx.x % RUNS;
      const Run own = own_run(r, at * RUN);
      EACH_OF(p, PACKS) {
        const mat2x4 values = pack_of(own, p, GAIN);
        tile[r * PITCH + p * RUNS + at] = uvec4(halves(values[0]), halves(values[1]));
      }
      if (left + at * RUN >= end) EACH_OF(p, PACKS) tile[r * PITCH + p * RUNS + at] = uvec4(0);
    }
    EACH_VECTOR tile[(HEIGHT + VECTOR) * PITCH + threadIdx.x % 32] = vectors[i];
    barrier();
    for (uint k = 0; k < 256 / K / WARPS; k++) EACH_SUM {
      Matrix(HALF, M, K, gl_MatrixUseA) weights;
      Matrix(HALF, K, N, gl_MatrixUseB) given;
      const uint at = (k * WARPS + gl_SubgroupID) * (K / 8);
      coopMatLoad(weights, tile, i * M * PITCH + at, PITCH, gl_CooperativeMatrixLayoutRowMajor);
      coopMatLoad(given, tile, (HEIGHT + j * N) * PITCH + at, PITCH,
                  gl_CooperativeMatrixLayoutColumnMajor);
      sums[i][j] = coopMatMulAdd(weights, given, sums[i][j]);
    }
    stash();
  }
  barrier();
  EACH_SUM coopMatStore(sums[i][j], tile, sums_at(gl_SubgroupID, j * N, i * M), HEIGHT / 4,
                        gl_CooperativeMatrixLayoutColumnMajor);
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
