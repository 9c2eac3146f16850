#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/dtype.h"

namespace myop::kernels::pointwise {

constexpr int kMaxMulDims = 6;

struct MulOperand {
  const void* data;                          // contiguous in its own shape
  std::array<int64_t, kMaxMulDims> strides;  // 0 where broadcast; strides[0] is 0 or 1
};

// out = a * b. Dimensions are listed from the innermost outwards, and out is contiguous. Along a dimension
// longer than 1, at most one operand is broadcast.
struct MulArgs {
  DType dtype;
  int64_t count;
  int dims;  // at least 1
  std::array<int64_t, kMaxMulDims> sizes;
  MulOperand a;
  MulOperand b;
  void* out;
};

template <class Backend>
void mul(Backend backend, const MulArgs& args);

}  // namespace myop::kernels::pointwise
