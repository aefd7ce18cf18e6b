// The inner loops, which are compiled once per instruction set.
#pragma once

#include "../table.h"

namespace gpuopt::cpu {

constexpr int kCacheLine = 64;
// Passes that only read are too short for the hardware to get this far ahead by itself.
constexpr int kPrefetchBytes = 4096;
// Elements whose terms add up before they go to float64, or whose factors are written out together.
constexpr int kSpanElements = 4096;

// Whole blocks of kScaleBlock consecutive elements of one tensor.
struct Span {
  char* weight;
  const char* grad;
  char* master;
  char* slots[kMaxSlots];
  u8* scales[kMaxScaledSlots];
  const char* factors;
  i64 blocks;
  u32 first_index;
  char* output;  // The weights, or where an emit puts their change.
};

// One thread's, for one tensor.
struct FactorBuffer {
  static constexpr int kColumns = 2 * kSpanElements;
  alignas(kCacheLine) char factors[(kSpanElements + 2 * kScaleBlock) * sizeof(double)];
  alignas(kCacheLine) char columns[kColumns * sizeof(double)];
  i64 begin = 0, end = 0;  // Of the columns that it holds the factors of.
};

// Whole blocks of one slot, as floats and as 8-bit codes.
struct Recoding {
  char* values;
  char* codes;
  u8* scales;
  i64 blocks;
  Dtype dtype;
  Coding coding;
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
  void (*factor_runs)(const Row&, Dtype grad, const Prepared&, i64 first, i64 last);
  const char* (*expand_factors)(const Row&, const Prepared&, i64 first, i64 count, FactorBuffer&);
  bool (*encode_blocks)(const Recoding&);  // Says whether a value was out of range.
  void (*decode_blocks)(const Recoding&);
};

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace gpuopt::cpu
