// Binary searches, and a stable sort by them: runs are merged in fours, where each entry finds its
// place by searching the other three. Only the first `kept` entries of a run go on.

// As `order_key` in ops/lines.h: -0 equals 0, and NaN comes last. A float64 comes as its bits.
#define FLOAT_KEY(bits, all, inf) (bits & all) > inf ? all : bits < 0 ? -(bits & all) : bits
int key_of(float x) { return FLOAT_KEY(floatBitsToInt(x), 0x7fffffff, 0x7f800000); }
int64_t key_of(int64_t x) { return !IS_BITS ? x : FLOAT_KEY(x, int64_t(~0UL >> 1), 0x7ffL << 52); }

shared Key tile[THREADS];

Index search(Index start, Index low, Index high, Key key, bool passes_equals) {
  while (low < high) {
    const Index at = low + (high - low) / 2;
    const Key other = Key(KEY_AT);
    if (other < key || passes_equals && other == key) low = at + 1;
    else high = at;
  }
  return low;
}

#ifdef kept
Index merged(Index start, Index past, Index at, Index apart, Key key) {
  Index to = at & ~(3 * apart);
  for (int other = 1; other < 4; other++) {
    const Index first = at & ~(apart - 1) ^ other * apart;
    to += search(start, first, min(first + min(apart, kept), past), key, first < at) - first;
  }
  return to;
}

void each(const Index i) {
  const Index line = i / padded, own = i % padded, table = line / inner, column = line % inner;
  const Index start = table * total * inner + column, from = start + own * inner;
  bool is_live = table < tables && own < total;
#ifdef old_keys
  if (!is_live || (own & span - 1) >= kept) return;
  const Key key = Key(old_keys(from));
  Index to = merged(start, total, own, span, key), place = Index(old_places(from));
  is_live = (to & 4 * span - 1) < kept;
#else  // a block sorts runs of `span` in its tile
  const Key key = is_live ? Key(key_of(unsorted(from))) ^ -Key(descends) : 0;
  Index to = own & span - 1, first = own - to, base = threadIdx.x - to, place = own + 1;
  for (Index apart = 1; apart < span; apart *= 4) {
    barrier();
    if (is_live) tile[uint(base + to)] = key;
    barrier();
    if (is_live) to = merged(base, min(span, total - first), to, apart, key);
    is_live = is_live && (to & 4 * apart - 1) < kept;
  }
  to += first;
#endif
  to = (table * pitch + to) * inner + column;
  if (is_live) set_keys(to, key), set_places(to, place);
}
#endif
