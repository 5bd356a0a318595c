// Shares a GEMM out among the threads in blocks of the output. Operands that are not `real`
// are converted a block at a time.
#include "ops/matmul.h"

#include "cpu/amx.h"
#include "cpu/panels.h"
#include "cpu/quantized.h"
#include "cpu/share.h"
#include "ops/grouped.h"

enum { SHARED_HEIGHT = 192, SHARED_WIDTH = 192, SHORT_WEIGHT = 1 << 16 };
enum { CONVERTED_SIDE = 384, FLOPS_AN_ELEMENT = 16 };

typedef struct Job {
  const Launch *launch;
  Product p;
  bool converts, is_short;
  int64_t height, width, depth;  // of a block
  int64_t down, across;          // how many blocks
  int64_t cost;
  int64_t packed, scratch;  // reals for each part: those of `gemm`, and all
} Job;

// Cuts smaller blocks, with which one thread can help another, as far as b is not packed much more.
static void cut_for_sharing(Job *job) {
  const Product *p = &job->p;
  Operand a = {NULL, p->a.row, p->a.column}, b = {NULL, p->b.row, p->b.column};
  int64_t panels = ceil_div(p->n, PANEL);
  if (gemm_is_short(p->m, p->k, a, b) && p->n * p->k >= SHORT_WEIGHT &&
      panels >= job->across * job->down) {
    job->is_short = true;
    job->down = 1, job->across = slices_for(p->batch, panels);
    return;
  }
  if (p->k >= SHARED_WIDTH) job->across *= larger(p->n / job->across / SHARED_WIDTH, 1);
  int64_t blocks = p->batch * job->down * job->across;
  job->down *= larger(slices_for(blocks, p->m / job->down / SHARED_HEIGHT), 1);
}

static Job plan(const Launch *launch) {
  Job job = {launch, product_of(launch), launch->in[0]->dtype != COMPUTE};
  const Product *p = &job.p;
  int64_t side = job.converts ? CONVERTED_SIDE : INT32_MAX;
  int64_t parts = parallel_parts(p->batch * p->m * p->n, ceil_div(p->k, FLOPS_AN_ELEMENT));
  job.down = ceil_div(p->m, side);
  job.across = ceil_div(p->n, side);
  // Cuts the longer side by each factor of the threads that the batch leaves idle.
  for (int64_t left = parts / (p->batch * job.down * job.across), factor = 2; left > 1;) {
    if (left % factor != 0) {
      factor++;
      continue;
    }
    *(p->m / job.down >= p->n / job.across ? &job.down : &job.across) *= factor;
    left /= factor;
  }
  if (USES_PANELS && parts > 1 && !job.converts && p->m > FEW_ROWS) cut_for_sharing(&job);
  job.height = ceil_div(p->m, job.down);
  job.width = smaller(p->n, round_up(ceil_div(p->n, job.across), job.is_short ? PANEL : 16));
  job.down = ceil_div(p->m, job.height);
  job.across = ceil_div(p->n, job.width);
  job.depth = larger(1, smaller(p->k, side));
  job.cost = job.height * job.width * ceil_div(p->k + 1, FLOPS_AN_ELEMENT);
  bool takes_dots = gemm_takes_dots(p->m <= FEW_ROWS, p->a.column, p->b.row) && !job.converts;
  job.scratch = job.packed = takes_dots ? 0 : gemm_scratch(job.width, job.depth);
  if (job.converts) job.scratch += job.height * job.width + (job.height + job.width) * job.depth;
  return job;
}

// The block of `x` with `rows` by `columns` elements from `offset` on.
static Operand load_block(real *buffer, const Matrix *x, DType dtype, int64_t offset, int64_t rows,
                          int64_t columns) {
  const char *data = x->data + offset * dtype_size(dtype);
  if (dtype == COMPUTE) return (Operand){(const real *)data, x->row, x->column};
  bool by_rows = x->column == 1;
  int64_t lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
  for (int64_t i = 0; i < lines; i++) {
    tile_read(buffer + i * length, data + i * (by_rows ? x->row : x->column) * dtype_size(dtype),
              dtype, 1, length);
  }
  return by_rows ? (Operand){buffer, columns, 1} : (Operand){buffer, 1, rows};
}

static void multiply_block(const Job *job, int64_t item, real *packed) {
  const Product *p = &job->p;
  Epilogue epilogue = epilogue_of(job->launch);  // with one, there is a single GEMM below
  Multiplier with = {packed, p->m <= FEW_ROWS, NULL, epilogue.out ? &epilogue : NULL};
  real *scratch = packed + job->packed;
  const Array *out = job->launch->out, *bias = job->launch->in[2];
  DType dtype = job->launch->in[0]->dtype;
  int64_t batch = item / (job->down * job->across),
          top = item / job->across % job->down * job->height;
  int64_t left = item % job->across * job->width, corner = (batch * p->m + top) * p->n + left;
  int64_t m = smaller(job->height, p->m - top), n = smaller(job->width, p->n - left);
  if (job->is_short) with.columns_after = p->n - left - n;
  real *c = span_target(scratch, out, corner);
  int64_t c_row = out->dtype == COMPUTE ? p->n : n;
  if (bias && !job->converts && p->k > 0) {
    with.bias = (const real *)bias->data + left;
    bias = NULL;
  }
  bool adds = bias || job->launch->accumulates;
  for (int64_t i = 0; i < m; i++) {
    if (bias) tile_read(c + i * c_row, element_at(bias, left), dtype, 1, n);
    if (!adds && p->k == 0) memset(c + i * c_row, 0, (size_t)n * sizeof *c);
  }
  for (int64_t at = 0; at < p->k; at += job->depth) {
    int64_t k = smaller(job->depth, p->k - at), b_place = job->converts ? m * (n + k) : 0;
    Operand a = load_block(scratch + (job->converts ? m * n : 0), &p->a, dtype,
                           batch * p->a.batch + top * p->a.row + at * p->a.column, m, k);
    Operand b = load_block(scratch + b_place, &p->b, dtype,
                           batch * p->b.batch + at * p->b.row + left * p->b.column, k, n);
    gemm(with, m, n, k, (real)job->launch->attr[0], a, b, adds || at > 0, c, c_row);
  }
  for (int64_t i = 0; i < m; i++) span_store(out, corner + i * p->n, c + i * c_row, n);
}

static void multiply_range(const void *context, int64_t begin, int64_t end, int part) {
  const Job *job = context;
  real none = 0, *scratch = job->scratch ? scratch_of(job->launch, part, job->scratch) : &none;
  for (int64_t item = begin; item < end; item++) multiply_block(job, item, scratch);
}

static size_t blocks_workspace(const Launch *launch) {
  Job job = plan(launch);
  return scratch_bytes(parallel_parts(job.p.batch * job.down * job.across, job.cost), job.scratch);
}

static Error multiply_blocks(const Launch *launch) {
  TRY(gemm_open());
  Job job = plan(launch);
  parallel_share(job.p.batch * job.down * job.across, job.cost, multiply_range, &job);
  return NULL;
}

static const Kernel blocks_kernel = {"matmul", multiply_blocks, blocks_workspace};

static const Kernel *kernel_for(const Launch *launch) {
  if (amx_suits(launch)) return &amx_matmul;
  return quantized_kernels->suits_half(launch) ? &quantized_kernels->half_matmul : &blocks_kernel;
}

static size_t matmul_workspace(const Launch *launch) {
  return kernel_for(launch)->workspace(launch);
}

static Error matmul(const Launch *launch) { return kernel_for(launch)->run(launch); }

static Error check_counts(const Array *counts, int64_t rows) {
  int64_t total = 0;
  for (int64_t group = 0; group < counts->shape[0]; group++) {
    int64_t count = read_integer(counts->data, counts->dtype, group);
    if (count < 0 || count > rows) return fault_message(BAD_COUNT, count, rows);
    total += count;
  }
  return total == rows ? NULL : fault_message(BAD_TOTAL, total, rows);
}

// A group's matrix in a stack of them, or else its rows.
static Array part_of(const Array *a, int64_t group, int64_t first, int64_t count) {
  Array part = *a;
  part.data += (a->ndim == 3 ? group : first) * a->stride[0] * dtype_size(a->dtype);
  part.ndim = 2;
  for (int d = 0; d < 2; d++) {
    part.shape[d] = size_back(a, 2 - d);
    part.stride[d] = stride_back(a, 2 - d);
  }
  if (a->ndim == 2) part.shape[0] = count;
  return part;
}

static Array transpose_of(Array a) {
  Array t = a;
  for (int d = 0; d < 2; d++) t.shape[d] = a.shape[1 - d], t.stride[d] = a.stride[1 - d];
  return t;
}

// The most that `plan` could ask for any group.
static size_t grouped_workspace(const Launch *launch) {
  const Array *x = launch->in[0];
  int64_t depth = larger(1, x->shape[launch->variant == GROUPED_ROWS ? 1 : 0]);
  int64_t converted = x->dtype == COMPUTE ? 0 : 3 * CONVERTED_SIDE * CONVERTED_SIDE;
  size_t most =
      scratch_bytes(cpu_threads(), gemm_scratch(size_back(launch->out, 1), depth) + converted);
  return x->dtype == BFLOAT16 && amx_most_workspace() > most ? amx_most_workspace() : most;
}

// The groups take turns, each with all the threads.
static Error grouped_matmul(const Launch *launch) {
  const Array *counts = launch->in[2];
  TRY(check_counts(counts, launch->in[0]->shape[0]));
  for (int64_t group = 0, first = 0, count; group < counts->shape[0]; group++, first += count) {
    count = read_integer(counts->data, counts->dtype, group);
    Array a = part_of(launch->in[0], group, first, count);
    Array b = part_of(launch->in[1], group, first, count);
    Array out = part_of(launch->out, group, first, count);
    if (launch->variant == GROUPED_DEPTH) a = transpose_of(a);
    Launch one = *launch;
    one.variant = PLAIN_B;
    one.in = (const Array *[]){&a, &b, NULL};
    one.out = &out;
    one.attr = (double[]){1, out.dtype};
    if (array_count(&out) == 0) continue;
    const Kernel *kernel = amx_suits(&one) ? &amx_matmul : &blocks_kernel;
    if (kernel->workspace(&one) > grouped_workspace(launch))
      return fail("the scratch is too small");
    TRY(kernel->run(&one));
  }
  return NULL;
}

const Kernel BUILT(matmul_kernels)[] = {
    {"matmul", matmul, matmul_workspace},
    {"grouped_matmul", grouped_matmul, grouped_workspace},
    {0},
};
