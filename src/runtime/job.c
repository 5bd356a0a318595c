#include "runtime/job.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/device.h"
#include "core/digest.h"
#include "core/thread.h"

static Ranks groups[MAX_GROUPS];  // this process's place in each
static int group_count = 1;
static const Mpi *mpi;
static const Nccl *nccl;
static Device gpu;     // NCCL's
static pid_t process;  // that joined, and has not left; a child of fork is no rank

// A pulse counts the starts and the ends of waits for other ranks, so it is odd during one.
static atomic_uint host_pulse;
static volatile unsigned *_Atomic gpu_pulse;
static _Atomic double timeout = 600;

#define WAITING(call) ((void)host_pulse++, end_wait(call))

static Error end_wait(Error error) {
  host_pulse++;
  return error;
}

// Neither library can be called back from a wait, so the only way out is to end the process.
// Counting naps spares a job that is suspended as a whole.
static void *watchdog(void *unused) {
  enum { NAPS_A_SECOND = 10 };
  unsigned seen[2] = {0};
  for (int64_t naps[2] = {0};; usleep(1000000 / NAPS_A_SECOND)) {
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
      unsigned now = !on_gpu ? host_pulse : gpu_pulse ? *gpu_pulse : 0;
      naps[on_gpu] = now % 2 && now == seen[on_gpu] ? naps[on_gpu] + 1 : 0;
      seen[on_gpu] = now;
      if ((double)naps[on_gpu] <= timeout * NAPS_A_SECOND) continue;
      dprintf(STDERR_FILENO,
              "neap: rank %d has waited %g s%s for the other ranks, so one has died or hangs; "
              "NEAP_TIMEOUT sets that limit\n",
              groups[WORLD].rank + 1, (double)timeout, on_gpu ? " on the GPU" : "");
      _exit(1);
    }
  }
  return unused;
}

static Error start_watching(void) {
  int status = start_thread(watchdog, NULL);
  return status ? fail("cannot start a thread: %s", strerror(status)) : NULL;
}

static Error range(int group, int64_t value, int64_t *least, int64_t *most) {
  int64_t both[] = {value, ~value};
  TRY(mpi->least(group, both, 2));
  *least = both[0];
  *most = ~both[1];
  return NULL;
}

static int line_length(const char *text) { return (int)smaller((int64_t)strcspn(text, "\n"), 250); }

// Writes the first line in which this rank's text differs from the leader's, if one does.
static void contrast(int leader, const char *first, const char *own, char *message,
                     size_t capacity) {
  size_t line = 0, at = 0;
  for (; first[at] && first[at] == own[at]; at++) {
    if (first[at] == '\n') line = at + 1;
  }
  if (first[at] == own[at]) return;
  const char *a = first[line] ? first + line : "nothing", *b = own[line] ? own + line : "nothing";
  snprintf(message, capacity, "the ranks differ: rank %d has %.*s, where rank %d has %.*s",
           leader + 1, line_length(a), a, groups[WORLD].rank + 1, line_length(b), b);
}

static Error explain(int group, const char *text) {
  const Ranks *place = &groups[group];
  char message[600] = "";
  int64_t about[] = {(int64_t)strlen(text), groups[WORLD].rank};
  TRY(mpi->share(group, about, sizeof about, 0));
  int64_t length = about[0];
  char *first = calloc((size_t)length + 1, 1);
  if (!first) return OUT_OF_HOST_MEMORY;
  if (place->rank == 0) memcpy(first, text, (size_t)length + 1);
  Error error = mpi->share(group, first, length, 0);
  contrast((int)about[1], first, text, message, sizeof message);
  free(first);
  TRY(error);
  int64_t teller = *message ? place->rank : place->size - 1;
  TRY(mpi->least(group, &teller, 1));
  TRY(mpi->share(group, message, sizeof message, (int)teller));
  return fail("%s", message);
}

static Error agree(int group, const char *text) {
  int64_t least = 0, most = 0;
  TRY(range(group, (int64_t)digest_of(text, strlen(text)), &least, &most));
  return least == most ? NULL : explain(group, text);
}

// A rank that fails just exits, and the launcher ends the others. One that succeeds waits with no
// limit, since another may have work of its own to finish. NCCL's communicator goes with the
// process: destroying it would wait for ever on any graph that is still alive.
static void leave(int status, void *unused) {
  (void)unused;
  if (process != getpid() || status != 0) return;
  process = 0;
  fflush(NULL);
  Error error = nccl ? device_backend(gpu)->synchronize(gpu, EVERY_STREAM) : NULL;
  if (!error) error = agree(WORLD, "the end of its program");
  if (error) {
    dprintf(STDERR_FILENO, "neap: %s\n", error);
    _exit(1);
  }
  mpi->leave();
}

static Error join_gpu(Device device) {
  void *found = NULL;
  volatile unsigned *pulse = NULL;
  TRY(plugin_symbol("cuda.so", "CUDA", RTLD_LOCAL, "neap_nccl", &found));
  TRY(((const Nccl *)found)->join(groups, mpi, device, &pulse));
  nccl = found;
  gpu = device;
  gpu_pulse = pulse;
  on_exit(leave, NULL);  // again, to come before CUDA's own handlers
  return NULL;
}

static Error run_on_gpu(const Launch *launch) {
  if (device_backend_number(launch->device) != CUDA_BACKEND) {
    return fail("ranks exchange tensors on cpu and cuda, not on %s", device_name(launch->device));
  }
  if (!nccl) TRY(join_gpu(launch->device));
  if (launch->device == gpu) return nccl->run(launch);
  return fail("a rank has one GPU, and this one's is %s, not %s", device_name(gpu),
              device_name(launch->device));
}

static Error run(const Launch *launch) {
  return WAITING(device_has_host_memory(launch->device) ? mpi->run(launch) : run_on_gpu(launch));
}

static const Kernel carrier = {"collective", run};

Error job_join(void) {
  if (mpi) return process == getpid() ? NULL : "this process is no longer a rank of the job";
  void *found = NULL;
  Error error = plugin_symbol("mpi.so", "MPI", RTLD_GLOBAL, "neap_mpi", &found);
  if (error) {
    return fail("%s; install MPI (Debian's libopenmpi-dev), and build neap again", error);
  }
  mpi = found;
  TRY(start_watching());
  TRY(WAITING(mpi->join(&groups[WORLD])));
  collective_attach(groups, &carrier);
  process = getpid();
  on_exit(leave, NULL);
  return NULL;
}

const Ranks *job_ranks(void) { return &groups[WORLD]; }

void job_set_timeout(double seconds) { timeout = seconds; }

Error job_agree(int group, const char *text) {
  TRY(job_join());
  if (group < 0 || group >= group_count || groups[group].size == 0) return "there is no such group";
  return WAITING(agree(group, text));
}

Error job_split(int colour, int *group) {
  TRY(job_join());
  if (group_count == MAX_GROUPS) return fail("a job can make at most %d groups", MAX_GROUPS - 1);
  *group = group_count++;
  return WAITING(mpi->split(*group, colour, &groups[*group]));
}

Error job_range(int64_t value, int64_t *least, int64_t *most) {
  return WAITING(range(WORLD, value, least, most));
}
