// The gradient to the depth, for checked, non-empty arguments.
#pragma once

#include "ops/depth/convolution.h"

namespace myop::depth {

// For pooling, the layer's filter is undefined.
void depth_gradient(const char* op, const Layer& layer, const Tensor& input, const Tensor& grad,
                    const Tensor& grad_depth);

}  // namespace myop::depth
