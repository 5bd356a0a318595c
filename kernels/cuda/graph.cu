#include <algorithm>
#include <vector>

#include "cuda/graph.cuh"

namespace {

using Nodes = std::vector<cudaGraphNode_t>;

// For each step so far, the nodes that end it.
thread_local std::vector<Nodes> ends;
thread_local bool has_steps;

Error begin(Device device, int stream) {
  ends.clear();
  has_steps = false;
  take_capture_stream(device);
  cudaError_t status =
      cudaStreamBeginCapture(stream_of(device, stream), cudaStreamCaptureModeRelaxed);
  if (status) return_capture_stream(device);
  return cuda_error(status);
}

// The nodes that the stream's next launch will follow. There are none unless it is being recorded.
Error find_last(cudaStream_t queue, Nodes &nodes) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t *last = nullptr;
  size_t count = 0;
  TRY(cuda_error(cudaStreamGetCaptureInfo(queue, &status, nullptr, nullptr, &last,
#if CUDART_VERSION >= 13000
                                          nullptr,
#endif
                                          &count)));
  if (status == cudaStreamCaptureStatusActive) nodes.assign(last, last + count);
  return nullptr;
}

Error step(Device device, int stream, int count, const int *follows) {
  cudaStream_t queue = stream_of(device, stream);
  Nodes last;
  TRY(find_last(queue, last));
  if (has_steps) ends.push_back(last);
  has_steps = true;
  Nodes before;
  for (int i = 0; i < count; i++) {
    before.insert(before.end(), ends[follows[i]].begin(), ends[follows[i]].end());
  }
  std::sort(before.begin(), before.end());
  before.erase(std::unique(before.begin(), before.end()), before.end());
  return cuda_error(cudaStreamUpdateCaptureDependencies(queue, before.data(),
#if CUDART_VERSION >= 13000
                                                        nullptr,
#endif
                                                        before.size(),
                                                        cudaStreamSetCaptureDependencies));
}

Error end(Device device, int stream, void **out) {
  // The stream must end behind every step that no other follows; behind all of them will do.
  std::vector<int> all(ends.size() + has_steps);
  for (size_t i = 0; i < all.size(); i++) all[i] = (int)i;
  step(device, stream, (int)all.size(), all.data());
  cudaGraph_t graph = nullptr;
  cudaError_t status = cudaStreamEndCapture(stream_of(device, stream), &graph);
  return_capture_stream(device);
  TRY(cuda_error(status));
  status = cudaGraphInstantiate((cudaGraphExec_t *)out, graph);
  cudaGraphDestroy(graph);
  return cuda_error(status);
}

Error run(Device device, int stream, void *graph) {
  return cuda_error(cudaGraphLaunch((cudaGraphExec_t)graph, stream_of(device, stream)));
}

void forget(void *graph) { cudaGraphExecDestroy((cudaGraphExec_t)graph); }

}  // namespace

const Graphs graphs = {begin, step, end, run, forget};

bool is_capturing(const Launch *launch) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream_of(launch->device, launch->stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

bool follows_kernels(const Launch *launch) {
  Nodes last;
  if (find_last(stream_of(launch->device, launch->stream), last)) return false;
  return !last.empty() && std::all_of(last.begin(), last.end(), [](cudaGraphNode_t node) {
    cudaGraphNodeType type;
    return !cudaGraphNodeGetType(node, &type) && type == cudaGraphNodeTypeKernel;
  });
}

// The milliseconds of a few runs, from a graph so that the host's pace does not count.
static float time_of(const Launch *launch, int runs, const std::function<bool()> &queue_one) {
  cudaStream_t queue = stream_of(launch->device, launch->stream);
  void *graph = nullptr;
  if (!queue_one() || graphs.begin(launch->device, launch->stream)) return INFINITY;
  bool is_whole = true;
  for (int i = 0; i < runs; i++) is_whole = queue_one() && is_whole;
  if (graphs.end(launch->device, launch->stream, &graph)) return INFINITY;
  cudaEvent_t events[2] = {};
  for (cudaEvent_t &event : events) {
    graphs.run(launch->device, launch->stream, graph);
    cudaEventCreate(&event);
    cudaEventRecord(event, queue);
  }
  float milliseconds = INFINITY;
  cudaEventSynchronize(events[1]);
  cudaEventElapsedTime(&milliseconds, events[0], events[1]);
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  graphs.forget(graph);
  return is_whole ? milliseconds : INFINITY;
}

// The card's clock drifts, so the choices are timed in both orders.
size_t fastest_of(const Launch *launch, size_t count, int runs,
                  const std::function<bool(size_t)> &run) {
  std::vector<float> times(count);
  for (size_t turn = 0; turn < 2 * count; turn++) {
    size_t i = turn < count ? turn : 2 * count - 1 - turn;
    times[i] += time_of(launch, runs, [&] { return run(i); });
  }
  return std::min_element(times.begin(), times.end()) - times.begin();
}
