// Reads floats and quantised weights, eight at a time; device/weights.cuh describes the blocks. For
// a weight, the source defines its block's VALUES and BYTES, and IS_name or the WEIGHT's dtype.
const int float32 = 0, float16 = 1, bfloat16 = 2;
#define SIZE(kind) (kind == float32 ? 4 : 2)
#define EACH_OF(i, count) UNROLL for (uint i = 0; i < (count); i++)

mat2x4 floats_at(const int kind, uint64_t at) {
  const uvec4 x = load16(at);
  if (kind == float32) return mat2x4(uintBitsToFloat(x), uintBitsToFloat(load16(at + 16)));
  const vec4 even = uintBitsToFloat(x << 16), odd = uintBitsToFloat(x & 0xffff0000u);
  if (kind == bfloat16) return mat2x4(vec4(even.xy, odd.xy).xzyw, vec4(even.zw, odd.zw).xzyw);
  return mat2x4(unpackHalf2x16(x.x), unpackHalf2x16(x.y), unpackHalf2x16(x.z), unpackHalf2x16(x.w));
}

float add_products(float sum, mat2x4 x, mat2x4 y) {
  EACH_OF(i, 8) sum = fma(x[i / 4][i % 4], y[i / 4][i % 4], sum);
  return sum;
}

#ifdef WEIGHT
#define Run mat2x4
#define run_at(row, column) floats_at(WEIGHT, row + uint64_t(column) * BYTES)
#define pack_of(run, p, gain) (run * gain)
#define add_pack(sum, run, p, x) add_products(sum, run, x)
#elif defined(VALUES)
// Neighbouring values of a row. Each half's bytes stand for scale · (byte - zero) - minimum.
struct Run { uvec4 bytes[2]; vec2 scale; float zero, minimum; };

// Some bits of each of sixteen bytes, from the aligned words that hold them.
uvec4 bits_at(uint64_t at, const uint skip, const uint mask) {
  if (BYTES % 16 == 0) return load16(at) >> skip & 0x01010101u * mask;
  const uint odd = uint(at) & BYTES & 2;
  uint x[5];
  EACH_OF(i, 5) x[i] = load4(at - odd + (i < 4 ? 4 * i : 12 + 2 * odd));
  EACH_OF(i, 4) x[i] = uint(pack64(uvec2(x[i], x[i + 1])) >> 8 * odd + skip);
  return uvec4(x[0], x[1], x[2], x[3]) & 0x01010101u * mask;
}

Run run_at(uint64_t row, Index column) {
  const uint64_t at = row + uint(column) / VALUES * BYTES;
  const uint n = uint(column) % VALUES / RUN;
  Run run;
  run.scale = vec2(float16_of(load2(at))), run.zero = run.minimum = 0;
#if defined(IS_q8_0)
  EACH_OF(i, 2) run.bytes[i] = bits_at(at + 2 + 16 * i, 0, 255) ^ 0x80808080u, run.zero = 128;
#elif defined(IS_q4_0) || defined(IS_q4_1) || defined(IS_q5_0) || defined(IS_q5_1)
  const uint fifths = BYTES > 20 ? load2(at + BYTES - 20) | load2(at + BYTES - 18) << 16 : 0;
  if (BYTES % 4 == 0) run.minimum = -float16_of(load2(at + 2));
  else run.zero = BYTES > 20 ? 16 : 8;
  EACH_OF(i, 2) run.bytes[i] = bits_at(at + BYTES - 16, 4 * i, 15)
      | (uvec4(fifths) >> uvec4(0, 4, 8, 12) + 16 * i & 15) * 0x02040810u & 0x10101010u;
#elif defined(IS_q4_k) || defined(IS_q5_k)
  const uvec4 start = load16(at);
  const uvec3 own = start.yzw >> n % 4 * 8;
  const uvec2 six = n < 4 ? own.xy & 63 : own.xy >> 2 & 48 | uvec2(own.z, own.z >> 4) & 15;
  const vec2 both = unpackHalf2x16(start.x) * vec2(six);
  run.scale = both.xx, run.minimum = both.y;
  EACH_OF(i, 2) run.bytes[i] = bits_at(at + n / 2 * 32 + (BYTES - 128 + 16 * i), n % 2 * 4, 15)
      | (BYTES > 144 ? bits_at(at + 16 + 16 * i, n, 1) << 4 : uvec4(0));
#elif defined(IS_q6_k)
  const int pair = int(load2(at + 2 * n + 192));
  run.zero = 32;
  run.scale = float16_of(load2(at + 208)) * vec2(ivec2(pair << 24, pair << 16) >> 24);
  EACH_OF(i, 2) run.bytes[i] = bits_at(at + (n / 4 * 64 + n % 2 * 32) + 16 * i, n % 4 / 2 * 4, 15)
      | bits_at(at + n / 4 * 32 + (128 + 16 * i), n % 4 * 2, 3) << 4;
#else
#error this type of weight has no decoder
#endif
  return run;
}

// Eight bytes over 2^24: each is read as a float16, which takes the fewest instructions.
mat2x4 small(Run run, const uint p) {
  const uvec2 own = p % 2 == 0 ? run.bytes[p / 2].xy : run.bytes[p / 2].zw;
  const uvec4 x = uvec4(own, own >> 8) & 0xff00ff;
  return mat2x4(vec4(unpackHalf2x16(x.x), unpackHalf2x16(x.z)).xzyw,
                vec4(unpackHalf2x16(x.y), unpackHalf2x16(x.w)).xzyw);
}

#define LESS (run.zero > 0 ? run.scale[p / 2] * run.zero : run.minimum)
// With a gain of 1 each product is exact, so these are the CPU's values.
mat2x4 pack_of(Run run, const uint p, const float gain) {
  if (gain != 1) return small(run, p) * (run.scale[p / 2] * (16777216 * gain)) - LESS * gain;
  precise mat2x4 values = (small(run, p) * 16777216 - run.zero) * run.scale[p / 2] - run.minimum;
  return values;
}

float add_pack(float sum, Run run, const uint p, mat2x4 x) {
  sum += run.scale[p / 2] * 16777216 * add_products(0, small(run, p), x);
  return sum - LESS * dot(x[0] + x[1], vec4(1));
}
#endif
