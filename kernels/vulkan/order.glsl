// A number whose order is the element's, as `order_key` in ops/lines.h: -0 equals 0, and NaN is last.
#define FLOAT_KEY(Float, Whole, bits_of, largest) \
  Whole key_of(Float number) { \
    const Whole bits = bits_of(number), magnitude = bits & largest; \
    return isnan(number) ? largest : bits < 0 ? -magnitude : magnitude; \
  }
FLOAT_KEY(float, int, floatBitsToInt, 0x7fffffff)
FLOAT_KEY(double, int64_t, doubleBitsToInt64, 0x7fffffffffffffffL)
int64_t key_of(int64_t number) { return number; }
