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

// On CUDA, for one group with few outputs. The product comes first, and gives each source pixel a term for
// every slot and output. That is less than its columns would be.
void convolve_terms(const Pass& pass, const Tensor& source, const Tensor& filter, const Tensor& bias);

// Each pixel in a box of `images`, times `matrices` [groups, channels, columns].
Tensor multiply_pixels(const Tensor& images, const Box& box, const Tensor& matrices, bool channels_last);

// The memory that multiply_pixels() takes for each element of its pixels and its result.
int64_t bytes_to_multiply(const Tensor& images);

// [groups, outputs, slots x inputs]
Tensor rows_of(const Tensor& filter);

}  // namespace myop::depth
