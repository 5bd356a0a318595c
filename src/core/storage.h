// Reference-counted memory on a device, and the pacing of the host's garbage collector, which
// cannot see that memory.
#pragma once

#include <stdatomic.h>

#include "core/allocator.h"
#include "core/spares.h"

// Where the elements of a storage with no memory seem to lie. It is aligned as real memory is.
#define NOWHERE ((char *)4096)  // NOLINT(performance-no-int-to-ptr)

// Who to tell when memory that is not neap's is no longer needed.
typedef struct Lender {
  void (*give_back)(void *loan);  // may be NULL
  void *loan;
} Lender;

// The `trace` of an absent storage, whose values lie elsewhere, as a sharded weight's do.
#define ABSENT_TRACE UINT64_MAX

typedef struct Storage {
  __attribute__((aligned(16))) int references;  // so that small data after this suits any dtype
  Device device;
  uint64_t version;  // counts writes in place
  uint64_t serial;   // orders storages by age
  char *data;
  size_t bytes;
  Block *block;    // NULL unless the data came from the allocator
  uint64_t trace;  // if not 0, it was made during this trace, and has no memory
  // On a GPU: a bit for each stream that has used it since it was written, and the version then.
  unsigned users;
  bool is_mapped;    // the data is a private mapping of a file
  bool is_borrowed;  // a Lender follows this header
  // 0 until it is lent. Then it counts the loans, and one more while it has references.
  atomic_int holders;
  uint64_t used_version;
  Lender keeper;   // of an absent storage's values
  Spares *spares;  // where this header and those of its tensors come from
} Storage;

// The storages of one host interpreter.
typedef struct Heap {
  void (*collect)(struct Heap *heap);  // drops the host's dead handles
  size_t budget[MAX_DEVICES];          // live bytes past which a collection is due
  double collect_seconds;
  uint64_t serial;
  int stream;      // where work on a GPU is queued
  uint64_t trace;  // if not 0, calls are being recorded and not run
  Spares spares;
} Heap;

// May run a collection.
Error storage_new(Heap *heap, Device device, size_t bytes, Storage **out);
// Shows a range of a file. Pages are read when first used, and writes never reach the file.
Error storage_map(Heap *heap, int descriptor, int64_t offset, size_t bytes, Storage **out);
// Shows memory that belongs to another library, or to the host. Its lender starts empty.
Error storage_borrow(Heap *heap, Device device, char *data, size_t bytes, Storage **out);
static inline Lender *storage_lender(Storage *storage) { return (Lender *)(storage + 1); }
// Gives up the memory of a storage that is neap's alone. Its tensors keep their shapes and offsets.
Error storage_vacate(Storage *storage, Lender keeper);
void storage_release(Storage *storage);

// Keeps the memory until the loan ends, which may be on any thread, and after the heap has gone.
void storage_lend(Storage *storage);
void storage_end_loan(Storage *storage);

// Whether the host may read the elements now.
Error storage_check_readable(const Heap *heap, const Storage *storage);

#define STALE_TENSOR                                                                               \
  "this tensor was made inside a function given to compile, and has no values; return it to keep " \
  "it"

// Why a storage with no memory cannot be used.
Error storage_lack(const Storage *storage);

// Comes before each use on a GPU. Makes `stream` wait for the storage's last write, and if it is
// about to write, as a new version shows, for every read since.
Error storage_use(Storage *storage, int stream);
