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
enum { PIECE = 1 << 24, HALF_PIECE = 1 << 18, EVERY_RANK = -1 };

static MPI_Comm world;
static Ranks ranks;
static int was_started;  // by a host, which then also ends it

static Error mpi_error(int status) {
  if (status == MPI_SUCCESS) return NULL;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  return fail("MPI: %.*s", length, text);
}

static Error join(Ranks *out) {
  int level = 0;
  MPI_Comm machine;
  MPI(Initialized(&was_started));
  if (!was_started) MPI(Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level));
  MPI(Comm_dup(MPI_COMM_WORLD, &world));
  MPI(Comm_set_errhandler(world, MPI_ERRORS_RETURN));
  MPI(Comm_rank(world, &ranks.rank));
  MPI(Comm_size(world, &ranks.size));
  MPI(Comm_split_type(world, MPI_COMM_TYPE_SHARED, ranks.rank, MPI_INFO_NULL, &machine));
  MPI(Comm_rank(machine, &ranks.local));
  MPI(Comm_free(&machine));
  *out = ranks;
  return NULL;
}

static void leave(void) {
  if (!was_started) MPI_Finalize();
}

static Error least(int64_t *values, int count) {
  MPI_Request request;
  MPI(Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MIN, world, &request));
  double patience = clock_seconds() + 0.01;
  for (int is_done = 0; !is_done;) {
    if (clock_seconds() > patience) usleep(100);
    MPI(Test(&request, &is_done, MPI_STATUS_IGNORE));
  }
  return NULL;
}

static Error share(void *data, int64_t bytes, int root) {
  for (int64_t at = 0; at < bytes; at += PIECE) {
    MPI(Bcast((char *)data + at, (int)smaller(PIECE, bytes - at), MPI_BYTE, root, world));
  }
  return NULL;
}

// Combines `from` over the ranks into `to` on the root. For every rank, the two are the same.
static Error combine(const void *from, void *to, int count, DType dtype, int way, int root) {
  MPI_Op op = way == RANKS_MAX ? MPI_MAX : way == RANKS_MIN ? MPI_MIN : MPI_SUM;
  MPI_Datatype type = dtype == FLOAT32   ? MPI_FLOAT
                      : dtype == FLOAT64 ? MPI_DOUBLE
                      : dtype == INT32   ? MPI_INT32_T
                                         : MPI_INT64_T;
  if (root == EVERY_RANK) {
    MPI(Allreduce(MPI_IN_PLACE, to, count, type, op, world));
  } else {
    MPI(Reduce(from == to && root == ranks.rank ? MPI_IN_PLACE : from, to, count, type, op, root,
               world));
  }
  if (way != RANKS_MEAN || (root != EVERY_RANK && root != ranks.rank)) return NULL;
  for (int i = 0; dtype == FLOAT32 && i < count; i++) ((float *)to)[i] /= (float)ranks.size;
  for (int i = 0; dtype == FLOAT64 && i < count; i++) ((double *)to)[i] /= ranks.size;
  return NULL;
}

static Error combine_halves(const void *from, void *to, int count, DType dtype, int way, int root) {
  static float wide[HALF_PIECE];
  for (int i = 0; i < count; i++) wide[i] = read_float(from, dtype, i);
  TRY(combine(wide, wide, count, FLOAT32, way, root));
  if (root != EVERY_RANK && root != ranks.rank) return NULL;
  for (int i = 0; i < count; i++) write_float(to, dtype, i, wide[i]);
  return NULL;
}

static Error reduce(const char *from, const Array *to, int way, int root) {
  bool is_half = dtype_is_half(to->dtype);
  int64_t count = array_count(to), piece = is_half ? HALF_PIECE : PIECE;
  for (int64_t at = 0; at < count; at += piece) {
    int64_t offset = at * dtype_size(to->dtype);
    TRY((is_half ? combine_halves : combine)(
        from + offset, to->data + offset, (int)smaller(piece, count - at), to->dtype, way, root));
  }
  return NULL;
}

static int64_t bytes_of(const Array *a) { return array_count(a) * dtype_size(a->dtype); }

static Error run_on(const Launch *launch, int i) {
  const Array *x = launch->in[i], *out = launch->out;
  int attr = launch->attrs ? (int)launch->attr[i - 1] : 0;
  if (launch->variant == ALL_REDUCE) return reduce(x->data, x, attr, EVERY_RANK);
  if (launch->variant == BROADCAST) return share(x->data, bytes_of(x), attr);
  for (int root = 0; root < ranks.size; root++) {
    if (launch->variant == REDUCE_SCATTER) {
      TRY(reduce(x->data + root * bytes_of(out), out, attr, root));
    } else {
      char *place = out->data + root * bytes_of(x);
      if (root == ranks.rank) memcpy(place, x->data, (size_t)bytes_of(x));
      TRY(share(place, bytes_of(x), root));
    }
  }
  return NULL;
}

static Error run(const Launch *launch) {
  for (int i = 1; i < launch->inputs; i++) TRY(run_on(launch, i));
  return NULL;
}

EXPORTED const Mpi neap_mpi = {join, run, least, share, leave};
