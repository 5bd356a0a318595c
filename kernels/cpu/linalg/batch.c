#include "cpu/linalg/batch.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "cpu/blas.h"
#include "cpu/linalg/kernels.h"
#include "cpu/linalg/lapack.h"
#include "cpu/pool.h"

// Each of OpenBLAS's threads needs this many operations to repay its waits.
#define FLOPS_PER_THREAD 2.5e8

static int threads_for_each(const Job *job) {
  return (int)fmin(cpu_threads(), job->flops / FLOPS_PER_THREAD);
}

// Threads that share a matrix are about half as productive as those that have their own.
static bool spreads_each(const Job *job) {
  return !job->is_own && threads_for_each(job) >= 2 * job->a.count;
}

static int64_t cost_of(const Job *job) { return (int64_t)fmin(job->flops, 1e15) + 64; }

static int threads_for(const Job *job) {
  return spreads_each(job) ? 1 : parallel_parts(job->a.count, cost_of(job));
}

static Error make_plan(Job *job, const Launch *launch, Planner plan) {
  job->launch = launch;
  job->a = matrices_of(launch->in[0], 2);
  job->is_own = job->uses_pool = false;
  job->scratch = 0;
  return plan(job);
}

// If the plan fails, the run says why.
size_t batch_workspace(const Launch *launch, Planner plan) {
  Job job;
  return make_plan(&job, launch, plan) ? 0 : job.scratch * (size_t)threads_for(&job);
}

typedef struct Failure {
  Verdict verdict;
  int64_t index;
} Failure;

typedef struct Shared {
  const Job *job;
  Failure *failures;  // the first of each part
} Shared;

static void run_range(const void *data, int64_t begin, int64_t end, int part) {
  const Shared *shared = data;
  const Job *job = shared->job;
  char *scratch = job->scratch ? job->launch->workspace + job->scratch * (size_t)part : NULL;
  Failure failure = {FINE, begin - 1};
  while (!failure.verdict.fault && ++failure.index < end)
    failure.verdict = job->method(job, failure.index, scratch);
  shared->failures[part] = failure;
}

static void *run_all(void *shared) {
  const Job *job = ((Shared *)shared)->job;
  blas_spread(threads_for_each(job));
  run_range(shared, 0, job->a.count, 0);
  blas_spread(1);
  return NULL;
}

// OpenBLAS's threaded LU keeps megabytes on its caller's stack, and a host's thread may have 128
// KiB.
static Error run_spread(Shared *shared) {
  pthread_attr_t settings;
  pthread_t thread;
  sigset_t all, before;
  pthread_attr_init(&settings);
  pthread_attr_setstacksize(&settings, 32 << 20);
  sigfillset(&all);  // signals belong to the host's threads
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int status = pthread_create(&thread, &settings, run_all, shared);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&settings);
  if (status == 0) pthread_join(thread, NULL);
  return status ? fail("cannot start a thread: %s", strerror(status)) : NULL;
}

Error batch_run(const Launch *launch, Planner plan) {
  Job job;
  Failure failures[MAX_PARTS];
  Shared shared = {&job, failures};
  TRY(make_plan(&job, launch, plan));
  if (!job.is_own) TRY(lapack_open());
  if (spreads_each(&job) && !job.uses_pool) {
    TRY(run_spread(&shared));
  } else if (threads_for(&job) == 1) {
    run_range(&shared, 0, job.a.count, 0);
  } else {
    parallel_for(job.a.count, cost_of(&job), run_range, &shared);
  }
  for (int part = 0, parts = threads_for(&job); part < parts; part++) {
    Verdict verdict = failures[part].verdict;
    if (verdict.fault == BAD_INDEX) return fault_message(BAD_INDEX, verdict.detail, job.a.rows);
    if (verdict.fault)
      return fault_message(verdict.fault, first_place(launch) + failures[part].index,
                           verdict.detail);
  }
  return NULL;
}

// Strips of a few rows, so that each line of the source is used up while it is in the cache.
static inline __attribute__((always_inline)) void pack_strips(char *restrict to, int64_t pitch,
                                                              const char *from, const Matrices *m,
                                                              size_t size) {
  enum { STRIP = 8 };
  int64_t rows = m->rows, columns = m->columns, row = m->row, column = m->column;
  for (int64_t top = 0; top < rows; top += STRIP) {
    for (int64_t j = 0; j < columns; j++) {
#pragma GCC unroll 8
      for (int64_t i = top; i < top + STRIP; i++) {
        if (i < rows)
          memcpy(to + (j * pitch + i) * size, from + (i * row + j * column) * size, size);
      }
    }
  }
}

void pack_columns(char *to, int64_t pitch, const Matrices *from, int64_t index) {
  const char *data = matrix_at(from, index);
  size_t size = (size_t)dtype_size(from->dtype), line = size * (size_t)from->rows;
  if (from->row == 1) {
    for (int64_t j = 0; j < from->columns; j++)
      memcpy(to + j * pitch * size, data + j * from->column * size, line);
  } else if (size == 4) {
    pack_strips(to, pitch, data, from, 4);
  } else if (size == 8) {
    pack_strips(to, pitch, data, from, 8);
  } else {
    pack_strips(to, pitch, data, from, 16);
  }
}

void clear_upper(char *square, DType dtype, int64_t n) {
  for (int64_t j = 1, size = dtype_size(dtype); j < n; j++)
    memset(square + j * n * size, 0, (size_t)(j * size));
}

// Whether any value is NaN, or with `or_infinite`, not finite.
#define DEFINE_SEARCH(name, type)                                                          \
  static bool name(const type *x, int64_t count, bool or_infinite) {                       \
    typedef type Lanes __attribute__((vector_size(16), aligned(sizeof(type)), may_alias)); \
    int64_t i = 0, lanes = sizeof(Lanes) / sizeof(type);                                   \
    type factor = or_infinite ? 0 : 1;                                                     \
    __auto_type found = (Lanes){0} != 0;                                                   \
    for (; i + lanes <= count; i += lanes) {                                               \
      Lanes value = *(const Lanes *)(x + i) * factor;                                      \
      found |= value != value;                                                             \
    }                                                                                      \
    for (; i < count; i++) found[0] |= isnan(x[i] * factor);                               \
    for (i = 1; i < lanes; i++) found[0] |= found[i];                                      \
    return found[0];                                                                       \
  }

DEFINE_SEARCH(search_floats, float)
DEFINE_SEARCH(search_doubles, double)

static bool search(const char *data, DType dtype, int64_t count, bool or_infinite) {
  count *= parts_of(dtype);
  if (dtype_real(dtype) == FLOAT32) return search_floats((const float *)data, count, or_infinite);
  return search_doubles((const double *)data, count, or_infinite);
}

bool all_finite(const char *data, DType dtype, int64_t count) {
  return !search(data, dtype, count, true);
}

bool any_nan(const char *data, DType dtype, int64_t count) {
  return search(data, dtype, count, false);
}

const Kernel *linalg_kernel(const char *name) {
  const Kernel *kernel = kernel_find(factor_kernels, name);
  return kernel ? kernel : kernel_find(spectral_kernels, name);
}
