# The Vulkan library: a plug-in that the core opens on first use. It is built if pkg-config finds
# the loader, 1.3 or later, and shaderc.

WITH_VULKAN := $(if $(filter 0,$(VULKAN)),,$(shell pkg-config --exists 'vulkan >= 1.3' shaderc 2>/dev/null && echo 1))

# Cooperative matrices need a newer shaderc and newer headers than most systems have. SHADERC is a
# conda-forge environment with both, as setup.sh makes. Its libraries are copied beside the plug-in.
SHADERC ?= $(wildcard $(HOME)/.local/share/neap/shaderc)
ifneq ($(SHADERC),)
VULKAN_CFLAGS := -isystem $(SHADERC)/include
SHADERC_LIBS := $(BUILD)/neap/shaderc/libshaderc.so.1 -Wl,-rpath,'$$ORIGIN/shaderc'
$(BUILD)/neap/shaderc/libshaderc.so.1: $(SHADERC)/conda-meta/history
	@mkdir -p $(@D)
	@cd $(SHADERC)/lib && install libshaderc.so.1 libglslang.so.?? libSPIRV-Tools.so libSPIRV-Tools-opt.so $(abspath $(@D))
else
VULKAN_CFLAGS = $(shell pkg-config --cflags vulkan shaderc)
# Debian 12's libshaderc.so leaves out glslang, so no program links to it. Its archives are whole.
SHARED_SHADERC = $(shell pkg-config --libs shaderc)
SHADERC_LIBS = $(if $(shell echo 'int main() {}' \
	| $(CC) -x c - -o /dev/null -Wl,--no-as-needed $(SHARED_SHADERC) 2>/dev/null && echo 1),$(SHARED_SHADERC),\
	-Xlinker --exclude-libs=ALL -Xlinker --start-group $(shell pkg-config --libs shaderc_combined spirv) \
	-Xlinker --end-group -l:libstdc++.so.6 -lm)
endif

# The files that a shader may include, which shaders.c holds as text.
SHADER_HEADERS := $(wildcard kernels/vulkan/*.glsl) src/ops/elementwise.h src/ops/scalar.h src/core/fault.h
SHADER_LIST := $(foreach file,$(SHADER_HEADERS),X("$(patsubst src/%,%,$(file:kernels/%=%))","$(file)"))
VULKAN_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard kernels/vulkan/*.c))

core: $(if $(WITH_VULKAN),$(BUILD)/neap/vulkan.so)

$(VULKAN_OBJECTS): $(filter $(BUILD)/%,$(SHADERC_LIBS))
$(VULKAN_OBJECTS): COMPILE += $(VULKAN_CFLAGS) -Wno-unused-parameter
$(BUILD)/obj/kernels/vulkan/shaders.o: COMPILE += '-DHEADERS(X)=$(SHADER_LIST)'
$(BUILD)/obj/kernels/vulkan/shaders.o: $(SHADER_HEADERS) make/vulkan.mk

$(BUILD)/neap/vulkan.so: $(VULKAN_OBJECTS) $(patsubst %,$(BUILD)/obj/src/core/%.o,backend compiling error)
	@mkdir -p $(@D)
	@$(CC) -shared $(LDFLAGS) -o $@ $^ -pthread -ldl $(shell pkg-config --libs vulkan) $(SHADERC_LIBS)
	@echo "built $@"

-include $(VULKAN_OBJECTS:.o=.d)
