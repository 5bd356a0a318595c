// How the kernels that serve several ops tell them apart.
#pragma once

enum { RMS_NORM, LAYER_NORM };
enum { SOFTMAX, LOG_SOFTMAX };
enum { UNIFORM, NORMAL, WHOLE_UNIFORM };

// cross_entropy's attributes, and the values of its reduction.
enum { LOSS_IGNORE, LOSS_REDUCTION, LOSS_SMOOTHING };
enum { EACH_LOSS, MEAN_LOSS, SUM_LOSS };

// `launch` runs a kernel that was compiled at run time. After these attributes come two for each
// of the kernel's parameters: its kind, and its value or, for a tensor, which input it is.
enum {
  LAUNCH_FUNCTION,
  LAUNCH_BLOCKS,
  LAUNCH_THREADS = 4,
  LAUNCH_SHARED = 7,
  LAUNCH_EARLY,
  LAUNCH_PARAMETERS
};
enum { MOST_PARAMETERS = 32, MOST_PARAMETER_BYTES = 32764 };
// A tiled tensor is a half-precision matrix for TMA. A generated kernel has the same attributes,
// for the fields of its one parameter; there may be any number, and ERROR_FLAG is one more kind.
enum {
  READ_TENSOR,
  TILED_TENSOR,
  WRITTEN_TENSOR,
  INT32_NUMBER,
  INT64_NUMBER,
  FLOAT32_NUMBER,
  FLOAT64_NUMBER,
  ERROR_FLAG
};

// The inputs of `adam` are the learning rate, then these for each parameter.
enum { ADAM_WEIGHT, ADAM_GRAD, ADAM_MEAN, ADAM_SQUARE, ADAM_STEP, ADAM_MASTER, ADAM_INPUTS };
