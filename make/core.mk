# The C library: core, ops, autograd, the binding and the CPU's kernels.

# Lua 5.1's headers serve as well as LuaJIT's; LuaRocks passes those.
LUA_INCDIR ?= $(firstword $(wildcard /usr/include/luajit-2.1 /usr/local/include/luajit-2.1) /usr/include/lua5.1)
CFLAGS ?= -O2
WARNINGS := -Wall -Wextra -Wno-missing-field-initializers $(if $(WERROR),-Werror)
INCLUDES := -Isrc -Ikernels -isystem $(LUA_INCDIR) -D_GNU_SOURCE
# A host's threads may have stacks of 128 KiB.
FRAMES := -Wframe-larger-than=40960 -Wvla -Walloca
COMPILE = $(CC) -std=c11 $(CFLAGS) $(WARNINGS) $(FRAMES) $(INCLUDES) -fPIC -fno-plt -fvisibility=hidden -pthread -MMD -MP

MACHINE := $(shell $(CC) -dumpmachine 2>/dev/null)
IS_X86 := $(filter x86_64%,$(MACHINE))
# glibc has had vector forms of all the functions that we use since 2.35.
LIBMVEC := $(if $(IS_X86),$(shell echo 'void _ZGVdN8v_erff(); int main() { _ZGVdN8v_erff(); }' \
	| $(CC) -x c - -lmvec -o /dev/null 2>/dev/null && echo -lmvec))

# Kernels are compiled once for each build, which is a compute type and an instruction set. Checks
# that would not run those for AVX leave them out, with WITHOUT_AVX=1.
WITH_AVX := $(if $(WITHOUT_AVX),,$(IS_X86))
$(BUILD)/obj/kernels/cpu/backend.o: COMPILE += $(if $(WITHOUT_AVX),-DWITHOUT_AVX)
KERNEL_BUILDS := float_plain double_plain int64_plain $(if $(WITH_AVX),float_avx2 double_avx2 float_avx512)
KERNEL_FLAGS := -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=fast -fwrapv \
	$(if $(LIBMVEC),-DHAVE_LIBMVEC)
FLAGS_float := -DREAL=float
FLAGS_double := -DREAL=double
FLAGS_int64 := -DREAL=int64_t -DWHOLE_NUMBERS -Wno-tautological-compare
FLAGS_avx2 := -mavx2 -mfma
FLAGS_avx512 := $(FLAGS_avx2) -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512

CORE_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard src/*/*.c kernels/cpu/*.c))

define kernel_build
CORE_OBJECTS += $(patsubst %.c,$(BUILD)/obj/$1/%.o,$(wildcard $2))
$(BUILD)/obj/$1/%.o: %.c
	@mkdir -p $$(@D)
	@$$(COMPILE) $$(KERNEL_FLAGS) -DBUILD=$1 $(foreach word,$(subst _, ,$1),$(FLAGS_$(word))) -c $$< -o $$@
endef
$(foreach build,$(KERNEL_BUILDS),$(eval $(call kernel_build,$(build),kernels/cpu/number/*.c \
	$(if $(filter int64%,$(build)),,kernels/cpu/real/*.c))))
$(if $(WITH_AVX),$(eval $(call kernel_build,double_avx512,kernels/cpu/real/fft*.c)))

# The quantised kernels have builds of their own: an instruction set, and the float build under it.
QUANTIZED_BUILDS := plain_plain $(if $(WITH_AVX),avx2_avx2 vnni_avx512) $(if $(filter aarch64%,$(MACHINE)),neon_plain)
QUANTIZED_avx2 := -mf16c
QUANTIZED_vnni := -mf16c -mavx512vnni
QUANTIZED_neon := -march=armv8.2-a+dotprod

define quantized_build
CORE_OBJECTS += $(patsubst %.c,$(BUILD)/obj/$1/%.o,$(wildcard kernels/cpu/quantized/*.c))
$(BUILD)/obj/$1/%.o: %.c
	@mkdir -p $$(@D)
	@$$(COMPILE) $$(KERNEL_FLAGS) -DISA=$1 -DBUILD=float_$2 $(FLAGS_float) $(FLAGS_$2) $(QUANTIZED_$1) -c $$< -o $$@
endef
$(foreach build,$(QUANTIZED_BUILDS),$(eval $(call quantized_build,$(firstword $(subst _, ,$(build))),$(lastword $(subst _, ,$(build))))))

CORE_OBJECTS += $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard kernels/cpu/linalg/*.c))
$(BUILD)/obj/kernels/cpu/linalg/%.o: COMPILE += $(KERNEL_FLAGS) -O2
# These are written in vectors already, so -O3 would only take longer.
%/singular.o %/symmetric.o: KERNEL_FLAGS += -O2

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@$(COMPILE) -c $< -o $@

core: $(BUILD)/neap/core.so
	@:

# nodelete: the pool's threads outlive a Lua state that unloads its modules.
$(BUILD)/neap/core.so: $(CORE_OBJECTS)
	@mkdir -p $(@D)
	@$(CC) -shared $(LDFLAGS) -Wl,-z,nodelete -o $@ $^ -pthread -ldl -ljansson -lz $(LIBMVEC) -lm
	@echo "built $@"

-include $(CORE_OBJECTS:.o=.d)
