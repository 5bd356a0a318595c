// Rows out of a table, and sums of rows into one.
#include "cuda/row_group.cuh"
#include "cuda/row_sums.cuh"

namespace {

template <typename Unit>
__global__ void look_up(Span ids, RowFinder table, int64_t rows, Unit *out, int64_t items,
                        Divider per_row, ErrorFlag flag) {
  EACH_ITEM(item, items) {
    int64_t i = item, at = per_row.split(i), id = read_integer(ids.data, ids.dtype, i);
    out[item] = flag.admits(id, rows) ? ((const Unit *)table[id - 1].data)[at] : Unit();
  }
}

template <typename Unit>
Error look_up_by(const Launch *launch) {
  const Array *table = launch->in[1];
  int64_t per_row = table->shape[1] * dtype_size(table->dtype) / sizeof(Unit);
  int64_t items = array_count(launch->in[0]) * per_row;
  return start(launch, look_up<Unit>, grid_for(items), span_of(launch->in[0]), RowFinder(table),
               table->shape[0], (Unit *)launch->out->data, items, Divider(per_row),
               error_flag_of(launch));
}

Error embedding(const Launch *launch) {
  const Array *table = launch->in[1];
  uint64_t low_bits =
      (uintptr_t)table->data | (table->shape[1] | table->stride[0]) * dtype_size(table->dtype);
  if (low_bits % 16 == 0) return look_up_by<uint4>(launch);
  return low_bits % 4 == 0 ? look_up_by<uint32_t>(launch) : look_up_by<uint8_t>(launch);
}

RowSums sums_of(const Launch *launch) {
  const Array *ids = launch->in[0], *out = launch->out;
  return {ids,           *launch->in[1], {1, array_count(ids), out->shape[1]},
          out->shape[0], out->data,      launch->accumulates ? out->data : nullptr};
}

size_t backward_workspace(const Launch *launch) {
  return row_sums_workspace(launch, sums_of(launch));
}

Error embedding_backward(const Launch *launch) { return sum_rows(launch, sums_of(launch)); }

}  // namespace

extern const Kernel embedding_kernels[] = {
    {"embedding", embedding}, {"embedding_backward", embedding_backward, backward_workspace}, {}};
