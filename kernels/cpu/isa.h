// The inner loops, which are compiled once per instruction set.
#pragma once

#include "../table.h"

namespace gpuopt::cpu {

constexpr int kCacheLine = 64;

// Whole blocks of kScaleBlock consecutive elements of one tensor.
struct Span {
  char* weight;
  const char* grad;
  char* master;
  char* slots[kMaxSlots];
  u8* scales[kMaxScaledSlots];
  i64 blocks;
  u32 first_index;
};

using UpdateLoop = void (*)(const Span&, Variant, const Prepared&);
// Adds a formula's terms to `sums`, for the first `live` elements of each block.
using MeasureLoop = void (*)(const Span&, Variant, const Prepared&, int live, double* sums);

struct Isa {
  const char* name;
  UpdateLoop (*update_loop)(Variant);
  MeasureLoop (*measure_loop)(Variant);
  double (*sum_of_squares)(const char* values, Dtype dtype, i64 blocks);
  // Adds values to `sums`, which are doubles for float64 and floats otherwise.
  void (*accumulate)(char* sums, const char* values, Dtype dtype, i64 blocks);
};

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace gpuopt::cpu
