// The work done once per tensor, in float64: the skip, the step count and the coefficients.
// Include the arithmetic (namespace `lanes`) first.
#pragma once

#include "formulas.h"
#include "noise.h"

namespace gpuopt {

GPUOPT_INLINE double load_number(i64 address, Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32: return *reinterpret_cast<const float*>(address);
    case Dtype::kInt32: return *reinterpret_cast<const i32*>(address);
    case Dtype::kInt64: return double(*reinterpret_cast<const i64*>(address));
    default: return *reinterpret_cast<const double*>(address);
  }
}

GPUOPT_INLINE void store_number(i64 address, Dtype dtype, double x) {
  switch (dtype) {
    case Dtype::kFloat32: *reinterpret_cast<float*>(address) = float(x); break;
    case Dtype::kInt32: *reinterpret_cast<i32*>(address) = i32(x); break;
    case Dtype::kInt64: *reinterpret_cast<i64*>(address) = i64(x); break;
    default: *reinterpret_cast<double*>(address) = x;
  }
}

GPUOPT_INLINE double value_of(const Scalar& s) {
  return s.address ? load_number(s.address, Dtype(s.dtype)) : s.constant;
}

GPUOPT_INLINE void store_norm(const Settings& s, double sum_of_squares) {
  store_number(s.norm.address, Dtype(s.norm.dtype), sqrt(sum_of_squares) / value_of(s.grad_scale));
}

GPUOPT_INLINE bool skips(const Settings& s) {
  const double norm = s.max_norm > 0 ? value_of(s.norm) : 0;
  return value_of(s.found_inf) != 0 || norm - norm != 0;
}

GPUOPT_INLINE void count_skip(const Settings& s) {
  if (s.skipped.address && skips(s))
    store_number(s.skipped.address, Dtype(s.skipped.dtype), value_of(s.skipped) + 1);
}

// Runs the formula's own `prepare`, and lays its coefficients out by position.
struct PrepareFormula {
  formulas::Step& step;
  const double (&numbers)[kMaxNumbers];
  double (&own)[kOwnCoefficients];

  template <class Formula>
  GPUOPT_INLINE void operator()(Formula) const {
    if (Formula::kMeasured == Measured::kSamples && !step.totals) {
      run<typename formulas::MeasureOf<Formula>::Type>();
    } else {
      run<Formula>();
    }
  }

  template <class Formula>
  GPUOPT_INLINE void run() const {
    const auto named = Formula::prepare(step, by_position<typename Formula::Numbers>(numbers));
    if constexpr (sizeof named >= sizeof(double)) memcpy(own, &named, sizeof named);
  }
};

// A preview advances nothing, and has no sums yet.
GPUOPT_INLINE void prepare_row(const Row& row, const Settings& settings, Prepared& out,
                               bool previews, double passed_rate = 0) {
  if (skips(settings)) {
    out.flags = Prepared::kSkip;
    return;
  }
  const Group& group = reinterpret_cast<const Group*>(&settings + 1)[row.group];
  const double count = load_number(row.count, row.count_dtype) + 1;
  const bool absorbs = row.flags & Row::kAbsorbs;  // Its emit has unscaled, clipped and signed.

  const double lr = group.lr.constant < 0 ? passed_rate : value_of(group.lr);
  const double decay = value_of(group.weight_decay);
  const double clip =
      settings.max_norm > 0 ? settings.max_norm / (value_of(settings.norm) + 1e-6) : 1;
  const double factor = absorbs ? 1 : (clip < 1 ? clip : 1) / value_of(settings.grad_scale);
  const bool decoupled = group.flags & Group::kDecoupledDecay;
  Coefficients<double> c{};
  c.grad_factor = !absorbs && (group.flags & Group::kMaximize) ? -factor : factor;
  c.l2 = decoupled ? 0 : decay;
  c.shrink = decoupled ? 1 - lr * decay : 1;

  double numbers[kMaxNumbers];
  GPUOPT_UNROLL
  for (int k = 0; k < kMaxNumbers; ++k) numbers[k] = value_of(group.numbers[k]);
  const Totals* totals = settings.sums && !previews
                             ? reinterpret_cast<const Totals*>(settings.sums) + row.position
                             : nullptr;
  formulas::Step step{count,
                      (row.flags & Row::kSparse) != 0,
                      (row.flags & Row::kFloat64) != 0,
                      decoupled,
                      lr,
                      c.shrink,
                      decay,
                      totals};
  if (row.memo) step.memo = load_number(row.memo, row.memo_dtype);
  formulas::Formulas::with(absorbs ? 0 : group.formula, PrepareFormula{step, numbers, c.own});
  if (step.skips) {
    out.flags = Prepared::kSkip;
    return;
  }
  if (step.counts && !previews) store_number(row.count, row.count_dtype, count);
  if (row.memo && !previews) store_number(row.memo, row.memo_dtype, step.memo);
  c.rate = step.rate, c.shrink = step.shrink - (row.flags & Row::kExactChange ? 1 : 0);

  if (step.in_float64) {
    out.float64 = c;
  } else {
    out.float32 = {float(c.grad_factor), float(c.l2), float(c.shrink), float(c.rate), {}};
    GPUOPT_UNROLL
    for (int k = 0; k < kOwnCoefficients; ++k) out.float32.own[k] = float(c.own[k]);
  }
  out.key = step_key(row.seed, u32(i64(count)));
  // Cautious decay follows the sign of a denormal too.
  const bool cautious = (group.flags & Group::kCautiousDecay) && decay != 0;
  out.flags =
      (row.flags & (Row::kEmitsChange | Row::kExactChange)) |
      (cautious ? Prepared::kCautious | Prepared::kNeedsDenormals : 0u) |
      (c.l2 != 0 ? Prepared::kL2 : 0u) | (step.alternative ? Prepared::kAlternative : 0u) |
      (step.unusual_root ? Prepared::kUnusualRoot : 0u) |
      (step.needs_denormals || !(fabs(factor) >= 0x1p-126) ? Prepared::kNeedsDenormals : 0u);
}

}  // namespace gpuopt
