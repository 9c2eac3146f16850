// depthconv by the fused kernels, in parts whose workspace is bounded.
#pragma once

#include "kernels/depth/fused.h"
#include "ops/depth/geometry.h"

namespace myop::depth {

kernels::depth::TensorCores tensor_cores(at::Device device);

// Whether the kernels take this type and size.
bool can_fuse(const Pass& pass);

void convolve_fused(const kernels::depth::ConvolveArgs& args, const Tensor& source);
void weight_gradient_fused(const Pass& pass, const Tensor& input, const Tensor& grad_weight);

}  // namespace myop::depth
