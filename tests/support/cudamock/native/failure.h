// CUDA's errors. The runtime and the driver give the same numbers to those that are used here.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

struct Failure {
  cudaError_t code;
  std::string text;
};

inline void require(bool holds, cudaError_t code, const char* text) {
  if (!holds) throw Failure{code, text};
}
