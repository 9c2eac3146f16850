// depthconv's passes over checked, non-empty arguments, each by the kernels that suit the layer.
#pragma once

#include "ops/depth/pass.h"

namespace myop::depth {

// Every image is aligned, and all are contiguous or all channels-last.
struct Layer {
  Geometry fprop;
  Tensor filter;  // [groups, outputs, inputs, kernel height, kernel width]

  bool is_depthwise() const { return filter.size(1) == 1 && filter.size(2) == 1; }
};

// `bias` may be undefined.
void convolve(const Layer& layer, const Tensor& input, const Tensor& bias, const Tensor& out);

void input_gradient(const Layer& layer, const Tensor& grad, const Tensor& grad_input);
void weight_gradient(const Layer& layer, const Tensor& input, const Tensor& grad, const Tensor& grad_weight);

// A depthwise filter as [taps, channels].
Tensor channel_weights(const Tensor& filter);

}  // namespace myop::depth
