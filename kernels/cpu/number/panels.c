// neap's own GEMM. A block of b is packed into panels that stay in the second-level
// cache, and a strip of a few rows of a passes over them, with its sums in registers.
#include "cpu/gemm.h"

// With 32 registers a strip holds 24 sums, and with 16 it holds 12.
enum { PANEL_VECTORS = VECTOR_BYTES == 64 ? 4 : 2 };
enum { STRIP = 6, PANEL = PANEL_VECTORS * LANES };  // rows of a; columns of b
enum { DEPTH = 384, BLOCK = DEPTH * 192 };          // the most rows and elements in a block of b
enum { BAND = 8 * STRIP, PADDED_STRIP = 8 };        // see `pack_band`
enum { ROWS_AHEAD = 8 };

// One block's product, from some row of a and c on.
typedef struct Block {
  int64_t n, k;
  real scale;
  bool add;
  const real *panels;  // [n / PANEL, k, PANEL]
  real *c;
  int64_t c_row;
} Block;

INLINE real *panel_at(real *panels, int64_t k, int64_t row, int64_t column) {
  return panels + (column / PANEL * k + row) * PANEL + column % PANEL;
}

// Packs b [k, n], padded with zeros to whole vectors. It is read in the order that it is stored.
static void pack_panels(real *restrict to, Operand b, int64_t k, int64_t n) {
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
        for (int64_t i = LANES; i < 2 * (int64_t)LANES; i++)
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

// c [rows, vectors · LANES], both of which are constants.
INLINE void multiply_shaped(int rows, int vectors, const Block *block, Operand a, const real *b,
                            real *c, int64_t c_row) {
  Vector sums[STRIP][PANEL_VECTORS];
#pragma GCC unroll 6
  for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < vectors; j++) {
      sums[i][j] = (Vector){0};
      __builtin_prefetch(c + i * c_row + j * LANES, 1);
    }
  }
  const real *x = a.data;
  // Unrolling this loop makes GCC run out of registers.
  for (const real *end = b + block->k * PANEL; b < end; b += PANEL, x += a.column) {
    if (VECTOR_BYTES == 64) prefetch((const char *)(b + 8 * (int64_t)PANEL), vectors * 64L);
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; j++) sums[i][j] += x[i * a.row] * ((const Vector *)b)[j];
    }
  }
  real scale = block->scale;
  bool add = block->add;
#pragma GCC unroll 6
  for (int i = 0; i < rows; i++) {
    Vector *y = (Vector *)(c + i * c_row);
#pragma GCC unroll 4
    for (int j = 0; j < vectors; j++) y[j] = scale * sums[i][j] + (add ? y[j] : (Vector){0});
  }
}

typedef void (*Multiply)(const Block *block, const Operand *a, const real *b, real *c,
                         int64_t c_row);

#define SHAPES_OF(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#define SHAPES(X) \
  SHAPES_OF(X, 1) SHAPES_OF(X, 2) SHAPES_OF(X, 3) SHAPES_OF(X, 4) SHAPES_OF(X, 5) SHAPES_OF(X, 6)
#define DEFINE(rows, vectors)                                                                  \
  static void multiply_##rows##_##vectors(const Block *block, const Operand *a, const real *b, \
                                          real *c, int64_t c_row) {                            \
    if ((vectors) <= PANEL_VECTORS) multiply_shaped(rows, vectors, block, *a, b, c, c_row);    \
  }
#define MENTION(rows, vectors) [(rows)-1][(vectors)-1] = multiply_##rows##_##vectors,
SHAPES(DEFINE)
static const Multiply multiplies[STRIP][4] = {SHAPES(MENTION)};

// A last panel that is not whole vectors works on a copy of its part of c.
static void multiply_strip(const Block *block, Operand a, int64_t top, int64_t rows) {
  for (int64_t left = 0; left < block->n; left += PANEL) {
    int64_t n = smaller(PANEL, block->n - left);
    Multiply multiply = multiplies[rows - 1][(n - 1) / LANES];
    const real *b = block->panels + left * block->k;
    real *c = block->c + top * block->c_row + left;
    if (n % LANES == 0) {
      multiply(block, &a, b, c, block->c_row);
      continue;
    }
    _Alignas(64) real edge[STRIP][PANEL];
    for (int64_t i = 0; block->add && i < rows; i++) {
      for (int64_t j = 0; j < PANEL; j++) edge[i][j] = j < n ? c[i * block->c_row + j] : 0;
    }
    multiply(block, &a, b, edge[0], PANEL);
    for (int64_t i = 0; i < rows; i++) memcpy(c + i * block->c_row, edge[i], (size_t)n * sizeof *c);
  }
}

static Operand from_place(Operand x, int64_t row, int64_t column) {
  return (Operand){x.data + row * x.row + column * x.column, x.row, x.column};
}

static void multiply_block(const Block *block, Operand a, int64_t m, real *band) {
  // A small a stays in the cache as it is.
  bool packs = a.column != 1 && a.column * block->k > 8 * (int64_t)TILE;
  for (int64_t top = 0; top < m; top += STRIP) {
    Operand strip = from_place(a, top, 0);
    if (packs) {
      if (top % BAND == 0) pack_band(band, strip, smaller(BAND, m - top), block->k, m - top);
      strip = (Operand){band + top % BAND / STRIP * block->k * PADDED_STRIP, 1, PADDED_STRIP};
    }
    multiply_strip(block, strip, top, smaller(STRIP, m - top));
  }
}

static int64_t band_size(int64_t k) { return smaller(k, DEPTH) * (BAND / STRIP) * PADDED_STRIP; }

int64_t gemm_scratch(int64_t n, int64_t k) {
  return USES_PANELS ? band_size(k) + smaller(BLOCK, smaller(k, DEPTH) * round_up(n, PANEL)) : 0;
}

void gemm_panels(real *scratch, int64_t m, int64_t n, int64_t k, real scale, Operand a, Operand b,
                 bool add, real *c, int64_t c_row) {
  real *band = scratch, *panels = scratch + band_size(k);
  int64_t depth = ceil_div(k, ceil_div(k, DEPTH)), widest = BLOCK / depth / PANEL * PANEL;
  int64_t width = round_up(ceil_div(n, ceil_div(n, widest)), PANEL);
  for (int64_t left = 0; left < n; left += width) {
    for (int64_t at = 0; at < k; at += depth) {
      Block block = {smaller(width, n - left), smaller(depth, k - at), scale, add || at > 0,
                     panels};
      block.c = c + left;
      block.c_row = c_row;
      pack_panels(panels, from_place(b, at, left), block.k, block.n);
      multiply_block(&block, from_place(a, 0, at), m, band);
    }
  }
}
