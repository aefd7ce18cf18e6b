// Device memory, pinned memory and copies.
#include "entry.h"

static void set_memory(void* to, int value, size_t bytes, Stream* stream) {
  require(!bytes || find(to, bytes), cudaErrorInvalidValue, "memset outside an allocation");
  enqueue(stream, [=] {
    require(!bytes || find(to), cudaErrorIllegalAddress, "memset of memory that has been freed");
    memset(to, value, bytes);
  });
}

static void free_memory(void* pointer) {
  bind();
  if (!pointer) return;
  check_unsafe_call();
  const auto* found = find(pointer);
  for (int k = 0; found && k < kDevices; ++k)
    if (found->second.device == k || found->second.device == kPinned) wait_for_device(k);
  release(pointer);
}

extern "C" {

cudaError_t cudaMalloc(void** p, size_t bytes) {
  return runtime([&] {
    bind();
    check_unsafe_call();
    *p = allocate(bytes, device);
  });
}
cudaError_t cudaHostAlloc(void** p, size_t bytes, unsigned) {
  return runtime([&] {
    bind();
    check_unsafe_call();
    *p = allocate(bytes, kPinned);
  });
}
cudaError_t cudaFree(void* p) {
  return runtime([&] { free_memory(p); });
}
cudaError_t cudaFreeHost(void* p) {
  return runtime([&] { free_memory(p); });
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime([&] {
    *free = *total = properties(device).totalGlobalMem;
    for (auto& [_, held] : allocations)
      *free -= held.device == device ? std::min(*free, held.bytes) : 0;
  });
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* p) {
  return runtime([&] {
    *a = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, (void*)p};
    if (const auto* found = find(p)) {
      if (found->second.device == kPinned)
        *a = {cudaMemoryTypeHost, device, (void*)p, (void*)p};
      else
        *a = {cudaMemoryTypeDevice, found->second.device, (void*)p, nullptr};
    }
  });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t s) {
  return runtime([&] { copy(to, from, bytes, stream_of(s)); });
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t s) {
  return runtime([&] { copy(to, from, bytes, stream_of(s)); });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return runtime([&] {
    copy(to, from, bytes, stream_of(0));
    if (kind != cudaMemcpyDeviceToDevice) wait_for(stream_of(0));
  });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t s) {
  return runtime([&] { set_memory(to, value, bytes, stream_of(s)); });
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return runtime([&] { set_memory(to, value, bytes, stream_of(0)); });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr p) {
  return driver([&] {
    if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) refuse("this attribute of a pointer");
    require(find((void*)p), cudaErrorInvalidValue, "not a device pointer");
    *(CUdeviceptr*)value = p;
  });
}
}
