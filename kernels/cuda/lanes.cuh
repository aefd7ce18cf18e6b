// One CUDA thread's arithmetic. The plain forms serve tests that run the kernels on the host.
#pragma once

#include "../table.h"

namespace gpuopt::lanes {

GPUOPT_INLINE u32 bits(float x) { return __float_as_uint(x); }
GPUOPT_INLINE float from_bits(u32 x) { return __uint_as_float(x); }
GPUOPT_INLINE float abs(float x) { return fabsf(x); }
GPUOPT_INLINE float min(float a, float b) { return fminf(a, b); }
GPUOPT_INLINE float max(float a, float b) { return fmaxf(a, b); }
GPUOPT_INLINE u32 min(u32 a, u32 b) { return a < b ? a : b; }
GPUOPT_INLINE u32 max(u32 a, u32 b) { return a > b ? a : b; }
GPUOPT_INLINE u32 swap_halves(u32 x) { return __byte_perm(x, 0, 0x1032); }
GPUOPT_INLINE bool any_above(u32 x, u32 limit) { return x > limit; }
GPUOPT_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
GPUOPT_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
GPUOPT_INLINE double sqrt(double x) { return ::sqrt(x); }
GPUOPT_INLINE double flushing_sqrt(double x) { return ::sqrt(x); }
GPUOPT_INLINE double abs(double x) { return fabs(x); }
GPUOPT_INLINE double div_by_any(double a, double b) { return a / b; }
GPUOPT_INLINE double div(double a, double b) { return a / b; }

#ifdef __CUDACC__
// Within 2 ulp, denormals included. The IEEE forms take twice the instructions, and call a slow
// routine for the zeros and denormals that idle moments are made of.
GPUOPT_INLINE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Takes a denormal for zero, in one instruction where `sqrt` has four.
GPUOPT_INLINE float flushing_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Every divisor is a root, plus epsilon at most, so neither it nor its inverse is denormal.
GPUOPT_INLINE float div(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

// For a divisor of any size.
GPUOPT_INLINE float div_by_any(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The bits of x, plus the high half of `word` if |x| <= limit. A predicate saves the selection,
// and a byte shuffle keeps ptxas from making a wide multiplication of the shift and the sum.
GPUOPT_INLINE u32 add_high_half_below(float x, float limit, u32 word) {
  u32 sum = bits(x);
  asm("{ .reg .pred below; setp.le.f32 below, %1, %2; @below add.u32 %0, %0, %3; }"
      : "+r"(sum)
      : "f"(abs(x)), "f"(limit), "r"(__byte_perm(word, 0, 0x4432)));
  return sum;
}

GPUOPT_INLINE float from_half(u32 pair, bool high = false) {
  u16 halves[2];
  float x;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(halves[high]));
  return x;
}

GPUOPT_INLINE u32 to_half(float x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}
#else
GPUOPT_INLINE float sqrt(float x) { return sqrtf(x); }
GPUOPT_INLINE float flushing_sqrt(float x) { return sqrtf(x); }
GPUOPT_INLINE float div(float a, float b) { return a / b; }
GPUOPT_INLINE float div_by_any(float a, float b) { return a / b; }
GPUOPT_INLINE u32 add_high_half_below(float x, float limit, u32 word) {
  return bits(x) + (abs(x) <= limit ? word >> 16 : 0);
}
#include "../soft_half.h"
GPUOPT_INLINE float from_half(u32 pair, bool high) { return from_half(high ? pair >> 16 : pair); }
#endif

}  // namespace gpuopt::lanes
