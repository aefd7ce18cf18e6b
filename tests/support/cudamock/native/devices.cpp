// Errors, devices and contexts. Each device has its primary context and no other.
#include <dlfcn.h>

#include "entry.h"

// An H100, but for its few multiprocessors and its little memory.
static cudaDeviceProp properties(int which) {
  check_device(which);
  cudaDeviceProp p{};
  strcpy(p.name, "cudamock");
  p.uuid.bytes[0] = 1 + which, p.pciBusID = which;
  const char* named = getenv("CUDAMOCK_CAPABILITY");
  const int capability = named ? atoi(named) : 90;
  p.major = capability / 10, p.minor = capability % 10, p.warpSize = 32, p.multiProcessorCount = 4,
  p.unifiedAddressing = 1;
  p.totalGlobalMem = size_t(4) << 30, p.l2CacheSize = 1 << 20, p.memoryBusWidth = 5120;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = 0x7FFFFFFF, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048, p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10, p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  return p;
}

static int attribute(int name, int which) {
  const cudaDeviceProp p = properties(which);
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrUnifiedAddressing: return p.unifiedAddressing;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2'000'000;
    default: return 0;  // The feature is absent.
  }
}

static void* symbol(const char* name) {
  static void* const self = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
}

static CUcontext context_of(int which) { return CUcontext(&has_context[which]); }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return last_text; }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
int cuptiGetResultString(int, const char** text) { return *text = "cudamock has no CUPTI", 0; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) {
  return runtime([&] { *count = kDevices; });
}
cudaError_t cudaGetDevice(int* which) {
  return runtime([&] { *which = device; });
}
cudaError_t cudaSetDevice(int which) {
  return runtime([&] {
    check_device(which);
    device = which;
    bind();
  });
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int which) {
  return runtime([&] { *p = properties(which); });
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int which) {
  return runtime([&] { *value = attribute(name, which); });
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return runtime([&] { *can = 0; });
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime([&] {
    *least = 0;
    *greatest = -5;
  });
}
cudaError_t cudaDeviceSynchronize() {
  return runtime([&] {
    bind();
    wait_for_device(device);
  });
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** f, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return runtime([&] {
    *f = symbol(name);
    if (status) *status = *f ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

CUresult cuInit(unsigned) {
  return driver([&] {});
}
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_text, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR", CUDA_SUCCESS; }
CUresult cuGetProcAddress(const char* name, void** f, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *f = symbol(name);
  if (status) *status = *f ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  return driver([&] { *count = kDevices; });
}
CUresult cuDeviceGet(CUdevice* found, int which) {
  return driver([&] {
    check_device(which);
    *found = which;
  });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice which) {
  return driver([&] { *value = attribute(name, which); });
}
CUresult cuDevicePrimaryCtxGetState(CUdevice which, unsigned* flags, int* active) {
  return driver([&] {
    check_device(which);
    *flags = 0;
    *active = has_context[which];
  });
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* c, CUdevice which) {
  return driver([&] {
    check_device(which);
    has_context[which] = true;
    *c = context_of(which);
  });
}
CUresult cuCtxGetCurrent(CUcontext* c) {
  return driver([&] { *c = bound ? context_of(device) : nullptr; });
}
CUresult cuCtxSetCurrent(CUcontext c) {
  return driver([&] {
    bound = c;
    device = c ? (bool*)c - has_context : 0;
  });
}
CUresult cuCtxGetDevice(CUdevice* which) {
  return driver([&] {
    need_context();
    *which = device;
  });
}
CUresult cuStreamGetCtx(CUstream s, CUcontext* c) {
  return driver([&] { *c = context_of(stream_of(s)->device); });
}
}
