// A thread makes one block of the result at a time, DEPTH of the sum at a time. It packs the
// block's part of b into the second-level cache, and then one strip of a after another, each of
// which meets every panel of b while the next is fetched.
#include "cpu/amx.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/quantized.h"
#include "cpu/share.h"
#include "ops/matmul.h"

#define WITH_AMX __attribute__((target("amx-tile,amx-bf16,avx512f,avx512bw,avx512vl,avx512bf16")))
#define UNROLLED _Pragma("GCC unroll 16")

// A tile is 16 rows of 64 bytes. The unit works on 2 x 2 tiles of sums, so strips and panels are
// SIDE wide, and are packed in steps of SIDE along the sum: [steps, 2, 16] vectors.
enum { SIDE = 32, SHORTEST = 16, FLOPS_AN_ELEMENT = 128 };
enum { DEPTH = 768, HEIGHT = 512, WIDTH = 512 };  // of a block, at most
// An a that is stored by columns is packed so many rows at once, and not fetched ahead: its short
// runs would meet in a few sets of the cache.
enum { BAND = 128 };

// Rows of a, or columns of b. One of the two strides is 1.
typedef struct Lines {
  const uint16_t *data;
  int64_t count, depth;
  int64_t apart, step;  // from line to line, and along the sum
} Lines;

static Lines some_of(Lines x, int64_t first, int64_t count, int64_t at, int64_t depth) {
  return (Lines){x.data + first * x.apart + at * x.step, larger(smaller(count, x.count - first), 0),
                 larger(smaller(depth, x.depth - at), 0), x.apart, x.step};
}

static inline uint32_t first_bits(int64_t count) {
  return count >= 32 ? ~0U : (1U << larger(count, 0)) - 1;
}

// Of 16 x 16 pairs: four rounds of a perfect shuffle.
WITH_AMX static inline void transpose(__m512i rows[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  UNROLLED for (int round = 0; round < 4; round++) {
    __m512i next[16];
    UNROLLED for (int i = 0; i < 16; i++) {
      next[i] = _mm512_permutex2var_epi32(rows[i / 2], i % 2 ? high : low, rows[i / 2 + 8]);
    }
    UNROLLED for (int i = 0; i < 16; i++) rows[i] = next[i];
  }
}

// One tile, with zeros past the edges. A row of a's is a line, and a row of b's has a pair of
// neighbours along the sum from each line.
WITH_AMX static inline void pack_tile(__m512i *to, Lines x, int64_t first, int64_t at, bool is_a) {
  const uint16_t *from = x.data + first * x.apart + at * x.step;
  int64_t count = x.count - first, depth = x.depth - at;
  __m512i rows[16];
  if (x.step == 1) {
    UNROLLED for (int i = 0; i < 16; i++) {
      rows[i] = _mm512_maskz_loadu_epi16(i < count ? first_bits(depth) : 0, from + i * x.apart);
    }
  } else {
    UNROLLED for (int i = 0; i < 32; i += 2) {
      __mmask16 even = i < depth ? first_bits(count) : 0, odd = i + 1 < depth ? even : 0;
      __m512i low = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(even, from + i * x.step));
      __m512i high = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(odd, from + (i + 1) * x.step));
      rows[i / 2] = _mm512_or_si512(low, _mm512_slli_epi32(high, 16));
    }
  }
  if ((x.step == 1) != is_a) transpose(rows);
  UNROLLED for (int i = 0; i < 16; i++) to[i] = rows[i];
}

// Packs strips or panels one after another, and reads them in the order that they are stored.
WITH_AMX static void pack(__m512i *to, Lines x, bool is_a) {
  int64_t steps = ceil_div(x.depth, SIDE), tiles = 2 * ceil_div(x.count, SIDE);
  bool is_along = x.step == 1;
  for (int64_t outer = 0; outer < (is_along ? tiles : steps); outer++) {
    for (int64_t inner = 0; inner < (is_along ? steps : tiles); inner++) {
      int64_t tile = is_along ? outer : inner, step = is_along ? inner : outer;
      pack_tile(to + ((tile / 2 * steps + step) * 2 + tile % 2) * 16, x, tile * 16, step * SIDE,
                is_a);
    }
  }
  __asm__ volatile("" ::: "memory");  // the loads of tiles do not tell the compiler what they read
}

// Fetches lines that are stored along the sum, a share at each step of the products.
typedef struct Fetcher {
  const char *run;
  int64_t at, length, stride;  // in bytes
  int64_t runs, share;
} Fetcher;

static Fetcher fetcher_of(Lines x, int64_t steps) {
  int64_t share = smaller(ceil_div(x.count * ceil_div(x.depth, 32), steps), 8);
  return (Fetcher){(const char *)x.data, 0, 2 * x.depth, 2 * x.apart, x.count, share};
}

static inline void fetch_some(Fetcher *f) {
  for (int i = 0; i < f->share && f->runs > 0; i++) {
    __builtin_prefetch(f->run + f->at, 0, 2);
    f->at += 64;
    if (f->at >= f->length) f->run += f->stride, f->at = 0, f->runs--;
  }
}

// sums [SIDE, SIDE] = strip · panel, plus what they hold if `adds`.
WITH_AMX static inline void multiply(float *sums, const __m512i *strip, const __m512i *panel,
                                     int64_t steps, bool adds, Fetcher *fetcher) {
  enum { ROW = SIDE * sizeof(float), LOWER = 16 * SIDE };
  if (adds) {
    _tile_loadd(0, sums, ROW);
    _tile_loadd(1, sums + 16, ROW);
    _tile_loadd(2, sums + LOWER, ROW);
    _tile_loadd(3, sums + LOWER + 16, ROW);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t step = 0; step < steps; step++, strip += 32, panel += 32) {
    _tile_loadd(4, strip, 64);
    _tile_stream_loadd(6, panel, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, panel + 16, 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, strip + 16, 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    fetch_some(fetcher);
  }
  _tile_stored(0, sums, ROW);
  _tile_stored(1, sums + 16, ROW);
  _tile_stored(2, sums + LOWER, ROW);
  _tile_stored(3, sums + LOWER + 16, ROW);
}

typedef struct Job {
  const Launch *launch;
  Product p;
  int64_t height, width, depth;  // of a block, each a multiple of SIDE
  int64_t down, across;          // how many blocks
  int64_t cost, scratch;         // of one; the second in vectors
} Job;

// Scales a square of sums, adds the bias, and writes it from `row` and `column` of the result on.
WITH_AMX static void store(const Job *job, const float *sums, int64_t row, int64_t rows,
                           int64_t column) {
  const Launch *launch = job->launch;
  const Array *out = launch->out, *bias = launch->in[2];
  uint32_t columns = first_bits(job->p.n - column);
  __m512 scale = _mm512_set1_ps((float)launch->attr[0]), biases[2] = {0};
  for (int64_t half = 0; bias && half < 2; half++) {
    const uint16_t *from = (const uint16_t *)bias->data + column + 16 * half;
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(columns >> 16 * half, from));
    biases[half] = _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
  }
  for (int64_t i = 0, at = row * job->p.n + column; i < rows; i++, at += job->p.n, sums += SIDE) {
    __m512 y[2];
    for (int64_t half = 0; half < 2; half++) {
      y[half] = _mm512_fmadd_ps(_mm512_load_ps(sums + 16 * half), scale, biases[half]);
      if (out->dtype != FLOAT32) continue;
      float *to = (float *)out->data + at + 16 * half;
      if (launch->accumulates) y[half] += _mm512_maskz_loadu_ps(columns >> 16 * half, to);
      _mm512_mask_storeu_ps(to, columns >> 16 * half, y[half]);
    }
    if (out->dtype == FLOAT32) continue;
    __m512i narrow = (__m512i)_mm512_cvtne2ps_pbh(y[1], y[0]);
    _mm512_mask_storeu_epi16((uint16_t *)out->data + at, columns, narrow);
  }
}

WITH_AMX static void multiply_block(const Job *job, int64_t item, __m512i *strips) {
  const Product *p = &job->p;
  int64_t batch = item / (job->down * job->across), left = item % job->across * job->width;
  int64_t top = item / job->across % job->down * job->height, depth = job->depth;
  Lines a = {(const uint16_t *)p->a.data + batch * p->a.batch, p->m, p->k, p->a.row, p->a.column};
  Lines b = {(const uint16_t *)p->b.data + batch * p->b.batch, p->n, p->k, p->b.column, p->b.row};
  a = some_of(a, top, job->height, 0, p->k), b = some_of(b, left, job->width, 0, p->k);
  int64_t band = a.step == 1 ? SIDE : BAND;
  __m512i *panels = strips + depth * BAND / SIDE;
  float *kept = (float *)(panels + depth * job->width / SIDE);
  for (int64_t at = 0; at < p->k; at += depth) {
    int64_t steps = ceil_div(smaller(depth, p->k - at), SIDE);
    pack(panels, some_of(b, 0, b.count, at, depth), false);
    Fetcher fetcher = {0};
    float *sums = kept;
    for (int64_t i = 0; i < a.count; i += SIDE) {
      if (i % band == 0) {
        pack(strips, some_of(a, i, band, at, depth), true);
        Lines next = some_of(a, i + band, a.step == 1 ? band : 0, at, depth);
        fetcher = fetcher_of(next, ceil_div(b.count, SIDE) * steps);
      }
      for (int64_t j = 0; j<b.count; j += SIDE, sums += p->k> depth ? SIDE * SIDE : 0) {
        multiply(sums, strips + i % band * steps, panels + j * steps, steps, at > 0, &fetcher);
        if (at + depth < p->k) continue;
        store(job, sums, batch * p->m + top + i, smaller(SIDE, a.count - i), left + j);
      }
    }
  }
}

static int64_t scratch_for(int64_t height, int64_t width, int64_t depth) {
  return depth * (BAND + width) / SIDE + height * width / 16;
}

// One of some even parts of `size`.
static int64_t part_of(int64_t size, int64_t parts) {
  return round_up(ceil_div(size, parts), SIDE);
}

static Job plan(const Launch *launch) {
  Job job = {launch, product_of(launch)};
  const Product *p = &job.p;
  int64_t parts = parallel_parts(p->batch * p->m * p->n, ceil_div(p->k, FLOPS_AN_ELEMENT));
  job.down = ceil_div(p->m, HEIGHT), job.across = ceil_div(p->n, WIDTH);
  // A few blocks are cut further, until the threads have the same number each.
  for (int64_t count; (count = p->batch * job.down * job.across) < 4 * parts && count % parts;) {
    int64_t height = p->m / job.down, width = p->n / job.across;
    if (larger(height, width) < 2 * (int64_t)SIDE) break;
    ++*(height > width ? &job.down : &job.across);
  }
  job.height = part_of(p->m, job.down), job.width = part_of(p->n, job.across);
  job.down = ceil_div(p->m, job.height), job.across = ceil_div(p->n, job.width);
  job.depth = part_of(p->k, ceil_div(p->k, DEPTH));
  job.cost = job.height * job.width * ceil_div(p->k, FLOPS_AN_ELEMENT);
  job.scratch = scratch_for(job.height, job.width, job.depth);
  return job;
}

WITH_AMX static void multiply_range(const void *context, int64_t begin, int64_t end, int part) {
  static const struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  const Job *job = context;
  __asm__ volatile("ldtilecfg %0" ::"m"(tiles));
  for (int64_t item = begin; item < end; item++) {
    multiply_block(job, item, (__m512i *)job->launch->workspace + part * job->scratch);
  }
  _tile_release();
}

static size_t workspace(const Launch *launch) {
  Job job = plan(launch);
  int parts = parallel_parts(job.p.batch * job.down * job.across, job.cost);
  return parts * job.scratch * sizeof(__m512i);
}

static Error run(const Launch *launch) {
  Job job = plan(launch);
  parallel_share(job.p.batch * job.down * job.across, job.cost, multiply_range, &job);
  return NULL;
}

static bool is_permitted;

static void ask_permission(void) {
  enum { AMX_BF16 = 1 << 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned unused = 0, features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  is_permitted = features & AMX_BF16 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static bool has_amx(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  return cpu_dots_bfloat16 && pthread_once(&once, ask_permission) == 0 && is_permitted;
}

bool amx_suits(const Launch *launch) {
  DType to = launch->out->dtype;
  if (launch->in[0]->dtype != BFLOAT16) return false;
  if (to != FLOAT32 && (to != BFLOAT16 || launch->accumulates)) return false;
  Product p = product_of(launch);
  return p.m >= SHORTEST && p.n >= SHORTEST && p.k >= SHORTEST && has_amx();
}

const Kernel amx_matmul = {"matmul", run, workspace};

size_t amx_most_workspace(void) {
  return has_amx() ? cpu_threads() * scratch_for(HEIGHT, WIDTH, DEPTH) * sizeof(__m512i) : 0;
}

#else

bool amx_suits(const Launch *launch) { return (void)launch, false; }
const Kernel amx_matmul = {0};
size_t amx_most_workspace(void) { return 0; }

#endif
