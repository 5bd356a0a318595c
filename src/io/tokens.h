// Runs of token ids from a mapped file, which may be larger than memory.
#pragma once

#include <time.h>

#include "io/reader.h"

typedef struct Tokens {
  int descriptor;  // -1 when closed
  char *mapping;   // of the whole file
  int64_t size, offset, count;
  int width;  // of an id: 2 or 4 bytes, unsigned
  struct timespec modified;
} Tokens;

// The ids go from `offset` to the end of the reader's file. Close `tokens` even if this fails.
Error tokens_open(Tokens *tokens, const Reader *reader, int64_t offset, int width);
void tokens_close(Tokens *tokens);

// Fails if the file has changed since it was opened: reading past a new end would kill the process.
Error tokens_check(const Tokens *tokens);

// `first` counts from 0. The ids that come out count from 1.
Error tokens_read(const Tokens *tokens, int64_t first, int64_t count, int64_t *out);

// Has the system fetch a run from the disk, and does not wait for it.
void tokens_prefetch(const Tokens *tokens, int64_t first, int64_t count);
