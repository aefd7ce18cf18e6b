// One thread's N consecutive elements: load, decode, apply the rule, encode, store.
#pragma once

#include "factors.cuh"

#include "../formulas.h"
#include "../noise.h"

namespace gpuopt::cuda {

// A Variant as a type.
template <class FormulaType, int kWeightId, int kGradId, int kStateId, bool kHasMaster,
          bool kMayEmitChange = false>
struct Static {
  using Formula = FormulaType;
  static GPUOPT_INLINE Mode mode_of(u32 flags) {
    return kMayEmitChange ? Mode::with_emits(flags) : Mode::of(flags);
  }
  static constexpr Dtype kWeight = Dtype(kWeightId), kGrad = Dtype(kGradId),
                         kState = Dtype(kStateId);
  static constexpr int kSlots = Formula::kSlots;
  static constexpr int kMasterBytes =
      master_bytes({0, kSlots, kWeight, kGrad, kState, kHasMaster, {}});
  static constexpr int kVector =
      vector_elements({0, kSlots, kWeight, kGrad, kState, kHasMaster, {}});
  // Enough not to spill. Plain formats stay at 64, which keeps half of a multiprocessor's threads.
  static constexpr int kRegisters =
      kWeight == Dtype::kFloat64 || kIsFactored<Formula>                ? 128
      : kState == Dtype::kUint8                                         ? kRegistersFor8Bit
      : kSlots >= 3 || kHasMaster || kWeight != kGrad || kMayEmitChange ? 80
                                                                        : 64;
  static constexpr bool kRoundsWeight =
      rounds_weight({0, kSlots, kWeight, kGrad, kState, kHasMaster, {}});
  // Only formats that round have so many instructions that a loop for the usual Mode pays.
  static constexpr bool kRounds = (kRoundsWeight || bytes_of(kState) < 4) && !kIsFactored<Formula>;
  using Real = typename Arithmetic<kWeight>::Type;

  static constexpr Dtype kStatisticsDtype =
      statistics_dtype({0, kSlots, kWeight, kGrad, kState, kHasMaster, {}}, Formula::kMeasured);
  using Measure =
      Static<typename formulas::MeasureOf<Formula>::Type, kWeightId, kGradId,
             Formula::kMeasured == Measured::kSamples ? int(kStatisticsDtype) : kStateId,
             kHasMaster>;
  static constexpr bool kSamples = Formula::kFirstSlot == kStatistics;
};

// A tensor's written arrays from element `first` on, so that offsets fit 32 bits.
template <class V>
struct Cursor {
  char *weight, *change, *master = nullptr, *slots[kMaxSlots];
  u8* scales[kMaxScaledSlots];
  Named<typename V::Formula, typename V::Real> coefficients;
  u32 counter, flags;
  i64 stride = 1;  // The weights to each value of state.
  Factors<V::kStatisticsDtype> factors;

  GPUOPT_INLINE Cursor(const Row& row, const Prepared& prepared, i64 first)
      : coefficients(prepared.coefficients(typename V::Real{})) {
    if constexpr (kIsFactored<typename V::Formula>) factors = {row, prepared, first};
    if constexpr (V::kSamples) stride = row.width;
    weight = global<char>(row.weight) + first * stride * bytes_of(V::kWeight);
    change = global<char>(row.fresh[0]) + first * bytes_of(V::kWeight);
    if (V::kMasterBytes) master = global<char>(row.master) + first * stride * V::kMasterBytes;
    for (int k = 0; k < V::kSlots; ++k)
      slots[k] = global<char>(row.slots[V::Formula::kFirstSlot + k]) + first * bytes_of(V::kState);
    if constexpr (V::kState == Dtype::kUint8)
      for (int k = 0; k < V::kSlots; ++k)
        scales[k] = global<u8>(row.scales[k]) + u64(first) / kScaleBlock;
    counter = u32(first) * kIndexStride + prepared.key;
    flags = prepared.flags;
  }
};

template <class V, int N>
class Elements {
  using Real = typename V::Real;
  static constexpr bool kScaled = V::kState == Dtype::kUint8;

 public:
  GPUOPT_INLINE void load(const Cursor<V>& at, int i) {
    if constexpr (V::kSamples && N == 1) {
      weight_.load(at.weight + i * at.stride * bytes_of(V::kWeight));
      master_.load(at.master + i * at.stride * V::kMasterBytes);
    } else {
      if (!kEmits<typename V::Formula>) weight_.load(at.weight + i * bytes_of(V::kWeight));
      master_.load(at.master + i * V::kMasterBytes);
    }
    GPUOPT_UNROLL
    for (int k = 0; k < V::kSlots; ++k) {
      slots_[k].load(at.slots[k] + i * bytes_of(V::kState));
      if constexpr (kScaled) scales_[k] = at.scales[k][u32(i) / kScaleBlock];
    }
    if constexpr (kIsFactored<typename V::Formula>)
      at.factors.load(i, at.coefficients.own.factoring, factors_);
  }

  // The whole warp must call this. A thread that is not `live` has loaded nothing and holds zeros.
  GPUOPT_INLINE void update(const Cursor<V>& at, int i, const Real (&g)[N], Mode mode, bool live) {
    Real state[kMaxSlots][N];
    u32 draws[N] = {};
    PackOf<V::kWeight, N> weight;
    Pack<V::kMasterBytes, N> master;
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) {
      Real s[kMaxSlots] = {};
      read_state(j, s);
      const Real w = apply<typename V::Formula>(full_weight(j), g[j], s, at.coefficients, mode);
      GPUOPT_UNROLL
      for (int k = 0; k < V::kSlots; ++k) state[k][j] = s[k];
      u32 counter = at.counter + u32(i + j) * kIndexStride;
      if constexpr (V::kRoundsWeight) counter += salt_of(full_weight(j));
      if constexpr (V::kWeight != Dtype::kFloat64) draws[j] = draw(counter, lanes::bits(g[j]));
      if constexpr (V::kMasterBytes == 0) {
        encode<V::kWeight, N>(weight, j, w, noise(draws[j], 0));
      } else {
        master.set(j, lanes::bits(w));
        weight.set(j, V::kMasterBytes == 2 ? round_bf16_ties_away(w) >> 16 : lanes::to_half(w));
      }
    }
    if constexpr (V::kWeight == Dtype::kBfloat16) {  // The C library has no float16.
      if (mode.emits_change) {
        const PackOf<V::kWeight, N> fresh = weight;
        weight = {};
        GPUOPT_UNROLL
        for (int j = 0; j < N; ++j) {
          const Real old = decode<V::kWeight, N>(weight_, j);
          weight.set(
              j, round_bf16_ties_away(change_between(old, decode<V::kWeight, N>(fresh, j))) >> 16);
        }
      }
    }
    if (live) {
      weight.store((mode.emits_change ? at.change : at.weight) + i * bytes_of(V::kWeight));
      master.store(at.master + i * V::kMasterBytes);
    }
    if constexpr (kScaled && kHasMoments<typename V::Formula>) {
      if (__builtin_expect(__any_sync(kWholeWarp, peak_of(false, state[1]) > kLargestIn8Bit), 0)) {
        GPUOPT_UNROLL
        for (int j = 0; j < N; ++j) state[0][j] = mean_to_encode(state[0][j], state[1][j]);
      }
    }
    GPUOPT_UNROLL
    for (int k = 0; k < V::kSlots; ++k) store_slot(k, at, i, state[k], draws, live);
  }

  GPUOPT_INLINE void measure(const Cursor<V>& at, int i, const PackOf<V::kGrad, N>& grad,
                             Real (&sums)[kMaxSums]) const {
    const Mode mode = Mode::of(at.flags);
    Real state[kMaxSlots][N];
    u32 draws[N] = {};
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) {
      Real s[kMaxSlots] = {};
      read_state(j, s);
      const Real g = decode<V::kGrad, N>(grad, j);
      add_terms(full_weight(j), g, s, at.coefficients, mode, sums);
      GPUOPT_UNROLL
      for (int k = 0; k < V::kSlots; ++k) state[k][j] = s[k];
      if constexpr (V::kWeight != Dtype::kFloat64)
        draws[j] = draw(at.counter + u32(i + j) * kIndexStride, lanes::bits(g));
    }
    GPUOPT_UNROLL
    for (int k = 0; k < V::kSlots; ++k)
      if (V::Formula::stores(k, mode)) store_slot(k, at, i, state[k], draws, true);
  }

 private:
  GPUOPT_INLINE void read_state(int j, Real (&state)[kMaxSlots]) const {
    GPUOPT_UNROLL
    for (int k = 0; k < V::kSlots; ++k) state[k] = slot(k, j);
    if (kIsFactored<typename V::Formula>) state[kFactorSlot] = factors_[j];
  }

  GPUOPT_INLINE Real full_weight(int j) const {
    if constexpr (V::kMasterBytes == 2) {
      return join_low_bits(decode<V::kWeight, N>(weight_, j), master_.get(j));
    } else if constexpr (V::kMasterBytes == 4) {
      return choose_fp16_master(weight_.get(j), lanes::from_bits(master_.get(j)));
    } else {
      return decode<V::kWeight, N>(weight_, j);
    }
  }

  GPUOPT_INLINE Real slot(int k, int j) const {
    if constexpr (kScaled) {
      // Bytes 0 and 1 of the word, or 2 and 3, each go to the top of a 16-bit half.
      const u32 pair = __byte_perm(slots_[k].words[j / 4], 0, j % 4 < 2 ? 0x1404 : 0x3424);
      const u32 halves = codes_as_halves(pair, V::Formula::coding(k));
      return scaled(lanes::from_half(halves, j % 2), scales_[k], V::Formula::coding(k));
    } else {
      return decode<V::kState, N>(slots_[k], j);
    }
  }

  GPUOPT_INLINE void store_slot(int k, const Cursor<V>& at, int i, const Real (&x)[N],
                                const u32 (&draws)[N], bool live) const {
    PackOf<V::kState, N> pack;
    u32 random[N];
    GPUOPT_UNROLL
    for (int j = 0; j < N; ++j) random[j] = noise(draws[j], 1 + V::Formula::kFirstSlot + k);
    if constexpr (kScaled) {
      const u32 scale = encode_codes(V::Formula::coding(k), x, random, pack);
      // The maximum needed every holder's decoded values, so all have read the old scale.
      if (live && u32(i) % kScaleBlock == 0) at.scales[k][u32(i) / kScaleBlock] = u8(scale);
    } else {
      GPUOPT_UNROLL
      for (int j = 0; j < N; ++j) encode<V::kState, N>(pack, j, x[j], random[j]);
    }
    if (live) pack.store(at.slots[k] + i * bytes_of(V::kState));
  }

  PackOf<V::kWeight, N> weight_;
  Pack<V::kMasterBytes, N> master_;
  PackOf<V::kState, N> slots_[kMaxSlots];
  u32 scales_[kMaxScaledSlots] = {};
  Real factors_[N] = {};
};

}  // namespace gpuopt::cuda
