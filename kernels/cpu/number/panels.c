// neap's own GEMM. A block of b is packed into panels that stay in the second-level cache, and a
// passes over them. With few rows the time would go to fetching b, so each panel is used as soon as
// it is packed, while the next is fetched.
#include "cpu/panels.h"

#include "cpu/transpose.h"

enum { DEPTH = 384, BLOCK = DEPTH * 192 };    // the most rows and elements in a block of b
enum { BAND = 8 * STRIP, PADDED_STRIP = 8 };  // see `pack_band`
enum { ROWS_AHEAD = 8, MANY_CHANNELS = 64, FILTER_SPAN = 256 };

INLINE real *panel_at(real *panels, int64_t k, int64_t row, int64_t column) {
  return panels + (column / PANEL * k + row) * PANEL + column % PANEL;
}

// Packs b [k, n], padded with zeros to whole vectors. It is read in the order that it is stored.
INLINE void pack_panels(real *restrict to, Operand b, int64_t k, int64_t n, bool is_fetched) {
  int64_t whole = n / LANES * LANES, done = b.column == 1 ? k : k / LANES * LANES;
  if (b.column == 1) {
    for (int64_t p = 0; p < k; p++) {
      const real *row = b.data + p * b.row;
      for (int64_t j = 0; j < whole; j += LANES) {
        __builtin_prefetch(row + ROWS_AHEAD * b.row + j);
        *(Vector *)panel_at(to, k, p, j) = *(const Vector *)(row + j);
      }
    }
  } else {
    for (int64_t j = 0; j < whole; j += LANES) {
      for (int64_t p = 0; p < done; p += LANES) {
        const real *square = b.data + j * b.column + p;
        for (int64_t i = LANES; !is_fetched && i < 2 * (int64_t)LANES; i++)
          __builtin_prefetch(square + i * b.column);
        transpose_block(panel_at(to, k, p, j), PANEL, square, b.column);
      }
    }
  }
  for (int64_t p = whole == n ? done : 0; p < k; p++) {
    if (whole < n) *(Vector *)panel_at(to, k, p, whole) = (Vector){0};
    for (int64_t j = p < done ? whole : 0; j < n; j++) {
      *panel_at(to, k, p, j) = b.data[p * b.row + j * b.column];
    }
  }
}

// An a that is stored by columns would use few of the cache's sets, so a band of its rows is
// copied to [strips, k, PADDED_STRIP].
static void pack_band(real *restrict to, Operand a, int64_t m, int64_t k, int64_t rows_left) {
  for (int64_t p = 0; p < k; p++) {
    const real *from = a.data + p * a.column;
    real *strip = to + p * PADDED_STRIP;
    prefetch((const char *)(from + 2 * (ROWS_AHEAD * a.column)), (BAND + 16) * sizeof(real));
    for (int64_t i = 0; i < m; i += STRIP, strip += k * PADDED_STRIP) {
      if (i + PADDED_STRIP <= rows_left) {
        memcpy(strip, from + i, PADDED_STRIP * sizeof(real));
      } else {
        for (int64_t j = 0; j < STRIP && i + j < m; j++) strip[j] = from[i + j];
      }
    }
  }
}

static Operand from_place(Operand x, int64_t row, int64_t column) {
  return (Operand){x.data + row * x.row + column * x.column, x.row, x.column};
}

static void multiply_block(Block *block, Operand a, int64_t m, real *band) {
  // A small a stays in the cache as it is.
  if (a.column == 1 || a.column * block->k <= 8 * (int64_t)TILE) return multiply_rows(block, a, m);
  for (int64_t top = 0; top < m; top += STRIP) {
    if (top % BAND == 0) {
      pack_band(band, from_place(a, top, 0), smaller(BAND, m - top), block->k, m - top);
    }
    Operand strip = {band + top % BAND / STRIP * block->k * PADDED_STRIP, 1, PADDED_STRIP};
    multiply_strip(block, strip, top, smaller(STRIP, m - top));
  }
}

static int64_t band_size(int64_t k) { return smaller(k, DEPTH) * (BAND / STRIP) * PADDED_STRIP; }

int64_t gemm_scratch(int64_t n, int64_t k) {
  return USES_PANELS ? band_size(k) + smaller(BLOCK, smaller(k, DEPTH) * round_up(n, PANEL)) : 0;
}

static int64_t depth_of(int64_t k) { return ceil_div(k, ceil_div(k, DEPTH)); }

// Moves a block on to the columns from `left`, and to the part of the depth from `at`.
static void aim(Block *block, const Block *whole, int64_t left, int64_t at) {
  block->c = whole->c + left;
  block->k = smaller(depth_of(whole->k), whole->k - at);
  block->addend = at > 0 ? block->c : whole->addend ? whole->addend + left : NULL;
  block->addend_row = at > 0 ? whole->c_row : whole->addend_row;
}

// The rows that a tap takes in a packed panel. Many channels get a spare one, or all the taps would
// meet in one set of the cache.
static int64_t tap_rows(int64_t channels) { return channels + (channels >= MANY_CHANNELS); }

// Packs [taps, channels] by one panel, from n rows of [channels, taps] that are `row` apart.
static void pack_filters(real *restrict to, const real *from, int64_t row, int64_t n,
                         int64_t channels, int64_t taps) {
  int64_t k = channels * taps, apart = tap_rows(channels) * PANEL;
  for (int64_t j = 0; j < n; j += LANES) {
    real *first = to + j, *place = first;
    for (int64_t p = 0; p < k; p += LANES) {
      Vector square[LANES];
      if (p + LANES <= k && j + LANES <= n) {
        transpose_block((real *)square, LANES, from + j * row + p, row);
      } else {
        for (int64_t i = 0; i < (int64_t)LANES * LANES; i++) {
          int64_t down = j + i % LANES, across = p + i / LANES;
          square[i / LANES][i % LANES] = down < n && across < k ? from[down * row + across] : 0;
        }
      }
      for (int64_t i = 0; i < smaller(LANES, k - p); i++) {
        *(Vector *)place = square[i];
        place += apart;
        if (place >= to + taps * apart) place = first += PANEL;
      }
    }
  }
}

// A span of channels is packed at once. Where they are few, one pass takes several taps.
static void multiply_filters(real *panel, Block *block, Operand a, int64_t m, const real *weights,
                             int64_t k, int64_t taps) {
  for (int64_t at = 0, channels = k / taps; at < channels; at += FILTER_SPAN) {
    int64_t count = smaller(FILTER_SPAN, channels - at);
    int64_t run = tap_rows(channels) == channels ? DEPTH / count : 1;
    pack_filters(panel, weights + at * taps, k, block->n, count, taps);
    for (int64_t tap = 0; tap < taps; tap += run) {
      block->k = smaller(run, taps - tap) * count;
      block->panels = panel + tap * tap_rows(count) * PANEL;
      block->addend = at + tap > 0 ? block->c : NULL;
      multiply_rows(block, from_place(a, 0, tap * channels + at), m);
    }
  }
}

// The rows of `weights` are the columns of b, and follow each other.
static void multiply_by_panels(real *panel, const Block *whole, Operand a, int64_t m,
                               const real *weights, int64_t taps, int64_t after) {
  Block block = *whole;
  block.panels = panel, block.epilogue = NULL;
  for (int64_t left = 0, k = whole->k; left < whole->n; left += PANEL, weights += block.n * k) {
    block.n = smaller(PANEL, whole->n - left);
    int64_t next = smaller(PANEL, whole->n + after - left - block.n) * k;
    block.ahead = lookahead(weights + block.n * k, next, m, k);
    if (taps > 1) {
      block.c = whole->c + left, block.addend_row = whole->c_row;
      multiply_filters(panel, &block, a, m, weights, k, taps);
      continue;
    }
    for (int64_t at = 0; at < k; at += block.k) {
      aim(&block, whole, left, at);
      pack_panels(panel, (Operand){weights + at, 1, k}, block.k, block.n, true);
      multiply_rows(&block, from_place(a, 0, at), m);
    }
  }
  epilogue_apply(whole->epilogue, whole->c, m, whole->n);
}

int64_t filters_scratch(int64_t k, int64_t taps) {
  return USES_PANELS ? larger(DEPTH, tap_rows(smaller(k / taps, FILTER_SPAN)) * taps) * PANEL : 0;
}

void gemm_filters(Multiplier with, int64_t m, int64_t n, int64_t k, int64_t taps, Operand a,
                  const real *filters, real *c, int64_t c_row) {
  Block whole = {n, k, 1, .c_row = c_row, .epilogue = with.epilogue};
  whole.c = c;
  multiply_by_panels(with.scratch, &whole, a, m, filters, taps, with.columns_after);
}

void gemm_panels(Multiplier with, int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b,
                 bool add, real *c, int64_t c_row) {
  real *band = with.scratch, *panels = band + band_size(k);
  Block whole = {
      n, k, scale, panels, NULL, c_row, add ? c : with.bias, add ? c_row : 0, with.epilogue};
  Block block = whole;
  whole.c = c;
  if (gemm_is_short(m, k, a, b) && (n * k > BLOCK / 2 || with.columns_after > 0)) {
    return multiply_by_panels(panels, &whole, a, m, b.data, 1, with.columns_after);
  }
  int64_t widest = BLOCK / depth_of(k) / PANEL * PANEL;
  int64_t width = round_up(ceil_div(n, ceil_div(n, widest)), PANEL);
  for (int64_t left = 0; left < n; left += width) {
    block.n = smaller(width, n - left);
    for (int64_t at = 0; at < k; at += block.k) {
      aim(&block, &whole, left, at);
      block.epilogue = at + block.k == k ? with.epilogue : NULL;
      pack_panels(panels, from_place(b, at, left), block.k, block.n, false);
      multiply_block(&block, from_place(a, 0, at), m, band);
    }
  }
}
