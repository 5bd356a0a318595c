// Holds the quantised GEMV and GEMM to products of the expanded weight, on a processor that has no
// Lua here. `make test-neon` runs it under qemu. Its argument names the build that must be chosen.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"
#include "core/element.h"
#include "ops/quantized.h"

static Array matrix(DType dtype, int64_t rows, int64_t columns) {
  Array a;
  array_init(&a, dtype, 2, (int64_t[]){rows, columns});
  a.data = calloc((size_t)(rows * columns), (size_t)dtype_size(dtype));
  return a;
}

static void run(const char *name, int inputs, const Array *const *in, Array *out, int type) {
  const Kernel *kernel = cpu_backend()->find(name, FLOAT32);
  Launch launch = {name, .inputs = inputs, .in = in, .out = out, .attr = (double[]){type, 0}};
  launch.workspace = malloc(kernel->workspace ? kernel->workspace(&launch) : 1);
  Error error = kernel->run(&launch);
  free(launch.workspace);
  if (error) exit(printf("%s: %s\n", name, error) > 0);
}

// The largest error, as a share of the sum of the products' sizes. x survives its rounding.
static double product_error(int id, const Array *blocks, const Array *weight, int64_t m) {
  int64_t n = weight->shape[0], k = weight->shape[1];
  Array x = matrix(FLOAT32, m, k), out = matrix(FLOAT32, m, n);
  float *values = (float *)x.data;
  for (int64_t i = 0; i < m * k; i++) {
    values[i] = ldexpf(i % 32 == 5 ? -127.F : (float)(rand() % 255 - 127), (int)(i / 32 % 3) - 7);
  }
  run("quantized_linear", 3, (const Array *[]){&x, NULL, blocks}, &out, id);
  double worst = 0;
  for (int64_t i = 0; i < m * n; i++) {
    double sum = 0, size = 0;
    for (int64_t j = 0; j < k; j++) {
      double product = (double)values[i / n * k + j] * ((float *)weight->data)[i % n * k + j];
      sum += product, size += fabs(product);
    }
    double error = fabs(((float *)out.data)[i] - sum) / size;
    if (!(error <= worst) && worst == worst) worst = error;
  }
  free(x.data), free(out.data);
  return worst;
}

static bool check_type(int id) {
  const WeightType *type = &weight_types[id];
  int64_t n = 37, k = type->values == 1 ? 77 : 3 * type->values;
  Array floats = matrix(FLOAT32, n, k), weight = matrix(FLOAT32, n, k);
  Array blocks = matrix(UINT8, n, k / type->values * type->bytes);
  for (int64_t i = 0; i < n * k; i++) ((float *)floats.data)[i] = (float)rand() / RAND_MAX - 0.5F;
  run("quantize", 1, (const Array *[]){&floats}, &blocks, id);
  run("dequantize", 1, (const Array *[]){&blocks}, &weight, id);
  double squares = 0, step = type->values == 1 ? 1. / 256 : 1. / (type->high - type->low);
  for (int64_t i = 0; i < n * k; i++) {
    squares += pow(((float *)floats.data)[i] - ((float *)weight.data)[i], 2);
  }
  bool is_right = sqrt(squares / (double)(n * k)) < step / sqrt(12);
  for (int64_t m = 1; m <= 14; m++) is_right &= product_error(id, &blocks, &weight, m) < 2e-6;
  if (!is_right) printf("%s is wrong\n", type->name);
  free(floats.data), free(weight.data), free(blocks.data);
  return is_right;
}

int main(int count, char **arguments) {
  DeviceInfo info = {0};
  if (count != 2 || cpu_backend()->open(CPU, &info) || strcmp(info.name, arguments[1]) != 0) {
    printf("the kernels are '%s', and not those asked for\n", info.name);
    return 1;
  }
  bool is_right = true;
  for (int id = 0; id < WEIGHT_TYPES; id++) is_right &= check_type(id);
  if (is_right) printf("%s: all %d types agree\n", info.name, WEIGHT_TYPES);
  return !is_right;
}
