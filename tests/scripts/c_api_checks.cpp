// Checks the C API's errors, and runs its CUDA launch sequence on the host beside the CPU library.
#define GPUOPT_THREADS 128
#include "../support/host_shim.h"

#include <random>

#include "capi/launches.h"

using namespace gpuopt;

#define CHECK(condition) shim::require(condition, "failed: " #condition)

struct HostStream {
  void launch(capi::Kernel kernel, int blocks, i64 a, i64 b, i64 c, i64 d, i64 e) const {
    const i64 arguments[] = {a, b, c, d, e};
    shim::launch(kernel, blocks, arguments);
  }
  void deliver(i64 destination, capi::Parcel& parcel, size_t count) const {
    memcpy(reinterpret_cast<void*>(destination), parcel.words, 8 * count);
  }
};

struct Model {
  std::vector<std::vector<u8>> memory;
  std::vector<gpuopt_tensor> tensors;

  void* zeros(size_t bytes) { return memory.emplace_back(bytes).data(); }

  void* random(i64 size, gpuopt_dtype dtype) {
    std::mt19937 engine(memory.size());
    void* values = zeros(size * (dtype == GPUOPT_FLOAT32 ? 4 : 2));
    for (i64 i = 0; i < size; ++i) {
      const float x = std::normal_distribution<float>()(engine);
      if (dtype == GPUOPT_FLOAT32) static_cast<float*>(values)[i] = x;
      if (dtype != GPUOPT_FLOAT32) static_cast<u16*>(values)[i] = __float_as_uint(x) >> 16;
    }
    return values;
  }

  void add(i64 size, u32 rule, gpuopt_dtype weights, gpuopt_dtype state, bool master) {
    gpuopt_tensor t{};
    t.size = size, t.rule = rule, t.weight_dtype = t.grad_dtype = weights, t.state_dtype = state;
    t.weights = random(size, weights), t.grad = random(size, weights);
    for (void*& slot : t.state) slot = zeros(size * bytes_of(Dtype(state - 1)));
    for (void*& scales : t.scales) scales = zeros((size + 31) / 32);
    t.master = master ? zeros(2 * size) : nullptr;
    t.step = {zeros(4), GPUOPT_INT32};
    tensors.push_back(t);
  }

  // Enough rows for the table to need several parcels.
  Model() {
    for (u32 k = 0; k < 30; ++k) {
      const i64 size = k == 0 ? 5000 : k;
      add(size, k % 2, GPUOPT_FLOAT32, GPUOPT_FLOAT32, false);
      add(size, k % 2, GPUOPT_FLOAT32, GPUOPT_BFLOAT16, false);
      add(size, k % 2, GPUOPT_BFLOAT16, GPUOPT_BFLOAT16, false);
      add(size, k % 2, GPUOPT_BFLOAT16, GPUOPT_FLOAT32, true);
      add(size, k % 2, GPUOPT_BFLOAT16, GPUOPT_8BIT, false);
    }
  }
};

static bool says(const gpuopt_status& status, const char* text) {
  if (status.code != GPUOPT_OK && strstr(status.message, text)) return true;
  return fprintf(stderr, "got '%s'\n", status.message), false;
}

int main() {
  gpuopt_rule rules[2] = {gpuopt_default_rule(GPUOPT_ADAMW), gpuopt_default_rule(GPUOPT_SGD)};
  rules[1].momentum = 0.9, rules[1].flags = GPUOPT_NESTEROV;
  Model host, device, untouched;
  const size_t count = host.tensors.size();
  std::vector<u8> workspace(gpuopt_cuda_workspace_size(2, count));
  float norms[3];
  gpuopt_options options{};
  options.max_grad_norm = 1, options.seed = 5;
  options.workspace = workspace.data(), options.workspace_size = workspace.size();
  const auto on_host = [&] { return gpuopt_step(rules, 2, host.tensors.data(), count, &options); };
  const auto on_device = [&] {
    return capi::guarded([&] {
      capi::enqueue(
          capi::plan_step(capi::groups_of(rules, 2), device.tensors.data(), count, &options),
          HostStream{});
    });
  };

  const auto refuses = [&](auto& field, auto bad, const auto& attempt, const char* text) {
    const auto good = field;
    field = bad;
    CHECK(says(attempt(), text));
    field = good;
  };
  gpuopt_tensor& last = host.tensors.back();
  refuses(rules[0].beta2, 1.0, on_host, "rules[0].beta2 is out of range");
  refuses(rules[1].lr, NAN, on_host, "rules[1].lr is out of range");
  refuses(rules[1].rho, 0.5, on_host, "rules[1].rho does not apply");
  refuses(rules[1].flags, GPUOPT_CENTERED, on_host, "rules[1].flags");
  refuses(rules[1].flags, GPUOPT_CAUTIOUS_WEIGHT_DECAY, on_host, "rules[1].flags");
  refuses(rules[0].flags, GPUOPT_AMSGRAD, on_host, "does not accept this state format");
  refuses(options.max_grad_norm, -1, on_host, "max_grad_norm");
  refuses(last.rule, 2, on_host, "tensors[149]: its rule index");
  refuses(last.size, -1, on_host, "tensors[149]: its size");
  refuses(last.weight_dtype, GPUOPT_INT32, on_host, "not a floating-point");
  refuses(last.state[0], nullptr, on_host, "tensors[149]: its state is null");
  refuses(last.scales[0], nullptr, on_host, "scales are null");
  refuses(last.step.address, nullptr, on_host, "step count");
  refuses(last.weights, host.tensors[0].weights, on_host, "overlap");
  const gpuopt_number in_weights{host.tensors[0].weights, GPUOPT_FLOAT32};
  const gpuopt_number in_grad{const_cast<void*>(host.tensors[0].grad), GPUOPT_FLOAT32};
  const auto norm_only = [&] { return gpuopt_grad_norm(host.tensors.data(), count, &options); };
  refuses(options.grad_norm, in_weights, on_host, "grad_norm");
  refuses(options.grad_norm, in_grad, norm_only, "grad_norm and tensors[0] overlap");
  refuses(options.skipped_steps, last.step, on_host, "skipped_steps");
  refuses(options.workspace, device.tensors[0].weights, on_device, "workspace");
  float nan = NAN;
  refuses(rules[1].lr_at, gpuopt_number{&nan, GPUOPT_FLOAT32}, on_host, "rules[1].lr_at");
  refuses(options.grad_scale, gpuopt_number{&nan, GPUOPT_FLOAT32}, on_host, "grad_scale");
  refuses(options.workspace_size, 64, on_device, "workspace needs");
  refuses(device.tensors.back().weight_dtype, GPUOPT_FLOAT16, on_device, "the CUDA library takes");
  CHECK(host.memory == untouched.memory && device.memory == untouched.memory);

  for (int step = 0; step < 2; ++step) {
    options.grad_norm = {&norms[0], GPUOPT_FLOAT32};
    CHECK(on_host().code == GPUOPT_OK);
    options.grad_norm.address = &norms[1];
    CHECK(on_device().code == GPUOPT_OK);
  }
  options.grad_norm.address = &norms[2];
  capi::enqueue(capi::plan_norm(device.tensors.data(), count, &options), HostStream{});
  CHECK(host.memory == device.memory && host.memory != untouched.memory);
  CHECK(norms[0] > 1 && norms[0] == norms[1] && norms[0] == norms[2]);

  rules[0].weight_decay = 10;
  CHECK(on_host().code == GPUOPT_OK);
  rules[0].flags |= GPUOPT_CAUTIOUS_WEIGHT_DECAY;
  CHECK(on_device().code == GPUOPT_OK && host.memory != device.memory);
  CHECK(gpuopt_step(nullptr, 0, nullptr, 0, nullptr).code == GPUOPT_OK);
  CHECK(!strcmp(gpuopt_version(), GPUOPT_VERSION));
}
