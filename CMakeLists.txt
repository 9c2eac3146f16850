cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(myop VERSION ${version} DESCRIPTION "The 3D-vision operators that PyTorch lacks" LANGUAGES CXX)

set(MYOP_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for wherever nvcc is found")
set(MYOP_TORCH_ROOT "" CACHE PATH "Folder with torch's include/ and lib/; empty to ask Python")
option(MYOP_BUILD_TESTS "Build the GoogleTest suite" OFF)
option(MYOP_SANITIZE "Build the host code with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/Compiler.cmake)
include(cmake/LocateTorch.cmake)
include(cmake/ImportTorch.cmake)
include(cmake/Cuda.cmake)
include(cmake/CpuVariants.cmake)

myop_locate_torch(torch_root)
myop_import_torch("${torch_root}" torch_version)
if(torch_version VERSION_LESS 2.11)
  message(FATAL_ERROR "myop needs torch 2.11 or later, but ${torch_root} holds ${torch_version}.")
endif()
message(STATUS "myop: torch ${torch_version} in ${torch_root}")
myop_enable_cuda("${torch_root}")

file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS ops/*.cpp)
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS kernels/*_cpu.cpp)
file(GLOB_RECURSE cuda_kernel_sources CONFIGURE_DEPENDS kernels/*_cuda.cu)

add_library(myop SHARED ${op_sources})
add_library(myop::myop ALIAS myop)
myop_configure_target(myop)
target_link_libraries(myop PUBLIC myop::torch)
target_precompile_headers(myop PRIVATE ops/common/precompiled.h)

myop_add_cpu_kernels(myop "kernels/common/blas.cpp;kernels/common/parallel.cpp" ${cpu_kernel_sources})
myop_add_cuda_kernels(myop ${cuda_kernel_sources})

include(cmake/Package.cmake)

if(MYOP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test/cpp)
endif()
