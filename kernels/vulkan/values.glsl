// What every shader has: its arguments, memory, dtypes, the error flag and random bits. The source
// defines WARP, the subgroup's size, and THREADS.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_null_initializer : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_ballot : require
#extension GL_KHR_shader_subgroup_shuffle : require
#ifdef HAS_BFLOAT16
#extension GL_EXT_bfloat16 : require
#endif

layout(local_size_x = THREADS) in;

// Without these, a driver may assume that no number is NaN, infinite, -0 or subnormal.
#ifdef PRESERVES_NAN
spirv_execution_mode(capabilities = [4466], 4461, 32);
#endif
#ifdef PRESERVES_NAN_64
spirv_execution_mode(0x1116d, 64);  // 4461 again; see `translate` in shaders.c
#endif
#ifdef KEEPS_DENORMALS
spirv_execution_mode(capabilities = [4464], 4459, 32);
#endif

// Vulkan does not say which invocations make a subgroup, so threads are numbered by their subgroups.
#define threadIdx uvec2(gl_SubgroupID * WARP + gl_SubgroupInvocationID, 0)

#define constexpr const
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]
#define EACH_LANE UNROLL for (int lane = 0; lane < N; lane++)
#define EACH_PACK UNROLL for (int p = 0; p < PACKS; p++)
#define EACH EACH_PACK EACH_LANE
#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)

#define POINTER(alignment) layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer
#define PUSHED(fields) layout(push_constant, scalar) uniform Given { fields } given;
#define POINTED_TO(fields) readonly POINTER(8) Given { fields }; layout(push_constant) uniform Pushed { Given given; };

// Aligned bytes, in words.
#define Bytes1 uint
#define Bytes2 uint
#define Bytes4 uint
#define Bytes8 uvec2
#define Bytes16 uvec4
#define Bytes32 uvec4[2]
#define Bytes64 uvec4[4]

// An empty initialiser runs only once, even in a loop.
const uint ZERO_Bytes1 = 0, ZERO_Bytes2 = 0, ZERO_Bytes4 = 0;
const uvec2 ZERO_Bytes8 = uvec2(0);
const uvec4 ZERO_Bytes16 = uvec4(0), ZERO_Bytes32[2] = {uvec4(0), uvec4(0)};
const uvec4 ZERO_Bytes64[4] = {uvec4(0), uvec4(0), uvec4(0), uvec4(0)};

#define ACCESS(bytes, Stored, from, to) \
  POINTER(bytes) To##bytes { Stored value; }; \
  Bytes##bytes load##bytes(uint64_t at) { return from(To##bytes(at).value); } \
  void store##bytes(uint64_t at, Bytes##bytes value) { To##bytes(at).value = to(value); }
ACCESS(1, uint8_t, uint, uint8_t)
ACCESS(2, uint16_t, uint, uint16_t)
ACCESS(4, uint, uint, uint)
#if WARP < 32  // Lavapipe's time goes by the components that move. A GPU is slower with wide ones.
uvec4 to_words(u64vec2 x) { return uvec4(unpackUint2x32(x.x), unpackUint2x32(x.y)); }
u64vec2 to_longs(uvec4 x) { return u64vec2(packUint2x32(x.xy), packUint2x32(x.zw)); }
ACCESS(8, uint64_t, unpackUint2x32, packUint2x32)
ACCESS(16, u64vec2, to_words, to_longs)
#else
ACCESS(8, uvec2, uvec2, uvec2)
ACCESS(16, uvec4, uvec4, uvec4)
#endif

Bytes32 load32(uint64_t at) { return Bytes32(load16(at), load16(at + 16)); }
Bytes64 load64(uint64_t at) { return Bytes64(load16(at), load16(at + 16), load16(at + 32), load16(at + 48)); }
void store32(uint64_t at, Bytes32 x) { store16(at, x[0]), store16(at + 16, x[1]); }
void store64(uint64_t at, Bytes64 x) { store32(at, Bytes32(x[0], x[1])), store32(at + 32, Bytes32(x[2], x[3])); }

#define WORDS(Type, word) \
  uint word_of(Type x, int i) { return word; } \
  void set_bits(inout Type x, int i, uint bits) { word |= bits; }
WORDS(uint, x)
WORDS(uvec2, x[i])
WORDS(uvec4, x[i])
WORDS(Bytes32, x[i / 4][i % 4])
WORDS(Bytes64, x[i / 4][i % 4])

// A lane of so many bytes lies in the low bits of what these give. Lanes are put into zeros.
#define LANE1(x, lane) (word_of(x, (lane) / 4) >> (lane) % 4 * 8)
#define LANE2(x, lane) (word_of(x, (lane) / 2) >> (lane) % 2 * 16)
#define LANE4(x, lane) word_of(x, lane)
#define LANE8(x, lane) uvec2(word_of(x, 2 * (lane)), word_of(x, 2 * (lane) + 1))
#define PUT1(x, lane, bits) set_bits(x, (lane) / 4, ((bits) & 0xff) << (lane) % 4 * 8)
#define PUT2(x, lane, bits) set_bits(x, (lane) / 2, ((bits) & 0xffff) << (lane) % 2 * 16)
#define PUT4(x, lane, bits) set_bits(x, lane, bits)
#define PUT8(x, lane, bits) set_bits(x, 2 * (lane), (bits)[0]), set_bits(x, 2 * (lane) + 1, (bits)[1])

// These three are core/element.h's.
float narrow_decode(uint bits, int e, int m) {
  const uint ones = (1u << e + m) - 1, size = bits & ones, top = ones >> m << m, rebias = 128 - (1 << e - 1);
  uint wide = (size << 23 - m) + (rebias << 23);
  if (size < 1 << m) wide = floatBitsToUint(float(size) * uintBitsToFloat(rebias + 1 - m << 23));
  if (e == 4 ? size == ones : size >= top) wide = e != 4 && size == top ? 0x7f800000 : 0x7fc00000;
  return uintBitsToFloat(wide | bits >> e + m << 31);
}

uint narrow_encode(float x, int e, int m) {
  const uint size = floatBitsToUint(x) & 0x7fffffff, ones = (1u << e + m) - 1;
  const uint shift = 23 - m, rebias = 128 - (1 << e - 1), anchor = rebias + 1 + shift << 23;
  uint code = size - (rebias << 23) + (1u << shift - 1) - 1 + (size >> shift & 1) >> shift;
  precise float anchored = uintBitsToFloat(size) + uintBitsToFloat(anchor);
  code = size < rebias + 1 << 23 ? floatBitsToUint(anchored) - anchor : min(code, e == 4 ? ones : ones >> m << m);
  return (size > 0x7f800000 ? ones : code) | floatBitsToUint(x) >> 31 << e + m;
}

#define WHOLE(real) \
  int64_t whole(real x) { \
    const real end = real(1UL << 63); \
    return isnan(x) ? 0 : x >= end ? int64_t(~0UL >> 1) : int64_t(max(x, -end)); \
  }
WHOLE(float)
int64_t whole(int64_t x) { return x; }
int64_t whole(uint x) { return int64_t(x); }
int64_t whole(int x) { return int64_t(x); }

// A device's own conversion may truncate, as NVIDIA's does.
uint bfloat16_encode(float x) {
  const uint bits = floatBitsToUint(x);
  return mix(bits + 0x7fff + (bits >> 16 & 1), 0x7fc00000u, isnan(x)) >> 16;
}

// Mesa 22 compares a plain int64_t(x) as if x had no sign.
int64_t widened(int x) { return packInt2x32(ivec2(x, x >> 31)); }

// Each dtype's value from its bits, in the type that holds it, and its bits from any number.
#define float64_of(bits) packDouble2x32(bits)
#define float32_of(bits) uintBitsToFloat(bits)
#define bfloat16_of(bits) uintBitsToFloat((bits) << 16)
#define float16_of(bits) unpackHalf2x16(bits).x
#define float8_e4m3_of(bits) narrow_decode(bits, 4, 3)
#define float8_e5m2_of(bits) narrow_decode(bits, 5, 2)
#define int64_of(bits) int64_t(packUint2x32(bits))
#define int32_of(bits) widened(int(bits))
#define int16_of(bits) widened(bitfieldExtract(int(bits), 0, 16))
#define int8_of(bits) widened(bitfieldExtract(int(bits), 0, 8))
#define uint8_of(bits) int64_t((bits) & 0xff)
#define bool_of(bits) float(((bits) & 0xff) != 0)
#define float64_bits(x) unpackDouble2x32(double(x))
#define float32_bits(x) floatBitsToUint(float(x))
#define bfloat16_bits(x) bfloat16_encode(float(x))
#define float16_bits(x) narrow_encode(float(x), 5, 10)
#define float8_e4m3_bits(x) narrow_encode(float(x), 4, 3)
#define float8_e5m2_bits(x) narrow_encode(float(x), 5, 2)
#define int64_bits(x) unpackUint2x32(uint64_t(whole(x)))
#define int32_bits(x) uint(whole(x))
#define int16_bits(x) uint(whole(x))
#define int8_bits(x) uint(whole(x))
#define uint8_bits(x) uint(whole(x))
#define bool_bits(x) uint((x) != 0)

#include "vulkan/doubles.glsl"

uint high_product(uint a, uint b) {
  uint high, low;
  umulExtended(a, b, high, low);
  return high;
}

// Divides numbers under 2^31 by a fixed one, with a multiplication and a shift.
uint divide(uint n, uint multiplier, uint shift) { return high_product(n, multiplier) + n >> shift; }

// See device/error_flag.cuh. The faults are those of core/fault.h.
const int BAD_INDEX = 1, ZERO_DIVISOR = 2, BAD_WEIGHTS = 3, BAD_COUNT = 4, BAD_TOTAL = 5;
POINTER(8) Report { int64_t value, limit; uint64_t op; int fault; };
struct ErrorFlag { uint64_t raised, report, op; };

bool is_clear(ErrorFlag flag) { return load4(flag.raised) == 0; }

void raise(ErrorFlag flag, int fault, int64_t value, int64_t limit) {
  if (atomicCompSwap(To4(flag.raised).value, 0u, 1u) != 0) return;
  Report report = Report(flag.report);
  report.value = value, report.limit = limit, report.op = flag.op, report.fault = fault;
}

// An id, counted from 0, or -1 if it is bad.
int64_t checked(ErrorFlag flag, int64_t id, int64_t limit, bool counts) {
  const bool is_good = id >= 1 && id <= limit;
  if (counts && !is_good) raise(flag, BAD_INDEX, id, limit);
  return is_good ? id - 1 : -1;
}

// See core/philox.h.
struct Draw { uvec2 seed, number; };
struct Bits128 { uvec4 word; };

Draw draw_open(uint64_t key, int64_t number) {
  return Draw(load8(key), int64_bits(int64_of(load8(key + 8)) + number));
}

Bits128 philox(Draw draw, uint64_t place) {
  uvec4 x = uvec4(unpackUint2x32(place), draw.number);
  UNROLL for (int turn = 0; turn < 10; turn++, draw.seed += uvec2(0x9E3779B9u, 0xBB67AE85u)) {
    uvec2 high, low;
    umulExtended(uvec2(0xCD9E8D57u, 0xD2511F53u), x.zx, high, low);
    x = uvec4(high ^ x.yw ^ draw.seed, low).xzyw;
  }
  return Bits128(x);
}

uint random_word(Draw draw, uint64_t place) { return philox(draw, place / 4).word[uint(place) % 4]; }
