// CUDA graphs, recorded from a stream, in which a step waits only for the steps that it names.
#pragma once

#include "cuda/launch.cuh"

extern const Graphs graphs;

// Between these two, `stream_of` gives this thread a stream that no other uses.
void take_capture_stream(Device device);
void return_capture_stream(Device device);

bool is_capturing(const Launch *launch);

// Whether a graph is being recorded, and the next launch will wait for kernels alone.
bool follows_kernels(const Launch *launch);
