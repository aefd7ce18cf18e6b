# The shared libraries and their package, for find_package(gpuopt).
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

function(add_api name exported objects)
  add_library(${name} SHARED)
  add_library(gpuopt::${exported} ALIAS ${name})
  target_link_libraries(${name} PRIVATE gpuopt_calls ${objects})
  target_include_directories(${name} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/capi> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${name} PROPERTIES EXPORT_NAME ${exported} LINKER_LANGUAGE CXX
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS ${name} EXPORT gpuopt)
endfunction()

add_api(gpuopt gpuopt gpuopt_cpu_api)
if(GPUOPT_CUDA)
  add_api(gpuopt_cuda cuda gpuopt_cuda_api)
  target_link_libraries(gpuopt_cuda INTERFACE gpuopt)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gpuopt)
write_basic_package_version_file(gpuoptConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES kernels/capi/gpuopt.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/gpuoptConfigVersion.cmake DESTINATION ${package_dir})
install(EXPORT gpuopt NAMESPACE gpuopt:: FILE gpuoptConfig.cmake DESTINATION ${package_dir})
