// Prodigy's formulas. Its estimate `d` belongs to the whole optimizer: gpuopt/optim/prodigy.py
// advances it between the measure and the update, and leaves it in every tensor's Totals.
#pragma once

#include "formula_parts.h"

namespace gpuopt::formulas {

struct ProdigyNumbers {
  double eps, b1, b2, b3, d, d0, steps_taken, flags;

  enum { kCorrects = 1, kSafeguards = 2 };
  GPUOPT_INLINE double rate(double lr) const {
    const i64 t = i64(steps_taken) + 1;
    const bool corrects = int(flags) & kCorrects;
    return d * lr * (corrects ? sqrt(1 - integer_power(b2, t)) / (1 - integer_power(b1, t)) : 1);
  }
};

// The measure, on every sampled element. Its slots are `s`, and the weight at the first step.
struct ProdigySamples : Slots<Dtype::kBfloat16, kSigned, kSigned> {
  static constexpr SweepKind kFirstSweep = SweepKind::kMeasure;
  static constexpr Measured kMeasured = Measured::kSamples;
  static constexpr int kFirstSlot = kStatistics, kSums = 2;
  static GPUOPT_INLINE bool stores(int slot, Mode mode) { return slot == 0 || mode.alternative; }
  using Numbers = ProdigyNumbers;
  enum { kNumerator, kDenominator };
  template <class T>
  struct Own {
    Average<T> b3;
    T of_product;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double rate = n.rate(step.rate), growth = n.d / n.d0;
    step.skips = step.rate == 0;
    step.alternative = step.count == 1;
    step.needs_denormals = true;
    return {{n.b3, growth * (int(n.flags) & n.kSafeguards ? n.d : rate)}, growth * rate};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, T w, State<T>& state, const Own<T>& c, Mode mode,
                                T (&sums)[kMaxSums]) {
    T &s = state[0], &start = state[1];
    const bool is_first = mode.alternative;
    if (is_first) start = w;
    s = c.b3.add(s, g);
    sums[kNumerator] = lanes::fma(c.of_product * g, start - w, sums[kNumerator]);
    sums[kDenominator] = sums[kDenominator] + lanes::abs(s);
    return s;
  }
};

// The slots are the mean if there is one, and the mean square.
template <Coding... kCodings>
struct ProdigyUpdate : Slots<Dtype::kUint8, kCodings...> {
  static constexpr SweepKind kFirstSweep = SweepKind::kMeasure;
  static constexpr Measured kMeasured = Measured::kSamples;
  using Numbers = ProdigyNumbers;
  enum { kOldD, kStepsTaken, kNewD, kDenominator };
  template <class T>
  struct Own {
    Average<T> b1, b2;
    Root<T> root;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double* found = step.totals->sums;
    n.d = found[kOldD], n.steps_taken = found[kStepsTaken];
    step.skips = step.rate == 0;
    step.counts = found[kDenominator] != 0;
    step.rate = step.counts ? n.rate(step.rate) : 0;
    if (step.is_decoupled) step.shrink = 1 - step.rate * step.decay;
    return {{n.b1, sizeof...(kCodings) == 2 ? n.d * (1 - n.b1) : found[kNewD]},
            {n.b2, n.d * n.d * (1 - n.b2)},
            guarded_root(step, found[kNewD] * n.eps, false)};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, T, State<T>& state, const Own<T>& c, Mode mode,
                                T (&)[kMaxSums]) {
    constexpr bool kHasMean = sizeof...(kCodings) == 2;
    const T m = kHasMean ? state[0] = c.b1.add(state[0], g) : c.b1.gain * g;
    T& v = state[kHasMean];
    v = c.b2.add_square(v, g);
    return c.root.divide(m, v, mode);
  }
};

struct Prodigy : ProdigyUpdate<kNonNegative> {
  static constexpr const char* kName = "Prodigy";
};

struct ProdigyMomentum : ProdigyUpdate<kSigned, kNonNegative> {
  static constexpr const char* kName = "ProdigyMomentum";
};

// The formula that a measure runs.
template <class Formula, bool = Formula::kMeasured == Measured::kSamples>
struct MeasureOf {
  using Type = Formula;
};
template <class Formula>
struct MeasureOf<Formula, true> {
  using Type = ProdigySamples;
};

}  // namespace gpuopt::formulas
