// The kernels of neap's own GEMM, one for each shape of a strip of c.
#include "cpu/panels.h"

// The part of c and of the addend that one call works on.
typedef struct Corner {
  real *c;
  int64_t c_row;
  const real *addend;
  int64_t addend_row;
} Corner;

// GCC runs out of AVX2's registers if it unrolls the loop below, whose counting then takes a fifth
// of the instructions. That shows wherever a core runs two threads. So four steps are written out.
#if VECTOR_BYTES == 32 && defined(__OPTIMIZE__) && !defined(__clang__)
// clang-format off
#define ROW(step, i, x, first, second)                                        \
  ".if %c[rows] > " #i "\n vbroadcastss 4*" #step x ", %%ymm15\n"             \
  "vfmadd231ps %%ymm15, %%ymm13, %" #first "\n"                               \
  "vfmadd231ps %%ymm15, %%ymm14, %" #second "\n .endif\n"
#define STEP(step)                                                            \
  "vmovups 64*" #step "(%[b]), %%ymm13\n vmovups 32+64*" #step "(%[b]), %%ymm14\n" \
  ROW(step, 0, "(%[upper])", 0, 1)                                            \
  ROW(step, 1, "(%[upper],%[row])", 2, 3)                                     \
  ROW(step, 2, "(%[upper],%[row],2)", 4, 5)                                   \
  ROW(step, 3, "(%[lower])", 6, 7)                                            \
  ROW(step, 4, "(%[lower],%[row])", 8, 9)                                     \
  ROW(step, 5, "(%[lower],%[row],2)", 10, 11)
#define SUMS(i) "+x"(sums[i][0]), "+x"(sums[i][1])
#define FOUR_STEPS                                                            \
  __asm__(STEP(0) STEP(1) STEP(2) STEP(3)                                     \
          : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5)              \
          : [b] "r"(b), [upper] "r"(x), [lower] "r"(x + 3 * a.row),           \
            [row] "r"(4 * a.row), [rows] "i"(rows)                            \
          : "xmm13", "xmm14", "xmm15", "memory")
// clang-format on
#endif

INLINE void fetch(Lookahead *ahead) {
  __builtin_prefetch((const char *)ahead->at, 0, 2);  // NOLINT(performance-no-int-to-ptr)
  ahead->at += (uintptr_t)ahead->step;
}

// c [rows, vectors · LANES]. The first three are constants.
INLINE void multiply_shaped(int rows, int vectors, bool fetches, Block *block, Operand a,
                            const real *b, const Corner *to) {
  Vector sums[STRIP][PANEL_VECTORS] = {0};
#pragma GCC unroll 6
  for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < vectors; j++) {
      if (j * VECTOR_BYTES % 64 == 0) __builtin_prefetch(to->c + i * to->c_row + j * LANES, 1);
    }
  }
  const real *x = a.data;
  Lookahead ahead = block->ahead;
  const real *end = b + block->k * PANEL;
#ifdef FOUR_STEPS
  if (COMPUTE == FLOAT32 && vectors == 2 && a.column == 1) {
    Lookahead by_twos = {ahead.at, smaller(2 * ahead.step, 64)};
    for (const real *last = b + block->k / 4 * 4 * PANEL; b < last; b += 4L * PANEL, x += 4) {
      if (fetches) fetch(&by_twos), fetch(&by_twos);
      FOUR_STEPS;
    }
    ahead.at = by_twos.at;
  }
#endif
  for (; b < end; b += PANEL, x += a.column) {
    if (VECTOR_BYTES == 64) prefetch((const char *)(b + 8 * (int64_t)PANEL), vectors * 64L);
    for (int i = 0; fetches && i < FETCHES; i++) fetch(&ahead);
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
      for (int j = 0; j < vectors; j++) sums[i][j] += x[i * a.row] * ((const Vector *)b)[j];
    }
  }
  if (fetches) block->ahead.at = ahead.at;
  real scale = block->scale;
  Corner at = *to;
#pragma GCC unroll 6
  for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < vectors; j++) {
      Vector before = at.addend ? vector_at(at.addend, i * at.addend_row + j * LANES) : (Vector){0};
      *(Vector *)(at.c + i * at.c_row + j * LANES) = scale * sums[i][j] + before;
    }
  }
}

typedef void (*Multiply)(Block *block, const Operand *a, const real *b, const Corner *to);

#define SHAPES_OF(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#define SHAPES(X) \
  SHAPES_OF(X, 1) SHAPES_OF(X, 2) SHAPES_OF(X, 3) SHAPES_OF(X, 4) SHAPES_OF(X, 5) SHAPES_OF(X, 6)
#define DEFINE(rows, vectors)                                                                  \
  static void multiply_##rows##_##vectors(Block *block, const Operand *a, const real *b,       \
                                          const Corner *to) {                                  \
    if ((vectors) == PANEL_VECTORS && block->ahead.step) {                                     \
      multiply_shaped(rows, PANEL_VECTORS, true, block, (Operand){a->data, a->row, 1}, b, to); \
    } else if ((vectors) <= PANEL_VECTORS) {                                                   \
      multiply_shaped(rows, vectors, false, block, *a, b, to);                                 \
    }                                                                                          \
  }
#define MENTION(rows, vectors) [(rows)-1][(vectors)-1] = multiply_##rows##_##vectors,
SHAPES(DEFINE)
static const Multiply multiplies[STRIP][4] = {SHAPES(MENTION)};

// A last panel that is not whole vectors works on a copy of its part of c.
static void multiply_edge(Block *block, Operand a, const real *b, int64_t rows, int64_t n,
                          Corner to) {
  _Alignas(64) real edge[STRIP][PANEL];
  for (int64_t i = 0; to.addend && i < rows; i++) {
    for (int64_t j = 0; j < PANEL; j++) edge[i][j] = j < n ? to.addend[i * to.addend_row + j] : 0;
  }
  Corner copy = {edge[0], PANEL, to.addend ? edge[0] : NULL, PANEL};
  multiplies[rows - 1][(n - 1) / LANES](block, &a, b, &copy);
  for (int64_t i = 0; i < rows; i++) memcpy(to.c + i * to.c_row, edge[i], (size_t)n * sizeof *to.c);
}

INLINE void multiply_across(Block *block, Operand a, int64_t top, int64_t rows) {
  for (int64_t left = 0; left < block->n; left += PANEL) {
    int64_t n = smaller(PANEL, block->n - left);
    const real *b = block->panels + left * block->k;
    Corner to = {block->c + top * block->c_row + left, block->c_row, NULL, block->addend_row};
    if (block->addend) to.addend = block->addend + top * block->addend_row + left;
    if (n % LANES == 0) {
      multiplies[rows - 1][(n - 1) / LANES](block, &a, b, &to);
    } else {
      multiply_edge(block, a, b, rows, n, to);
    }
  }
  if (block->epilogue)
    epilogue_apply(block->epilogue, block->c + top * block->c_row, rows, block->n);
}

void multiply_strip(Block *block, Operand a, int64_t top, int64_t rows) {
  multiply_across(block, a, top, rows);
}

// A strip of fewer than 4 rows waits on its own sums, so the last ones share the shortfall.
void multiply_rows(Block *block, Operand a, int64_t m) {
  for (int64_t top = 0, rows; top < m; top += rows) {
    int64_t left = m - top;
    rows = left > 3L * STRIP ? STRIP : ceil_div(left, ceil_div(left, STRIP));
    multiply_across(block, (Operand){a.data + top * a.row, a.row, a.column}, top, rows);
  }
}
