// The CPU's backend. The files of number/ and real/ are compiled once for each compute type and
// instruction set; this one picks among them by what the processor has.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "core/backend.h"
#include "cpu/linalg/kernels.h"
#include "cpu/quantized.h"
#include "cpu/tile_ops.h"

// clang-format off
#define NUMBER_FAMILIES(X, build) \
  X(create, build) \
  X(elementwise, build) \
  X(embedding, build) \
  X(matmul, build) \
  X(reduce, build) \
  X(scan, build) \
  X(select, build) \
  X(sort, build) \
  X(window, build)
#define REAL_FAMILIES(X, build) \
  NUMBER_FAMILIES(X, build) \
  X(attention, build) \
  X(attention_step, build) \
  X(convolution, build) \
  X(cross_entropy, build) \
  X(float8, build) \
  X(fft, build) \
  X(mask, build) \
  X(norm, build) \
  X(optim, build) \
  X(random, build) \
  X(rope, build) \
  X(tokens, build) \
  X(singular, build) \
  X(symmetric, build) \
  X(sparse, build) \
  X(sparse_pairs, build) \
  X(systems, build) \
  X(softmax, build)
// clang-format on

#define DECLARE(family, build) extern const Kernel family##_kernels_##build[];
#define MENTION(family, build) family##_kernels_##build,
#define BUILD(families, build)           \
  extern const TileOps tile_ops_##build; \
  families(DECLARE, build) static const Kernel *const build[] = {families(MENTION, build) NULL};

BUILD(REAL_FAMILIES, float_plain)
BUILD(REAL_FAMILIES, double_plain)
BUILD(NUMBER_FAMILIES, int64_plain)
#if defined(__x86_64__) && !defined(WITHOUT_AVX)
BUILD(REAL_FAMILIES, float_avx2)
BUILD(REAL_FAMILIES, double_avx2)
BUILD(REAL_FAMILIES, float_avx512)
DECLARE(fft, double_avx512)
#endif

static const Kernel *const *builds[COMPUTE_TYPES] = {float_plain, double_plain, int64_plain};
const TileOps *tile_ops[COMPUTE_TYPES] = {&tile_ops_float_plain, &tile_ops_double_plain,
                                          &tile_ops_int64_plain};
extern const Kernel generated_kernel, special_kernels[];

extern const QuantizedKernels quantized_kernels_plain, quantized_kernels_avx2,
    quantized_kernels_vnni, quantized_kernels_neon;
const QuantizedKernels *quantized_kernels = &quantized_kernels_plain;
bool cpu_dots_bfloat16;
static const Kernel *wider_doubles;  // the few float64 kernels that are built for AVX-512

#define CHOOSE(type, build) (builds[type] = (build), tile_ops[type] = &tile_ops_##build)

// NEAP_ISA=plain, avx2 or avx512 holds the choice down. The last leaves out bfloat16 instructions.
static const char *choose_builds(void) {
  const char *chosen = "plain", *limit = getenv("NEAP_ISA");
  if (limit && strcmp(limit, "plain") == 0) return chosen;
#if defined(__x86_64__) && !defined(WITHOUT_AVX)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return chosen;
  CHOOSE(FLOAT32, float_avx2);
  CHOOSE(FLOAT64, double_avx2);
  quantized_kernels = &quantized_kernels_avx2;  // every processor with AVX2 has F16C
  chosen = "avx2";
  if (limit && strcmp(limit, "avx2") == 0) return chosen;
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    CHOOSE(FLOAT32, float_avx512);
    wider_doubles = fft_kernels_double_avx512;
    chosen = "avx512";
    if (!__builtin_cpu_supports("avx512vnni")) return chosen;
    quantized_kernels = &quantized_kernels_vnni;
    cpu_dots_bfloat16 =
        __builtin_cpu_supports("avx512bf16") && !(limit && strcmp(limit, chosen) == 0);
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    quantized_kernels = &quantized_kernels_neon;
    chosen = "neon";
  }
#endif
  return chosen;
}

static const Kernel *find(const char *name, DType compute) {
  if (strcmp(name, generated_kernel.name) == 0) return &generated_kernel;
  if (strcmp(name, quantized_kernels->linear.name) == 0) return &quantized_kernels->linear;
  const Kernel *kernel = kernel_find(quantized_kernels->rounding, name);
  if (!kernel && wider_doubles && compute == FLOAT64) kernel = kernel_find(wider_doubles, name);
  for (const Kernel *const *family = builds[compute]; *family && !kernel; family++) {
    kernel = kernel_find(*family, name);
  }
  if (!kernel) kernel = linalg_kernel(name);
  return kernel ? kernel : kernel_find(special_kernels, name);
}

static Error open_cpu(Device device, DeviceInfo *info) {
  (void)device;
  struct sysinfo system;
  if (sysinfo(&system) != 0) return fail("cannot read the size of memory");
  info->memory = ((size_t)system.totalram + system.totalswap) * system.mem_unit;
  info->takes_taps_last = true;
  snprintf(info->name, sizeof info->name, "%s", choose_builds());
  return NULL;
}

enum { HUGE_PAGE = 2 << 20, STAGGER = 139 * 512, STAGGERS = 16 };

// Segments are huge pages, which spares the kernels most misses of the TLB. Large ones start at
// different places in a page, or an op's operands would all compete for the same sets of the cache.
static void *allocate(Device device, size_t bytes) {
  (void)device;
  static atomic_size_t turn;
  size_t lead = bytes > 2 * (size_t)HUGE_PAGE ? turn++ % STAGGERS * STAGGER : 0;
  void *pages = NULL;
  if (posix_memalign(&pages, HUGE_PAGE, lead + bytes) != 0) return NULL;
  madvise(pages, bytes, MADV_HUGEPAGE);
  return (char *)pages + lead;
}

static void release(Device device, void *data) {
  (void)device;
  free((char *)data - (uintptr_t)data % HUGE_PAGE);
}

const Backend *cpu_backend(void) {
  static const Backend backend = {.version = BACKEND_VERSION,
                                  .devices = 1,
                                  .find = find,
                                  .open = open_cpu,
                                  .allocate = allocate,
                                  .release = release};
  return &backend;
}
