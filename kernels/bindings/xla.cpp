// gpuopt._xla: XLA FFI handlers over the C API. gpuopt/jax/calls.py lays out their operands.
#include <nanobind/nanobind.h>

#include <cstring>
#include <utility>
#include <vector>

#include "../capi/call.h"
#include "../cpu/threads.h"
#include "huge_pages.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;
using namespace gpuopt;
using Run = void (*)(capi::Call);

gpuopt_dtype dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::DataType::F64:
    case ffi::DataType::C128: return GPUOPT_FLOAT64;
    case ffi::DataType::F32:
    case ffi::DataType::C64: return GPUOPT_FLOAT32;
    case ffi::DataType::BF16: return GPUOPT_BFLOAT16;
    case ffi::DataType::F16: return GPUOPT_FLOAT16;
    case ffi::DataType::U8: return GPUOPT_8BIT;
    default: return gpuopt_dtype{};
  }
}

// On a GPU an empty buffer is null, which to the C API would mean that there is no such array.
void* address_of(const ffi::AnyBuffer& buffer) {
  alignas(16) static char never_read;
  return buffer.size_bytes() ? buffer.untyped_data() : &never_read;
}

gpuopt_number number_in(const ffi::AnyBuffer& buffer) {
  return {address_of(buffer), dtype_of(buffer)};
}

gpuopt_tensor with_gradient(const ffi::AnyBuffer& grad) {
  const bool complex =
      grad.element_type() == ffi::DataType::C64 || grad.element_type() == ffi::DataType::C128;
  gpuopt_tensor tensor{};
  tensor.size = grad.element_count() * (complex ? 2 : 1);
  tensor.grad = address_of(grad);
  tensor.grad_dtype = dtype_of(grad);
  return tensor;
}

gpuopt_options options_for(void* stream, const ffi::AnyBuffer& workspace,
                           const ffi::AnyBuffer& norm) {
  gpuopt_options options{};
  options.stream = stream;
  options.workspace = workspace.untyped_data();
  options.workspace_size = workspace.size_bytes();
  options.grad_norm = number_in(norm);
  return options;
}

ffi::Error error_of(const gpuopt_status& status) {
  if (status.code == GPUOPT_OK) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(std::string("gpuopt: ") + status.message);
}

ffi::AnyBuffer operand(const ffi::RemainingArgs& operands, size_t index) {
  return *operands.get<ffi::AnyBuffer>(index);
}

// Operands: the gradients. Results: workspace, norm.
template <Run kRun>
ffi::Error norm(void* stream, ffi::RemainingArgs grads, ffi::Result<ffi::AnyBuffer> workspace,
                ffi::Result<ffi::AnyBuffer> norm) {
  std::vector<gpuopt_tensor> tensors;
  for (size_t i = 0; i < grads.size(); ++i) tensors.push_back(with_gradient(operand(grads, i)));
  const gpuopt_options options = options_for(stream, *workspace, *norm);
  return error_of(
      capi::guarded([&] { kRun(capi::plan_norm(tensors.data(), tensors.size(), &options)); }));
}

void set_field(gpuopt_tensor& t, int field, gpuopt_number array) {
  if (field >= kScales) {
    t.scales[field - kScales] = array.address;
  } else if (field >= kSlots) {
    t.state[field - kSlots] = array.address, t.state_dtype = array.dtype;
  } else if (field == kMaster) {
    t.master = array.address;
  } else {
    t.mu_product = array;
  }
}

// Python packs the groups, and marks with an address each rate and decay that is in `numbers`.
std::vector<Group> groups_reading(ffi::Span<const int64_t> packed, const ffi::AnyBuffer& numbers) {
  std::vector<Group> groups(packed.size() * sizeof(i64) / sizeof(Group));
  std::memcpy(groups.data(), packed.begin(), groups.size() * sizeof(Group));
  Scalar next = capi::scalar_of(number_in(numbers), 0, "lr");
  for (Group& group : groups)
    for (Scalar* scalar : {&group.lr, &group.weight_decay}) {
      if (scalar->address) *scalar = next;
      next.address += bytes_of(Dtype(next.dtype));
    }
  return groups;
}

// Operands: each group's rate and decay, the norm, the gradients, as many weights as it `emits`,
// then what the results alias. Results: workspace, counts, then the arrays that `places` points
// into. `leaves` has each leaf's position, its group, the number of its arrays of state and their
// fields. `places` locates its weights, or their change, and those arrays by two numbers: a result,
// counted from the counts, and an offset in bytes. Packed state has many leaves in one result.
template <Run kRun>
ffi::Error step(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Span<const int64_t> groups, double max_grad_norm, uint64_t seed, int64_t emits,
                ffi::Span<const int32_t> leaves, ffi::Span<const int64_t> places) {
  const auto result = [&](size_t index) { return **results.get<ffi::AnyBuffer>(index); };
  const int64_t* place = places.begin();
  const auto next = [&] {
    gpuopt_number array = number_in(result(1 + *place++));
    array.address = static_cast<char*>(array.address) + *place++;
    return array;
  };
  gpuopt_options options = options_for(stream, result(0), operand(operands, 1));
  options.max_grad_norm = max_grad_norm;
  options.grad_norm_is_given = 1;
  options.seed = seed;
  int32_t* counts = static_cast<int32_t*>(result(1).untyped_data());

  std::vector<gpuopt_tensor> tensors;
  std::vector<void*> changes;
  for (const int32_t* leaf = leaves.begin(); leaf < leaves.end();) {
    gpuopt_tensor t = with_gradient(operand(operands, 2 + tensors.size()));
    t.step = {counts + *leaf++, GPUOPT_INT32};
    t.rule = *leaf++;
    const gpuopt_number weights = next();
    t.weights = weights.address, t.weight_dtype = weights.dtype;
    if (emits)
      changes.push_back(
          std::exchange(t.weights, address_of(operand(operands, 2 + emits + tensors.size()))));
    for (int arrays = *leaf++; arrays > 0; --arrays) set_field(t, *leaf++, next());
    tensors.push_back(t);
  }
  return error_of(capi::guarded([&] {
    kRun(capi::plan_step(groups_reading(groups, operand(operands, 0)), tensors.data(),
                         tensors.size(), &options, emits ? changes.data() : nullptr));
  }));
}

template <class Binding>
auto norm_signature(Binding&& binding) {
  return std::move(binding)
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>();
}

template <class Binding>
auto step_signature(Binding&& binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ffi::Span<const int64_t>>("groups")
      .template Attr<double>("max_grad_norm")
      .template Attr<uint64_t>("seed")
      .template Attr<int64_t>("emits")
      .template Attr<ffi::Span<const int32_t>>("leaves")
      .template Attr<ffi::Span<const int64_t>>("places");
}

// Runs on Python's main thread, at its next chance.
int warn_of_a_skip(void*) {
  const char* message =
      "gpuopt has skipped a step, because the gradients held NaN or infinity: see skipped_steps";
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message, 1) < 0) PyErr_WriteUnraisable(nullptr);
  return 0;
}

void run_and_warn(capi::Call call) {
  // XLA maps its temporaries anew for each run.
  for (const Row& row : call.table.rows)
    if (row.flags & Row::kEmitsChange)
      ask_for_huge_pages(row.fresh[0], row.size * (row.flags & Row::kExactChange ? 4 : 2));
  i64 skipped = 0;
  call.settings().skipped = {0, reinterpret_cast<i64>(&skipped), i64(Dtype::kInt64)};
  capi::run_on_cpu(std::move(call));
  if (skipped) Py_AddPendingCall(warn_of_a_skip, nullptr);
}

cpu::BorrowedPool borrow(ffi::ThreadPool& pool) {
  return cpu::BorrowedPool([&pool](std::function<void()> work) { pool.Schedule(std::move(work)); });
}

const auto norm_on_cpu = [](ffi::ThreadPool pool, auto... rest) -> ffi::Error {
  const auto borrowed = borrow(pool);
  return norm<capi::run_on_cpu>(nullptr, rest...);
};
const auto step_on_cpu = [](ffi::ThreadPool pool, auto... rest) -> ffi::Error {
  const auto borrowed = borrow(pool);
  return step<run_and_warn>(nullptr, rest...);
};
auto on_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
XLA_FFI_DEFINE_HANDLER(kCpuNorm, norm_on_cpu, norm_signature(on_pool()));
XLA_FFI_DEFINE_HANDLER(kCpuStep, step_on_cpu, step_signature(on_pool()));

#ifdef GPUOPT_CUDA
// Safe in a command buffer: they only launch kernels, chosen by attributes, shapes and addresses.
// The tables travel as kernel arguments, and nothing is allocated, copied or queried.
auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>(); }
XLA_FFI_DEFINE_HANDLER(kCudaNorm, norm<capi::run_on_cuda>, norm_signature(on_stream()),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kCudaStep, step<capi::run_on_cuda>, step_signature(on_stream()),
                       {ffi::Traits::kCmdBufferCompatible});
#else
ffi::Error not_built(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error(
      ffi::ErrorCode::kUnimplemented,
      "this gpuopt was built without its CUDA library, which gpuopt.jax needs on a GPU. "
      "With nvcc on the PATH, reinstall it from its source: GPUOPT_CUDA=ON pip install "
      "--no-cache-dir .");
}
XLA_FFI_DEFINE_HANDLER(kCudaNorm, not_built,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
constexpr auto kCudaStep = kCudaNorm;
#endif

nb::capsule capsule_of(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace

NB_MODULE(_xla, m) {
  m.def("handlers", [](bool cuda) {
    return nb::make_tuple(capsule_of(cuda ? kCudaNorm : kCpuNorm),
                          capsule_of(cuda ? kCudaStep : kCpuStep));
  });
  m.def("workspace_size", gpuopt_cuda_workspace_size);
}
