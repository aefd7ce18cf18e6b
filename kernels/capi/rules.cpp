// The C API's rules: their defaults, and the formula and numbers that each one stands for.
#include <cmath>
#include <initializer_list>
#include <utility>

#include "../traits.h"
#include "call.h"

// A kind that is missing from a switch below must not compile.
#pragma GCC diagnostic error "-Wswitch"

namespace gpuopt::capi {
namespace {

struct Hyperparameter {
  const char* name;
  double gpuopt_rule::* member;
  double bound = HUGE_VAL;
};

const Hyperparameter kHyperparameters[] = {
    {"lr", &gpuopt_rule::lr},
    {"weight_decay", &gpuopt_rule::weight_decay},
    {"eps", &gpuopt_rule::eps},
    {"momentum", &gpuopt_rule::momentum},
    {"dampening", &gpuopt_rule::dampening, std::nextafter(1.0, 2.0)},
    {"lr_decay", &gpuopt_rule::lr_decay},
    {"rho", &gpuopt_rule::rho, std::nextafter(1.0, 2.0)},
    {"alpha", &gpuopt_rule::alpha, std::nextafter(1.0, 2.0)},
    {"beta1", &gpuopt_rule::beta1, 1},
    {"beta2", &gpuopt_rule::beta2, 1},
    {"momentum_decay", &gpuopt_rule::momentum_decay},
};

double take(double& number) { return std::exchange(number, 0); }

// Clears in `r` whatever it uses, so that the rest is known not to apply.
Group take_group(gpuopt_rule& r, const std::string& name) {
  const auto flag = [&](u32 bit) -> double {
    return std::exchange(r.flags, r.flags & ~bit) & bit ? 1 : 0;
  };
  Group group{scalar_of(r.lr_at, take(r.lr), "lr_at"), {take(r.weight_decay), 0, 0}, {}, 0, 0};
  if (flag(GPUOPT_MAXIMIZE)) group.flags |= Group::kMaximize;
  if (flag(GPUOPT_DECOUPLED_WEIGHT_DECAY)) group.flags |= Group::kDecoupledDecay;
  if ((r.kind == GPUOPT_ADAMW || r.kind == GPUOPT_LION) && flag(GPUOPT_CAUTIOUS_WEIGHT_DECAY))
    group.flags |= Group::kCautiousDecay;
  // The numbers are those of the formula's `Numbers` in formulas.h.
  const auto formula = [&](const char* formula_name, std::initializer_list<double> numbers) {
    group.formula = formula_named(formula_name);
    Scalar* next = group.numbers;
    for (double number : numbers) next++->constant = number;
    return group;
  };

  const bool momentum = r.momentum != 0;
  switch (r.kind) {
    case GPUOPT_SGD:
      if ((r.flags & GPUOPT_NESTEROV) && (!momentum || r.dampening != 0))
        refuse(name + ".flags: Nesterov momentum requires a momentum and zero dampening");
      return formula(momentum ? "Momentum" : "Sgd",
                     {take(r.momentum), take(r.dampening), flag(GPUOPT_NESTEROV),
                      flag(GPUOPT_LR_IN_MOMENTUM)});
    case GPUOPT_ADAGRAD:
      return formula("Adagrad", {take(r.eps), take(r.lr_decay), flag(GPUOPT_EPS_INSIDE_SQRT)});
    case GPUOPT_ADADELTA: return formula("Adadelta", {take(r.eps), take(r.rho)});
    case GPUOPT_RMSPROP: {
      const char* plain = momentum ? "RmspropMomentum" : "Rmsprop";
      const char* centered = momentum ? "RmspropCenteredMomentum" : "RmspropCentered";
      return formula(flag(GPUOPT_CENTERED) ? centered : plain,
                     {take(r.eps), take(r.momentum), take(r.alpha), flag(GPUOPT_EPS_INSIDE_SQRT)});
    }
    case GPUOPT_ADAMW: group.flags |= Group::kDecoupledDecay; [[fallthrough]];
    case GPUOPT_ADAM: {
      const bool amsgrad = flag(GPUOPT_AMSGRAD);
      return formula(amsgrad ? "Amsgrad" : "Adam",
                     {take(r.eps), take(r.beta1), take(r.beta2), flag(GPUOPT_EPS_INSIDE_SQRT),
                      amsgrad ? 0 : flag(GPUOPT_AMSGRAD_IN_PLACE)});
    }
    case GPUOPT_LION:
      group.flags |= Group::kDecoupledDecay;
      return formula("Lion", {take(r.beta1), take(r.beta2)});
    case GPUOPT_ADAMAX: return formula("Adamax", {take(r.eps), take(r.beta1), take(r.beta2)});
    case GPUOPT_RADAM: return formula("Radam", {take(r.eps), take(r.beta1), take(r.beta2)});
    case GPUOPT_NADAM:
      return formula("Nadam", {take(r.eps), take(r.beta1), take(r.beta2), take(r.momentum_decay)});
  }
  refuse(name + ".kind is not a gpuopt_rule_kind");
}

}  // namespace

Group group_of(gpuopt_rule rule, const std::string& name) {
  for (const Hyperparameter& each : kHyperparameters)
    if (const double value = rule.*each.member; !(value >= 0 && value < each.bound))
      refuse(name + "." + each.name + " is out of range: " + std::to_string(value));
  const Group group = take_group(rule, name);
  for (const Hyperparameter& each : kHyperparameters)
    if (rule.*each.member != 0) refuse(name + "." + each.name + " does not apply to this rule");
  if (rule.flags)
    refuse(name + ".flags holds " + std::to_string(rule.flags) + ", which does not apply");
  return group;
}

gpuopt_rule default_rule(gpuopt_rule_kind kind) {
  gpuopt_rule r{};
  r.kind = kind;
  switch (kind) {
    case GPUOPT_SGD: r.lr = 1e-3; break;
    case GPUOPT_ADAGRAD: r.lr = 1e-2, r.eps = 1e-10; break;
    case GPUOPT_ADADELTA: r.lr = 1, r.rho = 0.9, r.eps = 1e-6; break;
    case GPUOPT_RMSPROP: r.lr = 1e-2, r.alpha = 0.99, r.eps = 1e-8; break;
    case GPUOPT_ADAMW: r.weight_decay = 1e-2; [[fallthrough]];
    case GPUOPT_ADAM: r.lr = 1e-3, r.beta1 = 0.9, r.beta2 = 0.999, r.eps = 1e-8; break;
    case GPUOPT_LION: r.lr = 1e-4, r.beta1 = 0.9, r.beta2 = 0.99; break;
    case GPUOPT_ADAMAX: r.lr = 2e-3, r.beta1 = 0.9, r.beta2 = 0.999, r.eps = 1e-8; break;
    case GPUOPT_RADAM: r.lr = 1e-3, r.beta1 = 0.9, r.beta2 = 0.999, r.eps = 1e-8; break;
    case GPUOPT_NADAM:
      r.lr = 2e-3, r.beta1 = 0.9, r.beta2 = 0.999, r.eps = 1e-8, r.momentum_decay = 4e-3;
      break;
  }
  return r;
}

}  // namespace gpuopt::capi
