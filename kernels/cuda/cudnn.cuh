// Convolutions through cuDNN 9, which is opened on first use.
#pragma once

#include <memory>

#include "cuda/launch.cuh"
#include "ops/window.h"

struct CudnnPlan;

// Null if there is no cuDNN, or it has no engine that is exact enough.
std::shared_ptr<CudnnPlan> cudnn_plan(const Launch *launch, const Convolution &c);

size_t cudnn_workspace(const CudnnPlan &plan);
Error cudnn_convolve(const Launch *launch, const Convolution &c, CudnnPlan &plan);
