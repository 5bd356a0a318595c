// Writes a file that appears under its name whole or not at all. It knows no file format.
#pragma once

#include <limits.h>

#include "core/array.h"

typedef struct Writer {
  int descriptor;  // -1 when closed
  int64_t size;    // so far
  bool is_summing;
  uint32_t crc;  // of what the range was given, if it is summing
  char path[PATH_MAX], folder[PATH_MAX];
  char draft[PATH_MAX + 32];  // the file's name until it is committed; empty while it has none
} Writer;

// Close the writer even if this fails.
Error writer_open(Writer *writer, const char *path);
void writer_close(Writer *writer);  // discards a file that was not committed

// Ends one range and starts the next.
void writer_range(Writer *writer, bool is_summing);
Error writer_bytes(Writer *writer, const char *data, int64_t bytes);
Error writer_patch(const Writer *writer, int64_t offset, const char *data, int64_t bytes);

// Waits for the disk, then replaces whatever had the name.
Error writer_commit(Writer *writer);
