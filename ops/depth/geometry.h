// From tensors and options to the windows, images and boxes that the depth kernels take.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>

#include "kernels/depth/depth.h"
#include "ops/common/check.h"
#include "ops/common/launch.h"

namespace myop::depth {

using at::Tensor;
using kernels::depth::Box;
using kernels::depth::Channels;
using kernels::depth::Pass;
using kernels::depth::Sweep;
using kernels::depth::Windows;

inline constexpr const char* kDepthconv = "myop::depthconv";

using Pair = std::array<int64_t, 2>;

// An int[2] argument, in which one number stands for both axes.
Pair checked_pair(const Check& check, const char* name, at::IntArrayRef values, int64_t least);

struct Options {
  std::array<c10::SymInt, 2> kernel;
  Pair stride;
  Pair padding;
  Pair dilation;
  double alpha;
  bool pooling;
};

// Checks input, depth and alpha, and that a window fits. Returns the sizes of a result with `channels`.
std::array<c10::SymInt, 4> checked_result_sizes(const Check& check, const Tensor& input, const Tensor& depth,
                                                const Options& options, const c10::SymInt& channels);

// What a checked call comes to.
struct Checked {
  Options options;
  std::array<c10::SymInt, 4> sizes;  // of the result
  at::MemoryFormat format;
};

void check_grad(const Check& check, const Tensor& grad, const Tensor& input,
                const std::array<c10::SymInt, 4>& sizes);

// As conv2d reads a tensor's strides, but without fixing a symbolic size.
bool is_channels_last(const Tensor& tensor);

inline at::MemoryFormat format_for(bool channels_last) {
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

// The depth as the kernels read it: contiguous, and float32 or float64.
inline Tensor widened(const Tensor& depth) {
  return depth.to(accumulator_type(depth)).contiguous();
}

kernels::depth::Image image_of(const Tensor& tensor);

// `wide_depth` must outlive the result.
Windows make_windows(const Tensor& wide_depth, const Options& options);

// Over all windows, and over all input pixels, of `images` images.
Sweep forward_sweep(const Windows& windows, int64_t images);
Sweep backward_sweep(const Windows& windows, int64_t images);

inline Pass make_pass(const Sweep& sweep, Channels channels, const Tensor& source, const Tensor& target) {
  return {sweep, kernel_dtype(source), channels, image_of(source), image_of(target)};
}

// How many pixels may be in a part of a sweep whose workspace takes `bytes_per_pixel`.
int64_t affordable_pixels(int64_t bytes_per_pixel, at::Device device);

// Calls body(part) for sweeps that together cover `sweep`, each with at most `most_pixels` targets.
void for_each_part(const Sweep& sweep, int64_t most_pixels, c10::function_ref<void(const Sweep&)> body);

// The pixels that a sweep may read.
Box sources_of(const Sweep& sweep);

// How many pixels may be in a part that is to read at most `most_sources`, as far as a window's span allows.
int64_t pixels_within_sources(const Sweep& sweep, int64_t most_sources);

// For a tensor that holds only that box.
kernels::depth::Image image_of(const Tensor& part, const Box& box);

Tensor view_of(const Tensor& tensor, const Box& box);

}  // namespace myop::depth
