// Fourier transforms over the last `rank` dimensions, times `scale`.
#include "ops/fft.h"

#include "ops/infer.h"

static Error check_transform(const Call *call, bool takes_complex) {
  const Array *x = input(call, 0);
  double rank = call->attr[0];
  if (dtype_real(x->dtype) > FLOAT64 || dtype_is_complex(x->dtype) != takes_complex)
    return fail("x is %s; it must be %s", dtype_name(x->dtype),
                takes_complex ? "complex" : "float32 or float64");
  if (!(rank >= 1 && rank <= FFT_MOST_DIMS && rank == (int)rank))
    return fail("the rank must be from 1 to %d", FFT_MOST_DIMS);
  TRY(need_dims(call, 0, (int)rank));
  for (int back = 1; back <= rank; back++) {
    if (size_back(x, back) == 0) return fail("a transformed dimension of %s is empty", SHAPE(x));
  }
  return NULL;
}

// Whether the batch lies before and after the transformed dimensions, as `Fft` describes. A GPU's
// library takes it on one side only.
static bool lies_in_order(const Call *call) {
  const Array *x = input(call, 0);
  int64_t inner = 0, reach = 0;
  for (int back = 1; back <= call->attr[0]; back++) {
    if (size_back(x, back) == 1) continue;
    if (!inner) inner = reach = stride_back(x, back);
    if (stride_back(x, back) != reach) return false;
    reach *= size_back(x, back);
  }
  bool is_one_sided = inner <= 1 || reach == array_count(x);
  return array_is_dense(x) && (is_one_sided || device_has_host_memory(call->device));
}

static Error infer_rfft(Call *call) {
  TRY(check_transform(call, false));
  Array x = *input(call, 0);
  array_init(&x, x.dtype, x.ndim, x.shape);
  // A GPU reads the real numbers in pairs.
  bool is_aligned = (uintptr_t)input(call, 0)->data % (2 * (size_t)dtype_size(x.dtype)) == 0;
  if (!is_aligned && !device_has_host_memory(call->device)) TRY(convert_input(call, 0, &x));
  if (call->op->variant == REAL_TO_HALF) x.shape[x.ndim - 1] = x.shape[x.ndim - 1] / 2 + 1;
  add_output(call, dtype_promote(x.dtype, COMPLEX64), x.ndim, x.shape);
  return want_contiguous(call, 0);
}

static Error infer_fft(Call *call) {
  if (!dtype_is_complex(input(call, 0)->dtype)) return infer_rfft(call);
  TRY(check_transform(call, true));
  if (!lies_in_order(call)) TRY(want_contiguous(call, 0));
  Array *out = add_view(call);  // a new tensor, in the same order
  if (device_has_host_memory(call->device)) return NULL;
  int first = out->ndim - (int)call->attr[0];
  int64_t points = 1, inner = 1;
  for (int d = first; d < out->ndim; d++) {
    points *= out->shape[d];
    if (out->shape[d] > 1) inner = out->stride[d];
  }
  for (int d = 0; inner > 1 && d < out->ndim; d++)
    out->stride[d] = d < first ? out->stride[d] * points : out->stride[d] / inner;
  return NULL;
}

// The real part of the transform of the Hermitian whole. So whatever breaks the symmetry at
// frequencies 0 and length / 2 has no effect.
static Error infer_irfft(Call *call) {
  TRY(check_transform(call, true));
  Array x = *input(call, 0);
  double length = call->attr[3], even = 2 * (double)(size_back(&x, 1) - 1);
  if (length < 1 || (length != even && length != even + 1))
    return fail("shape %s is not half of a length of %.14g", SHAPE(&x), length);
  x.shape[x.ndim - 1] = (int64_t)length;
  add_output(call, dtype_real(x.dtype), x.ndim, x.shape);
  return want_contiguous(call, 0);
}

#define RECORD(name, attrs, infer, kind) \
  { name, "x", attrs, "out", infer, TAKES_COMPLEX, .kernel = "fft", .variant = (kind) }

Op fft_ops[] = {
    RECORD("fft", "rank scale inverse?", infer_fft, COMPLEX_FFT),
    RECORD("rfft", "rank scale inverse?", infer_rfft, REAL_TO_HALF),
    RECORD("irfft", "rank scale inverse? length", infer_irfft, HALF_TO_REAL),
    {0},
};
