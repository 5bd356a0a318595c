# The MPI library: a plug-in that the core opens on first use. It is built if mpicc works.

WITH_MPI := $(if $(filter 0,$(MPI)),,$(shell $(MPICC) -E -include mpi.h -x c /dev/null >/dev/null 2>&1 && echo 1))

core: $(if $(WITH_MPI),$(BUILD)/neap/mpi.so)

$(BUILD)/neap/mpi.so: kernels/mpi/collective.c src/core/error.c src/ops/collective.h $(wildcard src/core/*.h)
	@mkdir -p $(@D)
	@$(MPICC) -std=c11 $(CFLAGS) $(WARNINGS) $(INCLUDES) -fPIC -fvisibility=hidden -shared $(LDFLAGS) \
		-o $@ $(filter %.c,$^)
	@echo "built $@"
