// A block draws from a row; see ops/tokens.h. top_k, top_p and the draw each find by radix selection
// where the weights reach a bound. Weights are whole, so their sums are the same in any order.
#include "vulkan/order.glsl"
#include "vulkan/random.glsl"

const int DIGIT = 11, BINS = 1 << DIGIT, AHEAD = 8, TOP_K = 0, TOP_P = 1, PICK = 2;
const uint64_t TOP_WEIGHT = 1UL << 40;
shared uint halves[2][BINS];
#define bin_at(bin) packUint2x32(uvec2(halves[0][bin], halves[1][bin]))
#define setting(n) (settings_data + (uint64_t(block) * 5 + n) * 8)
#define rank_of(logit) ((Rank(-key_of(logit)) ^ ~(~Rank(0) >> 1)) >> SPARE)  // the likeliest is lowest

void add_to(uint bin, uint64_t weight) {
  uvec2 parts = unpackUint2x32(weight);
  if (parts.x > 0) parts.y += uint(atomicAdd(halves[0][bin], parts.x) + parts.x < parts.x);
  if (parts.y > 0) atomicAdd(halves[1][bin], parts.y);
}

// A float64 setting, or 0 if it is not positive.
float narrowed(uint64_t at) {
  const int64_t bits = int64_of(load8(at)), rebiased = (bits + (1 << 28) >> 29) - (896L << 23);
  return bits > 0 ? uintBitsToFloat(uint(clamp(rebiased, 1L << 23, 253L << 23))) : 0;
}

uint sampled(const uint block, const Index row, const real top, const float rate) {
  const uint top_k = uint(min(narrowed(setting(1)), float(vocab)));
  const uint64_t least = share_of(TOP_WEIGHT, setting(3));
  Rank last = ~Rank(0), low;  // lower ranks are kept, and this one up to `last_id`
  uint last_id = ~0u, open = ~0u;  // the second has the turns in which the thread has any kept
  uint64_t bound;
  ROLLED for (int phase = 0; phase <= 2 * PICK + 1; phase++) {  // by rank, then among equals by id
    const int stage = phase / 2, bits = phase % 2 == 0 ? BITS : 2 * DIGIT;
    const bool by_id = phase % 2 == 1;
    if (stage == TOP_K && top_k % uint(vocab) == 0 || stage == PICK && !by_id) continue;
    if (stage == TOP_P && narrowed(setting(2)) >= 1) continue;
    low = 0;
    ROLLED for (int above = bits; above > 0; above -= DIGIT) {
      const int shift = max(above - DIGIT, 0);
      barrier();
      for (uint bin = threadIdx.x; bin < BINS; bin += THREADS) halves[0][bin] = halves[1][bin] = 0;
      barrier();
      uint still_open = 0;
      for (uint turn = 0, from = threadIdx.x; from < vocab; turn++, from += AHEAD * THREADS) {
        if ((open >> turn % 32 & 1) == 0) continue;
        real held[AHEAD];
        UNROLL for (int k = 0; k < AHEAD; k++) held[k] = logits(row + min(from + k * THREADS, vocab - 1));
        UNROLL for (int k = 0; k < AHEAD; k++) {
          const uint id = from + k * THREADS;
          const Rank rank = rank_of(held[k]), bin = (by_id ? id : rank) - low >> shift;
          if (id >= vocab || rank > last || rank == last && id > last_id) continue;
          still_open |= 1u << turn % 32;
          if (bin >> above - shift > 0 || by_id && stage != PICK && rank != last) continue;
          const float gap = float(held[k] - top) * rate;
          uint64_t weight = stage == TOP_K ? 1 : gap < -28 ? 0 : uint64_t(exp(gap) * float(TOP_WEIGHT));
          if (stage == PICK && weight < least) weight = 0;
          if (by_id && shift > 0) {  // a subgroup's ids share a bin
            const uvec2 sum = subgroupAdd(uvec2(weight >> 20, weight & 0xfffff));
            weight = subgroupElect() ? (uint64_t(sum.x) << 20) + sum.y : 0;
          }
          add_to(uint(bin), weight);
        }
      }
      open = still_open;
      for (uint gap = 1; gap < BINS; gap *= 2) {  // a tree, whose sums lie at the ends of their stretches
        barrier();
        for (uint end = 2 * gap * (threadIdx.x + 1) - 1; end < BINS; end += 2 * gap * THREADS)
          add_to(end, bin_at(end - gap));
      }
      barrier();
      const uint64_t all = bin_at(BINS - 1);
      if (above == bits && stage == PICK) bound = min(share_of(all, setting(4)) + 1, all);
      if (above == bits && !by_id) bound = stage == TOP_K ? top_k : max(share_of(all, setting(2)), 1);
      uint bin = 0;
      for (uint gap = BINS / 2; gap > 0; gap /= 2)
        if (bin_at(bin + gap - 1) < bound) bound -= bin_at(bin + gap - 1), bin += gap;
      low += Rank(bin) << shift;
      const Rank high = low + (Rank(1) << shift) - 1;
      if (!by_id && high < last) last = high, last_id = ~0u;
    }
    if (by_id) last_id = uint(low);
  }
  return last_id;
}

void run(const uint block) {
  const Index row = Index(block) * vocab;
  int64_t outcome = likeliest(block);
  const real top = logits(row + Index(outcome) - 1);
  const float heat = SAMPLES ? narrowed(setting(0)) : 0;
  if (isnan(top) || isinf(top) && (top < 0 || heat > 0)) outcome = top < 0 ? -1 : -2;
  else if (heat > 0) outcome = sampled(block, row, top, 1 / heat) + 1;
  if (threadIdx.x == 0) set_ids(block, max(outcome, 1)), set_outcomes(block, outcome);
}
