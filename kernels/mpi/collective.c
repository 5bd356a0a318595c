// Collectives on the CPU. MPI's handles differ between implementations, so this is a library of its
// own, which mpicc builds.
#include "ops/collective.h"

#include <mpi.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/element.h"

#define EXPORTED __attribute__((visibility("default")))
#define MPI(call) TRY(mpi_error(MPI_##call))

// MPI counts with an int, so tensors go in pieces. It has no half precision, which goes as float32.
enum { PIECE = 1 << 24, SMALL_PIECE = 1 << 18, EVERY_RANK = -1 };

typedef struct Group {
  MPI_Comm comm;
  int rank, size;
} Group;

static Group groups[MAX_GROUPS];
static int was_started;  // by a host, which then also ends it

static Error mpi_error(int status) {
  if (status == MPI_SUCCESS) return NULL;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  return fail("MPI: %.*s", length, text);
}

static Error describe(Group *group, Ranks *out) {
  MPI(Comm_set_errhandler(group->comm, MPI_ERRORS_RETURN));
  MPI(Comm_rank(group->comm, &group->rank));
  MPI(Comm_size(group->comm, &group->size));
  *out = (Ranks){group->rank, group->size, 0};
  return NULL;
}

static Error join(Ranks *out) {
  int level = 0;
  MPI_Comm machine;
  Group *world = &groups[WORLD];
  MPI(Initialized(&was_started));
  if (!was_started) MPI(Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level));
  MPI(Comm_dup(MPI_COMM_WORLD, &world->comm));
  TRY(describe(world, out));
  MPI(Comm_split_type(world->comm, MPI_COMM_TYPE_SHARED, world->rank, MPI_INFO_NULL, &machine));
  MPI(Comm_rank(machine, &out->local));
  MPI(Comm_free(&machine));
  return NULL;
}

static Error split(int number, int colour, Ranks *place) {
  const Group *world = &groups[WORLD];
  MPI(Comm_split(world->comm, colour < 0 ? MPI_UNDEFINED : colour, world->rank,
                 &groups[number].comm));
  return colour < 0 ? NULL : describe(&groups[number], place);
}

static void leave(void) {
  if (!was_started) MPI_Finalize();
}

static Error least(int group, int64_t *values, int count) {
  MPI_Request request;
  MPI(Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MIN, groups[group].comm, &request));
  double patience = clock_seconds() + 0.01;
  for (int is_done = 0; !is_done;) {
    if (clock_seconds() > patience) usleep(100);
    MPI(Test(&request, &is_done, MPI_STATUS_IGNORE));
  }
  return NULL;
}

static Error share(int group, void *data, int64_t bytes, int root) {
  for (int64_t at = 0; at < bytes; at += PIECE) {
    int count = (int)smaller(PIECE, bytes - at);
    MPI(Bcast((char *)data + at, count, MPI_BYTE, root, groups[group].comm));
  }
  return NULL;
}

static MPI_Op op_of(int way) {
  return way == RANKS_MAX ? MPI_MAX : way == RANKS_MIN ? MPI_MIN : MPI_SUM;
}

static DType widened(DType dtype) { return dtype_is_half(dtype) ? FLOAT32 : dtype; }

static MPI_Datatype type_of(DType dtype) {
  return widened(dtype) == FLOAT32 ? MPI_FLOAT
         : dtype == FLOAT64        ? MPI_DOUBLE
         : dtype == INT32          ? MPI_INT32_T
                                   : MPI_INT64_T;
}

// Gives the elements as MPI can combine them, which for halves is a copy in `spare`.
static void *widen(void *data, int count, DType dtype, float *spare) {
  if (!dtype_is_half(dtype)) return data;
  for (int i = 0; i < count; i++) spare[i] = read_float(data, dtype, i);
  return spare;
}

// Ends a reduction whose total is in what `widen` gave for `to`.
static void finish(void *total, void *to, int count, DType dtype, int divisor) {
  if (divisor > 1 && dtype == FLOAT64) {
    for (int i = 0; i < count; i++) ((double *)total)[i] /= divisor;
  } else if (divisor > 1 && widened(dtype) == FLOAT32) {
    for (int i = 0; i < count; i++) ((float *)total)[i] /= (float)divisor;
  }
  for (int i = 0; total != to && i < count; i++) write_float(to, dtype, i, ((float *)total)[i]);
}

static float wide_total[SMALL_PIECE], wide_term[SMALL_PIECE];

// Combines `x` over the ranks, in place on the root.
static Error reduce(const Group *group, const Array *x, int way, int root) {
  int64_t all = array_count(x), piece = dtype_is_half(x->dtype) ? SMALL_PIECE : PIECE;
  bool receives = root == EVERY_RANK || root == group->rank;
  for (int64_t at = 0; at < all; at += piece) {
    int count = (int)smaller(piece, all - at);
    char *data = x->data + at * dtype_size(x->dtype);
    void *total = widen(data, count, x->dtype, wide_total);
    if (root == EVERY_RANK) {
      MPI(Allreduce(MPI_IN_PLACE, total, count, type_of(x->dtype), op_of(way), group->comm));
    } else {
      MPI(Reduce(receives ? MPI_IN_PLACE : total, receives ? total : NULL, count, type_of(x->dtype),
                 op_of(way), root, group->comm));
    }
    if (receives) finish(total, data, count, x->dtype, way == RANKS_MEAN ? group->size : 1);
  }
  return NULL;
}

static int64_t bytes_of(const Array *a) { return array_count(a) * dtype_size(a->dtype); }

static int ahead(const Group *group, int turn) { return (group->rank + turn) % group->size; }
static int behind(const Group *group, int turn) { return ahead(group, group->size - turn); }

// Sends to the rank `turn` places on, and receives from the one as far back. Over all turns, each
// share travels once, which MPI's own reduce-scatter does not promise.
static Error pass(const Group *group, int turn, const char *from, char *to, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += PIECE) {
    int count = (int)smaller(PIECE, bytes - at);
    MPI(Sendrecv(from + at, count, MPI_BYTE, ahead(group, turn), 0, to + at, count, MPI_BYTE,
                 behind(group, turn), 0, group->comm, MPI_STATUS_IGNORE));
  }
  return NULL;
}

static Error exchange(const Group *group, const Array *x, const Array *out, bool is_dealt) {
  int64_t bytes = bytes_of(out) / group->size;
  for (int turn = 0; turn < group->size; turn++) {
    const char *from = x->data + (is_dealt ? ahead(group, turn) * bytes : 0);
    TRY(pass(group, turn, from, out->data + behind(group, turn) * bytes, bytes));
  }
  return NULL;
}

static Error reduce_scatter(const Group *group, const Array *x, const Array *out, int way) {
  static int64_t term[SMALL_PIECE];
  int64_t all = array_count(out), size = dtype_size(x->dtype);
  for (int64_t at = 0; at < all; at += SMALL_PIECE) {
    int count = (int)smaller(SMALL_PIECE, all - at);
    char *data = out->data + at * size;
    memcpy(data, x->data + (group->rank * all + at) * size, (size_t)(count * size));
    void *total = widen(data, count, x->dtype, wide_total);
    for (int turn = 1; turn < group->size; turn++) {
      const char *from = x->data + (ahead(group, turn) * all + at) * size;
      TRY(pass(group, turn, from, (char *)term, count * size));
      MPI(Reduce_local(widen(term, count, x->dtype, wide_term), total, count, type_of(x->dtype),
                       op_of(way)));
    }
    finish(total, data, count, x->dtype, way == RANKS_MEAN ? group->size : 1);
  }
  return NULL;
}

static Error run_on(const Launch *launch, int i) {
  const Array *x = launch->in[i];
  int number = (int)launch->attr[0], attr = (int)launch->attr[i];
  const Group *group = &groups[number];
  switch (launch->variant) {
    case ALL_REDUCE: return reduce(group, x, attr, EVERY_RANK);
    case AVERAGE_TO: return reduce(group, x, RANKS_MEAN, attr);
    case BROADCAST: return share(number, x->data, bytes_of(x), attr);
    case REDUCE_SCATTER: return reduce_scatter(group, x, &launch->out[i - 1], attr);
    default: return exchange(group, x, &launch->out[i - 1], launch->variant == ALL_TO_ALL);
  }
}

static Error run(const Launch *launch) {
  for (int i = 1; i < launch->inputs; i++) TRY(run_on(launch, i));
  return NULL;
}

EXPORTED const Mpi neap_mpi = {join, split, run, least, share, leave};
