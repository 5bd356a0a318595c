// Joins rows in the order of their sorted keys, so each place has one writer and a fixed order. A
// long run of one key goes by leaps: `partials` has the joins of the aligned stretches, of PIECE
// entries or a power of that, which lie within a run. A thread makes that of `span` entries from
// those of up to `reach`, or where `span` is 1, joins a whole run to the target.
void each(const Index i) {
  const Index column = i % columns, table = i / columns / nodes, first = i / columns % nodes * span;
  if (keys(0) < 0) return;  // after a bad id, nothing is written
  const int64_t key = keys(first);
  if (span == 1 ? first > 0 && keys(first - 1) == key : keys(first + span - 1) != key) return;
#define column_of(lane) min(column + lane * columns, width - 1)
#define LATTER(first, then) then
#define partial_at(at) ((table * (total / PIECE) + at / PIECE) * width + column_of(lane))
  const Index to = (table * rows + Index(key)) * width, past = span == 1 ? total : first + span;
  real sums[N], terms[N];
  EACH_LANE sums[lane] = span == 1 ? real(target(to + column_of(lane))) : 0;
  for (Index at = first, leap; at < past && keys(at) == key; at += leap) {
    for (leap = 1; leap < reach && (at & leap * PIECE - 1) == 0; leap *= PIECE)
      if (total - at < leap * PIECE || keys(at + leap * PIECE - 1) != key) break;
    const Index row = row_at(table * total + Index(places(at)) - 1);
    if (leap > 1) EACH_LANE terms[lane] = partials(partial_at(at));
    else EACH_LANE terms[lane] = real(source(row + column_of(lane)));
    EACH_LANE sums[lane] = span > 1 && at == first ? terms[lane] : JOIN(sums[lane], terms[lane]);
  }
  EACH_LANE if (column + lane * columns < width) {
    if (span == 1) set_target(to + column_of(lane), sums[lane]);
    else set_partials(partial_at(first), sums[lane]);
  }
}
