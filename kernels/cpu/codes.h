// 8-bit state on the CPU. It is read by pairs, but written by tiles of several blocks.
//
// A block's scale needs a maximum across lanes, which is a long chain of shuffles. A tile has as
// many blocks as a vector has lanes, so one tree of shuffles and one vector give all its scales.
#pragma once

#include "pairs.h"

namespace gpuopt::cpu {

constexpr int kTileBlocks = lanes::kWidth;

// Something for each element of a tile.
template <class V>
using Tile = Pair<V>[kTileBlocks][kPairsPerBlock];

GPUOPT_INLINE Pair<Floats> load_codes(const char* codes, u8 scale, Coding coding) {
  const Words pairs = codes_as_halves(lanes::unzip_bytes(codes), coding);
  Shorts halves[2];
  __builtin_memcpy(halves, &pairs, sizeof halves);
  return {scaled(lanes::from_half(halves[0]), Words{} + scale, coding),
          scaled(lanes::from_half(halves[1]), Words{} + scale, coding)};
}

GPUOPT_INLINE Words magnitude_of(Floats x) { return lanes::bits(x) & ~kSignBit; }

// Lane k of the result is the largest lane of `vectors[k]`.
template <int N>
GPUOPT_INLINE Words max_of_each(const Words* vectors) {
  if constexpr (N == 1) {
    return vectors[0];
  } else {
    const Pair<Floats> halves = unzip(lanes::from_bits(max_of_each<N / 2>(vectors)),
                                      lanes::from_bits(max_of_each<N / 2>(vectors + N / 2)));
    return lanes::max(lanes::bits(halves.even), lanes::bits(halves.odd));
  }
}

// The new values of one slot.
class CodeTile {
 public:
  GPUOPT_INLINE void set(int block, int p, Pair<Floats> x) {
    values_[block][p] = x;
    const Words peak = lanes::max(magnitude_of(x.even), magnitude_of(x.odd));
    peaks_[block] = p ? lanes::max(peaks_[block], peak) : peak;
  }

  GPUOPT_INLINE void drop_means_of_infinite(const CodeTile& squares, int blocks) {
    for (int block = 0; block < blocks; ++block)
      for (int p = 0; p < kPairsPerBlock; ++p) {
        const Pair<Floats> mean = values_[block][p], square = squares.values_[block][p];
        set(block, p,
            {mean_to_encode(mean.even, square.even), mean_to_encode(mean.odd, square.odd)});
      }
  }

  // `value` picks the noise, as in noise.h. Returns whether a value was out of range.
  GPUOPT_INLINE bool store(char* codes, u8* scales, int blocks, const Tile<Words>& draws, int value,
                           Coding coding) {
    for (int block = blocks; block < kTileBlocks; ++block) peaks_[block] = Words{};
    Words peaks = max_of_each<kTileBlocks>(peaks_);
    const bool overflows = lanes::any_above(peaks, kLargestIn8Bit);
    if (__builtin_expect(overflows, 0)) peaks = peaks_in_range(blocks);
    const Words scale = scale_of_peak(coding, peaks);
    const Floats inverses = inverse_of_scale(scale);
    for (int block = 0; block < blocks; ++block) {
      scales[block] = u8(scale[block]);
      const Floats inverse = inverses[block] - Floats{};
      const auto code = [&](Floats x, Words drawn) __attribute__((always_inline)) {
        const Words magnitude = magnitude_of(x);
        const Words found =
            code_of(coding, x, magnitude, inverse, noise(drawn, value)) >> 8 * code_byte(coding);
        if (__builtin_expect(overflows, 0))
          return magnitude <= kLargestIn8Bit ? found : code_past_range(coding, magnitude);
        return found;
      };
      Words both[kPairsPerBlock];
      GPUOPT_UNROLL
      for (int p = 0; p < kPairsPerBlock; ++p)
        both[p] = code(values_[block][p].even, draws[block][p].even) |
                  code(values_[block][p].odd, draws[block][p].odd) << 8;
      lanes::store_shorts(codes + block * kScaleBlock, both);
    }
    return overflows;
  }

 private:
  // What is out of range takes no part in its block's scale.
  GPUOPT_INLINE Words peaks_in_range(int blocks) const {
    Words peaks{};
    for (int block = 0; block < blocks; ++block) {
      const u32* bits = reinterpret_cast<const u32*>(values_[block]);
      for (int j = 0; j < kScaleBlock; ++j)
        if (const u32 x = bits[j] & ~kSignBit; x <= kLargestIn8Bit && x > peaks[block])
          peaks[block] = x;
    }
    return peaks;
  }

  Tile<Floats> values_;
  Words peaks_[kTileBlocks];
};

}  // namespace gpuopt::cpu
