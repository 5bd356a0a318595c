// The product of two sparse matrices, a row at a time: its pattern, and its values.
#include <math.h>

#include "cpu/sparse_rows.h"

// What an entry of the first factor costs, in a product of two sparse matrices.
static int64_t pair_cost(const Launch *launch) {
  Pattern b = pattern_at(launch, 3);
  return 4 + 4 * (b.count / larger(b.height, 1));
}

// A set of columns, which lists them in order. A bit of each level says that a word of the level
// below is not zero.
typedef struct Marks {
  uint64_t *low, *middle, *top;
  uint64_t width;
  int32_t *list;
} Marks;

enum { SPARE = 8 };  // places that `drain` may write past its last

static int64_t words_for(const Launch *launch, int shift) {
  return round_up(((int64_t)launch->attr[0] >> shift) + 1, 8);
}

static int64_t marks_words(const Launch *launch) {
  int64_t longest = (int64_t)fmin(launch->attr[0], launch->attr[1]);
  return words_for(launch, 6) + words_for(launch, 12) + words_for(launch, 18) + longest / 2 + SPARE;
}

static size_t marks_workspace(const Launch *launch) {
  return (size_t)(cpu_threads() * marks_words(launch)) * sizeof(uint64_t);
}

static Marks marks_of(const Launch *launch, int part) {
  Marks marks = {(uint64_t *)launch->workspace + part * marks_words(launch)};
  marks.middle = marks.low + words_for(launch, 6);
  marks.top = marks.middle + words_for(launch, 12);
  marks.list = (int32_t *)(marks.top + words_for(launch, 18));
  marks.width = (uint64_t)launch->attr[0];
  memset(marks.low, 0, (size_t)((char *)marks.list - (char *)marks.low));
  return marks;
}

// Lists the bits of a word as places in the level below, and clears it. It takes `step` at a time
// whether they are there or not, which spares branches that could not be predicted.
INLINE int32_t *drain(int step, uint64_t *level, uint64_t word, int32_t *out) {
  uint64_t bits = level[word];
  int32_t *past = out + __builtin_popcountll(bits);
  level[word] = 0;
  do {
    for (int i = 0; i < step; i++, bits &= bits - 1) {
      *out++ = (int32_t)(64 * word) + __builtin_ctzll(bits | (uint64_t)1 << 63);
    }
  } while (bits);
  return past;
}

INLINE int32_t *drain_middle(Marks marks, uint64_t word, int32_t *out) {
  int32_t lows[64 + SPARE];
  const int32_t *past = drain(4, marks.middle, word, lows);
  for (const int32_t *each = lows; each < past; each++)
    out = drain(2, marks.low, (uint64_t)*each, out);
  return out;
}

// The row of b that entry `i` of a multiplies. It also fetches those of later entries.
INLINE Row partner(const Pattern *a, const Pattern *b, const real *values, int64_t i) {
  if (i + AHEAD + AHEAD < a->count) {
    __builtin_prefetch(b->starts + a->columns[i + AHEAD + AHEAD] - 1);
    int64_t later = row_start(b, a->columns[i + AHEAD] - 1);
    for (int line = 0; line < 2; line++) {
      __builtin_prefetch((const char *)(b->columns + later) + 64L * line);
      if (values) __builtin_prefetch((const char *)(values + later) + 64L * line);
    }
  }
  int64_t first = row_start(b, a->columns[i] - 1);
  return (Row){b->columns + first, values ? values + first : NULL,
               row_start(b, a->columns[i]) - first};
}

#define EACH_ENTRY(i, a, row) \
  for (int64_t i = row_start(a, row), past_row = row_start(a, (row) + 1); (i) < past_row; (i)++)

static void count_rows(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)matrix;
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3);
  int32_t *last_row = (int32_t *)launch->workspace + part * ((int64_t)launch->attr[0] + 1);
  memset(last_row, 0xff, ((size_t)launch->attr[0] + 1) * sizeof *last_row);
  for (int64_t row = begin; row < end; row++) {
    int32_t count = 0;
    EACH_ENTRY(i, &a, row) {
      Row other = partner(&a, &b, NULL, i);
      for (int64_t j = 0; j < other.count; j++) {
        int32_t *last = last_row + other.columns[j];
        count += *last != row;
        *last = (int32_t)row;
      }
    }
    ((int32_t *)launch->out->data)[row] = count;
  }
}

// The highest level that is marked is scanned whole, so a row with many entries uses fewer.
INLINE void list_row(const Pattern *a, const Pattern *b, int64_t row, Marks marks, int levels,
                     int32_t *out) {
  EACH_ENTRY(i, a, row) {
    Row other = partner(a, b, NULL, i);
    for (int64_t j = 0; j < other.count; j++) {
      uint32_t column = (uint32_t)other.columns[j];
      marks.low[column >> 6] |= (uint64_t)1 << column % 64;
      if (levels > 1) marks.middle[column >> 12] |= (uint64_t)1 << (column >> 6) % 64;
      if (levels > 2) marks.top[column >> 18] |= (uint64_t)1 << (column >> 12) % 64;
    }
  }
  for (uint64_t word = 0; word <= marks.width >> 6 * levels; word++) {
    if (levels == 1) {
      out = drain(SPARE, marks.low, word, out);
    } else if (levels == 2) {
      out = drain_middle(marks, word, out);
    } else {
      int32_t middles[64 + SPARE];
      const int32_t *past = drain(1, marks.top, word, middles);
      for (const int32_t *each = middles; each < past; each++) {
        out = drain_middle(marks, (uint64_t)*each, out);
      }
    }
  }
}

static void list_rows(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  (void)matrix;
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3);
  Marks marks = marks_of(launch, part);
  const int32_t *starts = (int32_t *)launch->in[6]->data;
  int32_t *rows = (int32_t *)launch->out[0].data, *columns = (int32_t *)launch->out[1].data;
  for (int64_t row = begin; row < end; row++) {
    int64_t first = starts[row] - 1, count = starts[row + 1] - starts[row];
    if (marks.width >> 6 < (uint64_t)count) {
      list_row(&a, &b, row, marks, 1, marks.list);
    } else if (marks.width >> 12 < (uint64_t)count) {
      list_row(&a, &b, row, marks, 2, marks.list);
    } else if (count > 0) {
      list_row(&a, &b, row, marks, 3, marks.list);
    }
    memcpy(columns + first, marks.list, (size_t)count * sizeof *columns);
    for (int64_t i = 0; i < count; i++) rows[first + i] = (int32_t)row + 1;
  }
}

static Error product_counts(const Launch *launch) {
  return each_row((Job){launch, count_rows}, 1, pair_cost(launch));
}

static Error product_pattern(const Launch *launch) {
  return each_row((Job){launch, list_rows}, 1, pair_cost(launch));
}

// A dense row for each thread, counting from 1.
static size_t rows_workspace(const Launch *launch) {
  return (size_t)cpu_threads() * ((size_t)launch->attr[0] + 1) * sizeof(real);
}

// Sums at columns that the result lacks are never read, so they are not cleared between rows.
static void sum_pairs(const Launch *launch, int64_t matrix, int64_t begin, int64_t end, int part) {
  Pattern a = pattern_at(launch, 0), b = pattern_at(launch, 3), c = pattern_at(launch, 6);
  const real *left = (real *)launch->in[9]->data + matrix * a.count;
  const real *right = (real *)launch->in[10]->data + matrix * b.count;
  real *restrict sums = (real *)launch->workspace + part * ((int64_t)launch->attr[0] + 1);
  real *out = (real *)launch->out->data + matrix * c.count;
  for (int64_t row = begin; row < end; row++) {
    int64_t first = row_start(&c, row), past = row_start(&c, row + 1);
    if (first == past) continue;
    for (int64_t k = first; k < past; k++) sums[c.columns[k]] = 0;
    EACH_ENTRY(i, &a, row) {
      Row other = partner(&a, &b, right, i);
      real factor = left[i];
      for (int64_t j = 0; j < other.count; j++) sums[other.columns[j]] += factor * other.values[j];
    }
    for (int64_t k = first; k < past; k++) out[k] = sums[c.columns[k]];
  }
}

static Error masked_mm(const Launch *launch) {
  return each_row((Job){launch, sum_pairs}, batch_of(launch->out, 1), pair_cost(launch));
}

const Kernel BUILT(sparse_pairs_kernels)[] = {
    {"product_counts", product_counts, rows_workspace},
    {"product_pattern", product_pattern, marks_workspace},
    {"masked_mm", masked_mm, rows_workspace},
    {0},
};
