// Streams and events.
#include <chrono>

#include "entry.h"

// A handle is a shared pointer, since an event may be destroyed before its stream gets to it.
static std::shared_ptr<Event>& event_of(cudaEvent_t handle) {
  return *(std::shared_ptr<Event>*)handle;
}

static void record(const std::shared_ptr<Event>& event, Stream* stream) {
  require(event->device == stream->device, cudaErrorInvalidResourceHandle,
          "the event and the stream are on different devices");
  if (!stream->capture)
    enqueue(stream, [event] {
      const auto now = std::chrono::steady_clock::now().time_since_epoch();
      event->milliseconds = std::chrono::duration<double, std::milli>(now).count();
    });
  *event = {event->device, stream, stream->end(), stream->capture};
}

static Event& uncaptured(cudaEvent_t handle) {
  Event& event = *event_of(handle);
  break_capture(event.capture, cudaErrorCapturedEvent, "the event was recorded in a capture");
  check_unsafe_call();
  return event;
}

static void wait_for_event(Stream* stream, const Event& event) {
  if (!event.stream) return;
  if (event.capture && !event.capture->ended) {
    if (stream->capture != event.capture)
      break_capture(stream->capture, cudaErrorStreamCaptureMerge, "two captures would merge");
    if (stream == streams[stream->device])
      break_capture(event.capture, cudaErrorStreamCaptureImplicit,
                    "the default stream would join a capture");
    stream->capture = event.capture;
    return;
  }
  break_capture(stream->capture, cudaErrorStreamCaptureIsolation,
                "dependency created on uncaptured work in another stream");
  follow(stream, event.stream, event.position);
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned flags, int priority) {
  return runtime([&] {
    bind();
    *s = (cudaStream_t)streams.emplace_back(
        new Stream{device, !(flags & cudaStreamNonBlocking), priority});
  });
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return cudaStreamCreateWithPriority(s, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* s) { return cudaStreamCreateWithPriority(s, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t s) {
  return runtime([&] { stream_of(s); });
}  // Its work still has to run.
cudaError_t cudaStreamGetFlags(cudaStream_t s, unsigned* flags) {
  return runtime([&] { *flags = stream_of(s)->blocking ? 0 : cudaStreamNonBlocking; });
}
cudaError_t cudaStreamGetPriority(cudaStream_t s, int* priority) {
  return runtime([&] { *priority = stream_of(s)->priority; });
}
cudaError_t cudaStreamGetDevice(cudaStream_t s, int* which) {
  return runtime([&] { *which = stream_of(s)->device; });
}
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  return runtime([&] {
    check_unsafe_call();
    wait_for(stream_of(s));
  });
}
cudaError_t cudaStreamQuery(cudaStream_t s) {
  return runtime([&] {
    Stream* stream = stream_of(s);
    break_capture(stream->capture, cudaErrorStreamCaptureUnsupported,
                  "operation not permitted when stream is capturing");
    poll(stream, stream->end(), stream->polls);
  });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned flags) {
  return runtime([&] {
    if (flags) refuse("an external event");
    wait_for_event(stream_of(s), *event_of(e));
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) {
  return runtime([&] {
    bind();
    *e = (cudaEvent_t) new std::shared_ptr<Event>(new Event{device});
  });
}
cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) {
  return runtime([&] { delete &event_of(e); });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned flags) {
  return runtime([&] {
    if (flags) refuse("an external event");
    record(event_of(e), stream_of(s));
  });
}
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  return cudaEventRecordWithFlags(e, s, 0);
}
cudaError_t cudaEventQuery(cudaEvent_t e) {
  return runtime([&] {
    Event& event = uncaptured(e);
    if (event.stream) poll(event.stream, event.position, event.polls);
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  return runtime([&] {
    Event& event = uncaptured(e);
    if (event.stream) wait_for(event.stream, event.position);
  });
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return runtime([&] {
    require(event_of(start)->milliseconds && event_of(end)->milliseconds, cudaErrorNotReady,
            "not ready");
    *ms = event_of(end)->milliseconds - event_of(start)->milliseconds;
  });
}
}
