# Makes the target myop::torch from a folder with torch's include/ and lib/, and reads its version.
#
# find_package(Torch) is avoided: with a CUDA wheel it fails on a machine without the CUDA Toolkit, and it
# overrides CMAKE_CUDA_ARCHITECTURES. This file is also installed, for myopConfig.cmake.

# Appends to `out_list` what it takes to link `file` although the program names none of its symbols.
function(myop_link_always out_list file)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    list(APPEND ${out_list} "-Wl,--push-state,--no-as-needed,\"${file}\",--pop-state")
  endif()
  set(${out_list} "${${out_list}}" PARENT_SCOPE)
endfunction()

function(myop_import_torch root out_version)
  set(version_header "${root}/include/torch/headeronly/version.h")
  if(NOT EXISTS "${version_header}")
    message(FATAL_ERROR "myop: found no torch 2.11 or later in '${root}'. Set MYOP_TORCH_ROOT to its folder.")
  endif()
  file(STRINGS "${version_header}" defines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${defines}")
  list(JOIN numbers "." version)
  set(${out_version} "${version}" PARENT_SCOPE)

  if(TARGET myop::torch)
    return()
  endif()
  set(libraries)
  foreach(name torch torch_cpu c10)
    unset(library)
    find_library(library ${name} PATHS "${root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
    if(name STREQUAL "torch")
      # libtorch has no symbols of its own, but loading it is what brings in the CUDA backend.
      myop_link_always(libraries "${library}")
    endif()
    list(APPEND libraries "${library}")
  endforeach()

  add_library(myop::torch INTERFACE IMPORTED)
  target_include_directories(myop::torch INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
  target_link_libraries(myop::torch INTERFACE ${libraries})
  target_compile_features(myop::torch INTERFACE cxx_std_20)
endfunction()
