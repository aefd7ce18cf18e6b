// The C API on device memory: the only part of it that needs a GPU to run.
#include <cuda_runtime.h>

#include "launches.h"

namespace gpuopt::capi {
namespace {

__global__ void unpack(i64 destination, const __grid_constant__ Parcel parcel, size_t count) {
  const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) reinterpret_cast<i64*>(destination)[i] = parcel.words[i];
}

struct CudaStream {
  cudaStream_t stream;

  void start(const void* kernel, int blocks, void** arguments) const {
    const cudaError_t error =
        cudaLaunchKernel(kernel, blocks, cuda::kThreads, arguments, 0, stream);
    if (error != cudaSuccess) throw Failure{GPUOPT_CUDA_ERROR, cudaGetErrorString(error)};
  }

  void launch(Kernel kernel, int blocks, i64 a, i64 b, i64 c, i64 d, i64 e) const {
    void* arguments[] = {&a, &b, &c, &d, &e};
    start(reinterpret_cast<const void*>(kernel), blocks, arguments);
  }

  void deliver(i64 destination, Parcel& parcel, size_t count) const {
    void* arguments[] = {&destination, &parcel, &count};
    start(reinterpret_cast<const void*>(unpack), int(count / cuda::kThreads + 1), arguments);
  }
};

}  // namespace

void run_on_cuda(Call call) {
  const CudaStream stream{static_cast<cudaStream_t>(call.options.stream)};
  enqueue(std::move(call), stream);
}

}  // namespace gpuopt::capi

using namespace gpuopt::capi;

gpuopt_status gpuopt_cuda_step(const gpuopt_rule* rules, size_t rule_count,
                               const gpuopt_tensor* tensors, size_t tensor_count,
                               const gpuopt_options* options) {
  return guarded([&] {
    run_on_cuda(plan_step(groups_of(rules, rule_count), tensors, tensor_count, options));
  });
}

gpuopt_status gpuopt_cuda_grad_norm(const gpuopt_tensor* tensors, size_t tensor_count,
                                    const gpuopt_options* options) {
  return guarded([&] { run_on_cuda(plan_norm(tensors, tensor_count, options)); });
}
