# What is done with a build: training, testing, linting and installing.

.PHONY: train test test-install lint format install for-this-machine run-linters

# A file's name reaches the shell through the environment, where make leaves its $ and quotes alone.
override TEXT := $(value TEXT)
override OUT := $(value OUT)
export TEXT OUT
export NEAP_BUILD := $(BUILD)

# The compute capabilities of this machine's cards, such as 90, and those that nvcc can compile for.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^[0-9]+\.[0-9]$$' | tr -d . | sort -nu)
KNOWN_CARDS = $(filter $(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)),$(CARDS))
WITH_GPU = $(and $(WITH_CUDA),$(CARDS))

SETUP = CC='$(CC)' LUA_INCDIR='$(LUA_INCDIR)' sh make/setup.sh
BUILD_NEEDS = cc luajit lua-headers jansson zlib openblas $(if $(WITH_GPU),g++)
# What neap opens on first use, and the specs need.
TEST_NEEDS = oniguruma utf8proc libzip libmicrohttpd duckdb libcurl libcrypto \
	libturbojpeg libspng libsndfile libsoxr libprotobuf-c libonnx-testdata

# CUDA is slow to compile, so this builds it only for the cards that are here.
for-this-machine:
ifeq ($(CUDA),0)
	@$(SUBMAKE) all
else
	@$(if $(NVCC),,$(if $(CARDS),echo "neap: there is a GPU but no nvcc; install the CUDA toolkit to use it"))
	@$(if $(OLD_CUDA),$(if $(CARDS),echo "neap: building for the CPU alone: $(TOO_OLD)"))
	@$(SUBMAKE) core $(if $(WITH_GPU),cuda CUDA_ARCH='$(or $(GIVEN_ARCH),$(KNOWN_CARDS))')
endif

train:
	@test -z "$$TEXT" || test -r "$$TEXT" || { printf 'neap: cannot read %s\n' "$$TEXT" >&2; exit 1; }
	@$(SETUP) $(BUILD_NEEDS) oniguruma $(if $(TEXT),,fortunes)
	@$(SUBMAKE) for-this-machine $(if $(TEXT),,$(BUILD)/fortunes.txt)
	@if $(if $(WITH_GPU),luajit make/has_gpu.lua,false); then device=cuda; else device=cpu; fi; \
	bin/neap train --data "$${TEXT:-$(BUILD)/fortunes.txt}" --device $$device \
		--out "$${OUT:-$(BUILD)/runs/$$(date +%Y%m%d-%H%M%S)}" $(if $(STEPS),--steps '$(STEPS)')

$(BUILD)/fortunes.txt: make/fortunes.sh
	@mkdir -p $(@D)
	@sh $< >$@

test:
	@$(SETUP) $(BUILD_NEEDS) busted $(TEST_NEEDS) $(if $(filter 0,$(MPI)),,mpi) \
		$(if $(filter 0,$(VULKAN)),,vulkan shaderc lavapipe vulkan-validationlayers)
	@$(SUBMAKE) for-this-machine
	@luajit make/specs.lua $(SPECS)

# The environment also sees the packages of PYTHON, so a PyTorch that it has is not fetched again.
PYTHON ?= python3
INTEROP := $(BUILD)/interop
$(INTEROP)/ready: spec/interop/requirements.txt
	@$(if $(filter python3,$(PYTHON)),$(SETUP) python3-venv)
	@'$(PYTHON)' -m venv --clear $(INTEROP)
	@'$(PYTHON)' -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		>"$$(echo $(INTEROP)/lib/python*/site-packages)/inherited.pth"
	@$(INTEROP)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

.PHONY: test-interop
test-interop: $(INTEROP)/ready
	@$(SETUP) $(BUILD_NEEDS) $(TEST_NEEDS) espeak-ng $(if $(TEXT),,fortunes)
	@$(SUBMAKE) for-this-machine $(if $(TEXT),,$(BUILD)/fortunes.txt)
	@for script in $(or $(SPECS),spec/interop/*.py); do \
		TEXT="$${TEXT:-$(BUILD)/fortunes.txt}" $(INTEROP)/bin/python -B "$$script" || exit; done

.PHONY: test-ranks
test-ranks:
	@$(SETUP) $(BUILD_NEEDS) busted $(TEST_NEEDS) mpi ip
	@$(SUBMAKE) core
	@sh make/test-ranks.sh

.PHONY: test-kernels
test-kernels:
	@$(SETUP) $(BUILD_NEEDS) g++
	@$(SUBMAKE) core cuda CUDA_ARCH='$(or $(GIVEN_ARCH),$(KNOWN_CARDS),90)'
	@luajit spec/kernels/compile.lua

# The CPU's kernels are built for ARM, and run on a processor with dot products and on one without.
.PHONY: test-neon
test-neon:
	@$(SETUP) aarch64-linux-gnu-gcc qemu-aarch64
	@$(SUBMAKE) $(BUILD)/arm/check_quantized CC=aarch64-linux-gnu-gcc BUILD=$(BUILD)/arm WERROR=1
	@qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu max $(BUILD)/arm/check_quantized neon
	@qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72 $(BUILD)/arm/check_quantized plain

$(BUILD)/check_quantized: $(BUILD)/obj/spec/kernels/quantized.o \
		$(filter-out $(BUILD)/obj/src/%,$(CORE_OBJECTS)) $(filter $(BUILD)/obj/src/core/%,$(CORE_OBJECTS))
	@$(CC) $(LDFLAGS) -o $@ $^ -pthread -ldl $(LIBMVEC) -lm

test-install:
	@$(SETUP) $(BUILD_NEEDS) oniguruma git luarocks zip
	@CUDA='$(CUDA)' CUDA_ARCH='$(GIVEN_ARCH)' sh make/test-install.sh

# LuaRocks fetches only from an absolute URL. SOURCE_URL names the folder where the archive will lie.
SOURCE_URL ?= file://$(abspath $(BUILD))
RELEASE = $(notdir $(filter-out %-scm-1.rockspec,$(wildcard rockspec/*.rockspec)))
ARCHIVE = $(RELEASE:-1.rockspec=)
.PHONY: dist rock
dist: export SOURCE_URL := $(SOURCE_URL)
dist:
	@$(SETUP) git
	@mkdir -p $(BUILD)
	@git archive --prefix=$(ARCHIVE)/ -o $(BUILD)/$(ARCHIVE).tar.gz HEAD
	@{ cat rockspec/$(RELEASE) && printf '\nsource.url = [[%s/]] .. source.url\n' "$$SOURCE_URL"; } >$(BUILD)/$(RELEASE)
	@echo "wrote $(BUILD)/$(ARCHIVE).tar.gz and $(BUILD)/$(RELEASE)"

rock: dist
	@$(SETUP) luarocks zip
	@cd $(BUILD) && luarocks pack $(RELEASE)

.PHONY: bench
bench:
	@$(SETUP) $(BUILD_NEEDS)
	@$(SUBMAKE) for-this-machine
	@sh bench/run.sh $(BUILD)/bench $(PART)
	@luajit bench/report.lua $(BUILD)/bench

# The strict build has its own folder, since an object that is up to date shows no warnings.
lint:
	@$(SETUP) cc lua-headers jansson zlib clang-format clang-tidy luacheck shellcheck
	@$(SUBMAKE) core WERROR=1 BUILD=$(BUILD)/strict
	@$(SUBMAKE) run-linters

run-linters:
	@BUILD='$(BUILD)' INCLUDES='$(INCLUDES)' sh make/lint.sh check

format:
	@$(SETUP) clang-format
	@sh make/lint.sh format

# LuaRocks passes its own folders.
PREFIX ?= /usr/local
LUADIR ?= $(PREFIX)/share/lua/5.1
LIBDIR ?= $(PREFIX)/lib/lua/5.1
BINDIR ?= $(PREFIX)/bin

# The command reads its help from docs/.
install: all
	@$(SETUP) --check luajit
	@mkdir -p "$(DESTDIR)$(LUADIR)" "$(DESTDIR)$(LIBDIR)/neap" "$(DESTDIR)$(BINDIR)"
	@cp -R lua/neap "$(DESTDIR)$(LUADIR)"
	@cp -R docs examples "$(DESTDIR)$(LUADIR)/neap"
	@install bin/neap "$(DESTDIR)$(BINDIR)"
	@rm -f $(patsubst %,"$(DESTDIR)$(LIBDIR)/neap/%.so",cuda mpi vulkan)
	@install $(BUILD)/neap/*.so "$(DESTDIR)$(LIBDIR)/neap"
	@$(if $(and $(WITH_VULKAN),$(SHADERC)),cp -R $(BUILD)/neap/shaderc "$(DESTDIR)$(LIBDIR)/neap")
