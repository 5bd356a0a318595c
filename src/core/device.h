// Finds devices and their backends.
#pragma once

#include "core/backend.h"

// How many devices a backend has, or why it has none. The first call loads its library. With
// `is_hardware`, those that a CPU stands in for are left out.
Error device_count(const char *backend, bool is_hardware, int *count);

// Compiles CUDA sources for a compute capability, ahead of their use. It needs no GPU.
Error cuda_precompile(int capability, int count, const char *const *sources);

// Reads a name such as "cpu", "cuda" or "vulkan:2", and makes that device ready for use.
Error device_open(const char *name, Device *device);
bool device_is_open(Device device);

// These need an open device.
const char *device_name(Device device);
const Backend *device_backend(Device device);
const DeviceInfo *device_info(Device device);

enum { CPU_BACKEND, CUDA_BACKEND, VULKAN_BACKEND, MAX_BACKENDS };
static inline int device_backend_number(Device device) {
  return (device >= FIRST_CUDA) + (device >= FIRST_VULKAN);
}

// What a device can do. Code asks these, and not which device it has.
static inline bool device_has_host_memory(Device device) {
  return !device_backend(device)->download;
}
static inline bool device_has_streams(Device device) { return device_backend(device)->events; }
static inline bool device_has_graphs(Device device) { return device_backend(device)->graphs; }

// Finds a symbol in a library that lies beside this one, which is opened with these flags of
// dlopen.
Error plugin_symbol(const char *file, const char *subject, int flags, const char *name, void **out);
