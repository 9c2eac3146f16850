// From tensors and options to the windows and images of kernels/conv.
#pragma once

#include <array>

#include "kernels/conv/geometry.h"
#include "kernels/gemm/gemm.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"

namespace myop::conv {

using at::Tensor;
using kernels::conv::Box;
using kernels::conv::Image;

using Pair = std::array<int64_t, 2>;
using Sizes4 = std::array<c10::SymInt, 4>;

inline bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

// An int[2] argument, in which one number stands for both axes.
Pair checked_pair(const Check& check, const char* name, at::IntArrayRef values, int64_t minimum);

struct Options {
  std::array<c10::SymInt, 2> kernel;
  Pair stride;
  Pair padding;
  Pair dilation;
  bool pooling;
};

// Checks all of a convolution's input and weight but their channels.
Options checked_options(const Check& check, const Tensor& input, const Tensor& weight, at::IntArrayRef stride,
                        at::IntArrayRef padding, at::IntArrayRef dilation);
// An undefined one passes.
void check_bias(const Check& check, const Tensor& bias, const Tensor& input, const Tensor& weight);

// Checks that a window fits in input [B, C, H, W]. Returns the sizes of a result with `channels`.
Sizes4 checked_result_sizes(const Check& check, const Tensor& input, const Options& options,
                            const c10::SymInt& channels);

void check_grad(const Check& check, const Tensor& grad, const Tensor& input, const Sizes4& sizes);

// As conv2d reads a tensor's strides, but without fixing a symbolic size.
bool is_channels_last(const Tensor& tensor);

inline at::MemoryFormat format_for(bool channels_last) {
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

// Over all windows of a batch with the sizes of `input`.
kernels::conv::Geometry fprop_geometry(const Tensor& input, const Options& options);

// How many pixels may be in a part of a pass whose buffers take `bytes_per_pixel`.
int64_t affordable_pixels(int64_t bytes_per_pixel, at::Device device);

inline Box all_pixels(const Tensor& tensor) {
  return {0, tensor.size(0), {0, static_cast<int>(tensor.size(2))}, {0, static_cast<int>(tensor.size(3))}};
}

Image image_of(const Tensor& tensor);
// For a tensor that holds only that box.
Image image_of(const Tensor& part, const Box& box);
Tensor view_of(const Tensor& tensor, const Box& box);

// `filter` is [groups, outputs, inputs, tap rows, tap columns].
kernels::gemm::Weights weights_of(const Tensor& filter);
inline kernels::gemm::Channels channels_of(const Tensor& filter) {
  return {.groups = filter.size(0), .inputs = filter.size(2), .outputs = filter.size(1)};
}

}  // namespace myop::conv
