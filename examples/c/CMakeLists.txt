cmake_minimum_required(VERSION 3.24)
project(gpuopt_examples LANGUAGES C)
find_package(gpuopt 0.4 REQUIRED)

add_executable(minimize minimize.c)
target_link_libraries(minimize PRIVATE gpuopt::gpuopt)

if(TARGET gpuopt::cuda)
  find_package(CUDAToolkit REQUIRED)
  add_executable(minimize_cuda minimize_cuda.c)
  target_link_libraries(minimize_cuda PRIVATE gpuopt::cuda CUDA::cudart_static)
endif()
