#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/clock.h"
#include "core/thread.h"
#include "cpu/quota.h"

// How long a thread looks for more work before it sleeps: longer than the gaps in a training step.
#define SPIN_SECONDS 5e-4

typedef struct Pool {
  atomic_bool busy;  // a loop is running; any other runs on its caller's thread
  int workers;
  Task task;
  const void *job;
  int64_t count;
  atomic_int parts;
  _Alignas(64) atomic_uint round;
  _Alignas(64) atomic_int unfinished;
  struct {
    _Alignas(64) atomic_bool open;
  } slots[MAX_PARTS];
  atomic_int sleepers;
  pthread_mutex_t lock;
  pthread_cond_t wake;
} Pool;

#define NEW_POOL \
  { .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER }

static Pool pool = NEW_POOL;
static int threads;

static void forget_workers(void) { pool = (Pool)NEW_POOL; }

static void count_threads(void) {
  const char *asked = getenv("NEAP_THREADS");
  long count = asked ? strtol(asked, NULL, 10) : 0;
  cpu_set_t allowed;
  if (count < 1 && sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    count = smaller(CPU_COUNT(&allowed), cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
  }
  threads = (int)larger(1, smaller(count, MAX_PARTS));
  pthread_atfork(NULL, NULL, forget_workers);
}

int cpu_threads(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, count_threads);
  return threads;
}

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// A thread prefers its own part, whose data its cache may hold, then takes any that is left, so a
// loop never waits for a thread that has yet to wake.
static void take_parts(int self) {
  int parts = pool.parts;
  for (int i = 0; i < parts; i++) {
    int part = (self + i) % parts;
    if (!pool.slots[part].open || !atomic_exchange(&pool.slots[part].open, false)) continue;
    int64_t count = pool.count, all = pool.parts;  // the claim may be on a later loop
    pool.task(pool.job, count * part / all, count * (part + 1) / all, part);
    pool.unfinished--;
  }
}

static void await_round(unsigned seen) {
  for (double end = clock_seconds() + SPIN_SECONDS; clock_seconds() < end;) {
    for (int i = 0; i < 64; i++, relax()) {
      if (pool.round != seen) return;
    }
  }
  pthread_mutex_lock(&pool.lock);
  pool.sleepers++;
  while (pool.round == seen) pthread_cond_wait(&pool.wake, &pool.lock);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.lock);
}

static void *work(void *slot) {
  int self = (int)(((char *)slot - (char *)pool.slots) / (ptrdiff_t)sizeof *pool.slots);
  for (;;) {
    unsigned seen = pool.round;
    if (self < pool.parts) take_parts(self);
    await_round(seen);
  }
  return NULL;
}

// If one cannot start, the others take its part.
static void start_workers(int wanted) {
  while (pool.workers < wanted) start_thread(work, &pool.slots[++pool.workers]);
}

int parallel_parts(int64_t count, int64_t cost) {
  double shares = (double)count * (double)cost / GRAIN;
  if (shares < 2) return 1;
  return (int)smaller(smaller(count, cpu_threads()),
                      shares < MAX_PARTS ? (int64_t)shares : MAX_PARTS);
}

void parallel_for(int64_t count, int64_t cost, Task task, const void *job) {
  int parts = parallel_parts(count, cost);
  if (parts == 1 || atomic_exchange(&pool.busy, true)) {
    for (int part = 0; part < parts; part++) {
      task(job, count * part / parts, count * (part + 1) / parts, part);
    }
    return;
  }
  if (pool.workers < parts - 1) start_workers(parts - 1);
  pool.task = task;
  pool.job = job;
  pool.count = count;
  pool.parts = parts;
  pool.unfinished = parts;
  for (int part = 0; part < parts; part++) pool.slots[part].open = true;
  pool.round++;
  if (pool.sleepers > 0) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
  }
  take_parts(0);
  for (int spins = 0; pool.unfinished > 0; spins++) {
    if (spins < 4096) {
      relax();
    } else {
      sched_yield();  // the thread that we wait for may need this core
    }
  }
  pool.busy = false;
}
