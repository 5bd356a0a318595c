// A caching allocator for each device, shared by all threads. It takes segments from the backend,
// cuts blocks out of them, and joins the blocks again as they come back. A segment belongs to one
// stream, so a block can be reused at once: its next user is queued behind its last.
#pragma once

#include "core/backend.h"

typedef struct Block {
  char *data;
  size_t bytes;
  int stream;
  bool is_free, is_small;
  struct Block *before, *after;   // neighbours in the segment
  struct Block *previous, *next;  // neighbours in a list of free blocks
} Block;

typedef struct Memory {
  size_t live, peak, cached, limit;
} Memory;

Block *allocator_take(Device device, int stream, size_t bytes);  // NULL when the device is full
void allocator_give(Device device, Block *block);
void allocator_trim(Device device);  // returns wholly free segments to the backend
// Bounds the bytes taken from the backend, in use or cached. 0 is no bound.
void allocator_limit(Device device, size_t bytes);

Memory allocator_memory(Device device);
size_t allocator_live(Device device);
