// Transforms LANES lines at once.
#include <math.h>
#include <stdlib.h>

#include "cpu/fft.h"
#include "cpu/transpose.h"

// The angle is taken from the nearest axis, so that each part is rounded once, and 0 and 1 are
// exact.
Complex unit_root(int64_t k, int64_t n, bool is_inverse) {
  int64_t quarters = (4 * (k % n) + n / 2) / n;
  double angle = M_PI_2 * (double)(4 * (k % n) - quarters * n) / (double)n;
  Complex root = {(real)cos(angle), (real)-sin(angle)};
  while (quarters-- > 0) root = (Complex){root.im, -root.re};
  return (Complex){root.re, is_inverse ? -root.im : root.im};
}

static int first_radix(int64_t n) {
  int twos = __builtin_ctzll((uint64_t)n), odd = 3;
  if (twos > 0) return twos == 1 ? 2 : twos % 3 == 0 ? 8 : 4;
  while (n % odd != 0) odd += 2;
  return odd;
}

bool stages_make(Stages *s, int64_t n, bool is_inverse) {
  *s = (Stages){.n = n};
  s->roots = malloc((size_t)(n + (int64_t)MOST_STAGES * LARGEST_RADIX) * sizeof *s->roots);
  s->place = malloc((size_t)n * sizeof *s->place);
  if (!s->roots || !s->place) return false;
  Complex *root = s->roots;
  for (int64_t block = n; block > 1; block /= s->radix[s->count++]) {
    int radix = s->radix[s->count] = first_radix(block);
    s->step[s->count] = block / radix;
    for (int q = 0; q < radix; q++) *root++ = unit_root(q, radix, false);
    for (int64_t j = 0; j < block / radix; j++) {
      for (int q = 1; q < radix; q++) *root++ = unit_root(j * q, block, false);
    }
  }
  for (int64_t k = 0; k < n; k++) {
    int64_t digits = is_inverse ? (n - k) % n : k;
    s->place[k] = 0;
    for (int i = 0; i < s->count; digits /= s->radix[i++])
      s->place[k] += digits % s->radix[i] * s->step[i];
  }
  return true;
}

INLINE Pack plus(Pack a, Pack b) { return (Pack){a.re + b.re, a.im + b.im}; }
INLINE Pack minus(Pack a, Pack b) { return (Pack){a.re - b.re, a.im - b.im}; }
INLINE Pack plus_i(Pack a, Pack b) { return (Pack){a.re - b.im, a.im + b.re}; }
INLINE Pack minus_i(Pack a, Pack b) { return (Pack){a.re + b.im, a.im - b.re}; }
INLINE Pack scaled(Pack a, real factor) { return (Pack){a.re * factor, a.im * factor}; }

// A butterfly's packs, and the twiddles of all but its first result.
typedef struct Wings {
  Pack *x;
  int64_t step;
  const Complex *twiddles;  // NULL if they are all 1
} Wings;

INLINE Pack get(Wings w, int q) { return w.x[q * w.step]; }

INLINE void put(Wings w, int q, Pack value) {
  if (q > 0 && w.twiddles) value = TIMES(value, w.twiddles[q - 1]);
  w.x[q * w.step].re = value.re;
  w.x[q * w.step].im = value.im;
}

// Gives results `first`, `first` + `gap` and so on.
INLINE void put_four(Wings w, int first, int gap, Pack a, Pack b, Pack c, Pack d) {
  Pack even = plus(a, c), odd = plus(b, d), even_rest = minus(a, c), odd_rest = minus(b, d);
  put(w, first, plus(even, odd));
  put(w, first + 2 * gap, minus(even, odd));
  put(w, first + gap, minus_i(even_rest, odd_rest));
  put(w, first + 3 * gap, plus_i(even_rest, odd_rest));
}

INLINE void butterfly_8(Wings w) {
  Pack sums[4], gaps[4];
#pragma GCC unroll 4
  for (int q = 0; q < 4; q++) {
    sums[q] = plus(get(w, q), get(w, q + 4));
    gaps[q] = minus(get(w, q), get(w, q + 4));
  }
  put_four(w, 0, 2, sums[0], sums[1], sums[2], sums[3]);
  put_four(w, 1, 2, gaps[0], scaled(minus_i(gaps[1], gaps[1]), (real)M_SQRT1_2),
           (Pack){gaps[2].im, -gaps[2].re}, scaled(plus_i(gaps[3], gaps[3]), (real)-M_SQRT1_2));
}

// Results q and radix - q share their cosines and sines. `sums` and `gaps` hold radix / 2 packs.
INLINE void butterfly_odd(Wings w, int radix, const Complex *roots, Pack *sums, Pack *gaps) {
  Pack first = get(w, 0), total = first;
  for (int j = 0; j < radix / 2; j++) {
    sums[j] = plus(get(w, j + 1), get(w, radix - 1 - j));
    gaps[j] = minus(get(w, j + 1), get(w, radix - 1 - j));
    total = plus(total, sums[j]);
  }
  put(w, 0, total);
  for (int q = 1; q <= radix / 2; q++) {
    Pack even = plus(first, scaled(sums[0], roots[q].re)), odd = scaled(gaps[0], roots[q].im);
    for (int j = 1, turn = q; j < radix / 2; j++) {
      turn += turn + q < radix ? q : q - radix;
      even = plus(even, scaled(sums[j], roots[turn].re));
      odd = plus(odd, scaled(gaps[j], roots[turn].im));
    }
    put(w, q, plus_i(even, odd));
    put(w, radix - q, minus_i(even, odd));
  }
}

static __attribute__((noinline)) void butterfly_large(Wings w, int radix, const Complex *roots) {
  Pack sums[LARGEST_RADIX / 2], gaps[LARGEST_RADIX / 2];
  if (radix > 5) butterfly_odd(w, radix, roots, sums, gaps);
}

INLINE void butterfly(Wings w, int radix, const Complex *roots) {
  Pack sums[2], gaps[2], a = get(w, 0), b = get(w, 1);
  switch (radix) {
    case 2: return put(w, 0, plus(a, b)), put(w, 1, minus(a, b));
    case 4: return put_four(w, 0, 1, a, b, get(w, 2), get(w, 3));
    case 8: return butterfly_8(w);
    default: return butterfly_odd(w, radix, roots, sums, gaps);
  }
}

// Cuts each block of radix × step packs into `radix` blocks.
INLINE void stage(Pack *x, int64_t n, int64_t step, int radix, const Complex *roots, bool is_large,
                  Ahead ahead) {
  if (step == 1 && !is_large) {  // with constant offsets
    for (Pack *block = x; block < x + n; block += radix) {
      for (int q = 0; ahead.data && q < radix; q++, ahead.data += ahead.step)
        prefetch((const char *)ahead.data, sizeof(Pack));
      butterfly((Wings){block, 1}, radix, roots);
    }
    return;
  }
  for (Pack *block = x; block < x + n; block += radix * step) {
    Wings w = {block, step, NULL};
    is_large ? butterfly_large(w, radix, roots) : butterfly(w, radix, roots);
    for (int64_t j = 1; j < step; j++) {
      w = (Wings){block + j, step, roots + radix + j * (radix - 1)};
      if (!w.twiddles) __builtin_unreachable();
      is_large ? butterfly_large(w, radix, roots) : butterfly(w, radix, roots);
    }
  }
}

enum { CACHED_PACKS = 16384 / sizeof(Pack) };

// Blocks that outgrow the nearest cache are finished one at a time.
static void run_from(const Stages *s, int first, const Complex *roots, Pack *x, int64_t n,
                     Ahead ahead) {
  for (int i = first; i < s->count; i++) {
    int radix = s->radix[i];
    int64_t block = s->step[i];
    switch (radix) {
      case 2: stage(x, n, block, 2, roots, false, ahead); break;
      case 3: stage(x, n, block, 3, roots, false, ahead); break;
      case 4: stage(x, n, block, 4, roots, false, ahead); break;
      case 5: stage(x, n, block, 5, roots, false, ahead); break;
      case 8: stage(x, n, block, 8, roots, false, ahead); break;
      default: stage(x, n, block, radix, roots, true, ahead);
    }
    roots += radix + block * (radix - 1);
    if (n <= CACHED_PACKS) continue;
    for (int q = 0; q < radix; q++) run_from(s, first + 1, roots, x + q * block, block, (Ahead){0});
    return;
  }
}

void stages_run(const Stages *s, Pack *packs, Ahead ahead) {
  run_from(s, 0, s->roots, packs, s->n, ahead);
}

enum { SQUARE = LANES / 2 };  // the packs that one transposition makes

void lines_load(Pack *packs, int64_t n, const Lines *lines) {
  const Lines from = {lines->data, lines->step, lines->next, lines->count, lines->ahead};
  if (from.count == LANES && from.next == 1) {
    for (int64_t j = 0; j < n; j++) {
      prefetch((const char *)(from.data + j * from.step + from.ahead), sizeof(Pack));
      packs[j] = pack_load(from.data + j * from.step);
    }
  } else if (from.count == LANES && n >= SQUARE) {
    for (int64_t next = 0; next < n; next += SQUARE) {
      int64_t j = smaller(next, n - SQUARE);
      transpose_block((real *)(packs + j), LANES, &from.data[j].re, 2 * from.next);
    }
  } else {
    memset(packs, 0, (size_t)n * sizeof *packs);
    for (int64_t lane = 0; lane < from.count; lane++) {
      for (int64_t j = 0; j < n; j++) {
        packs[j].re[lane] = from.data[j * from.step + lane * from.next].re;
        packs[j].im[lane] = from.data[j * from.step + lane * from.next].im;
      }
    }
  }
}

void lines_store(const Lines *lines, const Stages *s, const Pack *packs, real scale) {
  const Lines to = {lines->data, lines->step, lines->next, lines->count, lines->ahead};
  const int64_t n = s->n, *place = s->place;
  if (to.count == LANES && to.next == 1) {
    for (int64_t k = 0; k < n; k++) {
      prefetch((const char *)(to.data + k * to.step + to.ahead), sizeof(Pack));
      pack_store(to.data + k * to.step, scaled(packs[place[k]], scale));
    }
  } else if (to.count == LANES && n >= SQUARE) {
    for (int64_t next = 0; next < n; next += SQUARE) {
      int64_t k = smaller(next, n - SQUARE);
      Pack square[SQUARE];
#pragma GCC unroll 8
      for (int i = 0; i < SQUARE; i++) square[i] = scaled(packs[place[k + i]], scale);
      transpose_block(&to.data[k].re, 2 * to.next, (const real *)square, LANES);
    }
  } else {
    for (int64_t lane = 0; lane < to.count; lane++) {
      for (int64_t k = 0; k < n; k++) {
        const Pack *pack = &packs[place[k]];
        to.data[k * to.step + lane * to.next] =
            (Complex){pack->re[lane] * scale, pack->im[lane] * scale};
      }
    }
  }
}
