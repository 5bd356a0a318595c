#include "io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they lie");

enum { PIECE = 1 << 20 };         // summed while it is still in the cache
enum { LEAST_MAPPED = 1 << 16 };  // a process may have only so many mappings

#define CUT_SHORT "it is cut short"

Error reader_open(Reader *reader, const char *path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  *reader = (Reader){open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  if (reader->descriptor < 0 || fstat(reader->descriptor, &status)) {
    return fail("%s", strerror(errno));
  }
  if (S_ISDIR(status.st_mode)) return "it is a folder, not a file";
  if (!S_ISREG(status.st_mode)) return "it is not a regular file";
  reader->size = reader->end = status.st_size;
  return NULL;
}

void reader_close(Reader *reader) {
  if (reader->descriptor >= 0) close(reader->descriptor);
  reader->descriptor = -1;
}

Error reader_range(Reader *reader, int64_t offset, int64_t bytes, bool is_summing) {
  if (offset < 0 || bytes < 0 || bytes > reader->size - offset) return CUT_SHORT;
  *reader = (Reader){reader->descriptor, reader->size, offset, offset + bytes, is_summing};
  return NULL;
}

void reader_redirect(Reader *reader, Pull pull, void *source) {
  reader->pull = pull;
  reader->source = source;
}

static Error read_stored(Reader *reader, char *out, int64_t bytes) {
  if (bytes > reader->end - reader->next) return CUT_SHORT;
  for (int64_t done = 0; done < bytes;) {
    ssize_t got = pread(reader->descriptor, out + done, (size_t)(bytes - done), reader->next);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got ? fail("%s", strerror(errno)) : CUT_SHORT;
    done += got;
    reader->next += got;
  }
  return NULL;
}

static Error read_pulled(const Reader *reader, char *out, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    int64_t got = reader->pull(reader->source, out + done, (uint64_t)(bytes - done));
    if (got <= 0) return CUT_SHORT;
    done += got;
  }
  return NULL;
}

Error reader_bytes(Reader *reader, char *out, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += PIECE) {
    int64_t count = smaller(PIECE, bytes - done);
    char *piece = out + done;
    TRY(reader->pull ? read_pulled(reader, piece, count) : read_stored(reader, piece, count));
    if (reader->is_summing) reader->crc = (uint32_t)crc32(reader->crc, (Bytef *)piece, (uInt)count);
  }
  return NULL;
}

static void reverse_each(char *data, int64_t count, int size) {
  for (char *element = data; element < data + count * size; element += size) {
    for (int low = 0, high = size - 1; low < high; low++, high--) {
      char byte = element[low];
      element[low] = element[high];
      element[high] = byte;
    }
  }
}

// Works in place, from the last element back.
static Error widen_unsigned(char *data, int64_t count, int from, int to) {
  for (int64_t i = count - 1; i >= 0; i--) {
    uint64_t value = 0;
    memcpy(&value, data + i * from, (size_t)from);
    if (value > INT64_MAX) return "it holds a uint64 that does not fit in int64";
    memcpy(data + i * to, &value, (size_t)to);
  }
  return NULL;
}

static Error read_elements(Reader *reader, const Array *out, Encoding encoding) {
  int64_t count = array_count(out);
  TRY(reader_bytes(reader, out->data, count * encoding.size));
  int parts = 1 + dtype_is_complex(out->dtype);
  if (encoding.is_big_endian) reverse_each(out->data, count * parts, encoding.size / parts);
  if (out->dtype == BOOL) {
    for (int64_t i = 0; i < count; i++) out->data[i] = (char)(out->data[i] != 0);
  }
  if (!encoding.is_unsigned) return NULL;
  return widen_unsigned(out->data, count, encoding.size, dtype_size(out->dtype));
}

static Error map_elements(Reader *reader, Heap *heap, Array layout, int64_t bytes, Tensor **out) {
  if (bytes > reader->end - reader->next) return CUT_SHORT;
  Storage *storage = NULL;
  TRY(storage_map(heap, reader->descriptor, reader->next, (size_t)bytes, &storage));
  reader->next += bytes;
  layout.data = storage->data;
  Error error = tensor_alias(storage, &layout, out);
  storage_release(storage);
  return error;
}

Error reader_tensor(Reader *reader, Heap *heap, const Array *layout, Encoding encoding,
                    bool may_map, Tensor **out) {
  if (heap->trace) return READ_WHILE_TRACING;
  int64_t bytes = array_count(layout) * encoding.size;
  bool is_ready = !reader->is_summing && !reader->pull && !encoding.is_big_endian &&
                  !encoding.is_unsigned && layout->dtype != BOOL &&
                  reader->next % encoding.size == 0;
  if (may_map && is_ready && bytes >= LEAST_MAPPED)
    return map_elements(reader, heap, *layout, bytes, out);
  TRY(tensor_new(heap, CPU, layout, out));
  return read_elements(reader, &(*out)->array, encoding);
}
