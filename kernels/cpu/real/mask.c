// Attention's mask and documents, a square at a time.
#include <math.h>

#include "cpu/attention.h"
#include "cpu/generated.h"

enum { AREA = SQUARE * SQUARE };

static const double *code_of(const Launch *launch) {
  return launch->attrs > ATTENTION_CODE ? launch->attr + ATTENTION_CODE : NULL;
}

int64_t mask_scratch(const Launch *launch) {
  const double *code = code_of(launch);
  return AREA + (code ? ceil_div(section_scratch(code), sizeof(real)) : 0);
}

static void read_stored(const Array *mask, int64_t batch, int64_t head, int64_t query, int64_t key,
                        int64_t width, real *row) {
  int64_t step = stride_back(mask, 1), at = batch * stride_back(mask, 4) +
                                            head * stride_back(mask, 3) +
                                            query * stride_back(mask, 2) + key * step;
  tile_read(row, element_at(mask, at), mask->dtype, step, width);
}

static void part_documents(const Array *documents, int64_t batch, int64_t own_key, int64_t key,
                           int64_t width, real *row) {
  const int64_t *ids = (const int64_t *)documents->data + batch * stride_back(documents, 2);
  int64_t step = stride_back(documents, 1), own = ids[own_key * step];
  for (int64_t j = 0; j < width; j++) row[j] = ids[(key + j) * step] == own ? row[j] : -INFINITY;
}

void read_square(const Masking *masking, int64_t batch, int64_t head, int64_t query, int64_t key,
                 real *scratch) {
  const double *attr = masking->launch->attr, *code = code_of(masking->launch);
  int64_t T = (int64_t)attr[ATTENTION_QUERIES], S = (int64_t)attr[ATTENTION_KEYS];
  int64_t height = smaller(SQUARE, T - query), width = smaller(SQUARE, S - key);
  if (code) {
    const int64_t *shape = masking->squares->shape;
    int64_t top = (batch % shape[0] * shape[1] + head % shape[1]) * T + query;
    Block to = {(char *)scratch, COMPUTE, height, width, SQUARE, 1};
    section_fill(masking->launch, code, (char *)(scratch + AREA), top, key, to);
  }
  for (int64_t i = 0; i < height; i++) {
    real *row = scratch + i * SQUARE;
    if (masking->mask) read_stored(masking->mask, batch, head, query + i, key, width, row);
    if (attr[ATTENTION_MASKING] == NO_MASK) memset(row, 0, SQUARE * sizeof *row);
    if (attr[ATTENTION_MASKING] == HIDING_MASK) {
      for (int64_t j = 0; j < width; j++) row[j] = row[j] != 0 ? 0 : -INFINITY;
    }
    if (masking->documents)
      part_documents(masking->documents, batch, query + i + S - T, key, width, row);
  }
}

static int state_of(const real *addends, int64_t height, int64_t width) {
  int shown = 0, changed = 0;
  for (int64_t i = 0; i < height; i++) {
#pragma omp simd reduction(+ : shown, changed)
    for (int64_t j = 0; j < width; j++) {
      shown += addends[i * SQUARE + j] != -INFINITY;
      changed += addends[i * SQUARE + j] != 0;
    }
  }
  return !shown ? HIDES_ALL : changed ? CHANGES_SOME : CHANGES_NONE;
}

static void classify(const void *context, int64_t begin, int64_t end, int part) {
  const Launch *launch = context;
  Masking masking = {launch, launch->in[SQUARES_MASK], launch->in[SQUARES_DOCUMENTS], launch->out};
  int64_t T = (int64_t)launch->attr[ATTENTION_QUERIES], S = (int64_t)launch->attr[ATTENTION_KEYS];
  const int64_t *shape = launch->out->shape;
  Band band = attention_band(launch->attr);
  real *scratch = scratch_of(launch, part, mask_scratch(launch));
  for (int64_t at = begin; at < end; at++) {
    int64_t row = at / shape[3], head = row / shape[2];
    int64_t query = row % shape[2] * SQUARE, key = at % shape[3] * SQUARE;
    launch->out->data[at] = HIDES_ALL;
    if (!band_crosses(band, (int)query, (int)key)) continue;
    read_square(&masking, head / shape[1], head % shape[1], query, key, scratch);
    launch->out->data[at] =
        (char)state_of(scratch, smaller(SQUARE, T - query), smaller(SQUARE, S - key));
  }
}

static size_t squares_workspace(const Launch *launch) {
  return scratch_bytes(parallel_parts(array_count(launch->out), AREA), mask_scratch(launch));
}

static Error attention_squares(const Launch *launch) {
  parallel_for(array_count(launch->out), AREA, classify, launch);
  return NULL;
}

const Kernel BUILT(mask_kernels)[] = {
    {"attention_squares", attention_squares, squares_workspace},
    {0},
};
