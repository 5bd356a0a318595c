// For many rows of x. A panel of the weight's rows is decoded and transposed, so that a lane is a
// row, and strips of x pass over it with their sums in registers. It is made of words: four bytes
// of a block, two bfloat16 values or one float.
#include "cpu/quantized/linear.h"
#include "cpu/quantized/spans.h"
#include "cpu/transpose.h"

#if defined(__AVX512F__) || defined(__aarch64__)
enum { STRIP = 6 };  // of rows of x; these have 32 registers
#else
enum { STRIP = 4 };
#endif

enum { VECTORS = 2, PANEL = VECTORS * LANES };
enum { BAND = 43 * 6, DEPTH = 1024 };  // the most rows of x, and words of a row, for one panel
enum { CHUNK = LONGEST_BLOCK / 4 };    // words of a row that are transposed at once
enum { FLOPS_AN_ELEMENT = 32 };

typedef struct Panel {
  float words[DEPTH][PANEL];
  float scales[DEPTH / 4][PANEL], minimums[DEPTH / 4][PANEL];  // of each group
  float chunks[LANES][CHUNK];
  float sums[BAND + STRIP][PANEL];
} Panel;

// Rows of one part from `left` on, and their `count` values from `at` on.
typedef struct Window {
  const Linear *linear;
  const Part *part;
  int64_t left, at, count;
} Window;

static bool takes_pairs(const Window *window) {
  return MAY_DOT_PAIRS && window->linear->dots_pairs && window->part->type == TYPE_bf16;
}

static int64_t values_a_word(const Window *window) {
  return weight_types[window->part->type].dtype == NO_DTYPE ? 4 : takes_pairs(window) ? 2 : 1;
}

// Decodes `count` values, from a span on, into a chunk and a column of the scales and minimums.
INLINE void decode(WeightTypeId id, const uint8_t *span, int64_t count, float *chunk, float *scales,
                   float *minimums) {
  const WeightType *type = &weight_types[id];
  bool is_long = type->values == LONGEST_BLOCK;
  int values = span_values(id), groups = values / type->group,
      long_count = is_long ? 2 * groups : 0;
  Padded padded;
  for (int64_t done = 0; done < count; done += values, span += span_bytes(id)) {
    if (values > type->values && count - done < values) {
      span = pad_block(id, span, &padded);
    }
#pragma GCC unroll 16
    for (int first = 0; first < values; first += VECTOR_BYTES) {
      *(Bytes *)((char *)chunk + done + first) = decode_bytes(id, span, first);
    }
    float factors[2 * MOST_GROUPS];
    if (!is_long) {
      *(Vector *)factors = short_scales(id, span);
      *(Vector *)(factors + LANES) = minimum_factor(id) * short_minimums(id, span);
    }
#pragma GCC unroll 8
    for (int at = 0; at < long_count; at += LANES) {
      Vector signs = shuffle(splat(1), splat(minimum_factor(id)), (lane_numbers() & 1) * LANES);
      *(Vector *)(factors + at) = long_factors(id, span, at) * signs;
    }
    __asm__("" : "+m"(factors));  // lanes are cheaper to take from memory
#pragma GCC unroll 16
    for (int g = 0; g < groups; g++, scales += PANEL, minimums += PANEL) {
      *scales = factors[is_long ? 2 * g : 8 * g];
      *minimums = factors[is_long ? 2 * g + 1 : 8 * g + LANES];
    }
  }
}

// Reads into a chunk the window's values from `done` on, for one of the panel's columns.
static void read_chunk(const Window *window, Panel *panel, int64_t column, int64_t done,
                       int64_t count) {
  const Part *part = window->part;
  const WeightType *type = &weight_types[part->type];
  int64_t row = row_stored(smaller(window->left + column, part->rows - 1), part->interleaved);
  const uint8_t *from =
      part->data + row * part->row_bytes + (window->at + done) / type->values * type->bytes;
  float *chunk = panel->chunks[column % LANES];
  int64_t group = type->group ? done / type->group : 0, bytes = count / type->values * type->bytes;
#define DECODE(name, ...)                                                  \
  case TYPE_##name:                                                        \
    decode(TYPE_##name, from, count, chunk, &panel->scales[group][column], \
           &panel->minimums[group][column]);                               \
    return;
  switch (part->type) {
    BLOCK_TYPES(DECODE)
    default: break;
  }
  if (takes_pairs(window)) {
    chunk[(count - 1) / 2] = 0;
    if (bytes == sizeof(float[CHUNK])) memcpy(chunk, from, sizeof(float[CHUNK]));  // inline
    if (bytes != sizeof(float[CHUNK])) memcpy(chunk, from, (size_t)bytes);
  } else {
    int64_t i = 0;
    for (; type->dtype == FLOAT16 && i + LANES <= count; i += LANES) {
      *(Vector *)(chunk + i) = floats_at(from, FLOAT16, i);
    }
    tile_read(chunk + i, (const char *)from + i * type->bytes, type->dtype, 1, count - i);
  }
}

static void pack(const Window *window, Panel *panel) {
  int64_t each = values_a_word(window);
  for (int64_t left = 0; left < PANEL; left += LANES) {
    for (int64_t done = 0; done < window->count; done += CHUNK * each) {
      int64_t count = smaller(CHUNK * each, window->count - done);
      for (int64_t i = 0; i < LANES; i++) read_chunk(window, panel, left + i, done, count);
      for (int64_t word = 0; word * each < count; word += LANES) {
        transpose_block(&panel->words[done / each + word][left], PANEL, &panel->chunks[0][word],
                        CHUNK);
      }
    }
  }
}

#define EACH_SUM                                          \
  _Pragma("GCC unroll 6") for (int i = 0; i < STRIP; i++) \
      _Pragma("GCC unroll 2") for (int64_t j = 0; j < VECTORS; j++)

INLINE Bytes splat_word(const Word *at) { return (Bytes)(*at + (Words){0}); }

// The rows of a strip. Those past the last repeat it.
INLINE void find_rows(const void **rows, const void *first, int64_t row_bytes, int64_t left) {
  for (int i = 0; i < STRIP; i++) rows[i] = (const char *)first + smaller(i, left - 1) * row_bytes;
}

// Adds a strip of x, from row `top` on, times the panel to `out`.
INLINE void multiply_blocks(int group, bool wide, const Window *window, const Panel *panel,
                            int64_t top, Vector (*out)[VECTORS]) {
  const Linear *linear = window->linear;
  const void *rows[STRIP];
  int64_t size = rounded_size(linear->k);
  int64_t factors = factors_at(linear->k, group) / 4 + window->at / group * 2;
  find_rows(rows, linear->rounded + top * size, size, linear->m - top);
  Vector sums[STRIP][VECTORS];
  EACH_SUM sums[i][j] = out[i][j];
  for (int64_t g = 0; g < window->count / group; g++) {
    Mask dots[STRIP][VECTORS];
    EACH_SUM dots[i][j] = (Mask){0};
    int64_t past = (g + 1) * (group / 4);
#pragma GCC unroll 1
    for (int64_t word = past - group / 4; word < past; word++) {
      EACH_SUM {
        Bytes x = splat_word((const Word *)rows[i] + window->at / 4 + word);
        dots[i][j] =
            dot_bytes(dots[i][j], (Bytes)vector_at(panel->words[word], j * LANES), x, wide);
      }
    }
    EACH_SUM {
      const float *x = (const float *)rows[i] + factors + 2 * g;
      Vector scales = vector_at(panel->scales[g], j * LANES) * x[0];
      sums[i][j] += __builtin_convertvector(dots[i][j], Vector) * scales;
      if (!wide) sums[i][j] += vector_at(panel->minimums[g], j * LANES) * x[1];
    }
  }
  EACH_SUM out[i][j] = sums[i][j];
}

INLINE void multiply_floats(bool pairs, const Window *window, const Panel *panel, int64_t top,
                            Vector (*out)[VECTORS]) {
  const Linear *linear = window->linear;
  int64_t each = pairs ? 2 : 1, width = ceil_div(linear->k, each);
  const Word *words = pairs ? linear->pairs : (const Word *)linear->floats;
  const void *rows[STRIP];
  find_rows(rows, words + top * width + window->at / each, width * 4, linear->m - top);
  Vector sums[STRIP][VECTORS];
  EACH_SUM sums[i][j] = (Vector){0};
  for (int64_t word = 0, count = ceil_div(window->count, each); word < count; word++) {
    EACH_SUM {
      Vector w = vector_at(panel->words[word], j * LANES);
      Bytes x = splat_word((const Word *)rows[i] + word);
      if (pairs) sums[i][j] = dot_pairs(sums[i][j], (Bytes)w, x);
      if (!pairs) sums[i][j] += w * (Vector)x;
    }
  }
  EACH_SUM out[i][j] += sums[i][j];
}

static void multiply_strip(const Window *window, const Panel *panel, int64_t top, float *sums) {
  WeightTypeId type = window->part->type;
  Vector(*out)[VECTORS] = (Vector(*)[VECTORS])sums;
  if (takes_pairs(window)) {
    multiply_floats(true, window, panel, top, out);
  } else if (weight_types[type].dtype != NO_DTYPE) {
    multiply_floats(false, window, panel, top, out);
  } else if (weight_types[type].group < ROUNDED) {
    multiply_blocks(ROUNDED / 2, false, window, panel, top, out);
  } else if (is_wide(type)) {
    multiply_blocks(ROUNDED, true, window, panel, top, out);
  } else {
    multiply_blocks(ROUNDED, false, window, panel, top, out);
  }
}

// Asks for the rows of the next panel, which are read long after: a share for each strip.
static void fetch_next(const Window *window, int64_t strip, int64_t strips) {
  const Part *part = window->part;
  int64_t first = window->left + PANEL;
  if (part->row_bytes > 4 * window->linear->k) return;  // a view of a wider matrix
  int64_t lines = smaller(PANEL, part->rows - first) * part->row_bytes / 64;
  for (int64_t line = lines * strip / strips; line < lines * (strip + 1) / strips; line++) {
    __builtin_prefetch(part->data + first * part->row_bytes + line * 64, 0, 2);
  }
}

static void store_row(const Array *out, int64_t place, const float *sums, int64_t width) {
  if (out->dtype == FLOAT32 && width == PANEL) {
    memcpy(element_at(out, place), sums, sizeof(float[PANEL]));
  } else {
    span_store(out, place, sums, width);
  }
}

static void multiply_band(Window window, Panel *panel, int64_t top, int64_t height) {
  const Linear *linear = window.linear;
  const Array *out = linear->out;
  int64_t first = window.part->first + window.left, depth = DEPTH * values_a_word(&window);
  int64_t width = smaller(PANEL, window.part->rows - window.left), strips = ceil_div(height, STRIP);
  float bias[PANEL] = {0};
  if (linear->bias) tile_read(bias, element_at(linear->bias, first), linear->bias->dtype, 1, width);
  for (window.at = 0; window.at < linear->k; window.at += depth) {
    window.count = smaller(depth, linear->k - window.at);
    bool is_first = window.at == 0, is_last = window.at + depth >= linear->k;
    pack(&window, panel);
    for (int64_t strip = 0; strip < strips; strip++) {
      int64_t row = top + strip * STRIP, rows = is_last ? smaller(STRIP, top + height - row) : 0;
      float(*sums)[PANEL] = panel->sums + (is_first && is_last ? 0 : strip * STRIP);
      for (int64_t i = 0; i < STRIP && is_first; i++) memcpy(sums[i], bias, sizeof bias);
      for (int64_t i = 0; i < rows; i++) {
        prefetch(element_at(out, (row + i) * linear->n + first),
                 (int64_t)PANEL * dtype_size(out->dtype));
      }
      if (is_last) fetch_next(&window, strip, strips);
      multiply_strip(&window, panel, row, sums[0]);
      for (int64_t i = 0; i < rows; i++)
        store_row(out, (row + i) * linear->n + first, sums[i], width);
    }
  }
}

static int64_t count_panels(const Linear *linear) {
  int64_t count = 0;
  for (int i = 0; i < linear->parts; i++) count += ceil_div(linear->part[i].rows, PANEL);
  return count;
}

static int64_t band_height(const Linear *linear) {
  return smaller(BAND, round_up(ceil_div(linear->m, ceil_div(linear->m, BAND)), STRIP));
}

// An item is a band of x by a panel.
static void multiply_range(const void *job, int64_t begin, int64_t end, int thread) {
  const Linear *linear = job;
  int64_t panels = count_panels(linear), height = band_height(linear);
  for (int64_t item = begin; item < end; item++) {
    Window window = {linear, linear->part, item % panels * PANEL};
    for (; window.left >= window.part->rows; window.part++) {
      window.left -= round_up(window.part->rows, PANEL);
    }
    int64_t top = item / panels * height;
    multiply_band(window, (Panel *)linear->scratch + thread, top, smaller(height, linear->m - top));
  }
}

static int64_t count_items(const Linear *linear) {
  return count_panels(linear) * ceil_div(linear->m, band_height(linear));
}

static int64_t item_cost(const Linear *linear) {
  return band_height(linear) * PANEL * ceil_div(linear->k, FLOPS_AN_ELEMENT);
}

int64_t linear_gemm_scratch(const Linear *linear) {
  return parallel_parts(count_items(linear), item_cost(linear)) *
         (int64_t)(sizeof(Panel) / sizeof(float));
}

void linear_gemm(const Linear *linear) {
  parallel_for(count_items(linear), item_cost(linear), multiply_range, linear);
}
