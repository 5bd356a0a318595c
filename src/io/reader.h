// Reads a range of a file in order, or what a library makes of one. It knows no file format.
#pragma once

#include "core/tensor.h"

// Gives the count of bytes that it read, which is 0 at the end and negative after a failure.
typedef int64_t (*Pull)(void *source, void *out, uint64_t bytes);

typedef struct Reader {
  int descriptor;  // -1 when closed
  int64_t size;    // of the file
  int64_t next, end;
  bool is_summing;
  uint32_t crc;  // of what was read from the range, if it is summing
  Pull pull;     // NULL unless it is redirected
  void *source;
} Reader;

// How a file holds the elements of a tensor.
typedef struct Encoding {
  int size;  // in bytes; an unsigned integer may be narrower than the tensor's dtype
  bool is_unsigned, is_big_endian;
} Encoding;

#define READ_WHILE_TRACING \
  "a function given to compile cannot read a file, as a replay would not; read it outside"

// The range starts as the whole file. Close the reader even if this fails.
Error reader_open(Reader *reader, const char *path);
void reader_close(Reader *reader);

Error reader_range(Reader *reader, int64_t offset, int64_t bytes, bool is_summing);
void reader_redirect(Reader *reader, Pull pull, void *source);  // until the next range
Error reader_bytes(Reader *reader, char *out, int64_t bytes);

// With `may_map`, a large tensor whose elements lie in the file as they would in memory is mapped.
Error reader_tensor(Reader *reader, Heap *heap, const Array *layout, Encoding encoding,
                    bool may_map, Tensor **out);
