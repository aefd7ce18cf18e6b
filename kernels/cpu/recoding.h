// Converts whole blocks between floats and 8-bit codes, for loads and exports.
#pragma once

#include <algorithm>

#include "codes.h"
#include "isa.h"

namespace gpuopt::cpu {
namespace {

template <Coding kCoding>
bool encode_as(const Recoding r) {
  constexpr u32 kHalfway = 1u << 31;  // As the noise of slot 0, this rounds to nearest.
  Tile<Words> draws;
  for (auto& block : draws)
    for (Pair<Words>& pair : block) pair = {Words{} + kHalfway, Words{} + kHalfway};
  const int bytes = bytes_of(r.dtype);
  bool overflows = false;
  CodeTile tile;
  for (i64 first = 0; first < r.blocks; first += kTileBlocks) {
    const int blocks = int(std::min<i64>(kTileBlocks, r.blocks - first));
    for (int block = 0; block < blocks; ++block) {
      const char* values = r.values + (first + block) * kScaleBlock * bytes;
      __builtin_prefetch(values + kPrefetchBytes);
      __builtin_prefetch(values + kPrefetchBytes + kCacheLine);
      for (int p = 0; p < kPairsPerBlock; ++p)
        tile.set(block, p, load_pair(values + p * kPairElements * bytes, r.dtype));
    }
    overflows |=
        tile.store(r.codes + first * kScaleBlock, r.scales + first, blocks, draws, 1, kCoding);
  }
  return overflows;
}

bool encode_blocks(const Recoding& r) {
  return r.coding == kSigned ? encode_as<kSigned>(r)
         : r.coding == kFine ? encode_as<kFine>(r)
                             : encode_as<kNonNegative>(r);
}

// bfloat16 holds every code exactly, so there is nothing to round.
void decode_blocks(const Recoding& from) {
  const Recoding r = from;
  for (i64 first = 0; first < r.blocks * kScaleBlock; first += kPairElements)
    store_pair(r.values + first * bytes_of(r.dtype), r.dtype,
               load_codes(r.codes + first, r.scales[first / kScaleBlock], r.coding),
               {Words{}, Words{}}, 0);
}

}  // namespace
}  // namespace gpuopt::cpu
