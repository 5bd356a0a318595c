// Random values as in ops/random.h, and what reads float64 settings on a device without that type.
uint64_t high_product(uint64_t p, uint64_t q) {
  const uint64_t low = 0xffffffffUL, middle = (p >> 32) * (q & low) + ((p & low) * (q & low) >> 32);
  return (p >> 32) * (q >> 32) + (middle >> 32) + ((p & low) * (q >> 32) + (middle & low) >> 32);
}

// The float64 at an address, kept within 0..1, times a whole number.
uint64_t share_of(uint64_t all, uint64_t at) {
  const int64_t bits = int64_of(load8(at)), shift = 1022 - (bits >> 52);
  return shift < 0 ? all : shift > 63 ? 0 : high_product(all, (bits << 11 | 1UL << 63) >> shift);
}

#ifdef drawn
void each(const Index pair) {
  const uvec4 bits = philox(draw_open(key_data, number), pair).word;
  const u64vec2 words = u64vec2(packUint2x32(bits.yx), packUint2x32(bits.wz));
#if defined(randn)  // whole numbers keep what is near a zero of the logarithm or the sine exact
  const real unit = 1 / real(1UL << 53), small = real((words.x >> 11) + 1) * unit;
  const real logarithm = small < 0.5 ? op_log(small) : op_log1p(-real(~words.x >> 11) * unit);
  const uint quarters = uint(words.y + (1UL << 61) >> 62);
  const real angle = real(int64_t(words.y << 2) >> 13) * unit * real(6.283185307179586LF);
  const real radius = second * op_sqrt(-2 * logarithm) * (quarters > 1 ? -1 : 1);
  const real across = radius * op_cos(angle), up = radius * op_sin(angle);
#define value(i) first + (quarters % 2 == i ? across : quarters % 2 > i ? -up : up)
#elif defined(randint)
#define value(i) first + int64_t(high_product(words[i], uint64_t(second - first) + 1))
#else
#define value(i) real(words[i] >> 64 - DIGITS) * (1 / real(1UL << DIGITS))
#endif
  set_drawn(2 * pair, value(0));
  if (2 * pair + 1 < total) set_drawn(2 * pair + 1, value(1));
}
#endif
