// Finds devices and their backends.
#pragma once

#include "core/backend.h"

// How many GPUs there are, or why there are none. The first call loads the CUDA library.
Error cuda_count(int *count);

// Reads "cpu", "cuda" or "cuda:N", and makes that device ready for use.
Error device_open(const char *name, Device *device);
bool device_is_open(Device device);

// These need an open device.
const char *device_name(Device device);
const Backend *device_backend(Device device);
const DeviceInfo *device_info(Device device);

// Finds a symbol in a library that lies beside this one, which is opened with these flags of
// dlopen.
Error plugin_symbol(const char *file, const char *subject, int flags, const char *name, void **out);
