// The C API on host memory, and its functions that need no device.
#include "../cpu/lanes.h"
#include "../cpu/step.h"
#include "../cpu/threads.h"
#include "../prepare.h"
#include "call.h"

namespace gpuopt::capi {
namespace {

// Numbers given by address can only be checked where the host can read them.
void check_numbers_by_address(Call& call) {
  const auto check = [](bool valid, const std::string& name, double value) {
    if (!valid)
      throw Failure{GPUOPT_INVALID_ARGUMENT, name + " is out of range: " + std::to_string(value)};
  };
  const double scale = value_of(call.settings().grad_scale);
  check(value_of(call.settings().found_inf) != 0 || (scale > 0 && scale < HUGE_VAL), "grad_scale",
        scale);
  const auto check_scheduled = [&](Scalar& number, const std::string& name) {
    // A schedule can miss zero by a rounding error.
    const double value = value_of(number),
                 slack = Dtype(number.dtype) == Dtype::kFloat32 ? 1e-6 : 1e-12;
    check(value > -slack && value < HUGE_VAL, name, value);
    if (value < 0) number = {};
  };
  for (size_t r = 0; r < call.group_count(); ++r) {
    check_scheduled(call.groups()[r].lr, "the number at rules[" + std::to_string(r) + "].lr_at");
    check_scheduled(call.groups()[r].weight_decay, "weight_decay");
  }
}

}  // namespace

void run_on_cpu(Call call) {
  check_numbers_by_address(call);
  double norm = 0;
  call.default_norm_to(reinterpret_cast<i64>(&norm));
  const cpu::Isa& isa = *cpu::supported_isas()[0];
  const int threads = call.options.threads ? call.options.threads : cpu::default_threads();
  std::vector<Prepared> prepared;
  const auto run = [&](i32 stage) {
    cpu::run(call.table, stage, stage, call.settings(), prepared, isa, threads);
  };
  if (call.measures_norm) run(kNormStage);
  if (call.updates) run(kUpdateStage);
}

}  // namespace gpuopt::capi

using namespace gpuopt::capi;

const char* gpuopt_version(void) { return GPUOPT_VERSION; }

gpuopt_rule gpuopt_default_rule(gpuopt_rule_kind kind) { return default_rule(kind); }

gpuopt_status gpuopt_step(const gpuopt_rule* rules, size_t rule_count, const gpuopt_tensor* tensors,
                          size_t tensor_count, const gpuopt_options* options) {
  return guarded(
      [&] { run_on_cpu(plan_step(groups_of(rules, rule_count), tensors, tensor_count, options)); });
}

gpuopt_status gpuopt_grad_norm(const gpuopt_tensor* tensors, size_t tensor_count,
                               const gpuopt_options* options) {
  return guarded([&] { run_on_cpu(plan_norm(tensors, tensor_count, options)); });
}

size_t gpuopt_cuda_workspace_size(size_t rule_count, size_t tensor_count) {
  return Workspace(rule_count, tensor_count).size;
}
