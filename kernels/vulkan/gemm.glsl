// A block makes one tile of a product, over one part of its depth; see shaders/gemm.lua. Each operand
// is lines by depth: side 0 has the result's rows, and side 1 its columns. DOWN by ACROSS workers hold
// HIGH by WIDE pieces of M by N each. A worker is a subgroup if it has matrices of Half, else a thread.
const uvec2 TILE = uvec2(DOWN * HIGH * M, ACROSS * WIDE * N);
const uvec2 PACKS = (TILE * DEPTH / LANES + THREADS - 1) / THREADS;  // for each thread
#define PASTE(x, y) x##y
#define NAMED(x, y) PASTE(x, y)
#define Pack NAMED(Bytes, PACK_BYTES)
#define EACH_PIECE UNROLL for (int i = 0; i < HIGH; i++) UNROLL for (int j = 0; j < WIDE; j++)

Index batch, part, corner[2], limit[2], first, past;

// The line and the depth in a tile of a thread's pack. Neighbours in a row of four packs are four
// rows apart, so that they meet different banks.
uvec2 spot_of(const int side, const int p) {
  const uint across = (IS_DEEP[side] ? DEPTH : TILE[side]) / LANES, me = threadIdx.x % THREADS;
  const uint i = (across == 4 ? me & ~28 | me << 2 & 16 | me >> 1 & 12 : me) + p * THREADS % across;
  const uvec2 spot = uvec2(i / across + p * THREADS / across, i % across * LANES);
  return IS_DEEP[side] ? spot : spot.yx;
}

Pack fetch(const int side, const uvec2 spot, const Index start) {
  Index strides[2][3] = {{batch1, line1, depth1}, {batch2, line2, depth2}};
  if (IS_PACKED[side]) strides[side][IS_DEEP[side] ? 2 : 1] = 1;
  Pack pack = {};
  UNROLL for (int lane = 0; lane < (IS_PACKED[side] ? 1 : LANES); lane++) {
    Index line = corner[side] + spot.x + (IS_DEEP[side] ? 0 : lane);
    Index at = start + spot.y + (IS_DEEP[side] ? lane : 0);
    if (line >= limit[side] || at >= past || !UNFOLD) continue;
    at = batch * strides[side][0] + line * strides[side][1] + at * strides[side][2];
    const uint64_t address = (side == 0 ? left_data : right_data) + uint64_t(at) * SIZE;
    if (IS_PACKED[side]) pack = NAMED(load, PACK_BYTES)(address);
    else NAMED(PUT, SIZE)(pack, lane, NAMED(load, SIZE)(address));
  }
  return pack;
}

// Four results, from a place in the tile along its row.
void finish(const uint down, const uint across, real4 x) {
  const Index row = corner[0] + down, column = corner[1] + across;
  if (row >= limit[0] || column >= columns) return;
  const Index at = part * part_stride + batch * batch_stride + row * row_stride + column;
  NAMED(Bytes, RESULT_BYTES) pack = {};
  UNROLL for (int lane = 0; lane < 4; lane++) {
    if (!IS_PACKED[2] && column + lane >= columns) continue;
    const real value = x[lane] * scale + ADDED;
    if (IS_PACKED[2]) NAMED(PUT, RESULT_SIZE)(pack, lane, NAMED(RESULT, _bits)(value));
    else set_result(at + lane, value);
  }
  if (IS_PACKED[2]) NAMED(store, RESULT_BYTES)(result_data + 1UL * at * RESULT_SIZE, pack);
}

#ifdef Half
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#define Matrix(type, down, across, use) coopmat<type, gl_ScopeSubgroup, down, across, use>
// A tile lies as its operand does, with a spare pack after each row. At the end, strips of sums do.
const uvec2 PITCH = uvec2(IS_DEEP.x ? DEPTH : TILE.x, IS_DEEP.y ? DEPTH : TILE.y) / 8 + 1;
const uvec2 AREA = TILE * DEPTH / 8 / (PITCH - 1) * PITCH;
const uint STRIP = WIDE * N / 4;
shared uvec4 tiles[max(STAGES * (AREA[0] + AREA[1]), DOWN * ACROSS * M * (STRIP + 1))];
Matrix(float, M, N, gl_MatrixUseAccumulator) sums[HIGH][WIDE];

uint home_of(const int side, const uint stage, const uvec2 spot) {
  const uvec2 at = IS_DEEP[side] ? spot : spot.yx;
  return stage * (AREA[0] + AREA[1]) + side * AREA[0] + at.x * PITCH[side] + at.y / 8;
}

void stash(const int side, const uint stage, const uvec2 spot, const Pack pack) {
  tiles[home_of(side, stage, spot)] = pack;
}

void clear() { EACH_PIECE sums[i][j] = Matrix(float, M, N, gl_MatrixUseAccumulator)(0); }

#define LOAD(to, side, line) \
  coopMatLoad(to, tiles, home_of(side, stage, uvec2(own[side], 0)) + home_of(side, 0, uvec2(line, k)) \
              - side * AREA[0], PITCH[side], int(IS_DEEP[side]) ^ 1 - side)
void multiply(const uint stage) {
  const uvec2 own = uvec2(gl_SubgroupID / ACROSS * HIGH * M, gl_SubgroupID % ACROSS * WIDE * N);
  UNROLL for (int k = 0; k < DEPTH; k += K) {
    Matrix(Half, M, K, gl_MatrixUseA) x[HIGH];
    Matrix(Half, K, N, gl_MatrixUseB) y[WIDE];
    UNROLL for (int i = 0; i < HIGH; i++) LOAD(x[i], 0, i * M);
    UNROLL for (int j = 0; j < WIDE; j++) LOAD(y[j], 1, j * N);
    EACH_PIECE sums[i][j] = coopMatMulAdd(x[i], y[j], sums[i][j]);
  }
}

void write() {
  const uint own = gl_SubgroupID * M * (STRIP + 1);
  UNROLL for (int i = 0; i < HIGH; i++) {
    barrier();
    UNROLL for (int j = 0; j < WIDE; j++) coopMatStore(sums[i][j], tiles, own + j * N / 4, STRIP + 1, 0);
    barrier();
    LOOP for (uint turn = 0; turn < M * STRIP; turn += WARP) {
      const uint at = turn + gl_SubgroupInvocationID % WARP;
      finish((gl_SubgroupID / ACROSS * HIGH + i) * M + at / STRIP,
             (gl_SubgroupID % ACROSS * STRIP + at % STRIP) * 4,
             uintBitsToFloat(tiles[own + at + at / STRIP]));
    }
  }
}
#else
shared real4 tiles[STAGES][DEPTH][(TILE[0] + TILE[1]) / 4 + 1];
real4 sums[HIGH][WIDE][4];

void stash(const int side, const uint stage, const uvec2 spot, const Pack pack) {
  const uint at = (side * TILE[0] + spot.x) / 4;
  real4 x;
  UNROLL for (int lane = 0; lane < 4; lane++) x[lane] = NAMED(KIND, _of)(NAMED(LANE, SIZE)(pack, lane));
  if (!IS_DEEP[side]) tiles[stage][spot.y][at] = x;
  else UNROLL for (int k = 0; k < 4; k++) tiles[stage][spot.y + k][at][spot.x % 4] = x[k];
}

void clear() { EACH_PIECE sums[i][j] = real4[](real4(0), real4(0), real4(0), real4(0)); }

#define ROW (i * DOWN + threadIdx.x / ACROSS)
#define COLUMN (j * ACROSS + threadIdx.x % ACROSS)
void multiply(const uint stage) {
  LOOP for (int k = 0; k < DEPTH; k++) EACH_PIECE {
    const real4 x = tiles[stage][k][ROW], y = tiles[stage][k][TILE[0] / 4 + COLUMN];
    UNROLL for (int lane = 0; lane < 4; lane++) sums[i][j][lane] += x[lane] * y;
  }
}

void write() {
  EACH_PIECE LOOP for (int lane = 0; lane < 4; lane++)
    finish(ROW * 4 + lane, COLUMN * 4, sums[i][j][lane]);
}
#endif

// Tiles go down bands of eight, so that those which run together share both operands.
void find_tile(const uint block) {
  const uint down = uint((rows + TILE[0] - 1) / TILE[0] + (CUTS_ROWS ? groups : 0));
  const uint across = uint((columns + TILE[1] - 1) / TILE[1]);
  const uint tile = block % (down * across), top = tile / (8 * across) * 8, high = min(down - top, 8);
  corner[0] = Index(top + tile % (8 * across) % high) * TILE[0];
  corner[1] = Index(tile % (8 * across) / high) * TILE[1];
  batch = block / (down * across) / parts, part = block / (down * across) % parts;
  limit[0] = rows, limit[1] = columns, first = 0, past = depth;
#ifdef ends
  const Index total = CUTS_ROWS ? rows : depth;
#define start_of(g) ((g) == 0 ? 0 : (g) == groups ? total : Index(min(ends((g) - 1), total)))
  if (block + threadIdx.x == 0 && ends(groups - 1) != total) raise(flag, BAD_TOTAL, ends(groups - 1), total);
  // Group g's tiles start g after that of its first row, which leaves room for all before them.
  for (Index end = groups; CUTS_ROWS && batch + 1 < end;) {
    const Index middle = (batch + end) / 2;
    if (start_of(middle) / TILE[0] + middle <= corner[0] / TILE[0]) batch = middle;
    else end = middle;
  }
  const Index start = start_of(batch), end = start_of(batch + 1);
  if (CUTS_ROWS) corner[0] += start % TILE[0] - batch * TILE[0], limit[0] = end;
  else first = start, past = end;
#endif
  const Index share = (past - first + parts * DEPTH - 1) / (parts * DEPTH) * DEPTH;
  first += part * share, past = corner[0] < limit[0] ? min(past, first + share) : first;
}

// Loads the packs of the next step while it multiplies those of this one.
#define EACH_SPOT \
  UNROLL for (int side = 0; side < 2; side++) UNROLL for (int p = 0; p < PACKS[side]; p++) \
    if ((p + 1) * THREADS <= TILE[side] * DEPTH / LANES || \
        all(lessThan(spot_of(side, p), uvec2(TILE[side], DEPTH))))
void run(const uint block) {
  find_tile(block);
  clear();
  Pack packs[2][max(PACKS[0], PACKS[1])];
  EACH_SPOT packs[side][p] = fetch(side, spot_of(side, p), first);
  ROLLED for (uint stage = 0; first < past; stage ^= STAGES - 1) {
    if (STAGES == 1) barrier();
    EACH_SPOT stash(side, stage, spot_of(side, p), packs[side][p]);
    barrier();
    first += DEPTH;
    EACH_SPOT packs[side][p] = fetch(side, spot_of(side, p), first);
    multiply(stage);
  }
  write();
}
