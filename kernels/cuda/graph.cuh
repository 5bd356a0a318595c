// CUDA graphs, recorded from a stream, in which a step waits only for the steps that it names.
#pragma once

#include "cuda/launch.cuh"

extern const Graphs graphs;

bool is_capturing(const Launch *launch);

// Whether a graph is being recorded, and the next launch will wait for kernels alone.
bool follows_kernels(const Launch *launch);
