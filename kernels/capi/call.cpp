#include "call.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>

#include "../cpu/lanes.h"

#include "../noise.h"

namespace gpuopt::capi {
namespace {

static_assert(int(Dtype::kInt64) == GPUOPT_INT64 - 1 && int(Dtype::kUint8) == GPUOPT_8BIT - 1);

// Kept between calls only to save allocations and sorting.
thread_local Planner planner;

std::string item(const char* array, size_t index) {
  return std::string(array) + "[" + std::to_string(index) + "]";
}

Dtype dtype_of(gpuopt_dtype dtype) {
  return dtype >= GPUOPT_FLOAT64 && dtype <= GPUOPT_INT64 ? Dtype(dtype - 1) : Dtype::kOther;
}

View flat(const void* address, Dtype dtype, const i64* shape, int ndim = 1) {
  static const i64 unit = 1;
  return {reinterpret_cast<i64>(address), dtype, {}, true, ndim, shape, &unit, bytes_of(dtype)};
}

const char* add_tensor(const gpuopt_tensor& t, i32 formula, u64 seed, size_t index, void* change) {
  static const i64 low_bit_strides[2] = {2, 1};
  const i64 shape[2] = {t.size, 2}, blocks = (t.size + kScaleBlock - 1) / kScaleBlock;
  Tensor tensor{};
  tensor.formula = formula;
  tensor.state = dtype_of(t.state_dtype);
  tensor.change = reinterpret_cast<i64>(change);
  tensor.group = i32(t.rule);
  tensor.seed = shard_seed(seed, 0);
  tensor.weight = flat(t.weights, dtype_of(t.weight_dtype), shape);
  tensor.grad = flat(t.grad, dtype_of(t.grad_dtype), shape);
  tensor.arrays[kCount] = flat(t.step.address, dtype_of(t.step.dtype), nullptr, 0);
  tensor.arrays[kMemo] = flat(t.mu_product.address, dtype_of(t.mu_product.dtype), nullptr, 0);
  for (size_t k = 0; k < std::size(t.state); ++k)
    tensor.arrays[kSlots + k] = flat(t.state[k], tensor.state, shape);
  for (int k = 0; k < kMaxScaledSlots; ++k)
    tensor.arrays[kScales + k] = flat(t.scales[k], Dtype::kUint8, &blocks);
  tensor.has_master = t.master;
  tensor.arrays[kMaster] = flat(t.master, Dtype::kFloat32, shape);
  if (t.weight_dtype == GPUOPT_BFLOAT16) {
    tensor.arrays[kMaster] = flat(t.master, Dtype::kUint8, shape, 2);
    tensor.arrays[kMaster].strides = low_bit_strides;
  }
  return planner.add(tensor, i32(index));
}

// The options' own outputs count too. Their ids follow the tensors'.
void check_overlap(const gpuopt_options& o, i32 tensor_count) {
  const char* const names[] = {"grad_norm", "skipped_steps", "workspace"};
  const i64 workspace_bytes = i64(o.workspace_size);
  const View outputs[] = {
      flat(o.grad_norm.address, dtype_of(o.grad_norm.dtype), nullptr, 0),
      flat(o.skipped_steps.address, dtype_of(o.skipped_steps.dtype), nullptr, 0),
      flat(o.workspace, Dtype::kUint8, &workspace_bytes)};
  // A norm that is given is only read.
  for (int k = o.grad_norm_is_given ? 1 : 0; k < 3; ++k)
    planner.add_written(outputs[k], tensor_count + k);
  const auto name = [&](i32 id) {
    return id < tensor_count ? item("tensors", id) : names[id - tensor_count];
  };
  if (const std::vector<i32>& ids = planner.overlapping(); !ids.empty())
    refuse(name(ids[0]) + " and " + name(ids[1]) + " overlap in memory");
}

// `add` puts one tensor into the planner, or says what is wrong with it.
template <class Add>
Call plan(const gpuopt_tensor* tensors, size_t count, const gpuopt_options* given, Add add) {
  const gpuopt_options options = given ? *given : gpuopt_options{};
  if (!(options.max_grad_norm >= 0)) refuse("max_grad_norm is negative or NaN");
  if (options.threads < 0) refuse("threads is negative");
  if (count && !tensors) refuse("tensors is null");
  planner.begin();
  for (size_t i = 0; i < count; ++i) {
    if (tensors[i].size < 0 || tensors[i].size >= i64(1) << 43)
      refuse(item("tensors", i) + ": its size is not in [0, 2^43)");
    if (!tensors[i].grad) continue;
    if (const char* problem = add(tensors[i], options.seed, i))
      refuse(item("tensors", i) + ": " + problem);
  }
  check_overlap(options, i32(count));

  static const Table empty;
  const std::vector<Table>& tables = planner.finish(kDefaultChunkSize);
  Call call{tables.empty() ? empty : tables[0], options, std::vector<i64>(sizeof(Settings) / 8),
            true, false};
  call.settings() = {options.max_grad_norm,
                     scalar_of(options.grad_scale, 1, "grad_scale"),
                     scalar_of(options.found_inf, 0, "found_inf"),
                     scalar_of(options.grad_norm, 0, "grad_norm"),
                     scalar_of(options.skipped_steps, 0, "skipped_steps"),
                     0};
  if (options.grad_norm.address && dtype_of(options.grad_norm.dtype) > Dtype::kFloat32)
    refuse("grad_norm must be float64 or float32");
  return call;
}

}  // namespace

void refuse(const std::string& message) { throw Failure{GPUOPT_INVALID_ARGUMENT, message}; }

Scalar scalar_of(gpuopt_number number, double otherwise, const char* name) {
  const Dtype dtype = dtype_of(number.dtype);
  const i64 address = reinterpret_cast<i64>(number.address);
  if (address && (bytes_of(dtype) < 4 || address % bytes_of(dtype)))
    refuse(std::string(name) + " must be an aligned float64, float32, int32 or int64");
  return {otherwise, address, i64(dtype)};
}

std::vector<Group> groups_of(const gpuopt_rule* rules, size_t count) {
  if (count && !rules) refuse("rules is null");
  std::vector<Group> groups;
  for (size_t r = 0; r < count; ++r) groups.push_back(group_of(rules[r], item("rules", r)));
  return groups;
}

Call plan_step(const std::vector<Group>& groups, const gpuopt_tensor* tensors, size_t tensor_count,
               const gpuopt_options* options, void* const* changes) {
  Call call = plan(tensors, tensor_count, options, [&](const gpuopt_tensor& t, u64 seed, size_t i) {
    return t.rule < groups.size()
               ? add_tensor(t, groups[t.rule].formula, seed, i, changes ? changes[i] : nullptr)
               : "its rule index is out of range";
  });
  call.words.resize((sizeof(Settings) + groups.size() * sizeof(Group)) / 8);
  std::copy(groups.begin(), groups.end(), call.groups());
  const gpuopt_options& o = call.options;
  if (o.grad_norm_is_given && !o.grad_norm.address) refuse("grad_norm_is_given needs grad_norm");
  call.measures_norm = !o.grad_norm_is_given && (o.max_grad_norm > 0 || o.grad_norm.address);
  call.updates = true;
  return call;
}

Call plan_norm(const gpuopt_tensor* tensors, size_t tensor_count, const gpuopt_options* options) {
  if (!options || !options->grad_norm.address) refuse("options->grad_norm is null");
  return plan(tensors, tensor_count, options, [](const gpuopt_tensor& t, u64, size_t i) {
    const i64 size = t.size;
    return planner.add_gradient(flat(t.grad, dtype_of(t.grad_dtype), &size), i32(i));
  });
}

gpuopt_status guarded(const std::function<void()>& body) {
  gpuopt_status status{};
  const auto fail = [&](gpuopt_code code, const char* message) {
    status.code = code;
    std::snprintf(status.message, sizeof status.message, "%s", message);
  };
  try {
    body();
  } catch (const Failure& failure) {
    fail(failure.code, failure.message.c_str());
  } catch (const std::bad_alloc&) {
    fail(GPUOPT_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    fail(GPUOPT_INVALID_ARGUMENT, error.what());
  }
  return status;
}

}  // namespace gpuopt::capi
