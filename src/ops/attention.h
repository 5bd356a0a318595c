// The operands of the attention kernels, and the arithmetic that every backend must do alike.
#pragma once

#include "core/dtype.h"

// The inputs of forward, backward's further ones, and those of a step over a cache.
enum { ATTENTION_Q, ATTENTION_K, ATTENTION_V, ATTENTION_KEY };
enum { ATTENTION_MASK = 4, ATTENTION_DOCUMENTS, ATTENTION_SQUARES };
enum { ATTENTION_OUT = 7, ATTENTION_LSE, ATTENTION_UPSTREAM };
enum { STEP_LENGTH = 3, STEP_MASK, STEP_PAGES, STEP_NEW_KEY, STEP_NEW_VALUE, STEP_TICKETS };
enum { SQUARES_MASK, SQUARES_DOCUMENTS };  // those of `attention_squares`

// Only a step that appends has the inputs after the mask. Under `compile`, code may take the place
// of its queries and its new key and value, and says how many queries and warps a block has.
enum { READING_STEP, APPENDING_STEP };
enum { STEP_SCALE, STEP_WINDOW, STEP_SOFTCAP, STEP_HEADS, STEP_WARPS, STEP_CODE };
enum { PAGE_KEYS = 32, TICKETS = 1024 };

// The attributes of all but a step. Under `compile`, code may take the mask's place: it lies in
// further attributes, and reads further inputs.
enum {
  ATTENTION_QUERIES,
  ATTENTION_KEYS,
  ATTENTION_CAUSAL,
  ATTENTION_WINDOW,   // 0 for none
  ATTENTION_MASKING,  // see below
  ATTENTION_SCALE,
  ATTENTION_SOFTCAP,  // 0 for none
  ATTENTION_DROPOUT,
  ATTENTION_DRAW,
  ATTENTION_CODE
};

// A learned mask is an added one that backward gives a gradient. It cannot go with a cap.
enum { NO_MASK, HIDING_MASK, ADDED_MASK, LEARNED_MASK };

// The scores are cut into squares. What the mask and the documents do to one:
enum { SQUARE = 64 };
enum { HIDES_ALL, CHANGES_SOME, CHANGES_NONE };

// `causal` and `window` let query i see the keys from i + low to i + high.
typedef struct Band {
  int low, high;
} Band;

ANYWHERE Band attention_band(const double *attr) {
  int queries = (int)attr[ATTENTION_QUERIES], keys = (int)attr[ATTENTION_KEYS];
  double window = attr[ATTENTION_WINDOW];
  Band band = {-queries, keys};
  if (window > 0 && window < queries + keys) {
    band.low = keys - queries - (int)window + 1;
    band.high = window < queries ? keys - queries + (int)window - 1 : keys;
  }
  if (attr[ATTENTION_CAUSAL] != 0) band.high = keys - queries;
  return band;
}

// Whether it crosses the square that starts at this query and key.
ANYWHERE bool band_crosses(Band band, int query, int key) {
  return key <= query + (SQUARE - 1) + band.high && key + (SQUARE - 1) >= query + band.low;
}

// Attention drops in tiles of 16 queries by 16 keys, in the layout of a tensor core's registers:
// lane 4 (i % 8) + j % 8 / 2 of a tile gets one philox value, whose word i / 8 + 2 (j / 8) has the
// 16 bits of an even key j in its low half and of the next in its high half.
ANYWHERE uint32_t attention_threshold(double p) { return (uint32_t)(p * 65536 + 0.5); }

ANYWHERE uint64_t attention_tile(int64_t head, int64_t queries, int64_t keys, int64_t i,
                                 int64_t j) {
  return (uint64_t)((head * ((queries + 15) / 16) + i / 16) * ((keys + 15) / 16) + j / 16) * 32;
}
