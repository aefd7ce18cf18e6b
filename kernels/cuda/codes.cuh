// Encodes one thread's part of an 8-bit block, to the bits of `encode_8bit` in encodings.h.
#pragma once

#include "pack.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define GPUOPT_SM80 1
#else
#define GPUOPT_SM80 0
#endif

namespace gpuopt::cuda {

constexpr u32 kWholeWarp = 0xFFFFFFFFu;

// The maximum over the neighbouring threads that hold one 8-bit block.
template <int kHolders>
struct MaxOfHolders {
  GPUOPT_INLINE u32 operator()(u32 x) const {
    constexpr bool kOneInstruction = kHolders == 32 && GPUOPT_SM80;
#if GPUOPT_SM80
    if (kOneInstruction) x = __reduce_max_sync(kWholeWarp, x);
#endif
    GPUOPT_UNROLL
    for (int lane = kOneInstruction ? kHolders : 1; lane < kHolders; lane *= 2)
      x = lanes::max(x, __shfl_xor_sync(kWholeWarp, x, lane));
    return x;
  }
};

// The bits of the largest magnitude. A NaN gives more than infinity, and so does a negative value
// in state that should have none.
template <int N>
GPUOPT_INLINE u32 peak_of(bool is_signed, const float (&x)[N]) {
#if GPUOPT_SM80
  if (is_signed) {
    float peak = lanes::abs(x[0]);  // A float instruction takes an absolute value for free.
    GPUOPT_UNROLL
    for (int j = 1; j < N; ++j) asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(lanes::abs(x[j])));
    return lanes::bits(peak);
  }
#endif
  u32 peak = 0;
  GPUOPT_UNROLL
  for (int j = 0; j < N; ++j) peak = lanes::max(peak, lanes::bits(x[j]) & ~(is_signed * kSignBit));
  return peak;
}

// Four codes from bits 20 to 27 of four words, with their signs if they have any.
GPUOPT_INLINE u32 four_codes(bool is_signed, const u32* words) {
  constexpr u32 kHighHalves = 0x7632, kOddBytes = 0x7531, kSigns = 0x80808080u;
  const u32 a = __byte_perm(words[0], words[1], kHighHalves);
  const u32 b = __byte_perm(words[2], words[3], kHighHalves);
  // The shift moves each half's code into its odd byte.
  const u32 codes = __byte_perm(a << 4, b << 4, kOddBytes);
  return is_signed ? codes | (__byte_perm(a, b, kOddBytes) & kSigns) : codes;
}

// Returns the scale. The whole warp must call this.
template <int N>
GPUOPT_INLINE u32 encode_codes(Coding coding, const float (&x)[N], const u32 (&noise)[N],
                               Pack<1, N>& pack) {
  constexpr MaxOfHolders<kScaleBlock / N> block_max{};
  const bool is_signed = coding != kNonNegative;
  u32 words[N];
  if (N % 4 == 0 && coding != kFine) {
    // A GPU multiplies denormals at full speed. Scaled by 2^-scale, a value has its code in bits 20
    // to 27, and the format's subnormals are fp32's own. Up to this peak, that factor is a float.
    constexpr u32 kLargestPeak = 0x50800000u;  // 2^34
    const u32 peak = block_max(peak_of(is_signed, x));
    if (__builtin_expect(!__any_sync(kWholeWarp, peak > kLargestPeak), 1)) {
      const u32 scale = scale_of_peak(coding, peak);
      const float factor = inverse_of_scale(scale) * 0x1p-127f;
      GPUOPT_UNROLL
      for (int j = 0; j < N; ++j) {
        words[j] = lanes::bits(x[j] * factor) + (noise[j] >> 12);
        if (!is_signed && x[j] > 0) words[j] = lanes::max(words[j], 1u << 20);
      }
      GPUOPT_UNROLL
      for (int j = 0; j < N / 4; ++j) pack.words[j] = four_codes(is_signed, words + 4 * j);
      return scale;
    }
  }
  const u32 scale = encode_8bit(coding, x, noise, words, block_max);
  GPUOPT_UNROLL
  for (int j = 0; j < N; ++j) pack.set(j, words[j], code_byte(coding));
  return scale;
}

}  // namespace gpuopt::cuda
