// What the formulas in formulas.h are built from, and how kernels apply one.
#pragma once

#include "table.h"

#ifndef __CUDACC__
#include <math.h>
#include <string.h>
#endif

namespace gpuopt {

// The tables store hyperparameters and coefficients by position, and each formula names its own.
template <class Struct, class T, int N>
GPUOPT_INLINE Struct by_position(const T (&values)[N]) {
  static_assert(sizeof(Struct) <= sizeof values, "the table has no room for so many");
  Struct named;
  // Not memcpy, which NVRTC may do byte by byte.
  GPUOPT_UNROLL
  for (int k = 0; k < int(sizeof named / sizeof(T)); ++k)
    reinterpret_cast<T*>(&named)[k] = values[k];
  return named;
}

// A tensor's coefficients as a loop holds them.
template <class Formula, class T>
struct Named {
  T grad_factor, l2, shrink, rate;
  typename Formula::template Own<T> own;

  GPUOPT_INLINE explicit Named(const Coefficients<T>& c)
      : grad_factor(c.grad_factor),
        l2(c.l2),
        shrink(c.shrink),
        rate(c.rate),
        own(by_position<decltype(own)>(c.own)) {}
};

// The branches that a tensor's elements take. All false is the usual case, and a loop that is
// compiled for it has none of them.
struct Mode {
  bool l2 = false, alternative = false, any_root = false, cautious = false;
  bool emits_change = false, exact_change = false;

  static GPUOPT_INLINE Mode of(u32 flags) {
    return {(flags & Prepared::kL2) != 0, (flags & Prepared::kAlternative) != 0, true,
            (flags & Prepared::kCautious) != 0};
  }

  // For the kernels that serve optax, which takes updates and not new weights.
  static GPUOPT_INLINE Mode with_emits(u32 flags) {
    Mode mode = of(flags);
    mode.emits_change = flags & Prepared::kEmitsChange;
    mode.exact_change = flags & Prepared::kExactChange;
    return mode;
  }
};

template <class Formula>
constexpr bool kEmits = Formula::kFirstSweep == SweepKind::kEmit;
template <class Formula>
constexpr bool kMeasures = Formula::kFirstSweep == SweepKind::kMeasure;
template <class Formula>
constexpr bool kIsFactored = Formula::kMeasured == Measured::kFactors;

// Adds one element's terms to the sums of a formula that measures, and returns its direction.
template <class Formula, class T>
GPUOPT_INLINE T add_terms(T w, T g, T (&state)[kMaxSlots], const Named<Formula, T>& c, Mode mode,
                          T (&sums)[kMaxSums]) {
  g = g * c.grad_factor;
  if (Formula::kMeasured == Measured::kSamples && mode.l2) g = lanes::fma(c.l2, w, g);
  return Formula::update(g, w, state, c.own, mode, sums);
}

// Advances the state, and returns the new weight, or the direction or exact change of an emit.
template <class Formula, class T>
GPUOPT_INLINE T apply(T w, T g, T (&state)[kMaxSlots], const Named<Formula, T>& c, Mode mode) {
  if constexpr (kMeasures<Formula>) {
    T unused[kMaxSums] = {};
    return lanes::fma(-c.rate, add_terms(w, g, state, c, mode, unused), w * c.shrink);
  } else {
    g = g * c.grad_factor;
    // A branch, since zero times an infinite weight (a mask, say) would be NaN.
    if (!kEmits<Formula> && mode.l2) g = lanes::fma(c.l2, w, g);
    const T direction = Formula::update(g, state, c.own, mode);
    if constexpr (kEmits<Formula>) return direction;
    T decayed = w * c.shrink, undecayed = w;
    if (mode.exact_change) undecayed = T{}, decayed = w - w == 0 ? decayed : T{};  // Spares a mask.
    if (Formula::kMayBeCautious && mode.cautious) {
      // A first moment has the direction's sign, even where that underflows.
      const T move = Formula::kSlots > 1 ? state[0] : direction;
      decayed = (move > 0 ? w : move < 0 ? -w : T{}) < 0 ? undecayed : decayed;
    }
    return lanes::fma(-c.rate, direction, decayed);
  }
}

namespace formulas {

template <class T>
using State = T[kMaxSlots];

// A formula's arrays of state, and the narrowest format that they tolerate.
template <Dtype kNarrowest, Coding... kCodings>
struct Slots {
  static constexpr int kSlots = sizeof...(kCodings);
  static constexpr Dtype kNarrowestState = kNarrowest;
  static constexpr Traversal kSparse = Traversal::kDense;  // It takes no sparse gradient.
  static constexpr bool kHasMemo = false, kMayBeCautious = false;
  // An update follows a measure, and an absorb follows an emit.
  static constexpr SweepKind kFirstSweep = SweepKind::kUpdate;
  static constexpr Measured kMeasured = Measured::kSlots;
  static constexpr int kFirstSlot = 0, kSums = kMaxSums;

  // Whether its measure writes a slot.
  static GPUOPT_INLINE bool stores(int, Mode) { return false; }
  static GPUOPT_CONSTEXPR Coding coding(int slot) {
    constexpr Coding codings[kMaxSlots] = {kCodings...};
    return codings[slot];
  }
  static GPUOPT_CONSTEXPR bool accepts(Dtype state) { return accepts_state(kNarrowest, state); }
};

template <class... Formula>
struct List {
  static constexpr int kCount = sizeof...(Formula);

  // Calls `visit` with the formula at `index`.
  template <class Visit>
  static GPUOPT_INLINE void with(int index, Visit visit) {
    int k = 0;
    ((k++ == index ? visit(Formula{}) : void()), ...);
  }
};

// By squaring: unlike pow, it gives the same bits on every device.
GPUOPT_INLINE double integer_power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

// One tensor's step, as `prepare` sees it.
struct Step {
  const double count;  // From 1.
  const bool sparse, in_float64, is_decoupled;
  double rate;    // Starts as lr.
  double shrink;  // What the weight is multiplied by. Starts as decoupled decay has it.
  const double decay;
  const Totals* const totals;  // Null until the measure has run.
  double memo = 0;             // The number that the formula keeps for the tensor, if it has one.
  bool skips = false, counts = true;
  bool alternative = false;      // Reaches `update` in its Mode.
  bool needs_denormals = false;  // Whether taking them for zero could show.
  bool unusual_root = false;     // Whether epsilon is inside the root, or too small to hide them.

  GPUOPT_INLINE double bias_correction(double beta) const {
    return 1 - integer_power(beta, i64(count));
  }
};

// An exponential moving average.
template <class T>
struct Average {
  T keep, gain;

  GPUOPT_INLINE T add(T mean, T x) const { return lanes::fma(keep, mean, gain * x); }
  GPUOPT_INLINE T add_square(T mean, T x) const { return lanes::fma(gain * x, x, keep * mean); }
};

GPUOPT_INLINE Average<double> average(double beta) { return {beta, 1 - beta}; }

// A square root with epsilon on one side of it.
template <class T>
struct Root {
  T eps_inside, eps_outside;

  GPUOPT_INLINE T divide(T x, T square, Mode mode) const {
    const T root = mode.any_root ? lanes::sqrt(square + eps_inside) : lanes::flushing_sqrt(square);
    return lanes::div(x, root + eps_outside);
  }
};

GPUOPT_INLINE Root<double> guarded_root(Step& step, double eps, bool inside) {
  step.needs_denormals = !(eps > (inside ? 1e-28 : 1e-14));
  // The root of a denormal is below 2^-63, which changes no bit of a sum with 2^-38.
  step.unusual_root = inside || !(eps >= 0x1p-38);
  if (inside) return {eps, 0};
  // A GPU's reciprocal takes a denormal divisor for zero.
  return {0, !step.in_float64 && eps > 0 && eps < 0x1p-126 ? 0x1p-126 : eps};
}

// Keeps a NaN in `fresh`, which the hardware's maximum would drop.
template <class T>
GPUOPT_INLINE T maximum(T old, T fresh) {
  return old > fresh ? old : fresh;
}

}  // namespace formulas
}  // namespace gpuopt
