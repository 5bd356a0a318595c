// Attention's three passes. A team of 32 threads owns 16 queries, or with BY_KEY 16 keys, and meets
// the other side in tiles of 16 by 16 scores. It sums the other side's rows by two kinds of weight:
//            queries[]  keys[]  weights           forward  backward by query  BY_KEY
//   SCORES   q          k       scores' gradient           dq                 dk
//   VALUES   upstream   v       softmax           out                         dv
// In a tile, a thread has the 2 queries and 4 keys of one philox value; see ops/attention.h.
const int SCORES = 0, VALUES = 1, TEAM = 32, TEAMS = THREADS / TEAM, PITCH = 24;
const int PRODUCTS = IS_FORWARD ? 1 : 2, FIRST_SUM = IS_FORWARD ? VALUES : SCORES;
uint team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM, down = lane / 4, across = lane % 4;

#define TIMES(i, count) UNROLL for (int i = 0; i < (count); i++)
#define EACH_SUM(kind) UNROLL for (int kind = FIRST_SUM; kind <= int(IS_FORWARD || BY_KEY); kind++)
#define AT(kind, row, column) ((((kind) * TEAMS + team) * 16 + (row)) * PITCH / 2 + (column) / 2)
#define ROWS(x, h, n) Rows(x##_data + uint64_t(b * x##_1 + (h) * x##_2) * SIZE, x##_3, uint(n - 1))
#define own(kind) (BY_KEY ? keys[kind] : queries[kind])
#define other(kind) (BY_KEY ? queries[kind] : keys[kind])

struct Rows { uint64_t start; Index stride; uint last; };  // of one head
Rows queries[2], keys[2];

// The last row stands in for those past it.
uint64_t place(Rows x, uint row, uint column) {
  return x.start + uint64_t(min(row, x.last) * x.stride + column) * SIZE;
}

// A team of several subgroups has its block to itself.
void team_barrier() {
  if (WARP < TEAM) barrier(); else subgroupBarrier();
}

#ifdef MATRIX_M
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
// No thread knows which elements of a matrix it holds, so they come and go through shared memory.
// There a tile's rows are queries in every pass. A team's first subgroup does its products.
#define Left coopmat<Half, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<Half, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sum coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define EACH_PART(i, size, step) UNROLL for (int i = 0; i < (size); i += (step))
#define EACH_STRIP if (WARP == TEAM || lane < WARP) EACH_PART(m, 16, MATRIX_M)
#define IN_TILE(kind, m, n) (BY_KEY ? AT(kind, n, m) : AT(kind, m, n)), PITCH / 2, int(BY_KEY)
#define IN_STAGE(kind, row, d) ((kind) * STAGED + (row)) * CHUNKS + (d) / 8, CHUNKS
#define SUM(kind, m, n) sums[kind][(m) / MATRIX_M][(n) / MATRIX_N]

const int CHUNKS = WIDTH / 8 + 1;  // the odd one spreads rows over the banks
shared uvec4 staged[2 * STAGED * CHUNKS];
shared vec2 tile[TEAMS * 16 * PITCH];
shared Pair weights[TEAMS * 16 * PITCH];
Left held[2][16 / MATRIX_M][WIDTH / MATRIX_K];
Sum sums[2][16 / MATRIX_M][WIDTH / MATRIX_N];

void stage(Rows scores, Rows values, int first, const int kinds) {
  barrier();
  EACH_PART(start, STAGED * WIDTH / 8, THREADS) TIMES(kind, kinds) {
    const uint at = start + threadIdx.x, row = at / (WIDTH / 8), chunk = at % (WIDTH / 8);
    if (STAGED * WIDTH / 8 % THREADS > 0 && row >= STAGED) continue;
    const uvec4 bits = load16(place(kind == SCORES ? scores : values, first + row, 8 * chunk));
    staged[(kind * STAGED + row) * CHUNKS + chunk] = bits;
  }
  barrier();
}

void begin(int first) {
  EACH_SUM(kind) EACH_PART(m, 16, MATRIX_M) EACH_PART(n, WIDTH, MATRIX_N) SUM(kind, m, n) = Sum(0);
  EACH_PART(row, 16 * TEAMS, STAGED) {
    stage(own(SCORES), own(VALUES), first + row, PRODUCTS);
    if (16 * team - row >= STAGED) continue;
    EACH_STRIP TIMES(kind, PRODUCTS) EACH_PART(d, WIDTH, MATRIX_K) {
      coopMatLoad(held[kind][m / MATRIX_M][d / MATRIX_K], staged,
                  IN_STAGE(kind, 16 * team - row + m, d), gl_CooperativeMatrixLayoutRowMajor);
    }
  }
}

void multiply(uint query, uint key, out mat2x4 products[2]) {
  EACH_STRIP TIMES(kind, PRODUCTS) EACH_PART(n, 16, MATRIX_N) {
    Sum sum = Sum(0);
    EACH_PART(d, WIDTH, MATRIX_K) {
      Right right;
      coopMatLoad(right, staged, IN_STAGE(kind, (BY_KEY ? query : key) % STAGED + n, d),
                  gl_CooperativeMatrixLayoutColumnMajor);
      sum = coopMatMulAdd(held[kind][m / MATRIX_M][d / MATRIX_K], right, sum);
    }
    coopMatStore(sum, tile, IN_TILE(kind, m, n));
  }
  team_barrier();
  TIMES(kind, PRODUCTS) TIMES(r, 2) {
    const uint at = AT(kind, down + 8 * r, 2 * across);
    products[kind][r] = vec4(tile[at], tile[at + 4]);
  }
}

void rescale(vec2 factors) {
  TIMES(i, 4) tile[AT(VALUES, down + i % 2 * 8, 2 * across + i / 2 * 8)] = vec2(factors[i % 2]);
  team_barrier();
  EACH_STRIP {
    Sum factor;
    coopMatLoad(factor, tile, IN_TILE(VALUES, m, 0));
    EACH_PART(n, WIDTH, MATRIX_N) SUM(VALUES, m, n) = SUM(VALUES, m, n) * factor;
  }
}

void add_weighted(uint first) {
  EACH_STRIP EACH_SUM(kind) EACH_PART(j, 16, MATRIX_K) {
    Left left;
    coopMatLoad(left, weights, IN_TILE(kind, m, j));
    EACH_PART(n, WIDTH, MATRIX_N) {
      Right right;
      coopMatLoad(right, staged, IN_STAGE(kind, first % STAGED + j, n),
                  gl_CooperativeMatrixLayoutRowMajor);
      SUM(kind, m, n) = coopMatMulAdd(left, right, SUM(kind, m, n));
    }
  }
}

mat2x4 sums_from(const int kind, const int column) {
  team_barrier();
  EACH_STRIP EACH_PART(n, 16, MATRIX_N) {
    coopMatStore(SUM(kind, m, column + n), tile, AT(0, m, n), PITCH / 2,
                 gl_CooperativeMatrixLayoutRowMajor);
  }
  team_barrier();
  const uint at = AT(0, down, 4 * across), below = at + 4 * PITCH;
  return mat2x4(tile[at], tile[at + 1], tile[below], tile[below + 1]);
}
#else
// Plain arithmetic reads its rows through the cache. Of every 16 columns of the sums, a thread has
// 4 in each of 2 rows.
shared Pair weights[TEAMS * 16 * PITCH];
mat2x4 sums[2][WIDTH / 16];

vec4 load_four(Rows x, uint row, uint column) {
  const Four bits = load_bits(place(x, row, column));
  return vec4(ELEMENT(bits, 0), ELEMENT(bits, 1), ELEMENT(bits, 2), ELEMENT(bits, 3));
}

#define stage(scores, values, first, kinds)
#define begin(first) EACH_SUM(kind) TIMES(n, WIDTH / 16) sums[kind][n] = mat2x4(0)
#define rescale(x) TIMES(n, WIDTH / 16) TIMES(r, 2) sums[VALUES][n][r] *= (x)[r]
#define sums_from(kind, column) sums[kind][(column) / 16]

void multiply(uint query, uint key, out mat2x4 products[2]) {
  products[SCORES] = products[VALUES] = mat2x4(0);
  ROLLED for (uint d = 0; d < WIDTH; d += 4) TIMES(kind, PRODUCTS) {
    mat4 four;
    TIMES(c, 4) four[c] = load_four(keys[kind], key + 2 * across + c % 2 + c / 2 * 8, d);
    TIMES(r, 2) products[kind][r] += load_four(queries[kind], query + down + 8 * r, d) * four;
  }
  team_barrier();
}

void add_weighted(uint first) {
  ROLLED for (uint j = 0; j < 16; j++) EACH_SUM(kind) {
    vec2 weight;
    TIMES(r, 2) {
      const uint row = BY_KEY ? j : down + 8 * r, column = BY_KEY ? down + 8 * r : j;
      weight[r] = weights[AT(kind, row, column)][column % 2];
    }
    TIMES(n, WIDTH / 16)
      sums[kind][n] += outerProduct(load_four(other(kind), first + j, 16 * n + 4 * across), weight);
  }
}
#endif

// For each of a thread's queries, a weight is exp(score - top - rest). `along` is the product of
// the output with its gradient.
vec2 top = vec2(-3.4028235e38), rest = vec2(0), along, total = vec2(0);
uint b, h;
Draw draw;

// Forward, `top` moves only when a weight would pass exp(5), which is seldom.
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
    const Index at = (b * heads + h) * T + min(query + down + 8 * r, T - 1);
    top[r] = lse(TERMS * at), rest[r] = TERMS == 2 ? lse(2 * at + 1) : 0, along[r] = alongs(at);
  }
#endif
}

void meet(int query, int key, bool is_changed) {
  if (BY_KEY) read_notes(query);
  mat2x4 products[2], slopes = mat2x4(vec4(1), vec4(1));
  multiply(query, key, products);
  const ivec2 i = query + int(down) + ivec2(0, 8);
  const ivec4 j = key + 2 * int(across) + ivec4(0, 1, 8, 9);
  precise mat2x4 scores = products[SCORES] * scale;  // so that no rounding differs from `top`'s
#ifdef softcap
  TIMES(r, 2) TIMES(c, 4) {
    const float t = op_tanh(scores[r][c] / softcap);
    scores[r][c] = t * softcap, slopes[r][c] = 1 - t * t;
  }
#endif
  if (is_changed) TIMES(r, 2) TIMES(c, 4) {
    const float x = addend(b, h, min(i[r], T - 1), min(j[c], S - 1));
    scores[r][c] = x == -INFINITY ? x : scores[r][c] + x;
  }
  if (key - query - 15 < LOW || key - query + 15 > HIGH || query + 16 > T || key + 16 > S) {
    TIMES(r, 2) TIMES(c, 4) {
      const int apart = j[c] - i[r];
      if (any(bvec4(apart < LOW, apart > HIGH, i[r] >= T, j[c] >= S))) scores[r][c] = -INFINITY;
    }
  }
  if (IS_FORWARD) move_top(scores);
  uvec4 bits = uvec4(0);
#ifdef generator
  const uint64_t strip = (b * heads + h) * ((T + 15) / 16) + query / 16u;
  bits = philox(draw, (strip * ((S + 15) / 16) + key / 16u) * 32 + lane).word;
#endif
  TIMES(r, 2) {
    precise const vec4 beyond = scores[r] - top[r];
    const vec4 p = exp(TERMS == 2 ? beyond - rest[r] : beyond);
    const uvec4 drawn = uvec4(bits[r] << 16, bits[r], bits[r + 2] << 16, bits[r + 2]);
    const bvec4 is_dropped = lessThan(drawn >> 16, uvec4(threshold));
    total[r] += p.x + p.y + p.z + p.w;
    const vec4 ds = p * (mix(products[VALUES][r] * gain, vec4(0), is_dropped) - along[r]);
    EACH_SUM(kind) {
      const vec4 x = kind == SCORES ? ds * slopes[r] : mix(p, vec4(0), is_dropped);
      const uint at = AT(kind, down + 8 * r, 2 * across);
      weights[at] = Pair(x.xy), weights[at + 4] = Pair(x.zw);
    }
#ifdef dmask
    TIMES(c, 4) if (i[r] < T && j[c] < S) set_dmask(((b * heads + h) * T + i[r]) * S + j[c], ds[c]);
#endif
  }
  team_barrier();
  add_weighted(BY_KEY ? query : key);
}

void write_sums(const int kind, Rows to, int first, vec2 factors) {
  TIMES(n, WIDTH / 16) {
    const mat2x4 x = sums_from(kind, 16 * n);
    TIMES(r, 2) {
      Four bits = Four(0);
      TIMES(c, 4) PUT_ELEMENT(bits, c, x[r][c] * factors[r]);
      const uint row = first + down + 8 * r;
      if (row <= to.last) store_bits(place(to, row, 16 * n + 4 * across), bits);
    }
  }
}

void turn_to(uint head) {
  h = head, queries[SCORES] = ROWS(q, h, T);
#ifdef upstream
  queries[VALUES] = ROWS(upstream, h, T);
#endif
}

void run(const uint block) {
  // Under a causal mask, a head's blocks start in order of their work.
  const uint count = uint(BY_KEY ? S : T), blocks = (count + 16 * TEAMS - 1) / (16 * TEAMS);
  const uint turns = uint(BY_KEY ? sharers : 1), owners = uint(heads) / turns;
  const uint rank = block % blocks, owner = block / blocks % owners;
  const int first = 16 * TEAMS * int(BY_KEY ? rank : blocks - 1 - rank);
  const int mine = first + 16 * int(team), near = BY_KEY ? -HIGH : LOW, far = BY_KEY ? -LOW : HIGH;
  const int end = min(first + 16 * TEAMS + far, int(BY_KEY ? T : S));
  b = block / blocks / owners, h = owner * turns;
  keys = Rows[](ROWS(k, h / sharers, S), ROWS(v, h / sharers, S));
  turn_to(h);
#ifdef generator
  draw = draw_open(generator_data, draw_number);
#endif
  if (!BY_KEY) read_notes(mine);
  begin(first);
  ROLLED for (uint turn = 0; turn < turns; turn++) {
    turn_to(owner * turns + turn);
    ROLLED for (int start = max(first + near, 0) & -STAGED; start < end; start += STAGED) {
      int state = CHANGES_NONE;
#ifdef squares
      const uvec2 square = (BY_KEY ? uvec2(start, first) : uvec2(first, start)) / 64;
      state = int(squares(b * squares_1 + h * squares_2 + square.x * squares_3 + square.y));
#endif
      if (state == HIDES_ALL) continue;
      stage(other(SCORES), other(VALUES), start, 2);
      ROLLED for (int at = start; at < min(start + STAGED, end); at += 16) {
        const bool is_seen = mine < count && at + 15 >= mine + near && at - 15 <= mine + far;
        if (WARP > TEAM ? subgroupBallot(is_seen) == uvec4(0) : !is_seen) continue;
        meet(BY_KEY ? at : mine, BY_KEY ? mine : at, state == CHANGES_SOME);
      }
    }
  }
#ifdef set_lse
  TIMES(i, 2) total += subgroupShuffleXor(total, 1 << i);
  TIMES(r, 2) if (across == 0 && mine + down + 8 * r < T) {
    const Index at = (b * heads + h) * T + mine + down + 8 * r;
    const vec2 terms = total[r] == 0 ? vec2(0, INFINITY) : vec2(top[r], op_log(total[r]));
    TIMES(i, TERMS) set_lse(TERMS * at + i, TERMS == 2 ? terms[i] : terms.x + terms.y);
  }
  write_sums(VALUES, ROWS(y, h, T), mine, mix(gain / total, vec2(0), equal(total, vec2(0))));
#else
  write_sums(SCORES, ROWS(dx, owner, count), mine, vec2(scale));
#endif
#ifdef dv
  write_sums(VALUES, ROWS(dv, owner, S), mine, vec2(gain));
#endif
}
