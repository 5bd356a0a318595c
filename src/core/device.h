// Finds devices and their backends.
#pragma once

#include "core/backend.h"

// How many GPUs there are, or why there are none. The first call loads the CUDA library.
Error cuda_count(int *count);

// Compiles CUDA sources for a compute capability, ahead of their use. It needs no GPU.
Error cuda_precompile(int capability, int count, const char *const *sources);

// Reads "cpu", "cuda" or "cuda:N", and makes that device ready for use.
Error device_open(const char *name, Device *device);
bool device_is_open(Device device);

// These need an open device.
const char *device_name(Device device);
const Backend *device_backend(Device device);
const DeviceInfo *device_info(Device device);

// Devices with the same backend have the same number, below MAX_BACKENDS.
enum { MAX_BACKENDS = 2 };
int device_backend_number(Device device);

// What a device can do. Code asks these, and not which device it has.
static inline bool device_has_host_memory(Device device) {
  return !device_backend(device)->download;
}
static inline bool device_has_streams(Device device) { return device_backend(device)->events; }
static inline bool device_has_graphs(Device device) { return device_backend(device)->graphs; }
static inline bool device_compiles(Device device) { return device_backend(device)->compile; }

// Finds a symbol in a library that lies beside this one, which is opened with these flags of
// dlopen.
Error plugin_symbol(const char *file, const char *subject, int flags, const char *name, void **out);
