// The formulas, for the CPU, NVRTC and nvcc. Each is one struct, and `Formulas` lists them all.
//
// A formula has:
//   Slots<...>    its base, which declares its arrays of state
//   Numbers       its hyperparameters, in the order of `numbers` in gpuopt/rules/
//   Own<T>        the coefficients that `prepare` hands to `update`
//   prepare       runs once per tensor, in float64
//   update        runs once per element: advances the state, and returns what `rate` multiplies
//                 If the formula measures, it also takes the weight, and sums to add terms to.
//
// T is a float, a double or a vector of them. Include its arithmetic (namespace `lanes`) first.
#pragma once

#include "adafactor.h"
#include "formula_parts.h"
#include "prodigy.h"

namespace gpuopt::formulas {

struct Sgd : Slots<Dtype::kFloat32> {
  static constexpr const char* kName = "Sgd";
  static constexpr bool kMayBeCautious = true;  // As Muon's absorb.
  static constexpr Traversal kSparse = Traversal::kTouchedRows;
  struct Numbers {};
  template <class T>
  struct Own {};

  static GPUOPT_INLINE Own<double> prepare(Step&, Numbers) { return {}; }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>&, const Own<T>&, Mode) {
    return g;
  }
};

struct Momentum : Slots<Dtype::kUint8, kSigned> {
  static constexpr const char* kName = "Momentum";
  static constexpr Traversal kSparse = Traversal::kEveryRow;
  struct Numbers {
    double momentum, dampening, nesterov, lr_in_momentum;
  };
  template <class T>
  struct Own {
    T momentum, push;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    double push = step.count == 1 ? 1 : 1 - n.dampening;
    if (n.lr_in_momentum) push *= step.rate, step.rate = 1;
    step.alternative = n.nesterov;
    return {n.momentum, push};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T& v = state[0];
    const T push = c.push * g;
    v = lanes::fma(c.momentum, v, push);
    const bool nesterov = mode.alternative;
    return nesterov ? lanes::fma(c.momentum, v, push) : v;
  }
};

struct Adagrad : Slots<Dtype::kUint8, kNonNegative> {
  static constexpr const char* kName = "Adagrad";
  static constexpr Traversal kSparse = Traversal::kTouchedRows;
  struct Numbers {
    double eps, lr_decay, eps_inside_sqrt;
  };
  template <class T>
  using Own = Root<T>;

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    step.rate /= 1 + (step.count - 1) * n.lr_decay;
    return guarded_root(step, n.eps, n.eps_inside_sqrt);
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& root, Mode mode) {
    T& sum = state[0];
    sum = lanes::fma(g, g, sum);
    return root.divide(g, sum, mode);
  }
};

struct Adadelta : Slots<Dtype::kBfloat16, kNonNegative, kNonNegative> {
  static constexpr const char* kName = "Adadelta";
  struct Numbers {
    double eps, rho;
  };
  template <class T>
  struct Own {
    Average<T> rho;
    T eps;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double eps = guarded_root(step, n.eps, true).eps_inside;
    step.unusual_root = false;  // `update` takes its own roots, the same in every Mode.
    return {average(n.rho), eps};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode) {
    T &s = state[0], &u = state[1];
    s = c.rho.add_square(s, g);
    const T d = lanes::div(lanes::sqrt(u + c.eps), lanes::sqrt(s + c.eps)) * g;
    u = c.rho.add_square(u, d);
    return d;
  }
};

// The slots are the mean square, then the mean if centered, then the momentum if there is one.
template <bool kCentered, bool kMomentum>
struct RmspropArithmetic {
  struct Numbers {
    double eps, momentum, alpha, eps_inside_sqrt;
  };
  template <class T>
  struct Own {
    Average<T> alpha;
    Root<T> root;
    T momentum;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    return {average(n.alpha), guarded_root(step, n.eps, n.eps_inside_sqrt), n.momentum};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T square = state[0] = c.alpha.add_square(state[0], g);
    if (kCentered) {
      T& mean = state[1];
      mean = lanes::fma(c.alpha.gain, g - mean, mean);
      const T variance = lanes::fma(-mean, mean, square);
      square = variance < T{} ? T{} : variance;  // Rounding can leave it below zero.
    }
    const T d = c.root.divide(g, square, mode);
    if (!kMomentum) return d;
    T& v = state[1 + kCentered];
    return v = lanes::fma(c.momentum, v, d);
  }
};

struct Rmsprop : Slots<Dtype::kUint8, kNonNegative>, RmspropArithmetic<false, false> {
  static constexpr const char* kName = "Rmsprop";
};

struct RmspropMomentum : Slots<Dtype::kUint8, kNonNegative, kSigned>,
                         RmspropArithmetic<false, true> {
  static constexpr const char* kName = "RmspropMomentum";
};

struct RmspropCentered : Slots<Dtype::kFloat32, kNonNegative, kSigned>,
                         RmspropArithmetic<true, false> {
  static constexpr const char* kName = "RmspropCentered";
};

struct RmspropCenteredMomentum : Slots<Dtype::kFloat32, kNonNegative, kSigned, kSigned>,
                                 RmspropArithmetic<true, true> {
  static constexpr const char* kName = "RmspropCenteredMomentum";
};

struct AdamCoefficients {
  struct Numbers {
    double eps, b1, b2, eps_inside_sqrt, in_place;
  };
  template <class T>
  struct Own {
    Average<T> b1, b2;
    Root<T> root;
  };

  // Both bias corrections go into the rate and epsilon, so `update` needs neither.
  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double correction = step.bias_correction(n.b2), root = sqrt(correction);
    step.rate = step.rate * root / step.bias_correction(n.b1);
    step.alternative = n.in_place;
    // SparseAdam adds epsilon to the uncorrected root.
    const double eps = step.sparse ? n.eps : n.eps * (n.eps_inside_sqrt ? correction : root);
    return {average(n.b1), average(n.b2), guarded_root(step, eps, n.eps_inside_sqrt)};
  }
};

struct Adam : Slots<Dtype::kUint8, kSigned, kNonNegative>, AdamCoefficients {
  static constexpr const char* kName = "Adam";
  static constexpr bool kMayBeCautious = true;
  static constexpr Traversal kSparse = Traversal::kTouchedRows;

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T &m = state[0], &v = state[1];
    m = c.b1.add(m, g);
    const T fresh = c.b2.add_square(v, g);
    const bool in_place_maximum = mode.alternative;
    v = in_place_maximum ? maximum(v, fresh) : fresh;
    return c.root.divide(m, v, mode);
  }
};

struct Amsgrad : Slots<Dtype::kBfloat16, kSigned, kNonNegative, kNonNegative>, AdamCoefficients {
  static constexpr const char* kName = "Amsgrad";
  static constexpr bool kMayBeCautious = true;

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T &m = state[0], &v = state[1], &peak = state[2];
    m = c.b1.add(m, g);
    v = c.b2.add_square(v, g);
    peak = maximum(peak, v);
    return c.root.divide(m, peak, mode);
  }
};

struct Lion : Slots<Dtype::kUint8, kSigned> {
  static constexpr const char* kName = "Lion";
  static constexpr bool kMayBeCautious = true;
  struct Numbers {
    double b1, b2;
  };
  template <class T>
  struct Own {
    Average<T> b1, b2;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    step.needs_denormals = true;  // Their sign gives a whole step.
    return {average(n.b1), average(n.b2)};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode) {
    T& m = state[0];
    const T blend = c.b1.add(m, g), one = T{} + 1;
    m = c.b2.add(m, g);
    return blend > 0 ? one : blend < 0 ? -one : blend;  // Zero and NaN are their own signs.
  }
};

struct Adamax : Slots<Dtype::kBfloat16, kSigned, kNonNegative> {
  static constexpr const char* kName = "Adamax";
  struct Numbers {
    double eps, b1, b2;
  };
  template <class T>
  struct Own {
    Average<T> b1;
    T b2, eps;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    step.rate /= step.bias_correction(n.b1);
    return {average(n.b1), n.b2, guarded_root(step, n.eps, false).eps_outside};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode) {
    T &m = state[0], &u = state[1];
    m = c.b1.add(m, g);
    u = maximum(c.b2 * u, lanes::abs(g) + c.eps);
    return lanes::div_by_any(m, u);
  }
};

struct Radam : Slots<Dtype::kUint8, kSigned, kNonNegative> {
  static constexpr const char* kName = "Radam";
  struct Numbers {
    double eps, b1, b2;
  };
  template <class T>
  using Own = AdamCoefficients::Own<T>;

  // rho is about how many gradients the second moment has seen, and `limit` is what it tends to.
  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double power = integer_power(n.b2, i64(step.count)), limit = 2 / (1 - n.b2) - 1;
    const double rho = limit - 2 * step.count * power / (1 - power);
    step.rate /= step.bias_correction(n.b1);
    step.alternative = !(rho > 5);
    if (rho > 5)
      step.rate *=
          sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * (1 - power));
    return {average(n.b1), average(n.b2), guarded_root(step, n.eps, false)};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T &m = state[0], &v = state[1];
    m = c.b1.add(m, g);
    v = c.b2.add_square(v, g);
    const bool too_early = mode.alternative;
    return too_early ? m : c.root.divide(m, v, mode);
  }
};

struct Nadam : Slots<Dtype::kUint8, kSigned, kNonNegative> {
  static constexpr const char* kName = "Nadam";
  static constexpr bool kHasMemo = true;
  struct Numbers {
    double eps, b1, b2, momentum_decay;
  };
  template <class T>
  struct Own {
    Average<T> b1, b2;
    Root<T> root;
    T of_gradient, of_moment;
  };

  // b1 * (1 - 0.96^(t * momentum_decay) / 2). Unlike pow, this gives the same bits on every device:
  // the exponent's whole part goes by squaring, and its fraction by the series of exp.
  static GPUOPT_INLINE double momentum_at(double t, Numbers n) {
    const double exponent = t * n.momentum_decay < 1e6 ? t * n.momentum_decay : 1e6;
    const double x = (exponent - i64(exponent)) * -0.040821994520255166;  // The log of 0.96.
    double series = 1;
    for (int k = 9; k > 0; --k) series = 1 + x / k * series;
    return n.b1 * (1 - 0.5 * integer_power(0.96, i64(exponent)) * series);
  }

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const double mu = momentum_at(step.count, n), next_mu = momentum_at(step.count + 1, n);
    const double root = sqrt(step.bias_correction(n.b2));
    if (step.count == 1 && step.memo == 0) step.memo = 1;  // In C, all state starts as zero bytes.
    const double product = step.memo *= mu;
    step.rate *= root;
    return {average(n.b1), average(n.b2), guarded_root(step, n.eps * root, false),
            (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    T &m = state[0], &v = state[1];
    m = c.b1.add(m, g);
    v = c.b2.add_square(v, g);
    return c.root.divide(lanes::fma(c.of_moment, m, c.of_gradient * g), v, mode);
  }
};

struct Lamb : Slots<Dtype::kUint8, kSigned, kNonNegative> {
  static constexpr const char* kName = "Lamb";
  static constexpr SweepKind kFirstSweep = SweepKind::kMeasure;
  struct Numbers {
    double eps, b1, b2, steps_taken, max_lr, flags;
  };
  enum {
    kCorrects = 1,
    kAverages = 2,
    kClips = 4,
    kAlwaysAdapts = 8,
    kCautious = 16,
    kDecouples = 32
  };
  // Adam's direction is u, and with the decay it is d.
  enum { kWw, kDd, kDu, kUu, kKept };
  template <class T>
  struct Own {
    Average<T> b1, b2;
    Root<T> root;
    T scale, decay;
  };

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    const int flags = int(n.flags);
    const i64 t = i64(n.steps_taken) + 1;
    const double first = flags & kCorrects ? 1 - integer_power(n.b1, t) : 1;
    const double root = flags & kCorrects ? sqrt(1 - integer_power(n.b2, t)) : 1;
    const bool decouples = flags & kDecouples;
    step.shrink =
        decouples ? 1 - step.rate * (n.max_lr > 0 ? step.rate / n.max_lr : 1) * step.decay : 1;
    step.alternative = flags & kCautious;
    double scale = root / first;
    if (step.totals) {
      const double* sums = step.totals->sums;
      double of_update = sums[kDd];
      if (step.alternative) {
        const double share = sums[kKept] / step.totals->size,
                     more = (share > 1e-3 ? 1 / share : 1e3) - 1;
        of_update += more * (2 * sums[kDu] + more * sums[kUu]);
        scale *= 1 + more;
      }
      const double of_weight = step.shrink * step.shrink * sums[kWw];
      const bool adapts =
          (step.decay != 0 || (flags & kAlwaysAdapts)) && of_weight > 0 && of_update > 0;
      const double trust = adapts ? sqrt(of_weight / of_update) : 1;
      step.rate *= (flags & kClips) && trust > 1 ? 1 : trust;
    }
    const Average<double> b1{n.b1, flags & kAverages ? 1 - n.b1 : 1};
    return {b1, average(n.b2), guarded_root(step, n.eps * root, false), scale,
            decouples ? 0 : step.decay};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, T w, State<T>& state, const Own<T>& c, Mode mode,
                                T (&sums)[kMaxSums]) {
    T &m = state[0], &v = state[1];
    m = c.b1.add(m, g);
    v = c.b2.add_square(v, g);
    T u = c.scale * c.root.divide(m, v, mode);
    const bool cautious = mode.alternative;
    const T kept = u * g > 0 ? T{} + 1 : T{};
    if (cautious) u = u * kept;
    // Zero times an infinite weight (a mask, say) would be NaN.
    const T d = c.decay != 0 ? lanes::fma(c.decay, w, u) : u;
    sums[kWw] = lanes::fma(w, w, sums[kWw]);
    sums[kDd] = lanes::fma(d, d, sums[kDd]);
    if (cautious) {
      sums[kDu] = lanes::fma(d, u, sums[kDu]);
      sums[kUu] = lanes::fma(u, u, sums[kUu]);
      sums[kKept] = sums[kKept] + kept;
    }
    return d;
  }
};

struct Muon : Slots<Dtype::kUint8, kFine> {
  static constexpr const char* kName = "Muon";
  static constexpr SweepKind kFirstSweep = SweepKind::kEmit;
  struct Numbers {
    double momentum, nesterov;
  };
  template <class T>
  using Own = Momentum::Own<T>;

  static GPUOPT_INLINE Own<double> prepare(Step& step, Numbers n) {
    step.alternative = n.nesterov;
    return {n.momentum, 1 - n.momentum};
  }

  template <class T>
  static GPUOPT_INLINE T update(T g, State<T>& state, const Own<T>& c, Mode mode) {
    return Momentum::update(g, state, c, mode);
  }
};

// Sgd comes first: an absorb is its update.
using Formulas =
    List<Sgd, Momentum, Adagrad, Adadelta, Rmsprop, RmspropMomentum, RmspropCentered,
         RmspropCenteredMomentum, Adam, Amsgrad, Lion, Adamax, Radam, Nadam, Muon, Lamb, Prodigy,
         ProdigyMomentum, Adafactor, TransformersAdafactor, TransformersAdafactorMomentum>;

}  // namespace gpuopt::formulas
