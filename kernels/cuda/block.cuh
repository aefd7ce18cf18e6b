// What the threads of a block do together: find their work, and add up their numbers.
#pragma once

#include "codes.cuh"

#include "../traversal.h"

#ifndef GPUOPT_THREADS
#define GPUOPT_THREADS 128
#endif
// Left to itself, ptxas spills to reach an occupancy that these kernels do not need.
#define GPUOPT_KERNEL(registers) \
  __global__ void __launch_bounds__(GPUOPT_THREADS, 65536 / (registers) / GPUOPT_THREADS)

namespace gpuopt::cuda {

constexpr int kThreads = GPUOPT_THREADS;

template <Dtype kDtype>
struct Arithmetic {
  using Type = float;
};
template <>
struct Arithmetic<Dtype::kFloat64> {
  using Type = double;
};

struct Located {
  const Row& row;
  const Prepared& prepared;
  i64 block;  // Among the row's.
};

GPUOPT_INLINE Located locate(i64 rows, i64 starts, i64 prepared, i64 row_count) {
  const int r = row_of_chunk(global<const i32>(starts), int(row_count), blockIdx.x);
  return {global<const Row>(rows)[r], global<const Prepared>(prepared)[r],
          i64(blockIdx.x - global<const i32>(starts)[r])};
}

template <class T>
GPUOPT_INLINE T warp_sum(T x) {
  GPUOPT_UNROLL
  for (int lane = 16; lane > 0; lane /= 2) x += __shfl_xor_sync(kWholeWarp, x, lane);
  return x;
}

// Thread 0 receives the sum, taken in a fixed order.
GPUOPT_INLINE double block_sum(double x) {
  __shared__ double of_warp[kThreads / 32];
  x = warp_sum(x);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < kThreads / 32; ++warp) x += of_warp[warp];
  __syncthreads();  // The next sum writes `of_warp` again.
  return x;
}

}  // namespace gpuopt::cuda
