// depthconv as ATen's matrix products with a bounded buffer of columns.
#pragma once

#include "ops/depth/geometry.h"

namespace myop::depth {

// Whether torch's setting for cuDNN's convolutions lets float32 be computed as TF32.
bool allows_tf32();

// On CUDA. `filter` is [groups, outputs, inputs, slot rows, slot columns], and `bias` may be undefined.
void convolve_columns(const Pass& pass, const Tensor& filter, const Tensor& bias, const Tensor& target);

// On CUDA. Returns sums [groups, outputs, slots x inputs].
Tensor weight_gradient_of_columns(const Pass& pass, const Tensor& grad);

// The gradient to the columns of a box of windows, as [groups x slots x inputs] channels of that box.
Tensor columns_gradient(const Tensor& grad, const Box& box, const Tensor& weight_rows, bool channels_last);

// [groups, outputs, slots x inputs]
Tensor rows_of(const Tensor& filter);

}  // namespace myop::depth
