// Gathers and scatters. A scatter sorts its ids, which makes a run of those that name one place.
// One thread then writes that place, so there are no races, and sums have a fixed order.
#include "cuda/lines.cuh"

namespace {

// Calls `run` with a value of a type that has this many bytes.
template <typename Run>
Error with_word(int bytes, Run run) {
  switch (bytes) {
    case 16: return run(uint4());
    case 8: return run(uint64_t());
    case 4: return run(uint32_t());
    case 2: return run(uint16_t());
    default: return run(uint8_t());
  }
}

// The dimensions of `gather_walk`, counted in words.
struct Gather {
  int ndim;
  Divider shape[MAX_DIMS];
  int64_t id_stride[MAX_DIMS], stride[MAX_DIMS];
  int64_t size, step;  // of the dimension that the ids index
  const char *ids;
  DType id_dtype;
};

template <typename Word>
__global__ void gather_words(Word *out, const Word *x, int64_t count, Gather plan, ErrorFlag flag) {
  EACH_ITEM(item, count) {
    int64_t rest = item, id_at = 0, at = 0;
#pragma unroll
    for (int d = 0; d < MAX_DIMS; d++) {
      if (d == plan.ndim) break;
      int64_t i = plan.shape[d].split(rest);
      id_at += i * plan.id_stride[d];
      at += i * plan.stride[d];
    }
    int64_t id = read_integer(plan.ids, plan.id_dtype, id_at);
    out[item] = flag.admits(id, plan.size) ? x[at + (id - 1) * plan.step] : Word();
  }
}

// How many neighbours share an id and can be moved as one aligned word.
int elements_per_word(const Walk &walk, const Array *x, int64_t step) {
  if (walk.stride[1][0] != 0 || walk.stride[2][0] != 1) return 1;
  int size = dtype_size(x->dtype);
  int64_t all = 16 / size | walk.shape[0] | step | (int64_t)((uintptr_t)x->data / size % 16);
  for (int d = 1; d < walk.ndim; d++) all |= walk.stride[2][d];
  return (int)(all & -all);
}

Error gather(const Launch *launch) {
  const Array *ids = launch->in[0], *x = launch->in[1];
  Walk walk = gather_walk(launch);
  int dim = launch_dim(launch), per_word = elements_per_word(walk, x, x->stride[dim]);
  Gather plan = {walk.ndim, {},        {}, {}, x->shape[dim], x->stride[dim] / per_word,
                 ids->data, ids->dtype};
  for (int d = 0; d < walk.ndim; d++) {
    plan.shape[d] = Divider(walk.shape[d] / (d == 0 ? per_word : 1));
    plan.id_stride[d] = walk.stride[1][d];
    plan.stride[d] = walk.stride[2][d] / (d == 0 ? 1 : per_word);
  }
  int64_t count = array_count(launch->out) / per_word;
  return with_word(per_word * dtype_size(x->dtype), [&](auto word) {
    using Word = decltype(word);
    return start(launch, gather_words<Word>, grid_for(count), (Word *)launch->out->data,
                 (const Word *)x->data, count, plan, error_flag_of(launch));
  });
}

// A scatter whose ids have been sorted. A long run is summed through the totals of the whole
// chunks of sorted entries that it covers.
struct Job {
  Scatter s;
  const Entry *sorted;
  int *is_refused;  // set by a bad id; nothing is then written
  int64_t chunk, chunks;
  Divider inner, length;
};

// One line of a scatter.
struct Line {
  const Entry *entries;
  int64_t source, target, totals;  // where it starts in each; its step is `inner` in all

  __device__ Line(const Job &job, int64_t outer, int64_t column) {
    int64_t inner = job.s.lines.inner, length = job.s.lines.length;
    entries = job.sorted + (job.s.shares ? 0 : (outer * inner + column) * length);
    source = outer * length * inner + column;
    target = outer * job.s.size * inner + column;
    totals = outer * job.chunks * inner + column;
  }

  // Undoes `order_key`, and counts from 0.
  __device__ int64_t place_of(int64_t i) const {
    return (int64_t)(entries[i].key ^ (uint64_t)1 << 63) - 1;
  }
};

__global__ void check_ids(Job job, int64_t count, ErrorFlag flag) {
  EACH_ITEM(i, count) {
    if (!flag.admits(read_integer(job.s.ids, job.s.id_dtype, i), job.s.size)) *job.is_refused = 1;
  }
}

template <typename Word>
__global__ void write_last(Job job, int64_t count) {
  if (*job.is_refused) return;
  EACH_ITEM(item, count) {
    int64_t outer = item, column = job.inner.split(outer), i = job.length.split(outer);
    Line line(job, outer, column);
    if (i + 1 < job.length.by && line.entries[i + 1].key == line.entries[i].key) continue;
    ((Word *)job.s.to)[line.target + line.place_of(i) * job.inner.by] =
        ((const Word *)job.s.source)[line.source + line.entries[i].place * job.inner.by];
  }
}

// One id, as in a write to a cache, needs no sorting.
template <typename Word>
__global__ void write_one(Job job, int64_t count, ErrorFlag flag) {
  int64_t id = read_integer(job.s.ids, job.s.id_dtype, 0);
  if (!flag.admits(id, job.s.size)) return;
  EACH_ITEM(item, count) {
    int64_t outer = item, column = job.inner.split(outer);
    ((Word *)job.s.to)[(outer * job.s.size + id - 1) * job.inner.by + column] =
        ((const Word *)job.s.source)[item];
  }
}

template <typename T>
__device__ T source_at(const Job &job, const Line &line, int64_t i) {
  T x;
  read_wide(job.s.source, job.s.dtype, line.source + line.entries[i].place * job.inner.by, x);
  return x;
}

// Whether a whole chunk starts at entry `i`, and all of it has one id.
__device__ bool starts_even_chunk(const Job &job, const Line &line, int64_t i) {
  return (i & (job.chunk - 1)) == 0 && i + job.chunk <= job.length.by &&
         line.entries[i + job.chunk - 1].key == line.entries[i].key;
}

template <typename T>
__global__ void total_chunks(Job job, int64_t count, T *totals) {
  EACH_ITEM(item, count) {
    int64_t rest = item, column = job.inner.split(rest), first = rest % job.chunks * job.chunk;
    Line line(job, rest / job.chunks, column);
    if (!starts_even_chunk(job, line, first)) continue;
    T total = 0;
    for (int64_t i = first; i < first + job.chunk; i++) total += source_at<T>(job, line, i);
    totals[item] = total;
  }
}

template <typename T>
__global__ void add_runs(Job job, int64_t count, const T *totals) {
  if (*job.is_refused) return;
  EACH_ITEM(item, count) {
    int64_t outer = item, column = job.inner.split(outer), i = job.length.split(outer);
    Line line(job, outer, column);
    uint64_t key = line.entries[i].key;
    if (i > 0 && line.entries[i - 1].key == key) continue;
    int64_t at = line.target + line.place_of(i) * job.inner.by;
    T total;
    read_wide(job.s.to, job.s.dtype, at, total);
    while (i < job.length.by && line.entries[i].key == key) {
      bool leaps = starts_even_chunk(job, line, i);
      total +=
          leaps ? totals[line.totals + i / job.chunk * job.inner.by] : source_at<T>(job, line, i);
      i += leaps ? job.chunk : 1;
    }
    write_wide(job.s.to, job.s.dtype, at, total);
  }
}

Job job_of(const Launch *launch) {
  Scatter s = scatter_of(launch);
  int64_t chunk = balanced_chunk(s.lines.length, 64);
  int64_t chunks = launch->variant == SCATTER_ADD ? s.lines.length / chunk : 0;
  return {s, nullptr, nullptr, chunk, chunks, Divider(s.lines.inner), Divider(s.lines.length)};
}

Lines id_lines(const Scatter &s) { return s.shares ? Lines{1, s.lines.length, 1} : s.lines; }

int64_t total_count(const Job &job) { return job.s.lines.outer * job.chunks * job.s.lines.inner; }

// The sorted ids, the chunks' totals, and the flag.
size_t scatter_workspace(const Launch *launch) {
  Job job = job_of(launch);
  return sort_bytes(id_lines(job.s)) + (size_t)total_count(job) * sizeof(double) + sizeof(int);
}

Error fill_target(const Launch *launch, const Scatter &s) {
  size_t bytes = (size_t)(s.lines.outer * s.size * s.lines.inner * dtype_size(s.dtype));
  if (bytes == 0 || s.start == s.to) return nullptr;
  if (!s.start) return clear_bytes(launch, s.to, bytes);
  return cuda_error(cudaMemcpyAsync(s.to, s.start, bytes, cudaMemcpyDeviceToDevice,
                                    stream_of(launch->device, launch->stream)));
}

Error scatter(const Launch *launch) {
  Job job = job_of(launch);
  const Array *ids = launch->in[0];
  int64_t count = array_count(launch->in[1]), chunks = total_count(job);
  TRY(fill_target(launch, job.s));
  if (count == 0) return nullptr;
  if (launch->variant == SCATTER_SET && array_count(ids) == 1 && job.s.lines.length == 1) {
    return with_word(dtype_size(job.s.dtype), [&](auto word) {
      return start(launch, write_one<decltype(word)>, grid_for(count), job, count,
                   error_flag_of(launch));
    });
  }
  char *totals = launch->workspace + sort_bytes(id_lines(job.s));
  job.is_refused = (int *)(totals + chunks * sizeof(double));
  TRY(clear_bytes(launch, job.is_refused, sizeof(int)));
  TRY(start(launch, check_ids, grid_for(array_count(ids)), job, array_count(ids),
            error_flag_of(launch)));
  TRY(sort_lines(launch, ids, id_lines(job.s), false, job.s.lines.length, &job.sorted));
  if (launch->variant == SCATTER_SET) {
    return with_word(dtype_size(job.s.dtype), [&](auto word) {
      return start(launch, write_last<decltype(word)>, grid_for(count), job, count);
    });
  }
  return with_wide(launch, [&](auto zero) -> Error {
    using T = decltype(zero);
    TRY(start(launch, total_chunks<T>, grid_for(chunks), job, chunks, (T *)totals));
    return start(launch, add_runs<T>, grid_for(count), job, count, (const T *)totals);
  });
}

__global__ void find_rises(int64_t *out, int64_t total, const int64_t *counts, int64_t count) {
  EACH_ITEM(i, count) {
    int64_t before = i > 0 ? counts[i - 1] : 0;
    if (counts[i] > before && before < total) out[before] = i + 1;
  }
}

Error true_places(const Launch *launch) {
  int64_t count = array_count(launch->in[0]);
  return start(launch, find_rises, grid_for(count), (int64_t *)launch->out->data,
               launch->out->shape[0], (const int64_t *)launch->in[0]->data, count);
}

}  // namespace

extern const Kernel select_kernels[] = {
    {"gather", gather},
    {"scatter", scatter, scatter_workspace},
    {"true_places", true_places},
    {},
};
