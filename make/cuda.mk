# The CUDA library: a plug-in that the core opens on first use.

# By default, each current family of cards that this nvcc knows.
CUDA_ARCH ?= $(filter 75 80 90 100 120,$(subst sm_,,$(shell $(NVCC) --list-gpu-code)))
# The last of them is also compiled to PTX, for newer cards. CUDA_PTX=0 leaves that out.
PTX_ARCH = $(if $(filter 0,$(CUDA_PTX)),,$(lastword $(CUDA_ARCH)))
# Hopper's own matrix instructions need the target 90a, whose code runs on every sm_90 card.
GENCODE = $(foreach arch,$(patsubst 90,90a,$(CUDA_ARCH)),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
	$(foreach arch,$(PTX_ARCH),-gencode=arch=compute_$(arch),code=compute_$(arch))
CUDA_ROOT = $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_LIBDIR = $(firstword $(wildcard $(CUDA_ROOT)/lib64) $(CUDA_ROOT)/lib)
NVCCFLAGS ?= -O2 -Xfatbin=-compress-all

CUDA_OBJECTS := $(patsubst %.cu,$(BUILD)/obj/%.o,$(wildcard kernels/cuda/*.cu))
CUDA_SHARES := $(patsubst %,$(BUILD)/obj/src/core/%.o,array backend compiling dtype error)

# Holds the compiler, its flags and its targets, so that a change of any compiles the kernels again.
$(BUILD)/obj/cuda-targets: FORCE
	@$(if $(NVCC),,echo "nvcc was not found; install the CUDA toolkit, or set NVCC" >&2; exit 1)
	@$(if $(OLD_CUDA),echo "$(TOO_OLD)" >&2; exit 1)
	@mkdir -p $(@D)
	@echo '$(NVCC) $(NVCCFLAGS) $(GENCODE)' | cmp -s - $@ || echo '$(NVCC) $(NVCCFLAGS) $(GENCODE)' > $@

$(BUILD)/obj/%.o: %.cu $(BUILD)/obj/cuda-targets
	@mkdir -p $(@D)
	@echo "compiling $< for $(CUDA_ARCH)"
	@$(NVCC) -std=c++17 $(NVCCFLAGS) $(GENCODE) -Isrc -Ikernels $(if $(WERROR),-Werror all-warnings) \
		$(addprefix -Xcompiler=,$(WARNINGS) -fPIC -fvisibility=hidden) -MMD -MP -c $< -o $@

# The headers that jit.cu holds as text.
$(BUILD)/obj/kernels/cuda/jit.o: $(wildcard kernels/device/*.cuh) src/ops/weight_types.h \
	src/ops/attention.h src/ops/elementwise.h src/ops/scalar.h src/core/fault.h src/core/philox.h

cuda: $(BUILD)/neap/cuda.so
	@:

$(BUILD)/neap/cuda.so: $(CUDA_OBJECTS) $(CUDA_SHARES)
	@mkdir -p $(@D)
	@$(CXX) -shared $(LDFLAGS) -o $@ $^ -L$(CUDA_LIBDIR) -Wl,-rpath,$(CUDA_LIBDIR) \
		-Wl,--exclude-libs,ALL -Wl,--no-undefined -lcudart_static -lcublasLt -pthread -ldl -lrt
	@echo "built $@"

.PHONY: FORCE
-include $(CUDA_OBJECTS:.o=.d)
