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

INLINE void pass_blocks(WeightTypeId id, int inputs, const Linear *linear, Pass *pass) {
  const WeightType *type = &weight_types[id];
  int streams = SUMS / inputs;
  int64_t width = linear->k / ROUNDED, offset = 0;
  const Rounded *x = linear->rounded + pass->first_input * width;
  Floats sums[SUMS] = {{0}}, minimums[SUMS] = {{0}};
  for (const Rounded *end = x + width; x < end; x += type->values / ROUNDED) {
    Header headers[SUMS];
#pragma GCC unroll 4
    for (int s = 0; s < streams; s++) {
      prefetch((const char *)pass->rows[s] + offset + AHEAD, type->bytes);
      read_header(id, pass->rows[s] + offset, &headers[s]);
    }
#pragma GCC unroll 16
    for (int first = 0; first < type->values; first += PIECE) {
#pragma GCC unroll 4
      for (int j = 0; j < SUMS; j++) {
        Piece piece = read_piece(id, pass->rows[j / inputs] + offset, &headers[j / inputs], first);
        const Rounded *input = x + j % inputs * width + first / ROUNDED;
        Bytes bytes = *(const Bytes *)(input->bytes + first % ROUNDED);
        Ints dots = dot_piece((Ints){0}, piece.bytes, bytes, is_wide(id));
        sums[j] += __builtin_convertvector(dots, Floats) * (piece.scales * input->scale);
        // Each lane of a group takes the sum of the whole group.
        Floats totals = type->group == ROUNDED ? splat(input->sum)
                                               : by_sixteen(input->half_sums + first / 16 % 2);
        if (minimum_factor(id) != 0) minimums[j] += piece.minimums * totals;
      }
    }
    offset += type->bytes;
  }
  float factor = minimum_factor(id) * 4 / (float)type->group;
#pragma GCC unroll 4
  for (int j = 0; j < SUMS; j++) pass->sums[j] = piece_sum(sums[j] + factor * minimums[j]);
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
