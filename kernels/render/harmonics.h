// The real spherical harmonics of directions. Every array is aligned to 16 bytes.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"

namespace myop::kernels::render {

constexpr int kMaxDegree = 8;

struct HarmonicsArgs {
  DType dtype;
  int64_t count;
  int degree;
  const void* directions;  // [count, 3]
  const void* grad;        // [count, degree^2], or null
  void* out;               // the harmonics, or given `grad` the gradient to the directions
};

template <class Backend>
void harmonics(Backend backend, const HarmonicsArgs& args);

}  // namespace myop::kernels::render
