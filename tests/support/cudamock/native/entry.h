// What every modelled function of CUDA does first and last: the lock, and the errors.
#pragma once

#include <pthread.h>

#include "model.h"

inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local char last_text[2000] = "no error";
inline bool started = false, forked = false;

// Work calls Python with the lock held, so nobody may keep the GIL while waiting for the lock.
inline std::unique_lock<std::recursive_mutex> take_lock() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  PyThreadState* state = python_is_up && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  lock.lock();
  if (state) PyEval_RestoreThread(state);
  return lock;
}

template <class Body>
inline cudaError_t attempt(bool is_runtime, Body body) {
  try {
    require(!forked, cudaErrorInitializationError, "CUDA was started before this process forked");
    const auto lock = take_lock();
    if (!std::exchange(started, true)) pthread_atfork(nullptr, nullptr, [] { forked = true; });
    body();
    return cudaSuccess;
  } catch (const Failure& failure) {
    if (failure.code == cudaErrorNotReady) return failure.code;
    snprintf(last_text, sizeof last_text, "cudamock: %s", failure.text.c_str());
    if (is_runtime) last_error = failure.code;
    return failure.code;
  }
}

template <class Body>
cudaError_t runtime(Body body) {
  return attempt(true, body);
}

template <class Body>
CUresult driver(Body body) {
  return CUresult(attempt(false, body));
}

inline void refuse(const std::string& what) {
  // Libraries only probe for these two. Those that cannot do without them say so themselves.
  if (what != "cuGetExportTable" && what != "cuLogsRegisterCallback")
    fprintf(stderr, "cudamock: %s is not modelled\n", what.c_str());
  throw Failure{cudaErrorNotSupported, what + " is not modelled"};
}

inline void check_device(int which) {
  require(0 <= which && which < kDevices, cudaErrorInvalidDevice, "invalid device ordinal");
}

inline void need_context() {
  require(bound, cudaErrorDeviceUninitialized, "this thread has no current context");
}

inline void enqueue_python(Stream* stream, Object task) {
  require(stream->device == device, cudaErrorInvalidResourceHandle,
          "a launch on a stream of another device");
  enqueue(stream, [task] {
    if (python_is_up) python(cudaErrorLaunchFailure, "run", "(O)", task.get());
  });
}
