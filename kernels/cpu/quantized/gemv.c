// For a few rows of x, where the time goes to reading the weight. Each of its rows is decoded in
// registers, and several are read at once, from places far apart, to keep the memory busy.
#include "cpu/quantized/linear.h"
#include "cpu/quantized/spans.h"

// A pass takes `streams` rows of the weight by `inputs` rows of x.
enum { SUMS = 4 };
enum { AHEAD = 512 };  // bytes of a stream that are asked for early

typedef struct Pass {
  const uint8_t *rows[SUMS];
  int64_t first_input;
  float sums[SUMS];  // [streams, inputs]
} Pass;

// The products of the bytes, and apart from them the terms of the minimums.
typedef struct Totals {
  Vector sums, minimums;
} Totals;

INLINE Vector dots_at(WeightTypeId id, const uint8_t *span, const uint8_t *x, int first) {
  Mask dots = dot_bytes((Mask){0}, decode_bytes(id, span, first), bytes_at(x + first), is_wide(id));
  return __builtin_convertvector(dots, Vector);
}

// Adds a span times the bytes `x` with their `factors`. Every lane takes its minimum's term.
INLINE void add_short(WeightTypeId id, const uint8_t *span, const uint8_t *x, const float *factors,
                      Totals *totals) {
  Vector dots = dots_at(id, span, x, 0), scales = splat(factors[0]), sums = splat(factors[1]);
  if (VECTOR_BYTES < ROUNDED) dots += dots_at(id, span, x, VECTOR_BYTES);
  if (VECTOR_BYTES > ROUNDED) {
    Vector both = vector_at(factors, 0);
    scales = shuffle(both, both, lane_numbers() / 8 * 2);
    sums = shuffle(both, both, lane_numbers() / 8 * 2 + 1);
  }
  totals->sums += dots * (short_scales(id, span) * scales);
  if (minimum_factor(id) != 0) totals->minimums += short_minimums(id, span) * sums;
}

// The same for a long block, whose minimums' terms are left in the odd lanes.
INLINE void add_long(WeightTypeId id, const uint8_t *block, const uint8_t *x, const float *factors,
                     Totals *totals) {
  int group = weight_types[id].group, covered = LANES / 2 * group;
  Vector products = {0};
#pragma GCC unroll 16
  for (int first = 0; first < LONGEST_BLOCK; first += VECTOR_BYTES) {
    if (first % covered == 0) {
      int at = first / group * 2;
      products = long_factors(id, block, at) * vector_at(factors, at);
      totals->minimums += products;
    }
    Mask places = (first % covered + lane_numbers() * 4) / group * 2;
    totals->sums += dots_at(id, block, x, first) * shuffle(products, products, places);
  }
}

INLINE void pass_blocks(WeightTypeId id, int inputs, const Linear *linear, Pass *pass) {
  const WeightType *type = &weight_types[id];
  bool is_long = type->values == LONGEST_BLOCK;
  int64_t k = linear->k, size = rounded_size(k), offset = 0, step = span_values(id);
  const uint8_t *x = linear->rounded + pass->first_input * size, *rows[SUMS];
  const uint8_t *factors = x + factors_at(k, type->group);
  Totals totals[SUMS] = {{{0}}};
  int streams = SUMS / inputs;
  Padded padded[SUMS];
  memcpy(rows, pass->rows, sizeof rows);
  for (int64_t left = k; left > 0; left -= step, x += step, factors += step / type->group * 8) {
    if (step > type->values && __builtin_expect(left < step, 0)) {
#pragma GCC unroll 4
      for (int s = 0; s < streams; s++) rows[s] = pad_block(id, rows[s] + offset, &padded[s]);
      offset = 0;
    }
#pragma GCC unroll 4
    for (int j = 0; j < SUMS; j++) {
      const uint8_t *span = rows[j / inputs] + offset, *bytes = x + j % inputs * size;
      const float *own = (const float *)(factors + j % inputs * size);
      if (j % inputs == 0) prefetch((const char *)span + AHEAD, span_bytes(id));
      if (is_long) add_long(id, span, bytes, own, &totals[j]);
      if (!is_long) add_short(id, span, bytes, own, &totals[j]);
    }
    offset += span_bytes(id);
  }
  float factor = minimum_factor(id) / (float)(is_long ? 1 : smaller(LANES, ROUNDED / 4));
  Mask counts = is_long ? -(lane_numbers() & 1) : ~(Mask){0};
#pragma GCC unroll 4
  for (int j = 0; j < SUMS; j++) {
    pass->sums[j] = lane_sum(totals[j].sums + factor * (Vector)((Mask)totals[j].minimums & counts));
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

// Each stream is a run of a part's rows, and gives this many of them in a turn.
enum { TURN = 16 };

// Writes the results of stored rows from `row` on, for one row of x.
static void store(const Linear *linear, const Part *part, int64_t input, int64_t row, int64_t count,
                  float *sums) {
  const Array *bias = linear->bias, *out = linear->out;
  bool is_plain = !bias && out->dtype == FLOAT32;
  int64_t head = part->interleaved ?: INT32_MAX, within = row % head;
  for (int64_t i = 0; i < count; i++, within = within + 1 == head ? 0 : within + 1) {
    int64_t shift = part->interleaved ? within / 2 + within % 2 * (head / 2) - within : 0;
    int64_t column = part->first + row + i + shift, place = input * linear->n + column;
    if (is_plain) {
      ((float *)out->data)[place] = sums[i];
    } else {
      float added = bias ? read_float(bias->data, bias->dtype, column) : 0;
      write_float(out->data, out->dtype, place, sums[i] + added);
    }
  }
}

// `count` rows of each stream. The streams start `apart` from `top` on, and stop at `end`.
typedef struct Turn {
  const Part *part;
  int64_t top, apart, count, end;
} Turn;

// Multiplies them by 1 << power rows of x.
static void multiply_turn(const Linear *linear, Turn turn, int64_t first_input, int power) {
  const Part *part = turn.part;
  int inputs = 1 << power, streams = SUMS >> power;
  RunPass run = passes[part->type][power];
  Pass pass = {.first_input = first_input};
  for (int64_t top = turn.top; top < turn.end; top += streams * turn.apart) {
    float sums[SUMS][TURN];
    for (int64_t i = 0; i < turn.count; i++) {
      for (int s = 0; s < SUMS; s++) {
        pass.rows[s] =
            part->data + smaller(top + s * turn.apart + i, turn.end - 1) * part->row_bytes;
      }
      run(linear, &pass);
      for (int j = 0; j < SUMS; j++) sums[j][i] = pass.sums[j];
    }
    for (int j = 0; j < SUMS; j++) {
      int64_t row = top + (j >> power) * turn.apart, count = smaller(turn.count, turn.end - row);
      store(linear, part, first_input + (j & (inputs - 1)), row, count, sums[j]);
    }
  }
}

static void multiply_range(const void *job, int64_t begin, int64_t end, int thread) {
  (void)thread;
  const Linear *linear = job;
  for (const Part *part = linear->part; part < linear->part + linear->parts; part++) {
    int64_t first = larger(begin - part->first, 0), past = smaller(end - part->first, part->rows);
    int64_t apart = ceil_div(past - first, SUMS);
    for (int64_t done = 0; done < apart; done += TURN) {
      Turn turn = {part, first + done, apart, smaller(TURN, apart - done), past};
      for (int64_t input = 0, power; input < linear->m; input += 1 << power) {
        power = smaller((linear->m - input) / 2, 2);
        multiply_turn(linear, turn, input, (int)power);
      }
    }
  }
}

void linear_gemv(const Linear *linear) {
  parallel_for(linear->n, ceil_div(linear->m * linear->k, 4), multiply_range, linear);
}
