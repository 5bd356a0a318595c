#include "io/tokens.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

Error tokens_open(Tokens *tokens, const Reader *reader, int64_t offset, int width) {
  int descriptor = fcntl(reader->descriptor, F_DUPFD_CLOEXEC, 0);
  *tokens =
      (Tokens){descriptor, NULL, reader->size, offset, (reader->size - offset) / width, width};
  struct stat status;
  if (descriptor < 0 || fstat(descriptor, &status)) return fail("%s", strerror(errno));
  tokens->modified = status.st_mtim;
  char *mapping = mmap(NULL, (size_t)tokens->size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (mapping == MAP_FAILED) return fail("it cannot be mapped: %s", strerror(errno));
  tokens->mapping = mapping;
  madvise(mapping, (size_t)tokens->size, MADV_RANDOM);  // only what is prefetched is worth reading
  return NULL;
}

void tokens_close(Tokens *tokens) {
  if (tokens->mapping) munmap(tokens->mapping, (size_t)tokens->size);
  if (tokens->descriptor >= 0) close(tokens->descriptor);
  *tokens = (Tokens){.descriptor = -1};
}

Error tokens_check(const Tokens *tokens) {
  struct stat status;
  if (fstat(tokens->descriptor, &status)) return fail("%s", strerror(errno));
  bool is_same = status.st_size == tokens->size &&
                 status.st_mtim.tv_sec == tokens->modified.tv_sec &&
                 status.st_mtim.tv_nsec == tokens->modified.tv_nsec;
  return is_same ? NULL : "it has changed since it was opened";
}

Error tokens_read(const Tokens *tokens, int64_t first, int64_t count, int64_t *out) {
  if (first < 0 || count > tokens->count - first) return "a run lies outside it";
  const char *from = tokens->mapping + tokens->offset + first * tokens->width;
  for (int64_t i = 0; i < count; i++) {
    uint32_t id = 0;
    if (tokens->width == 2) {
      memcpy(&id, from + 2 * i, 2);
    } else {
      memcpy(&id, from + 4 * i, 4);
    }
    out[i] = (int64_t)id + 1;
  }
  // The pages stay in the system's cache, and the process does not grow to the size of the corpus.
  int64_t begin = from - tokens->mapping, lead = begin % sysconf(_SC_PAGESIZE);
  madvise(tokens->mapping + begin - lead, (size_t)(lead + count * tokens->width), MADV_DONTNEED);
  return NULL;
}

void tokens_prefetch(const Tokens *tokens, int64_t first, int64_t count) {
  enum { PIECE = 1 << 17 };  // Linux shortens a request to the disk's readahead, at least this
  int64_t end = smaller(tokens->offset + (first + count) * tokens->width, tokens->size);
  for (int64_t at = tokens->offset + first * tokens->width; at < end; at += PIECE) {
    posix_fadvise(tokens->descriptor, at, smaller(PIECE, end - at), POSIX_FADV_WILLNEED);
  }
}
