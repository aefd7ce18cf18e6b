// Runs a CUDA kernel on the host, with a fiber for each thread of one block at a time.
// A warp runs alone until it reaches __syncthreads, so a missing barrier gives a wrong result.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

namespace shim {

enum class Wait { kNothing, kShuffle, kBarrier, kFinished };
constexpr unsigned kThreads = GPUOPT_THREADS;

static ucontext_t scheduler, fibers[kThreads];
static Wait waits[kThreads];
static char stacks[kThreads][1 << 15];
static void (*kernel)(long long, long long, long long, long long, long long);
static const long long* arguments;
static double offered[kThreads], exchanged[kThreads];

static void pause(Wait wait) {
  waits[threadIdx.x] = wait;
  swapcontext(&fibers[threadIdx.x], &scheduler);
}

static void fiber() {
  for (;;) {
    kernel(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
    pause(Wait::kFinished);
  }
}

static void require(bool condition, const char* problem) {
  if (!condition) fprintf(stderr, "%s\n", problem), abort();
}

static Wait run_warp(unsigned first) {
  for (;; memcpy(exchanged, offered, sizeof offered)) {
    for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x)
      swapcontext(&scheduler, &fibers[threadIdx.x]);
    for (unsigned t = first; t < first + 32; ++t)
      require(waits[t] == waits[first], "a warp diverged at a shuffle or barrier");
    if (waits[first] != Wait::kShuffle) return waits[first];
  }
}

static void run_block() {
  for (Wait reached = Wait::kNothing; reached != Wait::kFinished;) {
    reached = run_warp(0);
    for (unsigned first = 32; first < kThreads; first += 32)
      require(run_warp(first) == reached, "some warps missed a barrier");
  }
}

__attribute__((noinline)) static void make_fiber(unsigned t) {
  getcontext(&fibers[t]);
  fibers[t].uc_stack.ss_sp = stacks[t], fibers[t].uc_stack.ss_size = sizeof stacks[t];
  makecontext(&fibers[t], fiber, 0);
}

// Blocks run in reverse, since nothing may depend on their order.
template <class Kernel>
static void launch(Kernel body, unsigned blocks, const long long* values) {
  for (unsigned t = 0; t < kThreads && !kernel; ++t) make_fiber(t);
  kernel = body, arguments = values, gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block();
}

template <class To, class From>
static To cast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

}  // namespace shim

inline void __syncthreads() { shim::pause(shim::Wait::kBarrier); }

template <class T>
T __shfl_xor_sync(unsigned, T x, int lane_mask) {
  shim::offered[threadIdx.x] = x;
  shim::pause(shim::Wait::kShuffle);
  return T(shim::exchanged[threadIdx.x ^ lane_mask]);
}

inline bool __any_sync(unsigned mask, bool condition) {
  for (int lane = 1; lane < 32; lane *= 2) condition |= __shfl_xor_sync(mask, condition, lane);
  return condition;
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int k = 0; k < 4; ++k)
    result |= unsigned(bytes >> 8 * (selector >> 4 * k & 7) & 0xFF) << 8 * k;
  return result;
}

inline unsigned __float_as_uint(float x) { return shim::cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return shim::cast<float>(x); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return shim::cast<double>(uint2{low, high});
}
inline unsigned __double2loint(double x) { return shim::cast<uint2>(x).x; }
inline unsigned __double2hiint(double x) { return shim::cast<uint2>(x).y; }

template <class T>
T __ldcs(const T* address) {
  return *address;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
void __stcs(T* address, T value) {
  *address = value;
}
