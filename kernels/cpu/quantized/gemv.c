// For a few rows of x, where the time goes to reading the weight. Each of its rows is decoded in
// registers, and several are read at once, from places far apart, to keep the memory busy.
#include "cpu/quantized/linear.h"
#include "cpu/quantized/pieces.h"

// A pass takes `streams` rows of the weight by `inputs` rows of x.
enum { SUMS = 4 };
#ifndef AHEAD
#define AHEAD 512
#endif

typedef struct Pass {
  const uint8_t *rows[SUMS];
  int64_t first_input;
  float sums[SUMS];  // [streams, inputs]
} Pass;

// The sums of a pass, and the terms of the minimums apart from them.
typedef struct Totals {
  Floats sums, minimums;
} Totals;

INLINE Floats dots_at(WeightTypeId id, const uint8_t *block, const uint8_t *x, int first) {
  Bytes w = piece_bytes(id, block, first);
  Ints dots = dot_piece((Ints){0}, w, *(const Bytes *)(x + first), is_wide(id));
  return __builtin_convertvector(dots, Floats);
}

// Adds the block that meets row `x` from `at` on. Every lane takes the minimum's term.
INLINE void add_short(WeightTypeId id, const uint8_t *block, const uint8_t *x, int64_t k,
                      int64_t at, Totals *totals) {
  Floats dots = dots_at(id, block, x + at, 0);
  if ((int)PIECE < ROUNDED) dots += dots_at(id, block, x + at, PIECE);
  float scale = *(const float *)(x + scales_at(k, ROUNDED) + at / 8);
  float sum = *(const float *)(x + sums_at(k, ROUNDED) + at / 8);
  totals->sums += dots * (short_scale(block) * scale);
  if (minimum_factor(id) != 0) totals->minimums += short_minimum(id, block) * sum;
}

// The same, with the groups' scales and minimums taken a vector at a time.
INLINE void add_long(WeightTypeId id, const uint8_t *block, const uint8_t *x, int64_t k,
                     int64_t at, Totals *totals) {
  int group = weight_types[id].group;
  const float *x_scales = (const float *)(x + scales_at(k, group)) + at / group;
  const float *x_sums = (const float *)(x + sums_at(k, group)) + at / group;
  Header header;
  read_header(id, block, &header);
  float scales[MOST_GROUPS];
#pragma GCC unroll 4
  for (int g = 0; g < LONGEST_BLOCK / group; g += PIECE_LANES) {
    *(Floats *)(scales + g) = *(Floats *)(header.scales + g) * *(const Floats *)(x_scales + g);
    totals->minimums += *(Floats *)(header.minimums + g) * *(const Floats *)(x_sums + g);
  }
  __asm__("" : "+m"(scales));  // a broadcast from memory is free, and one from a register is not
  Floats sums[2] = {totals->sums};
#pragma GCC unroll 16
  for (int first = 0; first < LONGEST_BLOCK; first += PIECE) {
    Floats lanes = group < PIECE ? by_sixteen(scales + first / group) : splat(scales[first / group]);
    sums[first / PIECE % 2] += dots_at(id, block, x + at, first) * lanes;
  }
  totals->sums = sums[0] + sums[1];
}

INLINE void pass_blocks(WeightTypeId id, int inputs, const Linear *linear, Pass *pass) {
  const WeightType *type = &weight_types[id];
  bool is_long = type->values == LONGEST_BLOCK;
  int64_t k = linear->k, size = rounded_size(k);
  const uint8_t *x = linear->rounded + pass->first_input * size;
  Totals totals[SUMS] = {{{0}}};
  for (int64_t at = 0, offset = 0; at < k; at += type->values, offset += type->bytes) {
#pragma GCC unroll 4
    for (int j = 0; j < SUMS; j++) {
      const uint8_t *block = pass->rows[j / inputs] + offset;
      if (j % inputs == 0) prefetch((const char *)block + AHEAD, type->bytes);
      if (is_long) add_long(id, block, x + j % inputs * size, k, at, &totals[j]);
      if (!is_long) add_short(id, block, x + j % inputs * size, k, at, &totals[j]);
    }
  }
  float factor = minimum_factor(id) / (is_long ? 1 : PIECE_LANES);
#pragma GCC unroll 4
  for (int j = 0; j < SUMS; j++) {
    pass->sums[j] = piece_sum(totals[j].sums + factor * totals[j].minimums);
  }
}

INLINE void pass_floats(WeightTypeId id, int inputs, const Linear *linear, Pass *pass) {
  DType dtype = weight_types[id].dtype;
  int64_t k = linear->k, at = 0, bytes = weight_types[id].bytes;
  const float *x = linear->floats + pass->first_input * k;
  Vector sums[SUMS][2] = {{{0}}};
  for (; at + 2 * (int64_t)LANES <= k; at += 2 * (int64_t)LANES) {
#pragma GCC unroll 4
    for (int j = 0; j < SUMS; j++) {
      const uint8_t *row = pass->rows[j / inputs];
      if (j % inputs == 0) prefetch((const char *)row + at * bytes + AHEAD, 2 * bytes * LANES);
      sums[j][0] += floats_at(row, dtype, at) * vector_at(x + j % inputs * k, at);
      sums[j][1] += floats_at(row, dtype, at + LANES) * vector_at(x + j % inputs * k, at + LANES);
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < SUMS; j++) pass->sums[j] = lane_sum(sums[j][0] + sums[j][1]);
  for (int j = 0; j < SUMS && at < k; j++) {
    float rest[2 * LANES];
    tile_read(rest, (const char *)pass->rows[j / inputs] + at * bytes, dtype, 1, k - at);
    pass->sums[j] += (float)dot(rest, x + j % inputs * k + at, k - at);
  }
}

typedef void (*RunPass)(const Linear *linear, Pass *pass);

#define DEFINE(name, body, inputs)                                       \
  static void pass_##name##_##inputs(const Linear *linear, Pass *pass) { \
    body(TYPE_##name, inputs, linear, pass);                             \
  }
#define OF_BLOCKS(name, ...) \
  DEFINE(name, pass_blocks, 1) DEFINE(name, pass_blocks, 2) DEFINE(name, pass_blocks, 4)
#define OF_FLOATS(name, ...) \
  DEFINE(name, pass_floats, 1) DEFINE(name, pass_floats, 2) DEFINE(name, pass_floats, 4)
#define MENTION(name, ...) {pass_##name##_1, pass_##name##_2, pass_##name##_4},
BLOCK_TYPES(OF_BLOCKS)
FLOAT_TYPES(OF_FLOATS)
static const RunPass passes[WEIGHT_TYPES][3] = {BLOCK_TYPES(MENTION) FLOAT_TYPES(MENTION)};

INLINE void store(const Linear *linear, int64_t input, int64_t column, float sum) {
  const Array *bias = linear->bias, *out = linear->out;
  if (bias) sum += read_float(bias->data, bias->dtype, column);
  write_float(out->data, out->dtype, input * linear->n + column, sum);
}

// The SUMS rows that are `apart` from `row` on, and before `end`, by every row of x.
static void multiply_rows(const Linear *linear, const Part *part, int64_t row, int64_t apart,
                          int64_t end) {
  Pass pass;
  for (int64_t done = 0, left; (left = linear->m - done) > 0;) {
    int power = left >= 4 ? 2 : left >= 2, inputs = 1 << power, streams = SUMS >> power;
    pass.first_input = done;
    for (int64_t top = row; top < end; top += streams * apart) {
      for (int s = 0; s < streams; s++) {
        pass.rows[s] = part->data + smaller(top + s * apart, end - 1) * part->row_bytes;
      }
      passes[part->type][power](linear, &pass);
      for (int s = 0; s < streams && top + s * apart < end; s++) {
        int64_t column = part->first + row_place(top + s * apart, part->interleaved);
        for (int i = 0; i < inputs; i++) store(linear, done + i, column, pass.sums[s * inputs + i]);
      }
    }
    done += inputs;
  }
}

static void multiply_range(const void *job, int64_t begin, int64_t end, int thread) {
  (void)thread;
  const Linear *linear = job;
  for (const Part *part = linear->part; part < linear->part + linear->parts; part++) {
    int64_t first = larger(begin - part->first, 0), past = smaller(end - part->first, part->rows);
    int64_t apart = ceil_div(past - first, SUMS);
    for (int64_t row = first; row < first + apart; row++) {
      multiply_rows(linear, part, row, apart, past);
    }
  }
}

void linear_gemv(const Linear *linear) {
  parallel_for(linear->n, ceil_div(linear->m * linear->k, 4), multiply_range, linear);
}
