// Reference-counted memory on a device, and the pacing of the host's garbage collector, which
// cannot see that memory.
#pragma once

#include "core/allocator.h"

typedef struct Storage {
  int references;
  Device device;
  uint64_t version;  // counts writes in place
  uint64_t serial;   // orders storages by age
  char *data;
  size_t bytes;
  Block *block;  // NULL when the data lies in the same allocation as this header
} Storage;

// The storages of one host interpreter.
typedef struct Heap {
  void (*collect)(struct Heap *heap);  // drops the host's dead handles
  size_t budget[MAX_DEVICES];          // live bytes past which a collection is due
  double collect_seconds;
  uint64_t serial;
} Heap;

// May run a collection.
Error storage_new(Heap *heap, Device device, size_t bytes, Storage **out);
void storage_release(Storage *storage);
