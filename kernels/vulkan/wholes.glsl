// The functions of ops/scalar.h on integers that need a loop.
int64_t whole_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return abs(base) != 1 ? 0L : (exponent & 1) == 1 ? base : 1L;
  int64_t power = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) power *= (exponent & 1) == 1 ? base : 1L;
  return power;
}

int64_t common_divisor(int64_t a, int64_t b) {
  uint64_t x = uint64_t(abs(a)), y = uint64_t(abs(b));
  for (uint64_t rest; y != 0; x = y, y = rest) rest = x % y;
  return int64_t(x);
}
