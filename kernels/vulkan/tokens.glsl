// Three phases weigh the tokens in their `order`, put those that are kept back in that of their
// ids, and pick one. Each has the running `sums` of the weights of the one before, which are whole
// numbers, so they are exact. See ops/tokens.h.
#include "vulkan/random.glsl"
#define setting(n) (settings_data + uint64_t(5 * row + n) * 8)

float narrowed(uint64_t at) {  // a float64, or 0 if it is not positive
  const int64_t bits = int64_of(load8(at)), rebiased = (bits + (1 << 28) >> 29) - (896L << 23);
  return bits > 0 ? uintBitsToFloat(uint(clamp(rebiased, 1L << 23, 253L << 23))) : 0;
}

void each(const Index i) {
  const Index row = i / ranked, at = i % ranked, id = row * vocab + Index(order(i)) - 1;
  const real top = logits(row * vocab + order(i - at) - 1);
  const float heat = samples != 0 ? narrowed(setting(0)) : 0, most = float(1UL << 40);
  const uint64_t before = at > 0 ? sums(i - 1) : 0, own = sums(i) - before;
  const uint64_t all = sums(i - at + ranked - 1);
  const bool is_bad = isnan(top) || isinf(top) && (top < 0 || heat > 0);
  int64_t outcome = 0;
  if (is_bad || heat == 0) {
    if (at == 0) outcome = !is_bad ? order(i) : top < 0 ? -1 : -2;
  } else if (phase == 1) {
    const float gap = float(logits(id) - top) / heat, top_k = narrowed(setting(1));
    set_weights(i, gap < -28 || top_k >= 1 && float(at + 1) > top_k ? 0 : exp(gap) * most);
  } else if (phase == 2) {
    const bool is_likely = own >= share_of(uint64_t(most), setting(3));
    set_weights(id, int64_t(at == 0 || is_likely && before < share_of(all, setting(2)) ? own : 0));
  } else if (min(share_of(all, setting(4)), all - 1) - before < own) outcome = at + 1;
  if (outcome != 0) set_ids(row, max(outcome, 1)), set_outcomes(row, outcome);
}
