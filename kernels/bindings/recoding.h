// The host's conversion of 8-bit state, for gpuopt/state/blocks.py.
#pragma once

#include <algorithm>
#include <atomic>

#include "../cpu/step.h"
#include "../cpu/threads.h"

namespace gpuopt::python {

// Returns whether an encoded value was out of range.
inline bool recode(bool encodes, i64 values, int dtype, i64 codes, i64 scales, i64 blocks,
                   int coding, size_t isa, int threads) {
  constexpr i64 kBlocksPerTask = 2048;
  const cpu::Isa& loops = *cpu::supported_isas().at(isa);
  std::atomic<bool> overflows = false;
  const int tasks = int((blocks + kBlocksPerTask - 1) / kBlocksPerTask);
  cpu::parallel_for(tasks, threads ? threads : cpu::default_threads(), [&](int task) {
    const i64 first = task * kBlocksPerTask;
    const cpu::Recoding part{
        reinterpret_cast<char*>(values + first * kScaleBlock * bytes_of(Dtype(dtype))),
        reinterpret_cast<char*>(codes + first * kScaleBlock),
        reinterpret_cast<u8*>(scales + first),
        std::min(kBlocksPerTask, blocks - first),
        Dtype(dtype),
        Coding(coding)};
    if (!encodes) return loops.decode_blocks(part);
    if (loops.encode_blocks(part)) overflows = true;
  });
  return overflows;
}

}  // namespace gpuopt::python
