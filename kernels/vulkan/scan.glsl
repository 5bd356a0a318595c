// A row group, which is a subgroup or one thread, takes `span` elements of a line. It goes on from
// the total `before` them, or finds their own.

// What a stretch of a line does to the result before it. In a product, `gate` counts powers of UNIT.
struct Stretch { real value, gate; };
#define stretch_at(tensor, at) Stretch(tensor(2 * (at)), tensor(2 * (at) + 1))
#define shuffle(x, lane) OF(subgroupShuffle(BITS(x), lane))
#define of_lane(x, lane) Stretch(shuffle(x.value, lane), shuffle(x.gate, lane))
#define power(count, spent) (count > spent ? UNIT : count < -spent ? 1 / UNIT : 1)

Stretch join(Stretch first, Stretch then) {
#if defined(RECURS)  // the gates' product may overflow, which must not turn a 0 before it into NaN
  const real carried = first.value == 0 ? 0 : first.value * then.gate;
  return Stretch(carried + then.value, first.gate * then.gate);
#elif defined(UNIT)  // nor must a stretch's product overflow where the line's does not
  const real whole = JOIN(first.value, then.value), size = abs(whole), limit = sqrt(UNIT);
  const int more = size > limit ? 1 : size < 1 / limit ? -1 : 0;
  return Stretch(JOIN(whole, power(-more, 0)), first.gate + then.gate + more);
#else
  return Stretch(JOIN(first.value, then.value), 0);
#endif
}

void run(const uint block) {
  const uint lane = threadIdx.x % GROUP;
  const Index item = (Index(block) * THREADS + threadIdx.x) / GROUP, column = item % inner;
  const Index table = item / inner / chunks, chunk = item / inner % chunks;
  if (table >= tables) return;
  Stretch carry = Stretch(0, 0);
  bool carries = false;
#ifdef before
  carries = chunk > 0;
  if (carries) carry = stretch_at(before, item - (table + 1) * inner);
#endif
  for (Index done = chunk * span; done < min((chunk + 1) * span, total); done += GROUP) {
    const Index i = min(done + lane, total - 1);
    const Index at = (table * total + (reverses != 0 ? total - 1 - i : i)) * inner + column;
#if defined(stretches)
    Stretch own = stretch_at(stretches, at);
#elif defined(RECURS)
    Stretch own = Stretch(terms(at), gates(i > 0 ? at + reverses * inner : at));
#else
    Stretch own = Stretch(real(terms(at)), 0);
#endif
#ifdef UNIT
    own = join(own, Stretch(1, 0));
#endif
    UNROLL for (uint gap = 1; gap < GROUP; gap *= 2) {
      const Stretch earlier = of_lane(own, max(lane, gap) - gap);
      if (lane >= gap) own = join(earlier, own);
    }
    if (carries) own = join(carry, own);
    carry = GROUP > 1 ? of_lane(own, GROUP - 1) : own, carries = true;
    if (i != done + lane) continue;
#if defined(sums)
    set_sums(2 * at, own.value), set_sums(2 * at + 1, own.gate);
#elif defined(result)
#ifdef UNIT
    UNROLL for (int n = 0; n < 3; n++) own.value = JOIN(own.value, power(own.gate, n));
#endif
    set_result(at, own.value);
#endif
  }
#ifdef totals
  if (lane == 0) set_totals(2 * item, carry.value), set_totals(2 * item + 1, carry.gate);
#endif
}
