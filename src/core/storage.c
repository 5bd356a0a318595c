#include "core/storage.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/device.h"

// Host data up to this size is not worth the allocator's lock. The collector's own pace, set by
// the size of the handles, is enough for it.
enum { INLINE_BYTES = 256 };
_Static_assert(sizeof(Storage) + INLINE_BYTES <= SPARE_LARGEST, "a storage must fit a spare");

#define MIB (1024.0 * 1024.0)

// Collects, and sets the next collection a little above the most memory ever found in real use.
// The margin grows with the time that a collection takes, so a host with a large heap trades some
// memory for fewer pauses.
static void collect(Heap *heap, Device device, size_t wanted) {
  double begin = clock_seconds();
  heap->collect(heap);
  // A slow collection counts only once it repeats: the first may be the scheduler's doing.
  heap->collect_seconds = fmin(clock_seconds() - begin, 4 * heap->collect_seconds + 1e-4);
  double needed = (double)(allocator_live(device) + wanted);
  double margin = fmin(fmax(heap->collect_seconds * 64e9, 16 * MIB), 512 * MIB);
  double budget = needed + fmax(needed / 8, margin);
  if (budget > (double)heap->budget[device]) heap->budget[device] = (size_t)budget;
}

static Error take(Heap *heap, Device device, size_t bytes, Block **block) {
  int stream = device_has_streams(device) ? heap->stream : 0;
  size_t total = device_info(device)->memory;
  if (bytes <= total) {
    if (allocator_live(device) + bytes > heap->budget[device]) collect(heap, device, bytes);
    *block = allocator_take(device, stream, bytes);
    if (*block) return NULL;
    heap->collect(heap);
    heap->budget[device] = 0;
    allocator_trim(device);
    *block = allocator_take(device, stream, bytes);
    if (*block) return NULL;
  }
  if (device_backend(device)->refusal) {
    Error error = device_backend(device)->refusal(device, bytes);
    if (error) return fail("cannot allocate on %s: %s", device_name(device), error);
  }
  Memory memory = allocator_memory(device);
  bool is_limited = memory.limit && memory.limit < total;
  return fail("out of memory on %s: %.1f MiB wanted, %.1f MiB in use, %.1f MiB cached, %.0f MiB %s",
              device_name(device), (double)bytes / MIB, (double)memory.live / MIB,
              (double)memory.cached / MIB, (double)(is_limited ? memory.limit : total) / MIB,
              is_limited ? "allowed by set_memory_limit" : "in all");
}

Error storage_new(Heap *heap, Device device, size_t bytes, Storage **out) {
  bool is_inline = bytes <= INLINE_BYTES && !heap->trace && device_has_host_memory(device);
  Block *block = NULL;
  if (!is_inline && !heap->trace) TRY(take(heap, device, bytes, &block));
  Storage *storage = spares_take(&heap->spares, sizeof *storage + (is_inline ? bytes : 0));
  if (!storage) {
    if (block) allocator_give(device, block);
    return OUT_OF_HOST_MEMORY;
  }
  char *data = block ? block->data : is_inline ? (char *)(storage + 1) : NOWHERE;
  *storage = (Storage){1, device, 0, ++heap->serial, data, bytes, block, .spares = &heap->spares};
  storage->trace = heap->trace;
  storage->users = block ? 1U << block->stream : 0;
  *out = storage;
  return NULL;
}

static size_t past_page(uint64_t place) { return place % (size_t)sysconf(_SC_PAGESIZE); }

Error storage_map(Heap *heap, int descriptor, int64_t offset, size_t bytes, Storage **out) {
  size_t lead = past_page((uint64_t)offset);
  char *pages = mmap(NULL, lead + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                     descriptor, offset - (int64_t)lead);
  if (pages == MAP_FAILED) return fail("it cannot be mapped: %s", strerror(errno));
  Storage *storage = spares_take(&heap->spares, sizeof *storage);
  if (!storage) {
    munmap(pages, lead + bytes);
    return OUT_OF_HOST_MEMORY;
  }
  *storage = (Storage){
      1, CPU, 0, ++heap->serial, pages + lead, bytes, .is_mapped = true, .spares = &heap->spares};
  *out = storage;
  return NULL;
}

Error storage_borrow(Heap *heap, Device device, char *data, size_t bytes, Storage **out) {
  Storage *storage = spares_take(&heap->spares, sizeof *storage + sizeof(Lender));
  if (!storage) return OUT_OF_HOST_MEMORY;
  *storage = (Storage){
      1, device, 0, ++heap->serial, data, bytes, .is_borrowed = true, .spares = &heap->spares};
  *storage_lender(storage) = (Lender){0};
  *out = storage;
  return NULL;
}

Error storage_check_readable(const Heap *heap, const Storage *storage) {
  if (heap->trace) {
    return "a function given to compile cannot read a value on the host: its Lua runs only to be "
           "recorded, and the value would be frozen. Return the tensor and read it outside";
  }
  return storage->trace ? storage_lack(storage) : NULL;
}

Error storage_lack(const Storage *storage) {
  if (storage->trace != ABSENT_TRACE) return STALE_TENSOR;
  return "this tensor is sharded, so this rank has only a part of it; clone it on every rank first";
}

// Holds back `stream` until the work now queued on the `others` is done.
static Error follow(Device device, int stream, unsigned others) {
  Error error = NULL;
  for (others &= ~(1U << stream); others && !error; others &= others - 1) {
    const Events *events = device_backend(device)->events;
    void *event = NULL;
    error = events->record(device, __builtin_ctz(others), &event);
    if (!error) error = events->await(device, stream, event);
    if (event) events->forget(event);
  }
  return error;
}

Error storage_use(Storage *storage, int stream) {
  unsigned mine = 1U << stream, users = storage->users;
  if (storage->version != storage->used_version) {
    TRY(follow(storage->device, stream, users));
    storage->used_version = storage->version;
    storage->users = mine;
  } else if (!(users & mine)) {
    TRY(follow(storage->device, stream, users & -users));  // any user is behind the write
    storage->users |= mine;
  }
  return NULL;
}

static void release_data(Storage *storage) {
  // This fails only on a device that can run nothing more, where the block is best left unused.
  Block *block = storage->block;
  if (block && !follow(storage->device, block->stream, storage->users)) {
    allocator_give(storage->device, block);
  }
  if (storage->is_mapped) {
    size_t lead = past_page((uintptr_t)storage->data);
    munmap(storage->data - lead, lead + storage->bytes);
  }
  const Lender *lender = storage_lender(storage);
  if (storage->is_borrowed && lender->give_back) lender->give_back(lender->loan);
  if (storage->keeper.give_back) storage->keeper.give_back(storage->keeper.loan);
}

Error storage_vacate(Storage *storage, Lender keeper) {
  if (storage->is_mapped || storage->is_borrowed || storage->holders) {
    return "its memory is shared with a file or another library";
  }
  release_data(storage);
  storage->block = NULL;
  storage->trace = ABSENT_TRACE;
  storage->keeper = keeper;
  return NULL;
}

void storage_release(Storage *storage) {
  if (!storage || --storage->references > 0) return;
  if (storage->holders) {
    storage_end_loan(storage);
    return;
  }
  size_t extra = storage->data == (char *)(storage + 1) ? storage->bytes : 0;
  if (storage->is_borrowed) extra = sizeof(Lender);
  release_data(storage);
  spares_give(storage->spares, storage, sizeof *storage + extra);
}

void storage_lend(Storage *storage) { storage->holders += storage->holders ? 1 : 2; }

void storage_end_loan(Storage *storage) {
  if (--storage->holders > 0) return;
  release_data(storage);
  free(storage);
}
