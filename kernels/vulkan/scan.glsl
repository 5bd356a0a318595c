// A row group, which is a subgroup or one thread, takes `span` elements of a line. It goes on from
// the total `before` them, or finds their own.
// What a stretch of a line does to the result before it. In a product, `gate` is a power of UNIT.
struct Stretch { real value, gate; };
#define stretch_at(tensor, at) Stretch(tensor(2 * (at)), tensor(2 * (at) + 1))
#define set_stretch(at, x) set_stretches(2 * at, x.value), set_stretches(2 * at + 1, x.gate)
#define term(at) Stretch(real(terms(at)), 0)
#define shuffle(x, lane) OF(subgroupShuffle(BITS(x), lane))
#define of_lane(x, lane) Stretch(shuffle(x.value, lane), shuffle(x.gate, lane))
#define toward(count, spent) (count > spent ? UNIT : count < -spent ? 1 / UNIT : 1)

Stretch join(Stretch first, Stretch then) {
#if defined(UNIT)  // a stretch's product must not overflow where the line's does not
  const real whole = op_mul(first.value, then.value), size = abs(whole);
  const int more = size > sqrt(UNIT) ? 1 : size < inversesqrt(UNIT) ? -1 : 0;
  return Stretch(op_mul(whole, toward(-more, 0)), first.gate + then.gate + more);
#elif defined(JOIN)
  return Stretch(JOIN(first.value, then.value), 0);
#else  // nor must that of a recurrence's gates turn a 0 before it into NaN
  const real carried = first.value == 0 ? 0 : first.value * then.gate;
  return Stretch(carried + then.value, first.gate * then.gate);
#endif
}

void each(const Index thread) {
  const uint lane = uint(thread) % GROUP;
  const Index item = thread / GROUP, table = item / inner / chunks, chunk = item / inner % chunks;
  Stretch carry = Stretch(0, 0);
#ifdef before
  if (chunk > 0) carry = stretch_at(before, item - (table + 1) * inner);
#endif
  for (Index done = chunk * span; done < min((chunk + 1) * span, total); done += GROUP) {
    const Index i = min(done + lane, total - 1);
    const Index at = (table * total + (reverses != 0 ? total - 1 - i : i)) * inner + item % inner;
    Stretch own = TERM;
    UNROLL for (uint gap = 1; gap < GROUP; gap *= 2) {
      const Stretch earlier = of_lane(own, max(lane, gap) - gap);
      if (lane >= gap) own = join(earlier, own);
    }
    if (done > (TOTALS ? chunk * span : 0)) own = join(carry, own);
    carry = GROUP > 1 ? of_lane(own, GROUP - 1) : own;
#if defined(result) && defined(UNIT)
    UNROLL for (int n = 0; n < 3; n++) own.value = op_mul(own.value, toward(own.gate, n));
#endif
#ifdef result
    if (i == done + lane) set_result(at, own.value);
#else
    if (TOTALS ? (i + 1) % span == 0 : i == done + lane) set_stretch((TOTALS ? item : at), own);
#endif
  }
}
