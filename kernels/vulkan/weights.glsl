// Reads floats and quantised weights, eight at a time; device/weights.cuh describes the blocks. For
// a weight, the source defines IS_name, its block's VALUES and BYTES, and RUN: 32, or 8 for floats.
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

#if RUN == 8
struct Run { mat2x4 values; };
#define run_at(row, column) Run(floats_at(WEIGHT, row + uint64_t(column) * BYTES))
#define pack_of(run, p) run.values
#define add_pack(sum, run, p, x) add_products(sum, run.values, x)
#elif RUN == 32
// Neighbouring values of a row. Each half's bytes stand for scale · (byte - zero) - minimum.
struct Run { uvec4 bytes[2]; vec2 scale; float zero, minimum; };

// Sixteen bytes, from the aligned words that hold them.
uvec4 words_at(uint64_t at) {
  if (BYTES % 16 == 0) return load16(at);
  const uint odd = uint(at) & BYTES & 2;
  const uint64_t from = at & ~uint64_t(BYTES & 2);
  const uvec4 x = uvec4(load4(from), load4(from + 4), load4(from + 8), load4(from + 12));
  const uvec4 next = uvec4(x.yzw, load4(from + 12 + 2 * odd));
  return mix(x, x >> 16 | next << 16, bvec4(odd != 0));
}

#define BITS(at, from, mask) (words_at(at) >> (from) & 0x01010101u * mask)

Run run_at(uint64_t row, Index column) {
  const uint64_t at = row + uint(column) / VALUES * BYTES;
  const uint n = uint(column) % VALUES / RUN;
  Run run;
  run.scale = vec2(float16_of(load2(at))), run.zero = run.minimum = 0;
#if defined(IS_q8_0)
  run.zero = 128;
  EACH_OF(i, 2) run.bytes[i] = words_at(at + 2 + 16 * i) ^ 0x80808080u;
#elif defined(IS_q4_0) || defined(IS_q4_1) || defined(IS_q5_0) || defined(IS_q5_1)
  const bool has_minimum = BYTES % 4 == 0, has_fifth = BYTES > 20;
  const uint fifths = has_fifth ? load2(at + BYTES - 20) | load2(at + BYTES - 18) << 16 : 0;
  if (has_minimum) run.minimum = -float16_of(load2(at + 2));
  else run.zero = has_fifth ? 16 : 8;
  EACH_OF(i, 2) run.bytes[i] = BITS(at + BYTES - 16, 4 * i, 15)
      | (uvec4(fifths) >> uvec4(0, 4, 8, 12) + 16 * i & 15) * 0x02040810u & 0x10101010u;
#elif defined(IS_q4_k) || defined(IS_q5_k)
  const uvec4 start = load16(at);
  const uvec3 own = start.yzw >> n % 4 * 8;
  const uvec2 six = n < 4 ? own.xy & 63 : own.xy >> 2 & 48 | uvec2(own.z, own.z >> 4) & 15;
  const vec2 both = unpackHalf2x16(start.x) * vec2(six);
  run.scale = both.xx, run.minimum = both.y;
  EACH_OF(i, 2) run.bytes[i] = BITS(at + n / 2 * 32 + (BYTES - 128 + 16 * i), n % 2 * 4, 15)
      | (BYTES > 144 ? BITS(at + 16 + 16 * i, n, 1) << 4 : uvec4(0));
#elif defined(IS_q6_k)
  const int pair = int(load2(at + 2 * n + 192));
  run.scale = float16_of(load2(at + 208)) * vec2(ivec2(pair << 24, pair << 16) >> 24);
  run.zero = 32;
  EACH_OF(i, 2) run.bytes[i] = BITS(at + (n / 4 * 64 + n % 2 * 32) + 16 * i, n % 4 / 2 * 4, 15)
      | BITS(at + n / 4 * 32 + (128 + 16 * i), n % 4 * 2, 3) << 4;
#else
#error this type of weight has no decoder
#endif
  return run;
}

// Eight bytes, each plus RISE: they become the top of a mantissa, as conversions are slow.
#define RISE (BYTES == 34 ? 256 : 128)
mat2x4 raised(Run run, const uint p) {
  mat2x4 values;
  EACH_OF(i, 8) {
    const uint word = run.bytes[p / 2][p % 2 * 2 + i / 4], to = RISE > 128 ? 15 : 16, from = i % 4 * 8;
    const uint moved = from < to ? word << to - from : word >> from - to;
#if D == 0
    values[i / 4][i % 4] = uintBitsToFloat(moved & 0xffu << to | floatBitsToUint(RISE));
#elif D == 1
    values[i / 4][i % 4] = uintBitsToFloat(pack32(u8vec4(0, 0, unpack8(word)[i % 4], 0x43)));
#elif D == 2
    values[i / 4][i % 4] = uintBitsToFloat(bitfieldInsert(0x43000000u, word >> from, 16, 8));
#elif D == 3
    values[i / 4][i % 4] = float(unpackFloat2x16(word >> i % 2 * 8 & 0xff00ff | 0x64006400)[i % 4 / 2]);
#elif D == 4
    values[i / 4][i % 4] = float(bitfieldExtract(word, int(from), 8));
#endif
  }
  return values;
}

// Each product is exact, so these are the CPU's values.
mat2x4 pack_of(Run run, const uint p) {
  precise mat2x4 whole = raised(run, p) - (RISE + run.zero);
  return whole * run.scale[p / 2] - run.minimum;
}

float add_pack(float sum, Run run, const uint p, mat2x4 x) {
  const float scale = run.scale[p / 2], less = scale * (RISE + run.zero) + run.minimum;
  return sum + scale * add_products(0, raised(run, p), x) - less * dot(x[0] + x[1], vec4(1));
}
#endif
