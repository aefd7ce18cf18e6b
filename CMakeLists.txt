cmake_minimum_required(VERSION 3.24)
file(STRINGS kernels/capi/gpuopt.h version_line REGEX "define GPUOPT_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(gpuopt VERSION ${version} LANGUAGES CXX)

option(GPUOPT_CUDA "Build the CUDA library, with nvcc" OFF)
option(GPUOPT_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Contraction is off and FMAs are written out, so every path gives the same bits.
add_library(gpuopt_flags INTERFACE)
target_compile_options(gpuopt_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-strict-aliasing;-Wall;-Wextra>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${GPUOPT_WERROR}>>:-Werror>")

add_library(gpuopt_core STATIC
  kernels/planner.cpp kernels/traits.cpp kernels/cpu/step.cpp kernels/cpu/threads.cpp)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(gpuopt_core PUBLIC gpuopt_flags PRIVATE Threads::Threads)
# A second OpenMP runtime beside torch's aborts on macOS, so plain threads serve there.
if(OpenMP_CXX_FOUND AND NOT APPLE)
  target_link_libraries(gpuopt_core PRIVATE OpenMP::OpenMP_CXX)
endif()

function(add_loops name symbol)
  add_library(gpuopt_${name} OBJECT kernels/cpu/loops.cpp)
  target_compile_definitions(gpuopt_${name} PRIVATE GPUOPT_ISA=${symbol} GPUOPT_ISA_NAME="${name}")
  target_compile_options(gpuopt_${name} PRIVATE ${ARGN})
  target_link_libraries(gpuopt_${name} PRIVATE gpuopt_flags)
  target_sources(gpuopt_core PRIVATE $<TARGET_OBJECTS:gpuopt_${name}>)
endfunction()

add_loops(portable kPortable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC would rebuild vector constants from integer registers in the loop: 8% slower in 8 bits.
  set(from_memory "$<$<CXX_COMPILER_ID:GNU>:-mtune-ctrl=^inter_unit_moves_to_vec>")
  add_loops(avx2 kAvx2 -mavx2 -mfma -mf16c ${from_memory})
  add_loops(avx512 kAvx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  target_compile_definitions(gpuopt_core PRIVATE GPUOPT_X86_LOOPS)
endif()

add_library(gpuopt_calls OBJECT kernels/capi/call.cpp kernels/capi/rules.cpp)
add_library(gpuopt_cpu_api OBJECT kernels/capi/cpu.cpp)
target_link_libraries(gpuopt_calls PUBLIC gpuopt_core)
target_link_libraries(gpuopt_cpu_api PUBLIC gpuopt_core)

if(GPUOPT_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last one also carries PTX, which later GPUs compile when they load it.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12.1 REQUIRED)
  add_library(gpuopt_cuda_api OBJECT kernels/capi/cuda.cu)
  set_target_properties(gpuopt_cuda_api PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(gpuopt_cuda_api PRIVATE --fmad=false --threads=0 -Xcompiler=-Wall,-Wextra,-fno-strict-aliasing
    "$<$<BOOL:${GPUOPT_WERROR}>:--Werror=all-warnings;-Xptxas=--warn-on-spills>")
  target_link_libraries(gpuopt_cuda_api PUBLIC CUDA::cudart_static)
endif()

if(SKBUILD)
  include(cmake/python.cmake)
else()
  include(cmake/c_api.cmake)
endif()
