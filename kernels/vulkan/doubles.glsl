// Conversions of float64 by its bits, since a device may flush subnormals, or only store the type.
#ifndef HAS_FLOAT64
struct Float64 { uint64_t bits; };
Float64 stored_float64(uvec2 bits) { return Float64(packUint2x32(bits)); }
#define packDouble2x32 stored_float64
#define unpackDouble2x32(x) unpackUint2x32((x).bits)
#define double Float64
#endif

// The nearest to m 2^e.
double float64_from(bool is_negative, uint64_t m, int e) {
  const int top = m >> 32 == 0 ? findMSB(uint(m)) : 32 + findMSB(uint(m >> 32));
  const uint64_t high = m << (63 - top & 63), odd = high >> 11 & 1;
  const uint64_t rounded = (high >> 11) + ((high & 2047) + odd + 1023 >> 11);
  const uint64_t size = (uint64_t(top + e + 1022) << 52) + rounded;
  return float64_of(unpackUint2x32((m == 0 ? 0UL : size) | uint64_t(is_negative) << 63));
}

double to_float64(float x) {
  const uint bits = floatBitsToUint(x), e = bits >> 23 & 255, m = bits & 0x7fffff;
#ifdef HAS_FLOAT64
  if (e > 0 || m == 0) return double(x);
#endif
  return float64_from(int(bits) < 0, e > 0 ? m + 0x800000 : 2 * m, e == 255 ? 1001 : int(e) - 150);
}

float to_float32(double x) {
  const uint64_t bits = packUint2x32(unpackDouble2x32(x)), m = bits << 12 >> 12 | 1UL << 52;
  const int e = int(bits >> 52 & 2047) - 896, shift = 29 + clamp(1 - e, 0, 26);
  uint size = (max(e, 1) - 1 << 23) + uint(m + (1UL << shift - 1) - 1 + (m >> shift & 1) >> shift);
  if (e > 254) size = bits << 1 > 2047UL << 53 ? 0x7fc00000 | uint(m >> 29) : 0x7f800000;
  return uintBitsToFloat(size | uint(bits >> 63) << 31);
}

#ifdef HAS_FLOAT64
WHOLE(double)
#else
double to_float64(double x) { return x; }
double to_float64(int64_t x) { return float64_from(x < 0, uint64_t(abs(x)), 0); }
#define Float64(x) to_float64(x)

int64_t whole(double x) {
  const int e = int(x.bits >> 52 & 2047) - 1023;
  const int64_t size = e < 0 ? 0L : int64_t((x.bits << 11 | 1UL << 63) >> (63 - e & 63));
  return e > 62 ? whole(to_float32(x)) : x.bits >> 63 == 0 ? size : -size;
}
#endif
