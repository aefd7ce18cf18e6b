// Modules and launches.
#include "entry.h"

// A module or a function. It belongs to the context in which it was loaded.
struct Code {
  int device;
  Object object;
};

static void launch(CUfunction function, dim3 grid, dim3 block, unsigned shared, CUstream stream,
                   void** parameters) {
  need_context();
  const Code& code = *(Code*)function;
  require(code.device == device, cudaErrorInvalidResourceHandle,
          "a launch of a function that was loaded on another device");
  if (grid.y * grid.z * block.y * block.z != 1) refuse("a launch in several dimensions");
  enqueue_python(stream_of(stream), python(cudaErrorInvalidValue, "bind", "(OIIIK)",
                                           code.object.get(), grid.x, block.x, shared, parameters));
  ++launches;
}

// Kernels that nvcc built into a library have no PTX that can run. Only their names are kept.
static auto& built_in = *new std::map<const void*, const char*>;

static void launch_built_in(const void* function) {
  const std::string name = built_in.count(function) ? built_in[function] : "?";
  if (name.find("spin_kernel") == name.npos) refuse("the built-in kernel " + name);  // Not _sleep.
}

extern "C" {

CUresult cuModuleLoadData(CUmodule* m, const void* image) {
  return driver([&] {
    need_context();
    *m = (CUmodule) new Code{device,
                             python(cudaErrorInvalidKernelImage, "ptx_of_image", "(K)", image)};
  });
}
CUresult cuModuleLoad(CUmodule* m, const char* path) {
  return driver([&] {
    need_context();
    *m = (CUmodule) new Code{device,
                             python(cudaErrorInvalidKernelImage, "ptx_of_file", "(s)", path)};
  });
}
CUresult cuModuleUnload(CUmodule m) {
  return driver([&] { delete (Code*)m; });
}
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) {
  return driver([&] {
    const Code& module = *(Code*)m;
    *f = (CUfunction) new Code{module.device, python(cudaErrorSymbolNotFound, "function", "(Os)",
                                                     module.object.get(), name)};
  });
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  return driver([&] { *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0; });
}
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream s, void** parameters,
                        void** extra) {
  return driver([&] {
    if (extra) refuse("a launch with packed parameters");
    launch(f, {gx, gy, gz}, {bx, by, bz}, shared, s, parameters);
  });
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** parameters, void** extra) {
  return driver([&] {
    if (extra || c->numAttrs) refuse("a launch with attributes or packed parameters");
    launch(f, {c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ},
           c->sharedMemBytes, c->hStream, parameters);
  });
}

// What nvcc's host code calls
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  built_in[function] = name;
}
unsigned __cudaPushCallConfiguration() { return 0; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel) {
  return runtime([&] { launch_built_in(kernel); });
}
cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t) {
  return runtime([&] { launch_built_in(function); });
}
}
