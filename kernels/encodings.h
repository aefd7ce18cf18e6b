// How values are stored. docs/encodings.md specifies every encoding.
// F is a float or a vector of them, and U the matching u32. Include their arithmetic (namespace
// `lanes`) first. A NaN that reaches an encoder came out of arithmetic, so its quiet bit is set.
#pragma once

#include "table.h"

namespace gpuopt {

constexpr u32 kSignBit = 0x80000000u;
constexpr u32 kInfinityBits = 0x7F800000u;
constexpr u32 kLargestIn8Bit = 0x7EF00000u;  // 1.875 * 2^126

template <class U>
GPUOPT_INLINE auto decode_bf16(U stored) {
  return lanes::from_bits(stored << 16);
}

// The encoders for bf16 leave their result in the high half, where packing wants it.
// Noise in the low half carries into it as often as x should round up.
template <class F, class U>
GPUOPT_INLINE U round_bf16(F x, U noise) {
  return lanes::add_high_half_below(x, 0x1.FEp127f, noise);
}

template <class F>
GPUOPT_INLINE auto round_bf16_ties_away(F x) {
  return x == x ? lanes::bits(x) + 0x8000u : lanes::bits(x);
}

// An infinite weight that stays so has not changed.
template <class F>
GPUOPT_INLINE F change_between(F old, F fresh) {
  return fresh == old ? F{} : fresh - old;
}

// The low bits count as signed, because the weight may have been rounded up.
template <class F, class U>
GPUOPT_INLINE F join_low_bits(F weight, U low) {
  const F joined = lanes::from_bits(lanes::bits(weight) + ((low ^ 0x8000u) - 0x8000u));
  const U above_zero = lanes::bits(lanes::abs(weight)) - 1u;
  return above_zero < kInfinityBits - 1u ? joined : weight;
}

// Moves y >= 0 to where a narrow float's subnormals, those below `unit`, are spaced like its
// first binade. Adding noise to the result's bits then rounds both ranges without bias.
template <class F>
GPUOPT_INLINE auto even_out_subnormals(F y, float unit) {
  return lanes::bits(y + lanes::max(y, F{} + unit));
}

template <class F, class U>
GPUOPT_INLINE U round_fp16(F x, U noise) {
  const F y = lanes::abs(x);
  const U spread = even_out_subnormals(lanes::min(y, F{} + 65504.f), 0x1p-14f);
  const U finite = (spread - 0x38800000u + (noise >> 19)) >> 13;
  const U special = y == y ? U{} + 0x7C00u : U{} + 0x7E00u;
  return (y < 65520.f ? finite : special) | ((lanes::bits(x) & kSignBit) >> 16);
}

// A copy that no longer rounds to its weight is stale: someone else wrote the weight.
template <class F, class U>
GPUOPT_INLINE F choose_fp16_master(U weight, F copy) {
  return lanes::to_half(copy) == weight ? copy : lanes::from_half(weight);
}

// Turns two codes, each in the high byte of a 16-bit half, into fp16, whose subnormals and NaN
// the hardware decodes for free. `scaled` finishes the values.
template <class U>
GPUOPT_INLINE U codes_as_halves(U pairs, Coding coding) {
  if (coding == kNonNegative) return pairs >> 1;
  if (coding == kFine) {  // Only the last code carries, and that fills the exponent.
    const U fine = (pairs >> 3) & 0x0FE00FE0u;
    return fine | ((fine + 0x00200020u) & 0x10001000u) * 7u | (pairs & 0x80008000u);
  }
  const U magnitudes = (pairs >> 1) & 0x3F803F80u;
  const U non_finite = (magnitudes + 0x04000400u) & 0x40004000u;
  return magnitudes | non_finite | (pairs & 0x80008000u);
}

template <class F, class U>
GPUOPT_INLINE F scaled(F half, U scale, Coding coding) {
  return (coding == kFine ? half * 0x1p11f : half) * lanes::from_bits((scale + 15u) << 23);
}

// Which byte of a word `encode_8bit` leaves a code in. At the top, a sign needs no shift.
GPUOPT_CONSTEXPR int code_byte(Coding coding) { return coding == kNonNegative ? 0 : 3; }

template <class U>
GPUOPT_INLINE U scale_of_peak(Coding coding, U peak_bits) {
  const u32 top_exponent = coding == kNonNegative ? 30 : 14;
  constexpr u32 kSmallestScale = 16;  // Keeps decoded values clear of fp32's denormals.
  const U exponent = (peak_bits + 0xFFFFFu) >> 23;  // Once rounded up to a code's three bits.
  return lanes::max(exponent, U{} + (top_exponent + kSmallestScale)) - top_exponent;
}

// 2^(127 - scale), which takes a block's values to units where the smallest normal code is 2.
template <class U>
GPUOPT_INLINE auto inverse_of_scale(U scale) {
  return lanes::from_bits((254u - scale) << 23);
}

// `magnitude` is the bits of |x|, which must be in range. A positive value keeps code 1 at least,
// so that a second moment never becomes a zero divisor.
template <class F, class U>
GPUOPT_INLINE U code_of(Coding coding, F x, U magnitude, F inverse, U noise) {
  const F y = lanes::from_bits(magnitude) * inverse;
  const U sign = lanes::bits(x) & kSignBit;
  // As below, but in bits 18 to 24. The subtraction takes off 2^12's exponent.
  if (coding == kFine)
    return (even_out_subnormals(y, 0x1p12f) - 0x45800000u + (noise >> 14)) << 6 | sign;
  // The code lies in bits 20 to 27, and the noise goes in below it.
  const U rounded = even_out_subnormals(y, 2.f) + (noise >> 12);
  if (coding == kSigned) return rounded << 4 | sign;
  return lanes::max((rounded - 0x40000000u) >> 20, lanes::min(magnitude, U{} + 1u));
}

// For a magnitude that is out of range. As in fp32, a second moment overflows to infinity, which
// stops its weight.
template <class U>
GPUOPT_INLINE U code_past_range(Coding coding, U magnitude) {
  return magnitude <= kInfinityBits ? U{} + (coding == kNonNegative ? 0xF8u : 0xFFu) : U{} + 0xFFu;
}

// Whether slot 0 is a mean that slot 1, a mean square, divides.
template <class Formula>
constexpr bool kHasMoments =
    Formula::kSlots == 2 && Formula::coding(0) == kSigned && Formula::coding(1) == kNonNegative;

// A mean whose square is infinite moves nothing, but would coarsen the codes of its whole block.
template <class F>
GPUOPT_INLINE F mean_to_encode(F mean, F square) {
  return (lanes::bits(square) & ~kSignBit) < kInfinityBits ? mean : F{};
}

// Encodes the caller's part of one block, and returns the scale. `block_max` takes a maximum
// across all holders of the block.
template <int N, class F, class U, class BlockMax>
GPUOPT_INLINE U encode_8bit(Coding coding, const F (&x)[N], const U (&noise)[N], U (&codes)[N],
                            BlockMax block_max) {
  U magnitude[N], peak{};
  GPUOPT_UNROLL
  for (int j = 0; j < N; ++j) {
    magnitude[j] = lanes::bits(x[j]) & ~kSignBit;
    peak = lanes::max(peak, magnitude[j]);
  }
  const bool overflows = lanes::any_above(peak, kLargestIn8Bit);
  if (__builtin_expect(overflows, 0)) {
    peak = U{};
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j)
      peak = magnitude[j] <= kLargestIn8Bit ? lanes::max(peak, magnitude[j]) : peak;
  }
  const U scale = scale_of_peak(coding, block_max(peak));
  const F inverse = inverse_of_scale(scale);
  GPUOPT_UNROLL
  for (int j = 0; j < N; ++j) codes[j] = code_of(coding, x[j], magnitude[j], inverse, noise[j]);
  if (__builtin_expect(overflows, 0)) {
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j)
      codes[j] = magnitude[j] <= kLargestIn8Bit
                     ? codes[j]
                     : code_past_range(coding, magnitude[j]) << 8 * code_byte(coding);
  }
  return scale;
}

}  // namespace gpuopt
