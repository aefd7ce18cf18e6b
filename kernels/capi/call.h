// Turns the C API's arguments into the planner's tables, for the CPU and CUDA libraries.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "../planner.h"
#include "gpuopt.h"

namespace gpuopt::capi {

struct Failure {
  gpuopt_code code;
  std::string message;
};

struct Call {
  const Table& table;  // Valid until this thread's next call.
  gpuopt_options options;
  std::vector<i64> words;  // Settings, then the groups.
  bool measures_norm, updates;

  Settings& settings() { return *reinterpret_cast<Settings*>(words.data()); }
  Group* groups() { return reinterpret_cast<Group*>(&settings() + 1); }
  size_t group_count() const { return (8 * words.size() - sizeof(Settings)) / sizeof(Group); }
  // Gives the norm a place, if the caller has not.
  void default_norm_to(i64 address) {
    if (!settings().norm.address) settings().norm = {0, address, i64(Dtype::kFloat64)};
  }
};

// All of these throw Failure.
[[noreturn]] void refuse(const std::string& message);
Scalar scalar_of(gpuopt_number number, double otherwise, const char* name);
Group group_of(gpuopt_rule rule, const std::string& name);
std::vector<Group> groups_of(const gpuopt_rule* rules, size_t count);
// With `changes`, which has an array for each tensor, the step is an emit into those.
Call plan_step(const std::vector<Group>& groups, const gpuopt_tensor* tensors, size_t tensor_count,
               const gpuopt_options* options, void* const* changes = nullptr);
Call plan_norm(const gpuopt_tensor* tensors, size_t tensor_count, const gpuopt_options* options);
void run_on_cpu(Call call);
void run_on_cuda(Call call);

gpuopt_rule default_rule(gpuopt_rule_kind kind);

// No exception may cross into C.
gpuopt_status guarded(const std::function<void()>& body);

// Byte offsets in a CUDA call's workspace. What is uploaded comes first.
struct Workspace {
  size_t rows, starts, prepared, partials, norm, size;

  Workspace(size_t rule_count, size_t tensor_count) {
    const auto aligned = [](size_t bytes) { return (bytes + 15) / 16 * 16; };
    rows = aligned(sizeof(Settings) + rule_count * sizeof(Group));
    starts = rows + tensor_count * sizeof(Row);
    prepared = aligned(starts + 4 * tensor_count * sizeof(i32));
    partials = prepared + tensor_count * sizeof(Prepared);
    norm = partials + tensor_count * kMaxNormBlocks * sizeof(double);
    size = norm + sizeof(double);
  }
};

}  // namespace gpuopt::capi
