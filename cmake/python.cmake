# The extension modules, and the device sources that NVRTC compiles at run time.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  kernels/bindings/module.cpp kernels/bindings/reader.cpp)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE gpuopt_core)
install(TARGETS _native LIBRARY DESTINATION gpuopt)

install(DIRECTORY kernels/ DESTINATION gpuopt/device_sources
  FILES_MATCHING PATTERN "*.h" PATTERN "*.cuh"
  PATTERN bindings EXCLUDE PATTERN capi EXCLUDE PATTERN cpu EXCLUDE PATTERN planner*.h EXCLUDE
  PATTERN traits.h EXCLUDE)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(jaxlib)
  nanobind_add_module(_xla NB_SUPPRESS_WARNINGS kernels/bindings/xla.cpp)
  target_include_directories(_xla SYSTEM PRIVATE ${jaxlib}/include)
  target_link_libraries(_xla PRIVATE gpuopt_calls gpuopt_cpu_api)
  if(GPUOPT_CUDA)
    target_link_libraries(_xla PRIVATE gpuopt_cuda_api)
    target_compile_definitions(_xla PRIVATE GPUOPT_CUDA)
  endif()
  install(TARGETS _xla LIBRARY DESTINATION gpuopt)
elseif(GPUOPT_CUDA)
  message(FATAL_ERROR "GPUOPT_CUDA=ON serves gpuopt.jax, whose headers need jaxlib installed")
else()
  message(WARNING "jaxlib is not installed, so gpuopt.jax will not be built")
endif()
