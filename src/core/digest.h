#pragma once

#include <stddef.h>
#include <stdint.h>

// FNV-1a, which is the same in every process and on every machine.
static inline uint64_t digest_of(const char *bytes, size_t count) {
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t i = 0; i < count; i++) hash = (hash ^ (unsigned char)bytes[i]) * 0x100000001b3;
  return hash;
}
