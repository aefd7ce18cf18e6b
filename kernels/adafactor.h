// The formulas of torch's Adafactor and of transformers'. factors.h describes their statistics.
#pragma once

#include "factors.h"
#include "formula_parts.h"

namespace gpuopt::formulas {

// count^-power. Unlike pow, this gives the same bits on every device: six roots bring the count
// near 1, where the series of log and exp are short, and six squares undo them.
GPUOPT_INLINE double inverse_power(double count, double power) {
  for (int k = 0; k < 6; ++k) count = sqrt(count);
  const double z = (count - 1) / (count + 1);
  double half_log = 0, series = 1;
  GPUOPT_UNROLL
  for (int k = 25; k > 0; k -= 2) half_log = 1.0 / k + z * z * half_log;
  const double x = 2 * z * half_log * power;
  GPUOPT_UNROLL
  for (int k = 16; k > 0; --k) series = 1 + x * (1.0 / k) * series;
  return 1 / integer_power(series, 64);
}

template <Dtype kNarrowest, Coding... kCodings>
struct Factored : Slots<kNarrowest, kCodings...> {
  static constexpr SweepKind kFirstSweep = SweepKind::kMeasure;
  static constexpr Measured kMeasured = Measured::kFactors;
  static constexpr int kSums = 2;
  struct Numbers {
    double decay_power, eps, least_scale, clip, b1, flags;
  };
  enum { kDefaultEps = 1, kScales = 2, kIsRelative = 4, kWarmsUp = 8 };
  enum { kWw, kUu };
  template <class T>
  struct Own {
    Factoring<T> factoring;
    Average<T> b1;
  };

  static GPUOPT_INLINE double rms(const Step& step, int sum) {
    return step.totals && step.totals->size ? sqrt(step.totals->sums[sum] / step.totals->size) : 0;
  }

  static GPUOPT_INLINE double largest(const Step& step) {
    return step.in_float64 ? 0x1p1023 : 0x1p127;
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, T w, State<T>& state, const Own<T>& c, Mode,
                                T (&sums)[kMaxSums]) {
    const T u = g * state[kFactorSlot];
    sums[kWw] = lanes::fma(w, w, sums[kWw]);
    sums[kUu] = lanes::fma(u, u, sums[kUu]);
    if constexpr (sizeof...(kCodings) > 0) return state[0] = c.b1.add(state[0], u);
    return u;
  }
};

struct Adafactor : Factored<Dtype::kFloat32> {
  static constexpr const char* kName = "Adafactor";

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double eps = int(n.flags) & kDefaultEps ? step.in_float64 ? 0x1p-52 : 0x1p-23 : n.eps;
    const double most = 1 / sqrt(step.count), scale = maximum(n.least_scale, rms(step, kWw));
    step.rate = scale * (step.rate < most ? step.rate : most);
    step.rate /= maximum(1.0, rms(step, kUu) / n.clip);
    step.needs_denormals = !(eps > 1e-14);
    const double limit = eps * largest(step) > 1 ? 1 / eps : largest(step);
    return {{step.totals ? 0 : inverse_power(step.count, n.decay_power), 0, eps, limit}, {}};
  }
};

template <class Base>
struct OfTransformers : Base {
  static constexpr bool kHasMemo = true;  // The weights' RMS.

  static GPUOPT_INLINE auto prepare(Step& step, typename Base::Numbers n) {
    const int flags = int(n.flags);
    const double most = 1 / sqrt(step.count);
    const double relative = flags & Base::kWarmsUp ? 1e-6 * step.count : 1e-2;
    if (flags & Base::kIsRelative) step.rate = relative < most ? relative : most;
    step.memo = Base::rms(step, Base::kWw);
    if (flags & Base::kScales) step.rate *= maximum(n.least_scale, step.memo);
    step.shrink = 1 - step.rate * step.decay;
    step.rate /= maximum(1.0, Base::rms(step, Base::kUu) / n.clip);
    const Average<double> b1{n.b1, (1 - n.b1) * step.rate};
    if (Base::kSlots) step.rate = 1;  // The mean holds the rate.
    step.needs_denormals = !(n.eps > 1e-31);
    const double gain = step.totals ? 0 : inverse_power(step.count, n.decay_power);
    return typename Base::template Own<double>{{gain, n.eps, 0, Base::largest(step)}, b1};
  }
};

struct TransformersAdafactor : OfTransformers<Factored<Dtype::kFloat32>> {
  static constexpr const char* kName = "TransformersAdafactor";
};

struct TransformersAdafactorMomentum : OfTransformers<Factored<Dtype::kUint8, kSigned>> {
  static constexpr const char* kName = "TransformersAdafactorMomentum";
};

}  // namespace gpuopt::formulas
