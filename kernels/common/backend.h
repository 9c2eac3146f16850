// The tags that select a kernel's implementation.
//
// A kernel's header declares `template <class Backend> void name(Backend, const Args&)`. Its _cpu.cpp
// specialises that for ThisCpu, once in each instruction set's build, and its _cuda.cu for Cuda.
#pragma once

struct CUstream_st;

namespace myop::kernels {

enum class Isa { kBaseline, kAvx2, kAvx512 };

template <Isa>
struct Cpu {};

struct Cuda {
  CUstream_st* stream;
};

// Describes and clears the error of this thread's last failed CUDA launch; null if none failed.
const char* take_cuda_error();

}  // namespace myop::kernels
