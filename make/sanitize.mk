# A core with the address and undefined-behaviour sanitizers, and what runs under it.

.PHONY: sanitized sanitize fuzz

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED := $(BUILD)/sanitized
WRAPPED := malloc calloc realloc aligned_alloc

# Each kernel's source is checked in its portable build.
ifdef IS_SANITIZED
FRAMES :=
$(BUILD)/neap/core.so $(BUILD)/neap/vulkan.so: $(BUILD)/obj/spec/sanitize/scarcity.o
endif

sanitized:
	@$(SETUP) $(BUILD_NEEDS) busted oniguruma utf8proc libzip libturbojpeg libspng libsndfile libsoxr libprotobuf-c
	@$(SUBMAKE) core IS_SANITIZED=1 WITHOUT_AVX=1 BUILD=$(SANITIZED) CFLAGS='-Og -g1 $(SANITIZERS)' \
		LDFLAGS='$(SANITIZERS) $(WRAPPED:%=-Wl,--wrap=%)' KERNEL_FLAGS='-fopenmp-simd -fwrapv'

UNDER_SANITIZERS = NEAP_BUILD=$(SANITIZED) NEAP_ISA=plain \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)"

# Left out are the specs that measure memory, start servers or compilers, or mostly run Lua.
# So is Parquet: the sanitizer cannot follow the exceptions of a C++ library that is opened later.
UNSANITIZED := hub steady chat jinja float8 lua plan state coverage odds postpone thin_gemm
SANITIZED_FOLDERS := autograd compile data host image io linalg nn ops optim property sparse tokenizer
SANITIZED_SPECS = $(filter-out $(patsubst %,\%/%_spec.lua,$(UNSANITIZED)),$(wildcard \
	$(patsubst %,spec/%/*_spec.lua,$(SANITIZED_FOLDERS)) \
	$(patsubst %,spec/%_spec.lua,detect_nan errors models/models scope seed tensor vulkan/plugin)))

sanitize: sanitized
	@$(UNDER_SANITIZERS) luajit spec/sanitize/allocations.lua
	@$(UNDER_SANITIZERS) luajit make/specs.lua $(or $(SPECS),--filter-out=sm_90 --filter-out=Parquet \
		$(SANITIZED_SPECS))

fuzz: sanitized
	@for script in spec/fuzz/*.lua; do \
		$(UNDER_SANITIZERS) ASAN_OPTIONS=detect_leaks=0 luajit "$$script" $(ROUNDS) || exit; done
