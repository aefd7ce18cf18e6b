// The work done once per tensor, in float64: the skip, the step count and the coefficients.
#pragma once

#include "noise.h"
#include "table.h"

#ifndef __CUDACC__
#include <math.h>
#endif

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
  return s.address ? load_number(s.address, Dtype(s.dtype)) : s.value;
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

// By squaring: unlike pow, it gives the same bits on every device.
GPUOPT_INLINE double integer_power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

GPUOPT_INLINE Coefficients<double> rule_coefficients(const Group& group, double step, bool sparse) {
  const double lr = value_of(group.lr), decay = value_of(group.weight_decay);
  const double eps = value_of(group.eps);
  const double first = value_of(group.first), second = value_of(group.second);
  const Rule rule = Rule(group.rule);
  const bool decoupled = group.flags & Group::kDecoupledDecay;
  const bool inside = (group.flags & Group::kEpsInsideSqrt) || rule == Rule::kAdadelta;

  Coefficients<double> c;
  c.grad_factor = group.flags & Group::kMaximize ? -1 : 1;
  c.l2 = decoupled ? 0 : decay;
  c.shrink = decoupled ? 1 - lr * decay : 1;
  c.rate = lr;
  c.keep1 = first, c.gain1 = 1 - first;
  c.keep2 = second, c.gain2 = 1 - second;
  c.eps_inside = inside ? eps : 0;
  c.eps_outside = inside ? 0 : eps;
  if (rule == Rule::kMomentum) {
    c.gain1 = step == 1 ? 1 : 1 - second;
    if (group.flags & Group::kRateInMomentum) c.gain1 *= lr, c.rate = 1;
  } else if (rule == Rule::kAdagrad) {
    c.rate = lr / (1 + (step - 1) * second);
  } else if (rule == Rule::kAdam || rule == Rule::kAmsgrad) {
    const double correction = 1 - integer_power(second, i64(step)), root = sqrt(correction);
    c.rate = lr * root / (1 - integer_power(first, i64(step)));
    // SparseAdam adds epsilon to the uncorrected root.
    if (!sparse) c.eps_inside *= correction, c.eps_outside *= root;
  }
  return c;
}

GPUOPT_INLINE void prepare_row(const Row& row, const Settings& settings, Prepared& out) {
  if (skips(settings)) {
    out.flags = Prepared::kSkip;
    return;
  }
  const Group& group = reinterpret_cast<const Group*>(&settings + 1)[row.group];
  const double step = load_number(row.count, row.count_dtype) + 1;
  store_number(row.count, row.count_dtype, step);

  Coefficients<double> c = rule_coefficients(group, step, row.flags & Row::kSparse);
  const double clip =
      settings.max_norm > 0 ? settings.max_norm / (value_of(settings.norm) + 1e-6) : 1;
  c.grad_factor *= (clip < 1 ? clip : 1) / value_of(settings.grad_scale);

  out.wide = c;
  out.narrow = {float(c.grad_factor), float(c.l2),         float(c.shrink), float(c.rate),
                float(c.keep1),       float(c.gain1),      float(c.keep2),  float(c.gain2),
                float(c.eps_inside),  float(c.eps_outside)};
  // A GPU's reciprocal takes a denormal divisor for zero.
  if (c.eps_outside > 0 && c.eps_outside < 0x1p-126) out.narrow.eps_outside = 0x1p-126f;
  out.key = step_key(row.seed, u32(i64(step)));
  out.flags = (c.l2 != 0 ? Prepared::kL2 : 0u) |
              (group.flags & Group::kNesterov ? Prepared::kNesterov : 0u) |
              (group.flags & Group::kInPlaceMaximum ? Prepared::kInPlaceMaximum : 0u);
}

}  // namespace gpuopt
