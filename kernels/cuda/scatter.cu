// Scatters. Each place is written by one thread, so there are no races, and sums have a fixed
// order.
#include "cuda/lines.cuh"
#include "cuda/row_sums.cuh"

namespace {

Lines id_lines(const Scatter &s) { return s.shares ? Lines{1, s.lines.length, 1} : s.lines; }

Error fill_target(const Launch *launch, const Scatter &s) {
  size_t bytes = (size_t)(s.lines.outer * s.size * s.lines.inner * dtype_size(s.dtype));
  if (bytes == 0 || s.start == s.to) return nullptr;
  if (!s.start) return clear_bytes(launch, s.to, bytes);
  return cuda_error(cudaMemcpyAsync(s.to, s.start, bytes, cudaMemcpyDeviceToDevice,
                                    stream_of(launch->device, launch->stream)));
}

// Of the ids that name one place, the last must win. They meet in a hash table, whose slot for that
// place keeps the highest of their positions, from 1. The winner does not depend on timing.
struct Claims {
  using Slot = unsigned long long;
  Span ids;
  Divider inner, length;  // of the ids' lines
  int64_t size;
  Slot *slots;  // after them comes one that a bad id sets; nothing is then written
  int bits;     // 0 if each line has one id

  explicit Claims(const Scatter &s, char *workspace)
      : ids{(char *)s.ids, s.id_dtype},
        inner(id_lines(s).inner),
        length(s.lines.length),
        size(s.size),
        slots((Slot *)workspace),
        bits(0) {
    int64_t count = id_lines(s).outer * length.by * inner.by;
    while (length.by > 1 && (int64_t)1 << bits < 2 * count) bits++;
  }

  size_t bytes() const { return (((size_t)1 << bits) + 1) * sizeof(Slot); }
  INLINE Slot &is_refused() const { return slots[(int64_t)1 << bits]; }
  INLINE int64_t id(int64_t i) const { return read_integer(ids.data, ids.dtype, i); }

  INLINE int64_t place_of(int64_t i) const {
    int64_t line = i, column = inner.split(line);
    return (length.quotient(line) * size + id(i) - 1) * inner.by + column;
  }

  // The slot for the place of id `i`. `look` gives the holder of a slot, or 0 once it is taken.
  template <typename Look>
  INLINE Slot *find(int64_t i, Look look) const {
    int64_t place = place_of(i);
    for (uint64_t at = place * 0x9e3779b97f4a7c15 >> (64 - bits);; at++) {
      Slot *slot = slots + (at & (((uint64_t)1 << bits) - 1)), holder = look(slot);
      if (holder == 0 || holder == i + 1 || place_of(holder - 1) == place) return slot;
    }
  }

  INLINE void claim(int64_t i) const {
    atomicMax(find(i, [&](Slot *slot) { return atomicCAS(slot, 0, i + 1); }), i + 1);
  }

  INLINE bool wins(int64_t i) const {
    return bits == 0 || *find(i, [](Slot *slot) { return *slot; }) == i + 1;
  }
};

__global__ void claim_places(Claims claims, int64_t count, ErrorFlag flag) {
  EACH_ITEM(i, count) {
    if (!flag.admits(claims.id(i), claims.size)) {
      claims.is_refused() = 1;
    } else if (claims.bits > 0) {
      claims.claim(i);
    }
  }
}

enum { WORDS_A_THREAD = 4 };

// A row has `inner` words, and a thread those of them that are `span` apart. One id, as in a write
// to a cache, needs no claims, and is checked here.
template <typename Word>
__global__ void write_winners(Scatter s, Claims claims, int64_t inner, Divider span, int64_t count,
                              ErrorFlag flag) {
  if (claims.slots ? claims.is_refused() : !flag.admits(claims.id(0), s.size)) return;
  EACH_ITEM(item, count) {
    int64_t row = item, column = span.split(row), outer = row, i = claims.length.split(outer);
    if (!s.shares) i = item;
    if (!claims.wins(i)) continue;
    const Word *from = (const Word *)s.source + row * inner;
    Word *to = (Word *)s.to + (outer * s.size + claims.id(i) - 1) * inner, words[WORDS_A_THREAD];
    UNROLL for (int k = 0; k < WORDS_A_THREAD; k++) {
      if (column + k * span.by < inner) words[k] = from[column + k * span.by];
    }
    UNROLL for (int k = 0; k < WORDS_A_THREAD; k++) {
      if (column + k * span.by < inner) to[column + k * span.by] = words[k];
    }
  }
}

Error write_last(const Launch *launch, const Scatter &s) {
  int64_t id_count = array_count(launch->in[0]), size = dtype_size(s.dtype);
  Claims claims(s, id_count > 1 ? launch->workspace : nullptr);
  ErrorFlag flag = error_flag_of(launch);
  if (claims.slots) {
    TRY(clear_bytes(launch, claims.slots, claims.bytes()));
    TRY(start(launch, claim_places, grid_for(id_count), claims, id_count, flag));
  }
  uint64_t low_bits =
      16 | (s.shares ? s.lines.inner * size : size) | (uintptr_t)s.to | (uintptr_t)s.source;
  int bytes = (int)(low_bits & -low_bits);
  int64_t inner = s.lines.inner * size / bytes;
  int64_t span = s.shares && inner >= WARP ? ceil_div(inner, WORDS_A_THREAD) : inner;
  int64_t count = s.lines.outer * s.lines.length * span;
  return with_word(bytes, [&](auto word) {
    return start(launch, write_winners<decltype(word)>, grid_for(count), s, claims, inner,
                 Divider(span), count, flag);
  });
}

// A scatter whose ids have been sorted. A long run is combined through the totals of the whole
// chunks of sorted entries that it covers.
struct Job {
  Scatter s;
  const Entry *sorted;
  int *is_refused;  // set by a bad id; nothing is then written
  int64_t chunk, chunks;
  Divider inner, length;
  int variant;
};

template <typename T>
__device__ T combine(const Job &job, T total, T x) {
  if (job.variant == SCATTER_ADD) return total + x;
  return job.variant == SCATTER_MUL ? total * x : greater(total, x);
}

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
    T total = source_at<T>(job, line, first);
    for (int64_t i = first + 1; i < first + job.chunk; i++) {
      total = combine(job, total, source_at<T>(job, line, i));
    }
    totals[item] = total;
  }
}

template <typename T>
__global__ void combine_runs(Job job, int64_t count, const T *totals) {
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
      T x = leaps ? totals[line.totals + i / job.chunk * job.inner.by] : source_at<T>(job, line, i);
      total = combine(job, total, x);
      i += leaps ? job.chunk : 1;
    }
    write_wide(job.s.to, job.s.dtype, at, total);
  }
}

Job job_of(const Scatter &s) {
  int64_t chunk = balanced_chunk(s.lines.length, 64), chunks = s.lines.length / chunk;
  return {s, nullptr, nullptr, chunk, chunks, Divider(s.lines.inner), Divider(s.lines.length)};
}

int64_t total_count(const Job &job) { return job.s.lines.outer * job.chunks * job.s.lines.inner; }

// The workspace holds the sorted ids, the chunks' totals, and the flag.
Error combine_in_order(const Launch *launch, const Scatter &s) {
  Job job = job_of(s);
  job.variant = launch->variant;
  const Array *ids = launch->in[0];
  int64_t count = array_count(launch->in[1]), chunks = total_count(job);
  char *totals = launch->workspace + sort_bytes(id_lines(s));
  job.is_refused = (int *)(totals + chunks * sizeof(double));
  TRY(clear_bytes(launch, job.is_refused, sizeof(int)));
  TRY(start(launch, check_ids, grid_for(array_count(ids)), job, array_count(ids),
            error_flag_of(launch)));
  TRY(sort_lines(launch, ids, id_lines(s), false, s.lines.length, &job.sorted));
  return with_wide(launch, [&](auto zero) -> Error {
    using T = decltype(zero);
    TRY(start(launch, total_chunks<T>, grid_for(chunks), job, chunks, (T *)totals));
    return start(launch, combine_runs<T>, grid_for(count), job, count, (const T *)totals);
  });
}

// `sum_rows` visits every row of the target, which does not pay for a few ids among very many.
bool adds_rows(const Launch *launch, const Scatter &s) {
  constexpr int SPARSEST = 64;
  return launch->variant == SCATTER_ADD && s.shares && array_count(launch->in[1]) > 0 &&
         s.size <= SPARSEST * s.lines.length && larger(s.size, s.lines.length) < INT32_MAX;
}

RowSums sums_of(const Launch *launch, const Scatter &s) {
  RowSums sums = {launch->in[0], {}, s.lines, s.size, s.to, s.start};
  int64_t shape[] = {s.lines.outer * s.lines.length, s.lines.inner};
  array_init(&sums.source, s.dtype, 2, shape);
  sums.source.data = (char *)s.source;
  return sums;
}

size_t scatter_workspace(const Launch *launch) {
  Scatter s = scatter_of(launch);
  if (launch->variant == SCATTER_SET) return Claims(s, nullptr).bytes();
  if (adds_rows(launch, s)) return row_sums_workspace(launch, sums_of(launch, s));
  return sort_bytes(id_lines(s)) + (size_t)total_count(job_of(s)) * sizeof(double) + sizeof(int);
}

Error scatter(const Launch *launch) {
  Scatter s = scatter_of(launch);
  if (adds_rows(launch, s)) return sum_rows(launch, sums_of(launch, s));
  TRY(fill_target(launch, s));
  if (array_count(launch->in[1]) == 0) return nullptr;
  return launch->variant == SCATTER_SET ? write_last(launch, s) : combine_in_order(launch, s);
}

}  // namespace

extern const Kernel scatter_kernels[] = {{"scatter", scatter, scatter_workspace}, {}};
