// The tags that select a kernel's implementation.
//
// A kernel's header declares `template <class Backend> void name(Backend, const Args&)`. Its _cpu.cpp
// specialises that for ThisCpu, once in each instruction set's build, and its _cuda.cu for Cuda.
#pragma once

#include <stdexcept>

#include "kernels/common/workspace.h"

struct CUstream_st;

namespace myop::kernels {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// For code that needs no vectors, and so is compiled once.
struct AnyCpu {
  Workspace& workspace;
};

template <Isa>
struct Cpu : AnyCpu {};

struct Cuda {
  CUstream_st* stream;
  Workspace& workspace;
};

// It says what the user can do, where that is known.
struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws a CudaError if a launch of this thread has failed.
void check_launches();

}  // namespace myop::kernels
