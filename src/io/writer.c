#include "io/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

enum { PIECE = 1 << 20 };  // written while the sum has left it in the cache

static Error system_error(void) { return fail("%s", strerror(errno)); }

// Finds a free name in the folder, for the open file if there is one, and otherwise for a new one.
static Error name_draft(Writer *writer) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", writer->descriptor);
  for (int attempt = 0;; attempt++) {
    snprintf(writer->draft, sizeof writer->draft, "%s.neap-%d-%d", writer->folder, getpid(),
             attempt);
    if (writer->descriptor >= 0) {
      if (linkat(AT_FDCWD, link, AT_FDCWD, writer->draft, AT_SYMLINK_FOLLOW) == 0) return NULL;
    } else {
      writer->descriptor = open(writer->draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      if (writer->descriptor >= 0) return NULL;
    }
    writer->draft[0] = '\0';
    if (errno != EEXIST) return system_error();
  }
}

Error writer_open(Writer *writer, const char *path) {
  *writer = (Writer){.descriptor = -1, .folder = "./"};
  if (strlen(path) >= PATH_MAX) return "the path is too long";
  if (!realpath(path, writer->path)) snprintf(writer->path, PATH_MAX, "%s", path);
  const char *slash = strrchr(writer->path, '/');
  if (slash) snprintf(writer->folder, (size_t)(slash - writer->path) + 2, "%s", writer->path);

  struct stat old;
  bool exists = stat(writer->path, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) return "it is not a regular file";
  if (exists ? access(writer->path, W_OK) != 0 : errno != ENOENT) return system_error();
  // A file with no name leaves nothing behind when the process is killed.
  if (access("/proc/self/fd", X_OK) == 0) {
    writer->descriptor = open(writer->folder, O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  }
  if (writer->descriptor < 0) TRY(name_draft(writer));
  if (exists) fchmod(writer->descriptor, old.st_mode & 0777);  // some file systems have no modes
  return NULL;
}

void writer_close(Writer *writer) {
  if (writer->descriptor >= 0) close(writer->descriptor);
  if (writer->draft[0]) unlink(writer->draft);
  writer->descriptor = -1;
  writer->draft[0] = '\0';
}

Error writer_patch(const Writer *writer, int64_t offset, const char *data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    ssize_t put = pwrite(writer->descriptor, data + done, (size_t)(bytes - done), offset + done);
    if (put < 0 && errno != EINTR) return system_error();
    done += larger(put, 0);
  }
  return NULL;
}

void writer_range(Writer *writer, bool is_summing) {
  writer->is_summing = is_summing;
  writer->crc = 0;
}

Error writer_bytes(Writer *writer, const char *data, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += PIECE) {
    int64_t count = smaller(PIECE, bytes - done);
    const char *piece = data + done;
    if (writer->is_summing) {
      writer->crc = (uint32_t)crc32(writer->crc, (const Bytef *)piece, (uInt)count);
    }
    TRY(writer_patch(writer, writer->size, piece, count));
    writer->size += count;
  }
  return NULL;
}

Error writer_commit(Writer *writer) {
  if (fsync(writer->descriptor)) return system_error();
  if (!writer->draft[0]) TRY(name_draft(writer));
  if (rename(writer->draft, writer->path)) return system_error();
  writer->draft[0] = '\0';
  // The new name survives a power cut only once its folder is on the disk.
  int folder = open(writer->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder >= 0) {
    fsync(folder);
    close(folder);
  }
  return NULL;
}
