// Loads and stores two vectors of values in any format.
//
// The first vector holds the even elements and the second the odd ones. That is how bf16 and 8-bit
// values lie in a word, so the formats with the least time to spare need no shuffles. Where the
// format is a constant its branches fold away, and otherwise they always predict.
#pragma once

#include "lanes.h"

#include "../encodings.h"
#include "../noise.h"

namespace gpuopt::cpu {

using lanes::Floats;
using lanes::Shorts;
using lanes::Words;

constexpr int kPairElements = 2 * lanes::kWidth;
constexpr int kPairsPerBlock = kScaleBlock / kPairElements;

template <class V>
struct Pair {
  V even, odd;
};

GPUOPT_INLINE Pair<Floats> unzip(Floats a, Floats b) {
  return {lanes::pick(a, b, 2 * lanes::indices()), lanes::pick(a, b, 2 * lanes::indices() + 1)};
}

GPUOPT_INLINE Pair<Floats> zip(Pair<Floats> x) {
  const Words first = (lanes::indices() >> 1) + (lanes::indices() & 1) * lanes::kWidth;
  return {lanes::pick(x.even, x.odd, first), lanes::pick(x.even, x.odd, first + lanes::kWidth / 2)};
}

// Two fp32 vectors in the order of memory.
GPUOPT_INLINE Pair<Floats> load_in_order(const char* at) {
  return {lanes::load<Floats>(at), lanes::load<Floats>(at + sizeof(Floats))};
}

GPUOPT_INLINE void store_in_order(char* at, Pair<Floats> x) {
  lanes::store(at, x.even);
  lanes::store(at + sizeof(Floats), x.odd);
}

GPUOPT_INLINE Pair<Words> load_shorts(const char* at) {
  const Words both = lanes::load<Words>(at);
  return {both & 0xFFFFu, both >> 16};
}

GPUOPT_INLINE void store_high_halves(char* at, Words even, Words odd) {
  lanes::store(at, lanes::join_halves(even >> 16, odd));
}

GPUOPT_INLINE Pair<Floats> load_pair(const char* at, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) {
    const Words both = lanes::load<Words>(at);
    return {decode_bf16(both), lanes::from_bits(both & 0xFFFF0000u)};
  }
  if (dtype == Dtype::kFloat32) return unzip(load_in_order(at).even, load_in_order(at).odd);
  return unzip(lanes::from_half(lanes::load<Shorts>(at)),
               lanes::from_half(lanes::load<Shorts>(at + sizeof(Shorts))));
}

GPUOPT_INLINE void store_pair(char* at, Dtype dtype, Pair<Floats> x, Pair<Words> draws, int value) {
  const Words even = noise(draws.even, value), odd = noise(draws.odd, value);
  if (dtype == Dtype::kBfloat16) {
    store_high_halves(at, round_bf16(x.even, even), round_bf16(x.odd, odd));
  } else if (dtype == Dtype::kFloat32) {
    store_in_order(at, zip(x));
  } else {
    lanes::store(at, round_fp16(x.even, even) | round_fp16(x.odd, odd) << 16);
  }
}

GPUOPT_INLINE Pair<Floats> load_master(const char* weight, const char* master, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) {
    const Pair<Floats> rounded = load_pair(weight, dtype);
    const Pair<Words> low = load_shorts(master);
    return {join_low_bits(rounded.even, low.even), join_low_bits(rounded.odd, low.odd)};
  }
  const Pair<Words> rounded = load_shorts(weight);
  const Pair<Floats> copy = load_pair(master, Dtype::kFloat32);
  return {choose_fp16_master(rounded.even, copy.even), choose_fp16_master(rounded.odd, copy.odd)};
}

GPUOPT_INLINE void store_master(char* weight, char* master, Dtype dtype, Pair<Floats> w) {
  if (dtype == Dtype::kBfloat16) {
    lanes::store(master, lanes::join_halves(lanes::bits(w.even), lanes::bits(w.odd) << 16));
    store_high_halves(weight, round_bf16_ties_away(w.even), round_bf16_ties_away(w.odd));
  } else {
    store_in_order(master, zip(w));
    lanes::store(weight, lanes::to_half(w.even) | lanes::to_half(w.odd) << 16);
  }
}

// One 8-bit block, which is read by pairs but can only be written whole.
class CodeBlock {
 public:
  static GPUOPT_INLINE Pair<Floats> load(const char* codes, u8 scale, bool is_signed) {
    const Words pairs = codes_as_halves(lanes::unzip_bytes(codes), is_signed);
    Shorts halves[2];
    __builtin_memcpy(halves, &pairs, sizeof halves);
    const Floats factor = scale_of_halves(Words{} + scale);
    return {lanes::from_half(halves[0]) * factor, lanes::from_half(halves[1]) * factor};
  }

  GPUOPT_INLINE void set(int p, Pair<Floats> x, Pair<Words> draws, int value) {
    values_[2 * p] = x.even, values_[2 * p + 1] = x.odd;
    noise_[2 * p] = noise(draws.even, value), noise_[2 * p + 1] = noise(draws.odd, value);
  }

  GPUOPT_INLINE void store(char* codes, u8& scale, bool is_signed) const {
    Words stored[2 * kPairsPerBlock], both[kPairsPerBlock];
    scale = u8(encode_8bit(is_signed, values_, noise_, stored, MaxOfLanes{})[0]);
    GPUOPT_UNROLL
    for (int p = 0; p < kPairsPerBlock; ++p)
      both[p] = stored[2 * p] >> 8 * code_byte(is_signed) |
                stored[2 * p + 1] >> 8 * code_byte(is_signed) << 8;
    lanes::store_shorts(codes, both);
  }

 private:
  struct MaxOfLanes {
    GPUOPT_INLINE Words operator()(Words x) const { return lanes::max_of_lanes(x); }
  };

  Floats values_[2 * kPairsPerBlock];
  Words noise_[2 * kPairsPerBlock];
};

}  // namespace gpuopt::cpu
