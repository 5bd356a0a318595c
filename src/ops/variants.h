// How the kernels that serve several ops tell them apart.
#pragma once

enum { RMS_NORM, LAYER_NORM };
enum { SOFTMAX, LOG_SOFTMAX };
enum { UNIFORM, NORMAL, WHOLE_UNIFORM };

// cross_entropy's attributes, and the values of its reduction.
enum { LOSS_IGNORE, LOSS_REDUCTION, LOSS_SMOOTHING };
enum { EACH_LOSS, MEAN_LOSS, SUM_LOSS };

// The inputs of `adam` are the learning rate, then these for each parameter.
enum { ADAM_WEIGHT, ADAM_GRAD, ADAM_MEAN, ADAM_SQUARE, ADAM_STEP, ADAM_MASTER, ADAM_INPUTS };
