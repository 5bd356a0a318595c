// A block makes one tile of a product, over one part of its depth. Operands are lines by depth:
// side 0 has the result's rows, and side 1 its columns. DOWN by ACROSS workers each hold HIGH by
// WIDE pieces of M by N. A worker is a subgroup if it has matrices of Half, and otherwise a thread.
const uvec2 TILE = uvec2(DOWN * HIGH * M, ACROSS * WIDE * N), PACKS = TILE * DEPTH / LANES;
#define PASTE(x, y) x##y
#define NAMED(x, y) PASTE(x, y)
#define Pack NAMED(Bytes, PACK_BYTES)
#define EACH_PIECE UNROLL for (int i = 0; i < HIGH; i++) UNROLL for (int j = 0; j < WIDE; j++)
Index batch, part, corner[2], limit[2], first, past;

// The line and depth of a thread's pack. Short rows are dealt out so as to meet different banks.
uvec2 spot_of(const int side, const int p) {
  const uint across = (IS_DEEP[side] ? DEPTH : TILE[side]) / LANES, me = threadIdx.x % THREADS;
  const uint i = (across == 4 ? me & ~28 | me << 2 & 16 | me >> 1 & 12 : me) + p * THREADS % across;
  const uvec2 spot = uvec2(i / across + p * THREADS / across, i % across * LANES);
  return IS_DEEP[side] ? spot : spot.yx;
}

Pack fetch(const int side, const uvec2 spot) {
  Index strides[2][3] = {{batch1, line1, depth1}, {batch2, line2, depth2}};
  if (IS_PACKED[side]) strides[side][IS_DEEP[side] ? 2 : 1] = 1;
  Pack pack = {};
  UNROLL for (int lane = 0; lane < (IS_PACKED[side] ? 1 : LANES); lane++) {
    Index line = corner[side] + spot.x + (IS_DEEP[side] ? 0 : lane);
    Index at = first + spot.y + (IS_DEEP[side] ? lane : 0);
    if (line >= limit[side] || at >= past || IS_PADDING) continue;
    at = batch * strides[side][0] + line * strides[side][1] + at * strides[side][2];
    const uint64_t address = (side == 0 ? left_data : right_data) + uint64_t(at) * SIZE;
    if (IS_PACKED[side]) pack = NAMED(load, PACK_BYTES)(address);
    else NAMED(PUT, SIZE)(pack, lane, NAMED(load, SIZE)(address));
  }
  return pack;
}

void finish(const uint down, const uint across, real4 x) {
  const Index row = corner[0] + down, column = corner[1] + across;
  if (row >= limit[0] || column >= columns) return;
  const Index at = part * part_stride + batch * batch_stride + row * row_stride + column;
  NAMED(Bytes, RESULT_BYTES) pack = {};
  UNROLL for (int lane = 0; lane < 4; lane++) if (IS_PACKED[2] || column + lane < columns) {
    const real value = x[lane] * scale + ADDED;
    if (IS_PACKED[2]) NAMED(PUT, RESULT_SIZE)(pack, lane, NAMED(RESULT, _bits)(value));
    else set_result(at + lane, value);
  }
  if (IS_PACKED[2]) NAMED(store, RESULT_BYTES)(result_data + uint64_t(at) * RESULT_SIZE, pack);
}

#ifdef Half
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#define Piece coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
// A tile lies as its operand does, with a spare pack after each row. At the end, strips of sums do.
const uvec2 PITCH = uvec2(IS_DEEP.x ? DEPTH : TILE.x, IS_DEEP.y ? DEPTH : TILE.y) / 8 + 1;
const uvec2 AREA = PACKS / (PITCH - 1) * PITCH;
const uint STRIP = WIDE * N / 4;
shared uvec4 tiles[max(STAGES * (AREA.x + AREA.y), DOWN * ACROSS * M * (STRIP + 1))];
Piece sums[HIGH][WIDE];
#define AT(side, line, k) (stage * (AREA.x + AREA.y) + side * AREA.x + \
  (IS_DEEP[side] ? (line) * PITCH[side] + (k) / 8 : (k) * PITCH[side] + (line) / 8))
#define stash(side, stage, spot, pack) tiles[AT(side, spot.x, spot.y)] = pack
#define ROW (gl_SubgroupID / ACROSS * HIGH + i) * M
#define COLUMN (gl_SubgroupID % ACROSS * WIDE + j) * N

void multiply(const uint stage, const int k) {
  coopmat<Half, gl_ScopeSubgroup, M, K, gl_MatrixUseA> x[HIGH];
  coopmat<Half, gl_ScopeSubgroup, K, N, gl_MatrixUseB> y[WIDE];
  EACH_PIECE {
    if (j == 0) coopMatLoad(x[i], tiles, AT(0, ROW, k), PITCH.x, int(!IS_DEEP.x));
    if (i == 0) coopMatLoad(y[j], tiles, AT(1, COLUMN, k), PITCH.y, int(IS_DEEP.y));
    sums[i][j] = coopMatMulAdd(x[i], y[j], sums[i][j]);
  }
}

void write(const int i) {
  const uint own = gl_SubgroupID * M * (STRIP + 1), j = 0;
  barrier();
  UNROLL for (int j = 0; j < WIDE; j++)
    coopMatStore(sums[i][j], tiles, own + j * N / 4, STRIP + 1, 0);
  barrier();
  UNROLL for (uint turn = 0; turn < M * STRIP; turn += WARP) {
    const uint at = turn + gl_SubgroupInvocationID % WARP, down = at / STRIP;
    finish(ROW + down, COLUMN + at % STRIP * 4, uintBitsToFloat(tiles[own + at + down]));
  }
}
#else
#define Piece real4
shared real4 tiles[STAGES][DEPTH][(TILE.x + TILE.y) / 4 + 1];
Piece sums[HIGH][WIDE];
#define ROW (i / 4 * DOWN + threadIdx.x / ACROSS)
#define COLUMN (j * ACROSS + threadIdx.x % ACROSS)

void stash(const int side, const uint stage, const uvec2 spot, const Pack pack) {
  real4 x;
  UNROLL for (int i = 0; i < 4; i++) x[i] = NAMED(KIND, _of)(NAMED(LANE, SIZE)(pack, i));
  const uint at = (side * TILE.x + spot.x) / 4;
  if (!IS_DEEP[side]) tiles[stage][spot.y][at] = x;
  else UNROLL for (int k = 0; k < 4; k++) tiles[stage][spot.y + k][at][spot.x % 4] = x[k];
}

void multiply(const uint stage, const int k) {
  EACH_PIECE {
    const real4 x = tiles[stage][k][ROW];
    sums[i][j] += x[i % 4] * tiles[stage][k][TILE.x / 4 + COLUMN];
  }
}

void write(const int i) {
  UNROLL for (int j = 0; j < WIDE; j++) finish(ROW * 4 + i % 4, COLUMN * 4, sums[i][j]);
}
#endif

// Tiles go down bands of eight, so that those which run together share both operands.
void find_tile(const uint block) {
  const Index tile = block % (tiles_down * tiles_across), within = tile % (8 * tiles_across);
  const Index top = tile / (8 * tiles_across) * 8, high = min(tiles_down - top, 8);
  corner[0] = (top + within % high) * TILE.x, corner[1] = within / high * TILE.y;
  batch = block / (tiles_down * tiles_across), part = batch % parts, batch /= parts;
  limit[0] = rows, limit[1] = columns, first = 0, past = depth;
#ifdef starts  // Group g's tiles start g after that of its first row, which leaves room for all.
  for (Index end = groups; CUTS_ROWS && batch + 1 < end;) {
    const Index middle = (batch + end) / 2;
    if (starts(middle) / TILE.x + middle <= corner[0] / TILE.x) batch = middle;
    else end = middle;
  }
  const Index start = Index(starts(batch)), end = max(Index(starts(batch + 1)), start);
  if (CUTS_ROWS) corner[0] += start % TILE.x - batch * TILE.x, limit[0] = end;
  else first = start, past = end;
#endif
  const Index share = (past - first + parts * DEPTH - 1) / (parts * DEPTH) * DEPTH;
  first += part * share, past = corner[0] < limit[0] ? min(past, first + share) : first;
}

// The next step's packs are on their way while this one's are multiplied.
#define EACH_SPOT UNROLL for (int side = 0; side < 2; side++) \
  UNROLL for (int p = 0; p < PACKS[side] / THREADS; p++)
void run(const uint block) {
  find_tile(block);
  EACH_PIECE sums[i][j] = Piece(0);
  Pack packs[2][max(PACKS.x, PACKS.y) / THREADS];
  EACH_SPOT packs[side][p] = fetch(side, spot_of(side, p));
  ROLLED for (uint stage = 0; first < past; stage ^= STAGES - 1) {
    if (STAGES == 1) barrier();
    EACH_SPOT stash(side, stage, spot_of(side, p), packs[side][p]);
    barrier();
    first += DEPTH;
    EACH_SPOT packs[side][p] = fetch(side, spot_of(side, p));
    LOOP for (int k = 0; k < DEPTH; k += K) multiply(stage, k);
  }
  LOOP for (int i = 0; i < HIGH; i++) write(i);
}
