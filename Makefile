# make          builds into build/, with CUDA if nvcc 12.8 or later is found, MPI if mpicc is,
#               and Vulkan if pkg-config finds it and shaderc
# make train    trains a small language model; TEXT=path gives it your own text, STEPS=n its length,
#               and OUT=folder the place to save it in, or to go on from
# make test     runs the specs; SPECS=path picks some
# make test-interop  compares files, tokenizers and real models with Python's; it downloads them
# make test-ranks  trains sharded models on 2 to 4 ranks, and measures their memory and traffic
# make test-neon  checks the quantised kernels for ARM, under qemu
# make sanitize  runs specs under the address, leak and undefined-behaviour sanitizers
# make fuzz     gives damaged files to the parsers, under sanitizers; ROUNDS=n sets how many
# make test-install  installs rocks outside the checkout, and trains from there
# make bench    measures neap and PyTorch on a GPU, and rewrites docs/performance.md; PART=zoo does one part
# make lint     checks warnings, style and types
# make format   formats the C, CUDA and Lua
# make install  copies the library and the command under PREFIX (/usr/local)
# make dist     writes the last commit to build/ as an archive, with a rockspec that `luarocks pack` takes
# make rock     packs those two as a source rock in build/
#
# train, test, lint and format first install the system packages that they lack.
# CUDA=0 leaves CUDA out. CUDA_ARCH="80 90" names the cards to compile for; the last also gets PTX.
# MPI=0 leaves MPI out, and VULKAN=0 Vulkan. NVCC and MPICC name the two compilers.

# LuaRocks passes each setting that it is not given as empty, which would override the default.
GIVEN_ARCH := $(CUDA_ARCH)
ifeq ($(GIVEN_ARCH),)
override undefine CUDA_ARCH
endif
override NVCC := $(or $(NVCC),$(shell printenv NVCC),$(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null))
override MPICC := $(or $(MPICC),$(shell printenv MPICC),mpicc)
export NVCC MPICC

BUILD ?= build
WANTED_NVCC := $(if $(filter 0,$(CUDA)),,$(NVCC))
# The version of an nvcc whose runtime cannot load generated kernels, and otherwise nothing.
OLD_CUDA := $(if $(WANTED_NVCC),$(shell $(NVCC) --version 2>/dev/null \
	| sed -nE 's/.*release (([0-9]|1[01])\.[0-9]+|12\.[0-7])([^0-9].*)?$$/\1/p'))
TOO_OLD = neap needs CUDA 12.8 or later, and $(NVCC) is $(OLD_CUDA); set NVCC to a newer one
WITH_CUDA := $(if $(OLD_CUDA),,$(WANTED_NVCC))
# Only in a recipe does MAKEFLAGS show -j, and only a line with + shares the jobs.
JOBS = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
SUBMAKE = +$(MAKE) --no-print-directory $(JOBS)

.PHONY: all core cuda clean
.DELETE_ON_ERROR:

all:
	@$(SETUP) --check cc lua-headers jansson zlib
	@$(if $(OLD_CUDA),echo "neap: building for the CPU alone: $(TOO_OLD)" >&2)
	@$(SUBMAKE) core $(if $(WITH_CUDA),cuda)
	@$(if $(WITH_CUDA),,rm -f $(BUILD)/neap/cuda.so)
	@$(if $(WITH_MPI),,rm -f $(BUILD)/neap/mpi.so)
	@$(if $(WITH_VULKAN),,rm -f $(BUILD)/neap/vulkan.so)

include make/core.mk make/mpi.mk make/vulkan.mk make/cuda.mk make/tasks.mk make/sanitize.mk

clean:
	rm -rf $(BUILD)
