// Capturing and replaying graphs.
#include "entry.h"

static void begin_capture(Stream* stream, cudaStreamCaptureMode mode) {
  require(stream != streams[stream->device], cudaErrorStreamCaptureUnsupported,
          "the default stream cannot be captured");
  require(!stream->capture, cudaErrorIllegalState, "the stream is already capturing");
  captures.push_back(stream->capture = new Capture{++uses, stream, mode});
}

static void end_capture(Stream* stream, cudaGraph_t* graph) {
  Capture* const capture = stream->capture;
  require(capture, cudaErrorIllegalState, "the stream is not capturing");
  require(capture->origin == stream, cudaErrorStreamCaptureUnmatched, "not the capture's origin");
  for (Stream* other : streams)
    if (other->capture == capture) other->capture = nullptr;
  std::erase(captures, capture), capture->ended = true;
  *graph = capture->invalid ? nullptr : (cudaGraph_t)capture->graph;
  require(*graph, cudaErrorStreamCaptureInvalidated,
          "operation failed due to a previous error during capture");
}

static cudaStreamCaptureStatus capture_status(const Stream* stream) {
  if (!stream->capture) return cudaStreamCaptureStatusNone;
  return stream->capture->invalid ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return runtime([&] { std::swap(*mode, capture_mode); });
}
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode mode) {
  return runtime([&] { begin_capture(stream_of(s), mode); });
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  return runtime([&] { end_capture(stream_of(s), graph); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  return runtime([&] { *status = capture_status(stream_of(s)); });
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* count) {
  return runtime([&] {
    if (nodes) *nodes = nullptr;  // A graph here is a list, and has no edges.
    if (count) *count = 0;
    *status = capture_status(stream_of(s));
    if (const Capture* capture = stream_of(s)->capture) {
      if (id) *id = capture->id;
      if (graph) *graph = (cudaGraph_t)capture->graph;
    }
  });
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return runtime([&] {
    if (nodes) refuse("a graph's nodes");
    *count = ((Graph*)graph)->work.size();
  });
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  return runtime([&] { *made = (cudaGraphExec_t) new Graph(*(Graph*)graph); });
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(made, graph, flags);
}
cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t s) {
  return runtime([&] { stream_of(s); });
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  return runtime([&] {
    for (const Work& work : ((Graph*)graph)->work) enqueue(stream_of(s), work);
  });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime([&] { delete (Graph*)graph; });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return runtime([&] { delete (Graph*)graph; });
}
}
