// CUDA graphs, recorded from a stream, in which a step waits only for the steps that it names.
#pragma once

#include <functional>

#include "cuda/launch.cuh"

extern const Graphs graphs;

// Between these two, `stream_of` gives this thread a stream that no other uses.
void take_capture_stream(Device device);
void return_capture_stream(Device device);

bool is_capturing(const Launch *launch);

// Whether a graph is being recorded, and the next launch will wait for kernels alone.
bool follows_kernels(const Launch *launch);

// Which of `count` ways to do a launch is the fastest, by `runs` of each. `run` queues one, and
// says whether it could.
size_t fastest_of(const Launch *launch, size_t count, int runs,
                  const std::function<bool(size_t)> &run);
