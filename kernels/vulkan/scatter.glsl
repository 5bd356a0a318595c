// Joins rows in the order of their sorted keys, so each place has one writer and a fixed order. A
// long run of one key goes by leaps: `partials` has the joins of the aligned stretches, of PIECE
// entries or a power of that, which lie within a run. A thread makes that of `span` entries from
// those of up to `reach`, or where `span` is 1, joins a whole run to the target.
#define READ(to, from, at) { const Pack pack = LOAD(from, at); EACH_LANE to[lane] = real(LANE); }
#define row_of(at) row_at(table * total + Index(places(at)) - 1) + column
#define partial_at(at) ((table * (total / PIECE) + at / PIECE) * width + column + lane)

void each(const Index i) {
  const Index column = i % packs * N, table = i / packs / nodes, first = i / packs % nodes * span;
  if (keys(0) < 0) return;  // after a bad id, nothing is written
  const Index key = Index(keys(first)), to = (table * rows + key) * width + column;
#ifdef JOIN
  if (span == 1 ? first > 0 && keys(first - 1) == key : keys(first + span - 1) != key) return;
  const Index past = span > 1 ? first + span : total;
  real sums[N], terms[N];
  if (span == 1) READ(sums, target_data, to)
  for (Index at = first, leap; at < past && keys(at) == key; at += leap) {
    for (leap = 1; leap < reach && (at & leap * PIECE - 1) == 0; leap *= PIECE)
      if (total - at < leap * PIECE || keys(at + leap * PIECE - 1) != key) break;
    if (leap > 1) EACH_LANE terms[lane] = partials(partial_at(at));
    else READ(terms, source_data, row_of(at))
    EACH_LANE sums[lane] = span > 1 && at == first ? terms[lane] : JOIN(sums[lane], terms[lane]);
  }
  Pack pack = Pack(0);
  if (span > 1) EACH_LANE set_partials(partial_at(first), sums[lane]);
  else EACH_LANE PUT;
  if (span == 1) STORE(to, pack);
#else  // of writes to one place, the last stays
  if (first + 1 == total || keys(first + 1) != key) STORE(to, LOAD(source_data, row_of(first)));
#endif
}
