// The tables that a step's kernels read. gpuopt/spec/table.py mirrors them.
// Device code includes this file, and NVRTC has no standard headers.
#pragma once

#ifdef __CUDACC__
#define GPUOPT_INLINE __device__ __forceinline__
#define GPUOPT_CONSTEXPR __host__ __device__ constexpr
#define GPUOPT_UNROLL _Pragma("unroll")
#define GPUOPT_NO_UNROLL _Pragma("unroll 1")
#define GPUOPT_UNROLL_BY_4 _Pragma("unroll 4")
#else
// Always inlined, so the linker never picks an AVX-512 copy for a caller built without it.
#define GPUOPT_INLINE inline __attribute__((always_inline))
#define GPUOPT_CONSTEXPR GPUOPT_INLINE constexpr
#define GPUOPT_UNROLL _Pragma("GCC unroll 16")
#define GPUOPT_NO_UNROLL
#define GPUOPT_UNROLL_BY_4
#endif

namespace gpuopt {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;

enum class Dtype : i32 {
  kFloat64,
  kFloat32,
  kBfloat16,
  kFloat16,
  kUint8,  // As a state format: 8-bit codes with block scales.
  kInt32,
  kInt64,
  kComplex64,
  kComplex128,
  kOther,
};

GPUOPT_CONSTEXPR int bytes_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kComplex128: return 16;
    case Dtype::kFloat64:
    case Dtype::kInt64:
    case Dtype::kComplex64: return 8;
    case Dtype::kFloat32:
    case Dtype::kInt32: return 4;
    case Dtype::kBfloat16:
    case Dtype::kFloat16: return 2;
    default: return 1;
  }
}

// Which elements a step visits: all, the rows in which a sparse gradient has entries, or every row
// although the gradient is sparse.
enum class Traversal : i32 { kDense, kTouchedRows, kEveryRow };

// What one launch does with a batch of rows.
enum class SweepKind : i32 {
  kNorm,     // A measure of the gradient alone: adds up its squares.
  kMeasure,  // Runs the formula without storing, and adds up the terms that it yields.
  kUpdate,
  kEmit,    // Advances the state, and writes the direction or the change to a workspace.
  kAbsorb,  // Steps the weights along what a workspace holds.
  kFactor,  // A measure of the gradient's squares by row and column. factors.h has these three.
  kTotalFactors,
  kKeepFactors,
};

// What a formula's measure reads beside the weight and the gradient.
enum class Measured : i32 {
  kSlots,
  kSamples,  // Only its statistics, which it advances: one value for every `width`-th element.
  kFactors,  // Its slots, and statistics that the factor sweep has advanced.
};

// What a slot's 8-bit codes mean. Fine codes are signed too.
enum Coding { kNonNegative, kSigned, kFine };

constexpr int kMaxSlots = 4;
constexpr int kMaxScaledSlots = 2;  // No formula with more slots accepts 8-bit state.
constexpr int kStatistics = 2;      // The first of the two slots that no update writes.
constexpr int kScaleBlock = 32;
constexpr int kMaxNumbers = 8;
constexpr int kMaxSums = 5;
constexpr int kMeasuredElements = 16384;  // By one block of a formula's measure.
constexpr int kOwnCoefficients = 8;
// What a GPU thread with 8-bit state may use. Left to itself, ptxas spills to stay at 80.
constexpr int kRegistersFor8Bit = 96;

GPUOPT_CONSTEXPR bool accepts_state(Dtype narrowest, Dtype state) {
  const bool stores_state = state <= Dtype::kBfloat16 || state == Dtype::kUint8;
  return stores_state && bytes_of(state) >= bytes_of(narrowest);
}

// All that an update kernel is compiled for.
struct Variant {
  i32 formula;  // Its index in `Formulas`, in formulas.h.
  i32 slots;    // How many that formula has.
  Dtype weight, grad, state;
  bool master;
  Traversal traversal;
};

// bf16 keeps the 16 low bits of the fp32 value, fp16 a whole copy.
GPUOPT_CONSTEXPR int master_bytes(Variant v) {
  return !v.master ? 0 : v.weight == Dtype::kBfloat16 ? 2 : 4;
}

GPUOPT_CONSTEXPR bool rounds_weight(Variant v) { return bytes_of(v.weight) == 2 && !v.master; }

// Samples hold the weight exactly, and a sum that needs 16 bits.
GPUOPT_CONSTEXPR Dtype statistics_dtype(Variant v, Measured measured) {
  if (v.weight == Dtype::kFloat64) return v.weight;
  const bool is_narrow = v.weight == Dtype::kBfloat16 && !v.master && v.state != Dtype::kFloat32;
  return measured == Measured::kSamples && is_narrow ? v.weight : Dtype::kFloat32;
}

// Consecutive elements that a GPU thread takes: 16 bytes of the widest array.
GPUOPT_CONSTEXPR int vector_elements(Variant v) {
  int widest = bytes_of(v.weight);
  if (bytes_of(v.grad) > widest) widest = bytes_of(v.grad);
  if (master_bytes(v) > widest) widest = master_bytes(v);
  if (v.slots > 0 && bytes_of(v.state) > widest) widest = bytes_of(v.state);
  return 16 / widest;
}

// One tensor. Addresses are integers, so the host can build rows for any device.
struct Row {
  enum : u32 {
    kWrittenAligned = 1,
    kGradAligned = 2,
    kSparse = 4,
    kFloat64 = 8,
    kAbsorbs = 16,
    kLeadsRows = 32,
    kLeadsColumns = 64,
    // The weights are only read, and their change goes to `fresh[0]`, in their dtype. For 16-bit
    // weights that is the change once they are rounded, and for others the exact one.
    kEmitsChange = 128,
    kExactChange = 256
  };

  i64 weight, grad, master, slots[kMaxSlots], scales[kMaxScaledSlots];
  i64 count;  // The step count.
  i64 memo;   // One more number, if the formula keeps one.
  i64 size;   // Real elements.
  // A sparse gradient: `entries` sorted keys, each (table row << 32 | row of `grad`), and the
  // elements in a row. `width` is also that of a factored matrix, or the stride of samples.
  i64 keys, width;
  i32 entries;
  Dtype memo_dtype;
  double norm_weight;  // This tensor's share of the squared norm: below 1 for a replica.
  u32 seed;            // From shard_seed.
  i32 group;
  u32 flags;
  Dtype count_dtype;
  i32 position;  // Among the step's tensors, and so of its Totals.
  i32 depth;     // How many factored matrices lie interleaved. `width` counts the columns of all.
  // Factored statistics: where this step's go, which is their slot unless ranks must sum them, and
  // likewise the matrices' means.
  i64 fresh[2], means;
  i64 scratch;                    // Its offset in the table's.
  i32 matrices, height;           // On this rank.
  i32 whole_height, whole_width;  // Over all ranks.
};

// A number given as a constant, or by address where that is not zero.
struct Scalar {
  double constant;
  i64 address;
  i64 dtype;
};

// One parameter group.
struct Group {
  enum : u32 { kMaximize = 1, kDecoupledDecay = 2, kCautiousDecay = 4 };

  // A constant rate below zero stands for the one that comes as `prepare`'s last argument.
  Scalar lr, weight_decay;
  Scalar numbers[kMaxNumbers];  // The formula's own.
  i32 formula;
  u32 flags;
};

// What a formula's measure finds for one tensor. Ranks add up those of their shards.
struct Totals {
  double sums[kMaxSums], size;
};

// What holds for the whole step. The groups follow it in memory.
struct Settings {
  double max_norm;  // Zero for no clipping.
  Scalar grad_scale, found_inf;
  Scalar norm;     // Written by the norm's last kernel and read by prepare.
  Scalar skipped;  // A counter to advance on a skip, if it has an address.
  i64 sums;        // The address of each position's Totals, if a formula measures.
};

template <class T>
struct Coefficients {
  T grad_factor;  // Sign, unscaling and clipping together.
  T l2, shrink, rate;
  T own[kOwnCoefficients];  // The formula's.
};

// What prepare hands to update for one tensor.
struct alignas(16) Prepared {
  enum : u32 {
    kSkip = 1,
    kL2 = 2,
    kAlternative = 4,
    kNeedsDenormals = 8,
    kUnusualRoot = 16,
    kCautious = 32,
    kEmitsChange = Row::kEmitsChange,
    kExactChange = Row::kExactChange
  };
  // Without these flags a tensor can take a loop that has no code for them.
  static constexpr u32 kUnusual = kL2 | kAlternative | kUnusualRoot | kCautious | kEmitsChange;

  union {
    Coefficients<float> float32;
    Coefficients<double> float64;  // For a row with kFloat64.
  };
  u32 key;  // Seeds this step's stochastic rounding.
  u32 flags;
  i64 scratch;  // The row's, which lies after the last Prepared. Only a preview sets it.

  // Picked by the argument's type.
  GPUOPT_INLINE const Coefficients<float>& coefficients(float) const { return float32; }
  GPUOPT_INLINE const Coefficients<double>& coefficients(double) const { return float64; }
};

}  // namespace gpuopt
