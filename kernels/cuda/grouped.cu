// GEMMs over groups of rows. One block turns the counts into shares of the work, and neap's own
// GEMM kernels take those, so the host never reads a count.
#include "cuda/gemm.cuh"

extern "C" {
#include "ops/grouped.h"
}

namespace {

// A group has a share for each square down its rows. Those of group g start at its first row's
// square plus g, which leaves room for all before them.
__device__ void share_rows(Share *shares, int group, int first, int past) {
  int slot = first / GEMM_SIDE;
  for (int64_t row = first; slot <= past / GEMM_SIDE; slot++, row += GEMM_SIDE) {
    shares[slot + group] = {group, (int)smaller(row, past), (int)larger(past - row, 0)};
  }
}

// A thread has one group of each batch. Whatever the counts are, the shares cover each row once.
__global__ void share_out(Span counts, int groups, int rows, int variant, Share *shares,
                          ErrorFlag flag) {
  __shared__ int sizes[BLOCK];
  int64_t total = 0;
  for (int64_t batch = 0; batch < groups; batch += BLOCK) {
    int members = (int)smaller(BLOCK, groups - batch), me = threadIdx.x, rank = 0;
    int64_t count = me < members ? read_integer(counts.data, counts.dtype, batch + me) : 0;
    if (count < 0 || count > rows) flag.raise(BAD_COUNT, count, rows);
    count = larger(0, smaller(count, rows));
    __syncthreads();
    sizes[me] = (int)count;
    __syncthreads();
    int64_t before = total;
    for (int i = 0; i < members; i++) {
      total += sizes[i];
      before += i < me ? sizes[i] : 0;
      rank += sizes[i] > count || (sizes[i] == count && i < me);
    }
    if (me >= members) continue;
    int group = (int)batch + me, first = (int)smaller(before, rows);
    int past = group == groups - 1 ? rows : (int)smaller(before + count, rows);
    if (variant == GROUPED_ROWS) share_rows(shares, group, first, past);
    // The deepest sums go first, so that the card is not left waiting for one of them.
    if (variant == GROUPED_DEPTH) shares[batch + rank] = {group, first, past - first};
  }
  if (threadIdx.x == 0 && total != rows) flag.raise(BAD_TOTAL, total, rows);
}

Gemm gemm_of(const Launch *launch) {
  const Array *x = launch->in[0], *other = launch->in[1];
  Product p = {launch->in[2]->shape[0], x->shape[0], size_back(other, 1), x->shape[1]};
  read_matrix(x, &p.a);
  read_matrix(other, &p.b);
  bool cuts_rows = launch->variant == GROUPED_ROWS;
  if (!cuts_rows) std::swap(p.m, p.k);
  Gemm gemm(launch, p);
  gemm.a.is_k_across = gemm.cuts_rows = cuts_rows;
  gemm.shares = (const Share *)launch->workspace;
  if (cuts_rows) gemm.squares_down = p.m / GEMM_SIDE + p.batch;
  return gemm;
}

size_t share_bytes(const Gemm &gemm) {
  return round_up((gemm.cuts_rows ? gemm.squares_down : gemm.batch) * sizeof(Share), 256);
}

size_t grouped_workspace(const Launch *launch) {
  Gemm gemm = gemm_of(launch);
  return share_bytes(gemm) + (has_tensor_cores(launch) ? half_gemm_workspace(gemm) : 0);
}

Error grouped_matmul(const Launch *launch) {
  Gemm gemm = gemm_of(launch);
  ErrorFlag flag = error_flag_of(launch);
  flag.op = "grouped_matmul";
  TRY(start(launch, share_out, {1}, span_of(launch->in[2]), gemm.batch, launch->in[0]->shape[0],
            launch->variant, (Share *)launch->workspace, flag));
  if (is_hopper_grouped(launch, gemm)) return hopper_grouped(launch, gemm);
  if (!has_tensor_cores(launch)) return plain_gemm(launch, gemm);
  return half_gemm(launch, gemm, launch->workspace + share_bytes(gemm));
}

}  // namespace

extern const Kernel grouped_kernels[] = {{"grouped_matmul", grouped_matmul, grouped_workspace}, {}};
