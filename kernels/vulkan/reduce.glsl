// Reductions over a row group: neighbouring threads, either a power of two or whole subgroups. Every
// thread of a block must make the same calls.

// What threads pass to each other, as the bits of any type.
shared uvec2 of_warp[2][THREADS / WARP], of_thread[THREADS];
uint next_of_warp = 0;  // the two take turns, so one barrier serves each reduction

// NVIDIA's compiler unrolls only a loop that counts.
#define JOIN_LANES(type, join, x, lanes) \
  UNROLL for (uint i = 0; i < 7; i++) \
    if (1 << i < min(lanes, WARP)) x = join(x, type##_shuffle(x, 1 << i));

#define float32_shuffle(x, apart) subgroupShuffleXor(x, apart)
#define float64_shuffle(x, apart) float64_of(subgroupShuffleXor(float64_bits(x), apart))
#define int64_shuffle(x, apart) int64_of(subgroupShuffleXor(int64_bits(x), apart))
#define float32_read(bits) float32_of(bits.x)
#define float64_read float64_of
#define int64_read int64_of
#define float32_held float
#define float64_held double
#define int64_held int64_t

// Defines name(x, group), which gives each thread the join of its row group's values.
#define ACROSS(name, type, join, identity) \
  type##_held name(type##_held x, const uint group) { \
    JOIN_LANES(type, join, x, group) \
    if (group <= WARP) return x; \
    const uint turn = next_of_warp ^= 1, first = threadIdx.x / group * (group / WARP); \
    if (gl_SubgroupInvocationID == 0) of_warp[turn][gl_SubgroupID] = uvec2(type##_bits(x)); \
    barrier(); \
    const uint lanes = group > 8 * WARP ? WARP : 1; \
    x = identity; \
    for (uint warp = gl_SubgroupInvocationID % lanes; warp < group / WARP; warp += lanes) \
      x = join(x, type##_read(of_warp[turn][first + warp])); \
    JOIN_LANES(type, join, x, lanes) \
    return x; \
  }

// Defines name(x, group), which gives the first row group the join of its threads' counterparts.
#define DOWN(name, type, join, identity) \
  type##_held name(type##_held x, const uint group) { \
    if (group == THREADS) return x; \
    barrier(); \
    of_thread[threadIdx.x] = uvec2(type##_bits(x)); \
    barrier(); \
    for (uint other = threadIdx.x + group; threadIdx.x < group && other < THREADS; other += group) \
      x = join(x, type##_read(of_thread[other])); \
    return x; \
  }
