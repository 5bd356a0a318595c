#include "core/allocator.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/device.h"

// The address sanitizer sees only whole segments, so it is told which of their bytes are in use.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define MARK(device, how, data, bytes) \
  (device_has_host_memory(device) ? ASAN_##how##_MEMORY_REGION(data, bytes) : (void)0)
#else
#define MARK(device, how, data, bytes) ((void)(bytes))
#endif

enum {
  GRAIN = 512,             // every block's size and place is a multiple of this
  SMALL = 1 << 20,         // smaller blocks get segments of their own, so as not to pin large ones
  PAGE = 2 << 20,          // every segment's size is a multiple of this
  SPARE = 256 << 20,       // a cache below this is never worth trimming
  BINS = 4 * (64 - 9 + 1)  // four for each power of two from GRAIN up
};

typedef struct Pool {
  Block *bins[MAX_STREAMS][2][BINS];  // free blocks, large and small, by size
  atomic_size_t live;
  size_t peak, reserved, limit;
} Pool;

static Pool pools[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }

static void drop_lock(void) { pthread_mutex_unlock(&lock); }

// A child of fork has only one thread, which must not find the lock held by another.
__attribute__((constructor)) static void prepare_for_forks(void) {
  pthread_atfork(take_lock, drop_lock, drop_lock);
}

static int bin_of(size_t bytes) {
  int power = 63 - __builtin_clzll(bytes);
  return 4 * (power - 9) + (int)(bytes >> (power - 2) & 3);
}

static void list(Pool *pool, Block *block) {
  Block **head = &pool->bins[block->stream][block->is_small][bin_of(block->bytes)];
  block->is_free = true;
  block->previous = NULL;
  block->next = *head;
  if (*head) (*head)->previous = block;
  *head = block;
}

static void unlist(Pool *pool, Block *block) {
  Block **head = &pool->bins[block->stream][block->is_small][bin_of(block->bytes)];
  *(block->previous ? &block->previous->next : head) = block->next;
  if (block->next) block->next->previous = block->previous;
  block->is_free = false;
}

// The tightest fit among the first few blocks of the first bin that has one.
static Block *take_cached(Pool *pool, int stream, size_t bytes) {
  for (int bin = bin_of(bytes); bin < BINS; bin++) {
    Block *best = NULL, *block = pool->bins[stream][bytes < SMALL][bin];
    for (int seen = 0; block && seen < 64; block = block->next, seen++) {
      if (block->bytes >= bytes && (!best || block->bytes < best->bytes)) best = block;
      if (block->bytes == bytes) break;
    }
    if (best) {
      unlist(pool, best);
      return best;
    }
  }
  return NULL;
}

static void trim(Pool *pool, Device device) {
  for (int i = 0; i < MAX_STREAMS * 2 * BINS; i++) {
    Block *block = pool->bins[i / BINS / 2][i / BINS % 2][i % BINS];
    for (Block *next; block; block = next) {
      next = block->next;
      if (block->before || block->after) continue;
      unlist(pool, block);
      pool->reserved -= block->bytes;
      device_backend(device)->release(device, block->data);
      free(block);
    }
  }
}

static Block *take_new(Pool *pool, Device device, int stream, size_t bytes) {
  // Sizes that keep changing leave segments that fit nothing.
  if (pool->reserved > 2 * pool->peak + SPARE) trim(pool, device);
  int64_t least = (int64_t)device_info(device)->least_allocation;
  size_t whole = (size_t)round_up(larger((int64_t)bytes, least), PAGE);
  if (pool->limit && pool->reserved + whole > pool->limit) return NULL;
  Block *block = calloc(1, sizeof *block);
  if (!block) return NULL;
  block->stream = stream;
  block->is_small = bytes < SMALL;
  block->bytes = whole;
  block->data = device_backend(device)->allocate(device, block->bytes);
  if (!block->data) {
    free(block);
    return NULL;
  }
  pool->reserved += block->bytes;
  MARK(device, POISON, block->data, block->bytes);
  return block;
}

static void split(Pool *pool, Block *block, size_t bytes) {
  Block *rest = block->bytes > bytes ? malloc(sizeof *rest) : NULL;
  if (!rest) return;
  *rest = *block;
  rest->data += bytes;
  rest->bytes -= bytes;
  rest->before = block;
  if (rest->after) rest->after->before = rest;
  block->after = rest;
  block->bytes = bytes;
  list(pool, rest);
}

static void absorb_next(Block *block) {
  Block *gone = block->after;
  block->bytes += gone->bytes;
  block->after = gone->after;
  if (block->after) block->after->before = block;
  free(gone);
}

Block *allocator_take(Device device, int stream, size_t wanted) {
  Pool *pool = &pools[device];
  size_t bytes = (size_t)round_up(larger((int64_t)wanted, 1), GRAIN);
  pthread_mutex_lock(&lock);
  Block *block = take_cached(pool, stream, bytes);
  if (!block) block = take_new(pool, device, stream, bytes);
  if (block) {
    split(pool, block, bytes);
    MARK(device, UNPOISON, block->data, wanted);
    pool->live += block->bytes;
    if (pool->live > pool->peak) pool->peak = pool->live;
  }
  pthread_mutex_unlock(&lock);
  return block;
}

void allocator_give(Device device, Block *block) {
  Pool *pool = &pools[device];
  pthread_mutex_lock(&lock);
  MARK(device, POISON, block->data, block->bytes);
  pool->live -= block->bytes;
  if (block->after && block->after->is_free) {
    unlist(pool, block->after);
    absorb_next(block);
  }
  if (block->before && block->before->is_free) {
    block = block->before;
    unlist(pool, block);
    absorb_next(block);
  }
  list(pool, block);
  pthread_mutex_unlock(&lock);
}

void allocator_trim(Device device) {
  pthread_mutex_lock(&lock);
  trim(&pools[device], device);
  pthread_mutex_unlock(&lock);
}

void allocator_limit(Device device, size_t bytes) {
  pthread_mutex_lock(&lock);
  Pool *pool = &pools[device];
  pool->limit = bytes;
  if (bytes && pool->reserved > bytes) trim(pool, device);
  pthread_mutex_unlock(&lock);
}

Memory allocator_memory(Device device) {
  const Pool *pool = &pools[device];
  pthread_mutex_lock(&lock);
  Memory memory = {pool->live, pool->peak, pool->reserved - pool->live, pool->limit};
  pthread_mutex_unlock(&lock);
  return memory;
}

size_t allocator_live(Device device) { return pools[device].live; }
