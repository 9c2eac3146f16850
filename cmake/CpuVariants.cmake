# Compiles the CPU kernels once for each instruction set. ops/common/launch.h chooses among them at run time.

function(myop_add_cpu_variant target capability flags)
  string(TOLOWER "${target}_cpu_${capability}" variant)
  add_library(${variant} OBJECT ${ARGN})
  myop_configure_target(${variant})
  target_link_libraries(${variant} PRIVATE myop::torch)
  # at::vec reads these two, and puts its code in a namespace of that name.
  target_compile_definitions(${variant} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(${variant} PRIVATE ${flags})
  if(NOT MSVC)
    # These change no result. They let the compiler vectorise floor, sqrt and selections.
    target_compile_options(${variant} PRIVATE -fno-math-errno -fno-trapping-math)
    # Only an explicit multiply-add is fused, so that geometry rounds alike on every instruction set.
    target_compile_options(${variant} PRIVATE -ffp-contract=off)
  endif()
  target_link_libraries(${target} PRIVATE ${variant})
endfunction()

# `once` lists the sources that only the baseline needs; the other arguments are compiled for every variant.
function(myop_add_cpu_kernels target once)
  # Keep this order. Of an inline function that several variants emit (the standard library's, say) the
  # linker keeps the first copy, which must be the one that runs on the most machines.
  myop_add_cpu_variant(${target} DEFAULT "" ${once} ${ARGN})
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    return()
  endif()
  if(MSVC)
    set(avx2 /arch:AVX2)
    set(avx512 /arch:AVX512)
  else()
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 warns about its own AVX-512 intrinsics.
    list(APPEND avx512 -Wno-maybe-uninitialized)
  endif()
  myop_add_cpu_variant(${target} AVX2 "${avx2}" ${ARGN})
  myop_add_cpu_variant(${target} AVX512 "${avx512}" ${ARGN})
  target_compile_definitions(${target} PRIVATE MYOP_WITH_X86_VARIANTS)
endfunction()
