#pragma once

#include <ATen/core/Tensor.h>

namespace myop::conv {

// Sets `grad_bias` [O] to the sum of `grad` [B, O, H, W], which has elements.
void bias_gradient(const at::Tensor& grad, at::Tensor grad_bias);

}  // namespace myop::conv
