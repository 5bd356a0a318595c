// Binary searches, and a stable sort by them: runs are merged in fours, where each entry finds its
// place by searching the other three. Only the first `kept` entries of a run go on.
#include "vulkan/order.glsl"

#if defined(sorted)
#define key_at(at) key_of(sorted(start + at))
#elif defined(old_keys)
#define key_at(at) old_keys(start + at * inner)
#else
shared Key tile[THREADS];
#define key_at(at) tile[uint(start + at)]
#endif

Index search(Index start, Index low, Index high, Key key, bool passes_equals) {
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    const Key other = Key(key_at(middle));
    if (other < key || passes_equals && other == key) low = middle + 1;
    else high = middle;
  }
  return low;
}

#ifdef sorted
void run(const uint block) {
  const Index i = Index(block) * THREADS + threadIdx.x, start = i / per_line * total;
  if (i < items) set_places(i, search(start, 0, total, Key(key_of(values(i))), right != 0) + 1);
}
#else
#define place_in(line, at, size) ((line / inner * size + at) * inner + line % inner)

Index merged(Index start, Index past, Index at, Index apart, Key key) {
  Index to = at & ~(3 * apart);
  for (int other = 1; other < 4; other++) {
    const Index first = at & ~(apart - 1) ^ other * apart;
    to += search(start, first, min(first + min(apart, kept), past), key, first < at) - first;
  }
  return to;
}

void run(const uint block) {
  const Index i = Index(block) * THREADS + threadIdx.x, line = i / padded, own = i % padded;
  const Index start = place_in(line, 0, total), from = start + own * inner;
  bool is_live = line < lines && own < total;
#ifdef old_keys
  if (!is_live || (own & span - 1) >= kept) return;
  const Key key = Key(old_keys(from));
  const Index to = merged(start, total, own, span, key), place = Index(old_places(from));
  is_live = (to & 4 * span - 1) < kept;
#else  // a block sorts runs of `span` from nothing
  const Key key = is_live ? Key(key_of(unsorted(from))) ^ -Key(descends) : 0;
  const Index first = own & ~(span - 1), base = threadIdx.x - (own - first), place = own + 1;
  Index to = own - first;
  for (Index apart = 1; apart < span; apart *= 4) {
    barrier();
    if (is_live) tile[uint(base + to)] = key;
    barrier();
    if (is_live) to = merged(base, min(span, total - first), to, apart, key);
    is_live = is_live && (to & 4 * apart - 1) < kept;
  }
  to += first;
#endif
  if (!is_live) return;
  set_keys(place_in(line, to, pitch), key);
  set_places(place_in(line, to, pitch), place);
}
#endif
