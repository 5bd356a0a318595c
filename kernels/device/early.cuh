// From Hopper on, a kernel in a graph can start while those before it still run. That hides the
// time a launch takes, and lets it fetch what no step of the graph writes. Both nvcc and NVRTC read
// this.
#pragma once

// Lets the next kernel start, once every block of this one has.
__device__ __forceinline__ void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernels before have ended. One that starts early must call this before it writes
// anything, or reads what they write.
__device__ __forceinline__ void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
