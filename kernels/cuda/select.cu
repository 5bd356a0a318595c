// Gathers, and the places where a mask is true.
#include "cuda/lines.cuh"

namespace {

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
    {"true_places", true_places},
    {},
};
