// Attention's three passes. A team of 32 threads owns 16 queries or keys, and meets the other side
// in tiles of 16 by 16 scores. There a thread has the 2 queries and 4 keys of one philox value; see
// ops/attention.h. Products and weighted sums of the other side's rows are of two kinds:
//            queries[]     keys[]  weights           FORWARD  BY_QUERY  BY_KEY
//   SCORES   q             k       scores' gradient           dq        dk
//   VALUES   g (upstream)  v       softmax           out                dv
const int FORWARD = 0, BY_QUERY = 1, BY_KEY = 2, SCORES = 0, VALUES = 1, TEAM = 32, PITCH = 24;
const int PRODUCTS = PASS == FORWARD ? 1 : 2;
const bool OWNS_KEYS = PASS == BY_KEY;
uint team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM, down = lane / 4, across = lane % 4, b, h;
struct Rows { uint64_t start; Index stride; uint count; } queries[2], keys[2];  // of one head

#define TIMES(i, count) UNROLL for (int i = 0; i < (count); i++)
#define STEPS(i, size, step) UNROLL for (int i = 0; i < (size); i += (step))
#define EACH_SUM UNROLL for (int kind = int(PASS == FORWARD); kind <= int(PASS != BY_QUERY); kind++)
#define AT(kind, row, column) ((((kind) * TEAMS + team) * 16 + (row)) * PITCH / 2 + (column) / 2)
#define ROWS(x, h, count) Rows(x##_data + uint64_t(b * x##_1 + (h) * x##_2) * SIZE, x##_3, count)
#define OTHER (OWNS_KEYS ? queries : keys)
// The last row stands in for those past it.
#define PLACE(x, row, d) (x.start + uint64_t(min(row, x.count - 1) * x.stride + (d)) * SIZE)
// A team of several subgroups has its block to itself.
#define TEAM_BARRIER if (WARP < TEAM) barrier(); else subgroupBarrier()

#ifdef Half
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
// No thread knows which elements of a matrix it holds, so they come and go through shared memory.
// There a tile's rows are queries in every pass. A team's first subgroup does its products.
#define Left coopmat<Half, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<Half, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sum coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define EACH_STRIP if (WARP == TEAM || lane < WARP) STEPS(m, 16, M)
#define IN_TILE(kind, n) (OWNS_KEYS ? AT(kind, n, m) : AT(kind, m, n)), PITCH / 2, int(OWNS_KEYS)
#define IN_STAGE(row, d, order) staged, (kind * STAGED + (row)) * CHUNKS + (d) / 8, CHUNKS, order
const int CHUNKS = WIDTH / 8 + 1, ROW_MAJOR = 0, COLUMN_MAJOR = 1;  // one more, for the banks
shared uvec4 staged[2 * STAGED * CHUNKS];
shared vec2 tile[TEAMS * 16 * PITCH];
shared Pair weights[TEAMS * 16 * PITCH];
Left held[2][16 / M][WIDTH / K], left;
Right right;
Sum sums[2][16 / M][WIDTH / N], sum;

void stage(Rows from[2], int first, const int kinds) {
  barrier();
  STEPS(start, STAGED * WIDTH / 8, THREADS) TIMES(kind, kinds) {
    const uint at = start + threadIdx.x, row = at / (WIDTH / 8), n = at % (WIDTH / 8);
    if (STAGED * WIDTH / 8 % THREADS > 0 && row >= STAGED) continue;
    staged[(kind * STAGED + row) * CHUNKS + n] = load16(PLACE(from[kind], first + row, 8 * n));
  }
  barrier();
}

void begin(int first) {
  EACH_SUM TIMES(m, 16 / M) TIMES(n, WIDTH / N) sums[kind][m][n] = Sum(0);
  STEPS(row, 16 * TEAMS, STAGED) {
    stage(OWNS_KEYS ? keys : queries, first + row, PRODUCTS);
    if (16 * team - row < STAGED) EACH_STRIP TIMES(kind, PRODUCTS) STEPS(d, WIDTH, K)
      coopMatLoad(held[kind][m / M][d / K], IN_STAGE(16 * team - row + m, d, ROW_MAJOR));
  }
}

void multiply(uint query, uint key, out mat2x4 products[2]) {
  EACH_STRIP TIMES(kind, PRODUCTS) STEPS(n, 16, N) {
    sum = Sum(0);
    STEPS(d, WIDTH, K) {
      coopMatLoad(right, IN_STAGE((OWNS_KEYS ? query : key) % STAGED + n, d, COLUMN_MAJOR));
      sum = coopMatMulAdd(held[kind][m / M][d / K], right, sum);
    }
    coopMatStore(sum, tile, IN_TILE(kind, n));
  }
  TEAM_BARRIER;
  TIMES(kind, PRODUCTS) TIMES(r, 2) TIMES(c, 4)
    products[kind][r][c] = tile[AT(kind, down + 8 * r, 2 * across + c / 2 * 8)][c % 2];
}

void rescale(vec2 factors) {
  TIMES(i, 4) tile[AT(VALUES, down + i % 2 * 8, 2 * across + i / 2 * 8)] = vec2(factors[i % 2]);
  TEAM_BARRIER;
  EACH_STRIP {
    coopMatLoad(sum, tile, IN_TILE(VALUES, 0));
    TIMES(n, WIDTH / N) sums[VALUES][m / M][n] = sums[VALUES][m / M][n] * sum;
  }
}

void add_weighted(uint first) {
  EACH_STRIP EACH_SUM STEPS(j, 16, K) TIMES(n, WIDTH / N) {
    if (n == 0) coopMatLoad(left, weights, IN_TILE(kind, j));
    coopMatLoad(right, IN_STAGE(first % STAGED + j, n * N, ROW_MAJOR));
    sums[kind][m / M][n] = coopMatMulAdd(left, right, sums[kind][m / M][n]);
  }
}

mat2x4 sums_from(const int kind, const int d) {
  TEAM_BARRIER;
  EACH_STRIP STEPS(n, 16, N)
    coopMatStore(sums[kind][m / M][(d + n) / N], tile, AT(0, m, n), PITCH / 2, ROW_MAJOR);
  TEAM_BARRIER;
  const uint at = AT(0, down, 4 * across), below = AT(0, down + 8, 4 * across);
  return mat2x4(tile[at], tile[at + 1], tile[below], tile[below + 1]);
}
#else
// Plain arithmetic reads rows through the cache. Of 16 columns of sums, a thread has 4 in 2 rows.
#define Pair vec2
#define stage(from, first, kinds)
#define begin(first) EACH_SUM TIMES(n, WIDTH / 16) sums[kind][n] = mat2x4(0)
#define rescale(factors) TIMES(n, WIDTH / 16) TIMES(r, 2) sums[VALUES][n][r] *= factors[r]
#define sums_from(kind, d) sums[kind][d / 16]
shared Pair weights[TEAMS * 16 * PITCH];
mat2x4 sums[2][WIDTH / 16];

vec4 four(Rows x, uint row, uint d) {
  const Four bits = load_bits(PLACE(x, row, d));
  return vec4(GET(bits, 0), GET(bits, 1), GET(bits, 2), GET(bits, 3));
}

void multiply(uint query, uint key, out mat2x4 products[2]) {
  products[SCORES] = products[VALUES] = mat2x4(0);
  ROLLED for (uint d = 0; d < WIDTH; d += 4) TIMES(kind, PRODUCTS) {
    mat4 x;
    TIMES(c, 4) x[c] = four(keys[kind], key + 2 * across + c % 2 + c / 2 * 8, d);
    TIMES(r, 2) products[kind][r] += four(queries[kind], query + down + 8 * r, d) * x;
  }
  TEAM_BARRIER;
}

void add_weighted(uint first) {
  ROLLED for (uint j = 0; j < 16; j++) EACH_SUM {
    const uvec2 at = OWNS_KEYS ? AT(kind, j, down) + uvec2(0, 4)
                               : uvec2(AT(kind, down, j), AT(kind, down + 8, j));
    const uint odd = (OWNS_KEYS ? down : j) % 2;
    const vec2 weight = vec2(weights[at.x][odd], weights[at.y][odd]);
    TIMES(n, WIDTH / 16)
      sums[kind][n] += outerProduct(four(OTHER[kind], first + j, 16 * n + 4 * across), weight);
  }
}
#endif

// For each of a thread's queries, a weight is exp(score - top - rest). `along` is the product of
// the output with its gradient.
vec2 top = vec2(-3.4028235e38), rest = vec2(0), along, total = vec2(0);

// In FORWARD, `top` moves only when a weight would pass exp(5), which is seldom.
void move_top(mat2x4 scores) {
  vec2 most = top;
  TIMES(r, 2) TIMES(c, 4) most[r] = scores[r][c] > most[r] ? scores[r][c] : most[r];
  if (WARP >= TEAM && subgroupBallot(any(greaterThan(most, top + 5))) == uvec4(0)) return;
  TIMES(i, 2) most = max(most, subgroupShuffleXor(most, 1 << i));
  const vec2 shrink = exp(top - most);
  top = most, total *= shrink;
  rescale(shrink);
}

void read_notes(int query) {
#ifdef alongs
  TIMES(r, 2) {
    const Index at = (b * H + h) * T + min(query + down + 8 * r, T - 1);
    top[r] = lse(TERMS * at), rest[r] = TERMS == 2 ? lse(2 * at + 1) : 0, along[r] = alongs(at);
  }
#endif
}

void meet(int query, int key, bool is_changed) {
  if (OWNS_KEYS) read_notes(query);
  mat2x4 products[2], slopes = mat2x4(vec4(1), vec4(1));
  multiply(query, key, products);
  const ivec2 i = query + int(down) + ivec2(0, 8);
  const ivec4 j = key + 2 * int(across) + ivec4(0, 1, 8, 9);
  precise mat2x4 x = products[SCORES] * scale;  // rounded as `top` was, however large
#ifdef softcap
  TIMES(r, 2) TIMES(c, 4) x[r][c] = op_tanh(x[r][c] / softcap);
  slopes -= matrixCompMult(x, x), x *= softcap;
#endif
  if (is_changed) TIMES(r, 2) TIMES(c, 4) {
    const float more = addend(b, h, min(i[r], T - 1), min(j[c], S - 1));
    x[r][c] = more == -INFINITY ? more : x[r][c] + more;
  }
  const bool is_cut = key - query - 15 < LOW || key - query + 15 > HIGH;
  if (is_cut || query + 16 > T || key + 16 > S) TIMES(r, 2) TIMES(c, 4)
    if (j[c] - i[r] < LOW || j[c] - i[r] > HIGH || i[r] >= T || j[c] >= S) x[r][c] = -INFINITY;
  if (PASS == FORWARD) move_top(x);
  bvec4 drops[2] = {bvec4(false), bvec4(false)};
#ifdef generator
  const uint64_t strip = (b * H + h) * ((T + 15) / 16) + query / 16u;
  const uvec4 bits = philox(DRAW, (strip * ((S + 15) / 16) + key / 16u) * 32 + lane).word;
  TIMES(r, 2) TIMES(c, 4) drops[r][c] = (bits[r + c / 2 * 2] >> c % 2 * 16 & 0xffff) < threshold;
#endif
  TIMES(r, 2) {
    precise const vec4 beyond = x[r] - top[r];
    const vec4 p = exp(TERMS == 2 ? beyond - rest[r] : beyond);
    const vec4 ds = p * (mix(products[VALUES][r] * gain, vec4(0), drops[r]) - along[r]);
    total[r] += p.x + p.y + p.z + p.w;
    EACH_SUM TIMES(c, 2) {
      const vec4 w = kind == SCORES ? ds * slopes[r] : mix(p, vec4(0), drops[r]);
      weights[AT(kind, down + 8 * r, 2 * across + 8 * c)] = Pair(w[2 * c], w[2 * c + 1]);
    }
#ifdef dmask
    TIMES(c, 4) if (i[r] < T && j[c] < S) set_dmask(((b * H + h) * T + i[r]) * S + j[c], ds[c]);
#endif
  }
  TEAM_BARRIER;
  add_weighted(OWNS_KEYS ? query : key);
}

void finish(Rows to[2], int first) {
  mat2 factors = mat2(vec2(scale), vec2(gain));
#ifdef set_lse
  TIMES(i, 2) total += subgroupShuffleXor(total, 1 << i);
  factors[VALUES] = mix(gain / total, vec2(0), equal(total, vec2(0)));
  TIMES(r, 2) if (across == 0 && first + down + 8 * r < T) {
    const Index at = (b * H + h) * T + first + down + 8 * r;
    const vec2 terms = total[r] == 0 ? vec2(0, INFINITY) : vec2(top[r], op_log(total[r]));
    TIMES(i, TERMS) set_lse(TERMS * at + i, TERMS == 2 ? terms[i] : terms.x + terms.y);
  }
#endif
  EACH_SUM STEPS(d, WIDTH, 16) {
    const mat2x4 x = sums_from(kind, d);
    TIMES(r, 2) if (first + down + 8 * r < to[kind].count) {
      Four bits = Four(0);
      TIMES(c, 4) PUT(bits, c, x[r][c] * factors[kind][r]);
      store_bits(PLACE(to[kind], first + down + 8 * r, d + 4 * across), bits);
    }
  }
}

// Under a causal mask, a head's blocks start in order of their work.
void run(const uint block) {
  const uint count = uint(OWNS_KEYS ? S : T), blocks = (count + 16 * TEAMS - 1) / (16 * TEAMS);
  const uint turns = uint(OWNS_KEYS ? sharers : 1), owner = block / blocks % (uint(H) / turns);
  const int first = 16 * TEAMS * int(OWNS_KEYS ? block % blocks : blocks - 1 - block % blocks);
  const int near = OWNS_KEYS ? -HIGH : LOW, far = OWNS_KEYS ? -LOW : HIGH;
  const int mine = first + 16 * int(team), end = min(first + 16 * TEAMS + far, int(T + S - count));
  b = block / blocks / (uint(H) / turns), h = owner * turns;
  keys = Rows[](ROWS(k, h / sharers, uint(S)), ROWS(v, h / sharers, uint(S)));
  queries = Rows[](ROWS(q, h, uint(T)), ROWS(g, h, uint(T)));
  if (!OWNS_KEYS) read_notes(mine);
  begin(first);
  ROLLED for (uint turn = 0; turn < turns; turn++) {
    h = owner * turns + turn, queries = Rows[](ROWS(q, h, uint(T)), ROWS(g, h, uint(T)));
    ROLLED for (int start = max(first + near, 0) & -STAGED; start < end; start += STAGED) {
      int state = CHANGES_NONE;
#ifdef squares
      const uvec2 square = (OWNS_KEYS ? uvec2(start, first) : uvec2(first, start)) / 64;
      state = int(squares(b * squares_1 + h * squares_2 + square.x * squares_3 + square.y));
#endif
      if (state == HIDES_ALL) continue;
      stage(OTHER, start, 2);
      ROLLED for (int at = start; at < min(start + STAGED, end); at += 16) {
        const bool is_seen = mine < count && at + 15 >= mine + near && at - 15 <= mine + far;
        if (WARP > TEAM ? subgroupBallot(is_seen) != uvec4(0) : is_seen)
          meet(OWNS_KEYS ? at : mine, OWNS_KEYS ? mine : at, state == CHANGES_SOME);
      }
    }
  }
  finish(Rows[](ROWS(y, owner, count), ROWS(z, owner, count)), mine);
}
