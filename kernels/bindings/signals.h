// A signal's native action, of which Python's `signal` module knows only its own part.
#pragma once

#include <nanobind/nanobind.h>
#include <signal.h>

#include <cstring>

namespace gpuopt::python {

inline nanobind::bytes signal_action(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return nanobind::bytes(&action, sizeof action);
}

inline void set_signal_action(int number, nanobind::bytes saved) {
  struct sigaction action;
  if (saved.size() != sizeof action) throw nanobind::value_error("not a signal's action");
  std::memcpy(&action, saved.data(), sizeof action);
  sigaction(number, &action, nullptr);
}

}  // namespace gpuopt::python
