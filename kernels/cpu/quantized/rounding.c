// Rounds floats to blocks, with a search for the scales of least squared error, and expands them.
// The search takes a batch of groups at once, one in each lane.
#include <math.h>
#include <stdatomic.h>

#include "cpu/quantized/blocks.h"
#include "cpu/quantized/linear.h"

enum { GROUPS = MOST_GROUPS, LONGEST_GROUP = 32, SEARCH_COST = 32 };

#define EACH_GROUP _Pragma("omp simd") for (int g = 0; g < GROUPS; g++)

// For each group, values stand for scale · integer - minimum.
typedef struct Fit {
  float scale[GROUPS], minimum[GROUPS], error[GROUPS];
} Fit;

typedef struct Batch {
  const WeightType *type;
  float x[LONGEST_GROUP][GROUPS];
} Batch;

INLINE float clamped(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

INLINE float nearest(float x, float low, float high) {
  return (clamped(x, low, high) + 0x1.8p23F) - 0x1.8p23F;
}

INLINE float ratio(float a, float b) { return fabsf(b) > 0x1p-100F ? a / b : 0; }
INLINE float as_half(float x) { return narrow_decode(narrow_encode(x, 5, 10), 5, 10); }

// Rounds by `fit`, and gives it its error. Makes `refit` the best fit for those integers.
static void measure(const Batch *batch, Fit *restrict fit, Fit *restrict refit) {
  const WeightType *type = batch->type;
  float low = (float)type->low, high = (float)type->high, n = (float)type->group;
  float inverse[GROUPS], q[GROUPS] = {0}, qq[GROUPS] = {0}, e[GROUPS] = {0}, eq[GROUPS] = {0};
  float ee[GROUPS] = {0};
  EACH_GROUP inverse[g] = ratio(1, fit->scale[g]);
  for (int i = 0; i < type->group; i++) {
    EACH_GROUP {
      float x = batch->x[i][g] + fit->minimum[g], whole = nearest(x * inverse[g], low, high);
      float error = x - fit->scale[g] * whole;
      q[g] += whole, qq[g] += whole * whole;
      e[g] += error, eq[g] += error * whole, ee[g] += error * error;
    }
  }
  // Least squares on the errors, with no shift if the type or the minimum's sign forbids one.
  float least = type->high_scale > 1 ? 0 : -INFINITY;
  bool may_shift = type->has_minimum;
  EACH_GROUP {
    float slope = ratio(n * eq[g] - q[g] * e[g], n * qq[g] - q[g] * q[g]);
    float shift = (e[g] - slope * q[g]) / n;
    bool shifts = may_shift & (fit->minimum[g] - shift >= least);
    slope = shifts ? slope : ratio(eq[g], qq[g]), shift = shifts ? shift : 0;
    fit->error[g] = ee[g];
    refit->scale[g] = fit->scale[g] + slope, refit->minimum[g] = fit->minimum[g] - shift;
    refit->error[g] = ee[g] - slope * eq[g] - shift * e[g];
  }
}

static void keep_better(Fit *restrict best, const Fit *restrict other) {
  EACH_GROUP {
    bool wins = other->error[g] < best->error[g];
    best->scale[g] = wins ? other->scale[g] : best->scale[g];
    best->minimum[g] = wins ? other->minimum[g] : best->minimum[g];
    best->error[g] = wins ? other->error[g] : best->error[g];
  }
}

// Starts from spans that put the extreme values at, or a little off, the ends of the range.
static Fit search(const Batch *batch) {
  const WeightType *type = batch->type;
  float least[GROUPS], most[GROUPS];
  Fit best, trial, refit;
  EACH_GROUP least[g] = most[g] = batch->x[0][g], best.error[g] = INFINITY;
  for (int i = 1; i < type->group; i++) {
    EACH_GROUP {
      least[g] = batch->x[i][g] < least[g] ? batch->x[i][g] : least[g];
      most[g] = batch->x[i][g] > most[g] ? batch->x[i][g] : most[g];
    }
  }
  EACH_GROUP best.scale[g] = best.minimum[g] = 0;
  bool has_minimum = type->has_minimum, spans_zero = type->high_scale > 1;
  float end = (float)(has_minimum ? type->high : type->low);
  for (int step = -10; step <= 10; step++) {
    float off = (float)step / 10;
    if (type->high > 64) off = (float)(step + 10) * 0.37F;  // a finer type gains by luck, not fit
    EACH_GROUP {
      float bottom = spans_zero && least[g] > 0 ? 0 : least[g];
      float span = has_minimum ? most[g] - bottom : -least[g] > most[g] ? least[g] : most[g];
      trial.scale[g] = span / (end + off);
      trial.minimum[g] = has_minimum ? -bottom : 0;
    }
    measure(batch, &trial, &refit);
    keep_better(&best, &refit);
  }
  for (int turn = 0; turn < 3; turn++) {
    measure(batch, &best, &refit);
    keep_better(&best, &refit);
  }
  return best;
}

// The float16 of each group's block, of which its factor will be a whole multiple.
static void find_units(const WeightType *type, const float *factors, float *units) {
  int groups = type->values / type->group;
  float end = (float)(type->low_scale < 0 ? type->low_scale : type->high_scale);
  for (int first = 0; first < GROUPS; first += groups) {
    float extreme = 0;
    for (int g = first; g < first + groups; g++) {
      if (fabsf(factors[g]) > fabsf(extreme)) extreme = factors[g];
    }
    for (int g = first; g < first + groups; g++) units[g] = as_half(extreme / end);
  }
}

// The best fit among the multiples of `units` that are near `ideal`.
static Fit settle(const Batch *batch, const Fit *ideal, const Fit *units) {
  const WeightType *type = batch->type;
  float low = (float)type->low_scale, high = (float)type->high_scale;
  int reach = high > low, minimum_reach = type->has_minimum ? reach : 0;
  Fit best = {0}, trial, unused;
  EACH_GROUP best.error[g] = INFINITY;
  for (int up = -reach; up <= reach; up++) {
    for (int down = -minimum_reach; down <= minimum_reach; down++) {
      EACH_GROUP {
        float scale = ratio(ideal->scale[g], units->scale[g]) + (float)up;
        float minimum = ratio(ideal->minimum[g], units->minimum[g]) + (float)down;
        trial.scale[g] = units->scale[g] * nearest(scale, low, high);
        trial.minimum[g] = units->minimum[g] * nearest(minimum, low, high);
      }
      measure(batch, &trial, &unused);
      keep_better(&best, &trial);
    }
  }
  return best;
}

// Rounds `count` values, and says whether the type can hold them.
static bool round_batch(WeightTypeId id, const float *x, int64_t count, uint8_t *out) {
  const WeightType *type = &weight_types[id];
  Batch batch = {type};
  int group = type->group, groups = type->values / group;
  for (int g = 0; g < count / group; g++) {
    for (int i = 0; i < group; i++) batch.x[i][g] = x[g * group + i];
  }
  Fit ideal = search(&batch), units;
  find_units(type, ideal.scale, units.scale);
  find_units(type, ideal.minimum, units.minimum);
  Fit fit = settle(&batch, &ideal, &units);
  for (int first = 0; first < count / group; first += groups, out += type->bytes) {
    Unpacked block;
    block.scale = units.scale[first], block.minimum = units.minimum[first];
    for (int j = 0, g = first; j < groups; j++, g++) {
      if (!(fit.error[g] < INFINITY)) return false;
      block.scales[j] = (int8_t)nearest(ratio(fit.scale[g], block.scale), -128, 127);
      block.minimums[j] = (int8_t)nearest(ratio(fit.minimum[g], block.minimum), -128, 127);
      float inverse = ratio(1, fit.scale[g]), low = (float)type->low, high = (float)type->high;
      for (int i = 0; i < group; i++) {
        float whole = nearest((x[g * group + i] + fit.minimum[g]) * inverse, low, high);
        block.values[j * group + i] = (int8_t)whole;
      }
    }
    block_pack(id, &block, out);
  }
  return true;
}

typedef struct Job {
  const Launch *launch;
  atomic_bool *has_failed;
} Job;

static bool are_finite(const float *x, int64_t n) {
  bool all = true;
  for (int64_t i = 0; i < n; i++) all &= fabsf(x[i]) < INFINITY;
  return all;
}

static void round_tiles(const void *context, int64_t begin, int64_t end, int thread) {
  (void)thread;
  const Job *job = context;
  const Array *in = job->launch->in[0];
  WeightTypeId id = (WeightTypeId)job->launch->attr[0];
  const WeightType *type = &weight_types[id];
  _Alignas(64) float buffer[TILE];
  for (int64_t at = begin * TILE; at < end * TILE; at += TILE) {
    int64_t n = smaller(TILE, array_count(in) - at), batch = (int64_t)GROUPS * type->group;
    const float *x = span_load(buffer, in, at, n);
    char *out = job->launch->out->data + at / type->values * type->bytes;
    bool holds = true;
    if (type->dtype != NO_DTYPE) {
      tile_write(out, type->dtype, 1, x, n);
      holds = are_finite(tile_load(buffer, out, type->dtype, 1, n), n);
    }
    for (int64_t i = 0; batch > 0 && i < n && holds; i += batch) {
      uint8_t *blocks = (uint8_t *)out + i / type->values * type->bytes;
      holds = round_batch(id, x + i, smaller(batch, n - i), blocks);
    }
    if (!holds) *job->has_failed = true;
  }
}

static Error quantize(const Launch *launch) {
  atomic_bool has_failed = false;
  Job job = {launch, &has_failed};
  parallel_for(ceil_div(array_count(launch->in[0]), TILE), (int64_t)TILE * SEARCH_COST, round_tiles,
               &job);
  if (!has_failed) return NULL;
  return fail("a value is NaN, infinite or too large for %s",
              weight_types[(int)launch->attr[0]].name);
}

static void expand_tiles(const void *context, int64_t begin, int64_t end, int thread) {
  (void)thread;
  const Launch *launch = context;
  WeightTypeId id = (WeightTypeId)launch->attr[0];
  const WeightType *type = &weight_types[id];
  _Alignas(64) float buffer[TILE];
  for (int64_t at = begin * TILE; at < end * TILE; at += TILE) {
    int64_t n = smaller(TILE, array_count(launch->out) - at);
    const char *blocks = launch->in[0]->data + at / type->values * type->bytes;
    float *x = span_target(buffer, launch->out, at);
    if (type->dtype != NO_DTYPE) tile_read(x, blocks, type->dtype, 1, n);
    if (type->dtype == NO_DTYPE) blocks_expand(id, (const uint8_t *)blocks, n, x);
    span_store(launch->out, at, x, n);
  }
}

static Error dequantize(const Launch *launch) {
  parallel_for(ceil_div(array_count(launch->out), TILE), TILE, expand_tiles, launch);
  return NULL;
}

const Kernel rounding_kernels[] = {{"quantize", quantize}, {"dequantize", dequantize}, {0}};
