# make          builds into build/, with CUDA if nvcc is found
# make train    trains a small language model; TEXT=file gives it your own text
# make test     runs the specs
#
# CUDA=0 leaves CUDA out. CUDA_ARCH="80 90" names the cards to compile for; the last also gets PTX.

BUILD ?= build
NVCC ?= $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
WITH_CUDA := $(if $(filter 0,$(CUDA)),,$(NVCC))
JOBS := $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
SUBMAKE = $(MAKE) --no-print-directory $(JOBS)

.PHONY: all core cuda train test install clean
.DELETE_ON_ERROR:

all:
	@$(SUBMAKE) core $(if $(WITH_CUDA),cuda)
	@$(if $(WITH_CUDA),,rm -f $(BUILD)/neap/cuda.so)

include make/core.mk make/cuda.mk make/tasks.mk

clean:
	rm -rf $(BUILD)
