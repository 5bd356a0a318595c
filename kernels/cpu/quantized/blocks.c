// The layouts of the blocks. Each is a list of fields, which serves to read it and to write it.
#include "cpu/quantized/blocks.h"

// `bits` bits of each of `count` numbers, from bit `shift` up. The first `run` numbers take the
// low bits of `run` bytes, the next take the bits above, and so on until the bytes are full.
typedef struct Field {
  int at;      // in the block
  int target;  // in `Unpacked`
  int count, bits, shift, run;
  int skip;  // bits below the first numbers' that belong to another field
} Field;

enum { MOST_FIELDS = 9 };

typedef struct Layout {
  int scale_at, minimum_at;
  int minimum_sign;  // as it is stored; 0 if it is not
  int offset;        // is added to the values as they are stored
  Field fields[MOST_FIELDS];
} Layout;

#define VALUES offsetof(Unpacked, values)
#define SCALES offsetof(Unpacked, scales)
#define MINIMUMS offsetof(Unpacked, minimums)

// clang-format off
// Eight scales and eight minimums of 6 bits, in 12 bytes.
#define SIX_BITS \
  {4, SCALES, 4, 6, 0, 4},   {12, SCALES + 4, 4, 4, 0, 4},      {4, SCALES + 4, 4, 2, 4, 4, 6}, \
  {8, MINIMUMS, 4, 6, 0, 4}, {12, MINIMUMS + 4, 4, 4, 0, 4, 4}, {8, MINIMUMS + 4, 4, 2, 4, 4, 6}

static const Layout layouts[] = {
    [TYPE_q8_0] = {0, 0, 0, 0,    {{2, VALUES, 32, 8, 0, 32}}},
    [TYPE_q4_0] = {0, 0, 0, 8,    {{2, VALUES, 32, 4, 0, 16}}},
    [TYPE_q4_1] = {0, 2, -1, 0,   {{4, VALUES, 32, 4, 0, 16}}},
    [TYPE_q5_0] = {0, 0, 0, 16,   {{6, VALUES, 32, 4, 0, 16}, {2, VALUES, 32, 1, 4, 1}}},
    [TYPE_q5_1] = {0, 2, -1, 0,   {{8, VALUES, 32, 4, 0, 16}, {4, VALUES, 32, 1, 4, 1}}},
    [TYPE_q4_k] = {0, 2, 1, 0,    {SIX_BITS, {16, VALUES, 256, 4, 0, 32}}},
    [TYPE_q5_k] = {0, 2, 1, 0,    {SIX_BITS, {48, VALUES, 256, 4, 0, 32}, {16, VALUES, 256, 1, 4, 32}}},
    [TYPE_q6_k] = {208, 0, 0, 32, {{192, SCALES, 16, 8, 0, 16}, {0, VALUES, 256, 4, 0, 64},
                                   {128, VALUES, 256, 2, 4, 32}}},
};
// clang-format on

// Reads a field into `block`, or writes it into `bytes`.
INLINE void move_field(const Field *field, uint8_t *restrict bytes, uint8_t *restrict block,
                       bool writes) {
  int mask = (1 << field->bits) - 1, each = 8 / field->bits, turns = field->count / field->run;
#pragma GCC unroll 8
  for (int turn = 0; turn < turns; turn++) {
    uint8_t *stored = bytes + field->at + (ptrdiff_t)(turn / each * field->run);
    uint8_t *numbers = block + field->target + (ptrdiff_t)(turn * field->run);
    int place = field->skip + turn % each * field->bits;
    for (int i = 0; i < field->run; i++) {
      if (writes) stored[i] |= (uint8_t)((numbers[i] >> field->shift & mask) << place);
      if (!writes) numbers[i] |= (uint8_t)((stored[i] >> place & mask) << field->shift);
    }
  }
}

INLINE float read_half(const uint8_t *at) { return splat_halves(*(const Half *)at)[0]; }

static void write_half(uint8_t *at, float x) { *(Half *)at = (uint16_t)narrow_encode(x, 5, 10); }

INLINE void unpack(WeightTypeId type, const uint8_t *bytes, Unpacked *block) {
  const Layout *layout = &layouts[type];
  int values = weight_types[type].values;
  memset(block, 0, VALUES + (size_t)values);
#pragma GCC unroll 9
  for (int i = 0; i < MOST_FIELDS; i++) {
    const Field *field = &layout->fields[i];
    if (field->count) move_field(field, (uint8_t *)bytes, (uint8_t *)block, false);
  }
  for (int i = 0; i < values; i++) block->values[i] = (int8_t)(block->values[i] - layout->offset);
  if (values == weight_types[type].group) block->scales[0] = block->minimums[0] = 1;
  block->scale = read_half(bytes + layout->scale_at);
  if (layout->minimum_sign) {
    block->minimum = (float)layout->minimum_sign * read_half(bytes + layout->minimum_at);
  }
}

INLINE void pack(WeightTypeId type, const Unpacked *block, uint8_t *bytes) {
  const Layout *layout = &layouts[type];
  Unpacked stored = *block;
  for (int i = 0; i < weight_types[type].values; i++) {
    stored.values[i] = (int8_t)(stored.values[i] + layout->offset);
  }
  memset(bytes, 0, (size_t)weight_types[type].bytes);
#pragma GCC unroll 9
  for (int i = 0; i < MOST_FIELDS; i++) {
    if (layout->fields[i].count) move_field(&layout->fields[i], bytes, (uint8_t *)&stored, true);
  }
  write_half(bytes + layout->scale_at, block->scale);
  if (layout->minimum_sign) {
    write_half(bytes + layout->minimum_at, (float)layout->minimum_sign * block->minimum);
  }
}

void block_pack(WeightTypeId type, const Unpacked *block, uint8_t *bytes) {
#define PACK(name, ...) \
  case TYPE_##name: pack(TYPE_##name, block, bytes); break;
  switch (type) {
    BLOCK_TYPES(PACK)
    default: break;
  }
}

// Every product here is exact, so only the subtraction rounds.
INLINE void expand(WeightTypeId id, const uint8_t *bytes, int64_t count, float *restrict out) {
  const WeightType *type = &weight_types[id];
  for (const float *end = out + count; out < end; bytes += type->bytes) {
    Unpacked block;
    unpack(id, bytes, &block);
    for (int g = 0; g < type->values / type->group; g++, out += type->group) {
      float scale = block.scale * (float)block.scales[g];
      float minimum = block.minimum * (float)block.minimums[g];
      for (int i = 0; i < type->group; i++) {
        out[i] = scale * (float)block.values[g * type->group + i] - minimum;
      }
    }
  }
}

void blocks_expand(WeightTypeId type, const uint8_t *bytes, int64_t count, float *out) {
#define EXPAND(name, ...) \
  case TYPE_##name: expand(TYPE_##name, bytes, count, out); break;
  switch (type) {
    BLOCK_TYPES(EXPAND)
    default: break;
  }
}
