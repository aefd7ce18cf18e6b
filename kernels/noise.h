// The random bits behind stochastic rounding. docs/encodings.md specifies them.
// U is a u32 or a vector of them. Include its arithmetic (namespace `lanes`) first.
#pragma once

#include "table.h"

namespace gpuopt {

constexpr u32 kIndexStride = 0x9E3779B1u;

GPUOPT_CONSTEXPR u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// Nothing here says which parameter this is, since replicas may list theirs in different orders.
GPUOPT_CONSTEXPR u32 shard_seed(u64 seed, u32 shard) {
  return mix(mix(mix(u32(seed) + kIndexStride) + u32(seed >> 32)) + shard);
}

GPUOPT_CONSTEXPR u32 step_key(u32 seed, u32 step) { return mix(seed + mix(step)); }

// One element's random word, from `counter` = index * kIndexStride + key. The gradient's bits tell
// tensors apart, and runs whose counts have restarted. Multiplying by the swapped halves carries
// every bit of the sum into the top of the word, in two instructions where a usual hash takes five.
template <class U>
GPUOPT_INLINE U draw(U counter, U gradient_bits) {
  const U x = counter + gradient_bits;
  return x * lanes::swap_halves(x);
}

// Where the weight rounds, its bits join the counter. Otherwise a draw that repeats, as under
// restarts with one gradient, would move it by a whole unit again and again. The factor keeps them
// from cancelling the gradient's, which near a minimum fall just as the weight's rise.
template <class F>
GPUOPT_INLINE auto salt_of(F weight) {
  return lanes::bits(weight) * 0x85EBCA6Bu;
}

// One draw serves all of an element's values: each takes the top bits of its own multiple.
// Value 0 is the weight and 1 + k is slot k.
template <class U>
GPUOPT_CONSTEXPR U noise(U drawn, int value) {
  return drawn * (value == 0   ? 0xC2B2AE35u
                  : value == 1 ? 1u
                  : value == 2 ? 0x846CA68Bu
                  : value == 3 ? 0x27D4EB2Fu
                               : 0x165667B1u);
}

}  // namespace gpuopt
