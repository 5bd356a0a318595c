// Factorisations, and solving with them. The operands of a call have the same batch dimensions.
#include "ops/linalg.h"

#include "ops/infer.h"

// LAPACK and cuSOLVER count in 32 bits, and their spectral methods need several squares of scratch.
enum { LARGEST_SPECTRUM = 20000 };

// Declares an output with the batch of the first input, and then `rank` more dimensions.
static Array *add_batch(Call *call, DType dtype, int rank, int64_t rows, int64_t columns) {
  Array shape = *input(call, 0);
  shape.shape[shape.ndim - 2] = rows;
  shape.shape[shape.ndim - 1] = columns;
  return add_output(call, dtype, shape.ndim - 2 + rank, shape.shape);
}

static void add_vectors(Call *call, DType dtype, int64_t size) {
  add_batch(call, dtype, 1, size, 1);
}

static void turn_to_columns(Array *a) {
  a->stride[a->ndim - 2] = 1;
  a->stride[a->ndim - 1] = larger(size_back(a, 2), 1);
}

static void add_matrices(Call *call, DType dtype, int64_t rows, int64_t columns) {
  turn_to_columns(add_batch(call, dtype, 2, rows, columns));
}

static Error need_few(int64_t rows, int64_t columns) {
  if ((double)rows * (double)columns <= INT32_MAX) return NULL;
  return fail("a matrix of %" PRId64 " x %" PRId64 " is too large; the limit is 2^31 - 1 elements",
              rows, columns);
}

static Error want_matrices(Call *call, int i) {
  const Array *a = input(call, i);
  const char *name = call->op->input.names[i];
  TRY(need_dims(call, i, 2));
  if (dtype_real(a->dtype) != FLOAT32 && dtype_real(a->dtype) != FLOAT64) {
    return fail("%s is %s; it must be float32, float64, complex64 or complex128", name,
                dtype_name(a->dtype));
  }
  TRY(need_few(size_back(a, 2), size_back(a, 1)));
  return matrices_of(a, 2).step < 0 ? want_contiguous(call, i) : NULL;
}

static Error want_squares(Call *call) {
  TRY(want_matrices(call, 0));
  const Array *a = input(call, 0);
  if (size_back(a, 1) == size_back(a, 2)) return NULL;
  return fail("%s has shape %s; its matrices must be square", call->op->input.names[0], SHAPE(a));
}

static Error want_columns(Call *call, int i) {
  Array layout = *input(call, i);
  Matrices m = matrices_of(&layout, 2);
  if (is_column_major(&m)) return NULL;
  array_init(&layout, layout.dtype, layout.ndim, layout.shape);
  turn_to_columns(&layout);
  return convert_input(call, i, &layout);
}

// Checks input `i` as right-hand sides for the first input, and declares the solutions.
static Error add_solutions(Call *call, int i) {
  Array shape = *input(call, 0);
  if (call->in[i]) {
    TRY(want_matrices(call, i));
    const Array *b = input(call, i);
    if (b->dtype != shape.dtype) {
      return fail("the operands are %s and %s; they must have one dtype", dtype_name(shape.dtype),
                  dtype_name(b->dtype));
    }
    shape.shape[shape.ndim - 1] = size_back(b, 1);
    TRY(need_shape(call, i, &shape));
  }
  add_matrices(call, shape.dtype, size_back(&shape, 2), size_back(&shape, 1));
  return NULL;
}

static Error want_pivots(Call *call, int i) {
  if (input(call, i)->dtype != INT32)
    return fail("pivots is %s; it must be int32", dtype_name(input(call, i)->dtype));
  Matrices pivots = matrices_of(input(call, i), 1);
  return pivots.step < 0 || !is_column_major(&pivots) ? want_contiguous(call, i) : NULL;
}

static Error infer_lu(Call *call) {
  TRY(want_matrices(call, 0));
  Matrices a = matrices_of(input(call, 0), 2);
  add_matrices(call, a.dtype, a.rows, a.columns);
  add_vectors(call, INT32, smaller(a.rows, a.columns));
  return NULL;
}

// Where each of `rows` rows comes from, once the pivots' exchanges are made.
static Error infer_pivot_order(Call *call) {
  TRY(need_dims(call, 0, 1));
  TRY(want_pivots(call, 0));
  Array shape = *input(call, 0);
  if (!(call->attr[0] >= (double)size_back(&shape, 1) && call->attr[0] <= INT32_MAX))
    return fail("pivots of shape %s do not fit %.14g rows", SHAPE(&shape), call->attr[0]);
  shape.shape[shape.ndim - 1] = (int64_t)call->attr[0];
  add_output(call, INT64, shape.ndim, shape.shape);
  call->compute = FLOAT32;
  return NULL;
}

// With no right-hand sides, they are the identity's columns.
static Error infer_factored_solve(Call *call) {
  TRY(want_squares(call));
  TRY(want_columns(call, 0));
  Array lines = *input(call, 0);
  lines.ndim--;
  TRY(need_shape(call, 1, &lines));
  TRY(want_pivots(call, 1));
  return add_solutions(call, 2);
}

static Error infer_solve_triangular(Call *call) {
  TRY(want_squares(call));
  Matrices turned = matrices_transposed(matrices_of(input(call, 0), 2));
  if (!is_column_major(&turned)) TRY(want_columns(call, 0));
  return add_solutions(call, 1);
}

static Error infer_square(Call *call) {
  TRY(want_squares(call));
  const Array *a = input(call, 0);
  add_matrices(call, a->dtype, size_back(a, 1), size_back(a, 1));
  return NULL;
}

static Error infer_ldl_factor(Call *call) {
  TRY(infer_square(call));
  add_vectors(call, INT32, size_back(input(call, 0), 1));
  return NULL;
}

// Squares each matrix as many times over as its count says.
static Error infer_squarings(Call *call) {
  TRY(infer_square(call));
  Array batch = *input(call, 0);
  batch.ndim -= 2;
  TRY(need_shape(call, 1, &batch));
  TRY(want_dtype(call, 1, INT32));
  return want_contiguous(call, 1);
}

// A matrix with no elements has no complete factors here: they are identities, which need no
// kernel.
static Error infer_qr(Call *call) {
  TRY(want_matrices(call, 0));
  Matrices a = matrices_of(input(call, 0), 2);
  int64_t inner = smaller(a.rows, a.columns);
  if (call->op->variant == QR_REFLECTORS) {
    add_matrices(call, a.dtype, a.rows, a.columns);
    add_vectors(call, a.dtype, inner);
    return NULL;
  }
  if (call->attr[0] != 0 && inner > 0) inner = a.rows;
  add_matrices(call, a.dtype, a.rows, inner);
  add_matrices(call, a.dtype, inner, a.columns);
  return need_few(a.rows, inner);
}

static Error need_small_spectrum(int64_t size) {
  if (size <= LARGEST_SPECTRUM) return NULL;
  return fail("%" PRId64 " values are too many for one matrix; the limit is %d", size,
              LARGEST_SPECTRUM);
}

static Error infer_svd(Call *call) {
  TRY(want_matrices(call, 0));
  Matrices a = matrices_of(input(call, 0), 2);
  int64_t inner = smaller(a.rows, a.columns);
  TRY(need_small_spectrum(inner));
  add_vectors(call, dtype_real(a.dtype), inner);
  if (call->op->output.count == 1) return NULL;
  bool is_full = call->attr[0] != 0 && inner > 0;
  Array *u = add_batch(call, a.dtype, 2, a.rows, is_full ? a.rows : inner);
  Array *vh = add_batch(call, a.dtype, 2, is_full ? a.columns : inner, a.columns);
  if (a.rows >= a.columns) {  // see `Singular`
    turn_to_columns(u);
    turn_to_columns(vh);
  }
  int64_t longer = larger(a.rows, a.columns);
  return need_few(longer, is_full ? longer : inner);
}

static Error add_spectrum(Call *call, DType values, DType vectors) {
  TRY(want_squares(call));
  int64_t size = size_back(input(call, 0), 1);
  add_vectors(call, values, size);
  if (call->op->output.count == 2) add_matrices(call, vectors, size, size);
  return need_small_spectrum(size);
}

static Error infer_eigh(Call *call) {
  return add_spectrum(call, call->compute, input(call, 0)->dtype);
}

static Error infer_eig(Call *call) {
  DType dtype = call->compute == FLOAT64 ? COMPLEX128 : COMPLEX64;
  return add_spectrum(call, dtype, dtype);
}

enum { FACTORS = TAKES_COMPLEX | EVERY_OUTPUT, ITERATES = FACTORS | NO_GRAPH };

Op linalg_ops[] = {
    {"lu", "a", "", "lu pivots", infer_lu, TAKES_COMPLEX},
    {"lu_factor", "a", "", "lu pivots", infer_lu, TAKES_COMPLEX, "lu", LU_REGULAR},
    {"pivot_order", "pivots", "rows", "out", infer_pivot_order, NO_GRADIENT},
    {"lu_solve", "lu pivots b", "adjoint?", "x", infer_factored_solve, TAKES_COMPLEX},
    // In these two the gradient goes straight to `a`, whose factors they are given.
    {"solve", "lu pivots b a", "adjoint?", "x", infer_factored_solve, TAKES_COMPLEX, "lu_solve"},
    {"inv", "lu pivots b? a", "adjoint?", "x", infer_factored_solve, TAKES_COMPLEX, "lu_solve"},
    {"solve_triangular", "a b", "upper? unit?", "x", infer_solve_triangular, TAKES_COMPLEX},
    {"cholesky", "a", "", "l", infer_square, TAKES_COMPLEX},
    {"ldl_factor", "a", "hermitian?", "ld pivots", infer_ldl_factor, TAKES_COMPLEX | NO_GRAPH},
    {"ldl_solve", "ld pivots b", "hermitian?", "x", infer_factored_solve, TAKES_COMPLEX},
    {"qr", "a", "complete?", "q r", infer_qr, FACTORS},
    {"geqrf", "a", "", "reflectors tau", infer_qr, FACTORS, "qr", QR_REFLECTORS},
    {"svd", "a", "full?", "s u vh", infer_svd, ITERATES},
    {"svdvals", "a", "", "s", infer_svd, ITERATES, "svd"},
    {"eigh", "a", "", "w v", infer_eigh, ITERATES},
    {"eigvalsh", "a", "", "w", infer_eigh, ITERATES, "eigh"},
    {"eig", "a", "", "w v", infer_eig, ITERATES},
    {"eigvals", "a", "", "w", infer_eig, ITERATES, "eig"},
    {"squarings", "a counts", "", "out", infer_squarings, ITERATES},
    {0},
};
