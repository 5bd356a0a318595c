// CUDA graphs, recorded from a stream, in which a step waits only for the steps that it names.
#pragma once

#include "cuda/launch.cuh"

extern const Graphs graphs;

bool is_capturing(const Launch *launch);
