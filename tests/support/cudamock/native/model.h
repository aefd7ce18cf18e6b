// The model behind the mock: memory, streams as queues that run as late as they may, and graphs.
#pragma once

#include "python.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

constexpr int kDevices = 2, kPinned = -1;
constexpr size_t kQueueDepth = 1024;  // Past this much pending work, the oldest runs.
constexpr int kPollsToFinish = 4;     // Pending work runs once the host has asked this often.

// State. None of it is ever destroyed, since libraries call CUDA from their own destructors.

struct Allocation {
  size_t bytes;
  int device;  // Or kPinned.
};

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> work;  // In the order of capture.
};

struct Stream;

struct Capture {
  unsigned long long id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = new Graph;
  bool invalid = false, ended = false;
};

struct Stream {
  int device;
  bool blocking;  // Whether it orders itself against the default stream.
  int priority = 0, polls = 0;
  std::deque<Work> queue;
  size_t finished = 0, last_use = 0;
  Capture* capture = nullptr;
  size_t end() const { return finished + queue.size(); }
};

struct Event {
  int device;
  Stream* stream = nullptr;  // It is done once `stream` has finished `position` pieces of work.
  size_t position = 0;
  Capture* capture = nullptr;
  int polls = 0;
  double milliseconds = 0;
};

inline auto& mutex = *new std::recursive_mutex;
inline auto& allocations = *new std::map<uintptr_t, Allocation>;
inline auto& captures = *new std::vector<Capture*>;  // Those under way.
inline auto& streams = *new std::vector<Stream*>{new Stream{0, true}, new Stream{1, true}};
inline auto& unreported = *new std::string;  // What failed on a stream since the last wait.
inline size_t waits = 0, launches = 0, allocations_made = 0, uses = 0;
inline int running_on = 0;  // The device whose work is running.
inline bool has_context[kDevices];

inline thread_local int device = 0;
inline thread_local bool bound = false;  // Whether the thread has a current context.
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

inline void bind() { bound = has_context[device] = true; }

// Memory

inline const std::pair<const uintptr_t, Allocation>* find(const void* pointer, size_t bytes = 1) {
  auto after = allocations.upper_bound(uintptr_t(pointer));
  if (after == allocations.begin()) return nullptr;
  auto& found = *--after;
  return uintptr_t(pointer) + bytes <= found.first + found.second.bytes ? &found : nullptr;
}

inline void* allocate(size_t bytes, int where) {
  if (!bytes) return nullptr;
  require(bytes <= size_t(4) << 30, cudaErrorMemoryAllocation, "out of memory");
  void* pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(pointer != MAP_FAILED, cudaErrorMemoryAllocation, "out of memory");
  allocations[uintptr_t(pointer)] = {bytes, where};
  allocations_made += where != kPinned;
  return memset(pointer, 0xFF, bytes);  // NaN in every float format.
}

// Gives the pages back but keeps the addresses, so that a stale pointer never becomes valid again.
inline void release(void* pointer) {
  auto found = allocations.find(uintptr_t(pointer));
  require(found != allocations.end(), cudaErrorInvalidValue, "freeing what was not allocated");
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  mmap(pointer, found->second.bytes, PROT_NONE, flags, -1, 0);
  allocations.erase(found);
}

// Captures

inline void break_capture(Capture* capture, cudaError_t code, const char* text) {
  if (!capture || capture->ended) return;
  capture->invalid = true;
  throw Failure{code, text};
}

// For calls such as cudaMalloc, which a capture forbids unless it or the thread is relaxed.
inline void check_unsafe_call() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return;
  for (Capture* capture : captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal &&
                                   capture_mode == cudaStreamCaptureModeGlobal;
    if (forbids)
      break_capture(capture, cudaErrorStreamCaptureUnsupported,
                    "operation not permitted when stream is capturing");
  }
}

// Streams

inline Stream* stream_of(cudaStream_t handle) {
  bind();
  if (!handle || handle == cudaStreamLegacy) return streams[device];
  const bool known = std::count(streams.begin(), streams.end(), (Stream*)handle);
  require(known, cudaErrorInvalidResourceHandle, "no such stream");
  return (Stream*)handle;
}

inline void run_until(Stream* stream, size_t position) {
  while (stream->finished < position) {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front(), ++stream->finished, stream->polls = 0;
    running_on = stream->device;
    try {
      work();
    } catch (const Failure& failure) {
      fprintf(stderr, "cudamock: %s\n", failure.text.c_str());
      if (unreported.empty()) unreported = failure.text;
    }
  }
}

inline void report_failures() {
  if (!unreported.empty()) throw Failure{cudaErrorLaunchFailure, std::exchange(unreported, "")};
}

inline void follow(Stream* stream, Stream* other, size_t position) {
  if (other->finished < position) stream->queue.push_back([=] { run_until(other, position); });
}

// A device's default stream and its blocking streams wait for each other.
inline void order_implicitly(Stream* stream) {
  Stream* const standard = streams[stream->device];
  for (Stream* other : streams) {
    if (other == stream || other->device != stream->device) continue;
    if (!stream->blocking || !other->blocking || (stream != standard && other != standard))
      continue;
    break_capture(other->capture, cudaErrorStreamCaptureImplicit,
                  "the default stream would depend on a capturing blocking stream");
    follow(stream, other, other->end());
  }
}

inline void enqueue(Stream* stream, Work work) {
  if (Capture* capture = stream->capture) {
    require(!capture->invalid, cudaErrorStreamCaptureInvalidated, "the capture has failed");
    return capture->graph->work.push_back(std::move(work));
  }
  order_implicitly(stream);
  stream->queue.push_back(std::move(work));
  stream->last_use = ++uses;
  if (stream->queue.size() > kQueueDepth) run_until(stream, stream->end() - kQueueDepth);
}

inline void wait_for(Stream* stream, size_t position) {
  waits += stream->finished < position;
  run_until(stream, position);
  report_failures();
}

inline void wait_for(Stream* stream) {
  break_capture(stream->capture, cudaErrorStreamCaptureUnsupported,
                "operation not permitted when stream is capturing");
  order_implicitly(stream);
  wait_for(stream, stream->end());
}

// The stream that was used last runs first, so that a consumer overtakes its producer if it can.
inline void wait_for_device(int which) {
  std::vector<Stream*> busy;
  for (Stream* stream : streams) {
    if (stream->device != which) continue;
    break_capture(stream->capture, cudaErrorStreamCaptureUnsupported,
                  "operation not permitted when stream is capturing");
    if (!stream->queue.empty()) busy.push_back(stream);
  }
  std::sort(busy.begin(), busy.end(), [](auto a, auto b) { return a->last_use > b->last_use; });
  waits += !busy.empty();
  for (Stream* stream : busy) run_until(stream, stream->end());
  report_failures();
}

inline void poll(Stream* stream, size_t position, int& polls) {
  if (stream->finished < position && ++polls < kPollsToFinish)
    throw Failure{cudaErrorNotReady, "not ready"};
  run_until(stream, position);
  report_failures();
}

// Pinned memory is read and written when the stream gets there. Pageable memory is read at once,
// and a copy into it waits.
inline void copy(void* to, const void* from, size_t bytes, Stream* stream) {
  if (!bytes) return;
  const bool to_pageable = !find(to), from_pageable = !find(from);
  require((to_pageable || find(to, bytes)) && (from_pageable || find(from, bytes)),
          cudaErrorInvalidValue, "a copy runs past the end of its allocation");
  if (stream->capture && (to_pageable || from_pageable))
    break_capture(stream->capture, cudaErrorNotSupported,
                  "capturing a copy of pageable memory is not modelled");
  const std::string staged = from_pageable ? std::string((const char*)from, bytes) : "";
  enqueue(stream, [=] {
    require((to_pageable || find(to)) && (from_pageable || find(from)), cudaErrorIllegalAddress,
            "a copy uses memory that has been freed");
    memmove(to, from_pageable ? staged.data() : from, bytes);
  });
  if (to_pageable) wait_for(stream);
}
