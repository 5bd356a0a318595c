#include "core/compiling.h"

#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/digest.h"

// False if there is nowhere to keep kernels.
static bool path_of(const char *recipe, char *path) {
  static const char *const PLACES[][2] = {
      {"NEAP_CACHE", ""}, {"XDG_CACHE_HOME", "/neap"}, {"HOME", "/.cache/neap"}};
  for (size_t i = 0; i < sizeof PLACES / sizeof *PLACES; i++) {
    const char *root = getenv(PLACES[i][0]);
    if (!root || !*root) continue;
    return snprintf(path, PATH_MAX, "%s%s/kernels/%016" PRIx64, root, PLACES[i][1],
                    digest_of(recipe, strlen(recipe))) < PATH_MAX;
  }
  return false;
}

// A file holds the recipe, the code's digest and the code. One that does not match is made again.
char *compiled_find(const char *recipe, size_t *size) {
  char path[PATH_MAX], *whole = NULL;
  FILE *file = path_of(recipe, path) ? fopen(path, "rbe") : NULL;
  if (!file) return NULL;
  struct stat status;
  uint64_t digest = 0;
  size_t length = strlen(recipe), head = length + sizeof digest;
  size_t total = fstat(fileno(file), &status) == 0 ? (size_t)status.st_size : 0;
  if (total > head) whole = malloc(total);
  bool is_read = whole && fread(whole, 1, total, file) == total;
  fclose(file);
  if (is_read && memcmp(whole, recipe, length) == 0) {
    *size = total - head;
    memcpy(&digest, whole + length, sizeof digest);
    if (digest == digest_of(whole + head, *size)) return memmove(whole, whole + head, *size);
  }
  free(whole);
  return NULL;
}

void compiled_keep(const char *recipe, const char *code, size_t size) {
  char path[PATH_MAX], draft[PATH_MAX + 16];
  if (!path_of(recipe, path)) return;
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(path, 0777);
  }
  snprintf(draft, sizeof draft, "%s.%d", path, gettid());
  FILE *file = fopen(draft, "wbe");
  if (!file) return;
  uint64_t digest = digest_of(code, size);
  bool is_whole = fputs(recipe, file) >= 0 && fwrite(&digest, sizeof digest, 1, file) == 1 &&
                  fwrite(code, 1, size, file) == size;
  if (fclose(file) != 0 || !is_whole || rename(draft, path) != 0) unlink(draft);
}

typedef struct Crew {
  int count;
  Error (*compile)(void *context, int i);
  void *context;
  atomic_int next;
  atomic_bool has_failed;
  char message[768];
} Crew;

static void *work(void *argument) {
  Crew *crew = argument;
  for (int i; !crew->has_failed && (i = crew->next++) < crew->count;) {
    Error error = crew->compile(crew->context, i);
    if (error && !atomic_exchange(&crew->has_failed, true)) {
      snprintf(crew->message, sizeof crew->message, "%s", error);
    }
  }
  return NULL;
}

Error compile_side_by_side(int count, Error (*compile)(void *context, int i), void *context) {
  enum { MOST_THREADS = 64 };
  Crew crew = {count, compile, context};
  pthread_t threads[MOST_THREADS];
  cpu_set_t allowed;
  int processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  int started = 0;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals belong to the host's threads
  while (started < processors && started < count && started < MOST_THREADS &&
         pthread_create(&threads[started], NULL, work, &crew) == 0) {
    started++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (started == 0) work(&crew);
  while (started > 0) pthread_join(threads[--started], NULL);
  return crew.has_failed ? fail("%s", crew.message) : NULL;
}
