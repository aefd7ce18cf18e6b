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
  lanes::store(at, lanes::high_halves(even, odd));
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

// Turns new 16-bit weights into their change from the old ones.
GPUOPT_INLINE void subtract_halves(char* fresh, const char* old, Dtype dtype) {
  const Pair<Floats> x = load_pair(fresh, dtype), y = load_pair(old, dtype);
  const Floats even = change_between(y.even, x.even), odd = change_between(y.odd, x.odd);
  if (dtype == Dtype::kBfloat16) {
    store_high_halves(fresh, round_bf16_ties_away(even), round_bf16_ties_away(odd));
  } else {
    lanes::store(fresh, lanes::to_half(even) | lanes::to_half(odd) << 16);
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

}  // namespace gpuopt::cpu
