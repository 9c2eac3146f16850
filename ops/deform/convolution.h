// The passes of deform_conv2d, on arguments that have been checked and have elements.
#pragma once

#include "ops/conv/geometry.h"

namespace myop::deform {

using at::Tensor;

inline constexpr const char* kDeformConv = "myop::deform_conv2d";

// The differentiable arguments, or their gradients. An undefined one is absent, or not wanted.
struct Operands {
  Tensor input;
  Tensor offset;
  Tensor weight;
  Tensor bias;
  Tensor mask;
};

void convolve(const Operands& operands, const conv::Options& options, const Tensor& out);

// The gradient to the input is contiguous or channels-last, as the input is.
void convolve_backward(const Operands& operands, const conv::Options& options, const Tensor& grad,
                       const Operands& grads);

}  // namespace myop::deform
