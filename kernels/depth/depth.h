// The kernels of depthconv and depth_avg_pool. Sources are contiguous or channels-last, and aligned.
// "Sums" are of the type in which `dtype` is accumulated.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/conv/geometry.h"
#include "kernels/gemm/gemm.h"

namespace myop::kernels::depth {

using conv::Axis;
using conv::Box;
using conv::Image;
using conv::Pixel;
using conv::Range;
using conv::Windows;
using gemm::Channels;

struct DepthMap {
  const void* data;  // [images, height, width]
  bool is_double;    // or else float
  double alpha;
};

struct Geometry : conv::Geometry {
  DepthMap depth;
};

// What every pass over the features has.
struct Pass {
  Geometry geometry;
  DType dtype;
  Channels channels;
  Image source;
  Image target;  // read only, where it is the gradient of the result
};

inline bool is_channels_last(const Pass& pass) {
  const Channels& channels = pass.channels;
  return pass.source.channel_stride == 1 && pass.target.channel_stride == 1 &&
         channels.groups * std::max(channels.inputs, channels.outputs) > 1;
}

// target = bias + the sum over taps and inputs of weight * similarity * source.
struct ConvolveArgs {
  Pass pass;
  gemm::Weights filter;
  const void* bias;  // may be null
};

// The gradient to the weights, shared among zeroed partials that the caller adds up.
struct WeightGradientArgs {
  Pass pass;
  void* sums;  // [partials, groups, outputs, taps, inputs]
  int64_t partials;
};

// On tensor cores, within the limits of gemm.h. A source that is not channels-last in whole sectors is
// copied, a part at a time.
void convolve_implicit_gemm(Cuda, const ConvolveArgs& args);
void weight_gradient_implicit_gemm(Cuda, const Pass& pass, const gemm::Weights& gradient);

// On the CPU: im2col for cache-sized tiles, and a GEMM for each.
template <class Backend>
void convolve_tiles(Backend, const ConvolveArgs& args);
template <class Backend>
void weight_gradient_of_tiles(Backend, const WeightGradientArgs& args);

// On the CPU, for groups of a few channels.
template <class Backend>
void convolve_directly(Backend, const ConvolveArgs& args);
template <class Backend>
void direct_weight_gradient(Backend, const WeightGradientArgs& args);

// Writes similarity * source as [targets, groups, taps, inputs].
void im2col(Cuda, const Pass& pass, void* columns);

// For one group with at most kFewChannels on one side, as at either end of a network.
constexpr int kFewChannels = 4;
// Writes [taps x inputs, targets].
void im2col_transposed(Cuda, const Pass& pass, void* rows, int64_t row_stride);

// The source is already multiplied by the weights. Each group of its channels starts with [taps, outputs].
struct Col2imArgs {
  Pass pass;
  int64_t group_terms;  // the channels of such a group
  bool all_phases;      // whether those are all the taps of a strided layer, whose backward pass this is
  const void* bias;     // may be null
};

template <class Backend>
void col2im(Backend, const Col2imArgs& args);

// 1 over window_total, for the windows of a forward pass.
struct Reciprocals {
  Geometry geometry;
  void* sums;  // [targets]

  template <class A>
  MYOP_INLINE A at(Pixel window) const {
    return static_cast<const A*>(sums)[geometry.targets.index(window)];
  }
};

// Takes `sums` from the workspace, and fills them.
template <class Backend>
void write_reciprocals(Backend, DType dtype, Reciprocals& reciprocals);

// On CUDA a block holds the entries of up to this many taps in shared memory.
constexpr int kMaxCachedTaps = 256;

// A pass in which each channel is a group of its own: a depthwise convolution, or pooling.
struct DepthwiseArgs {
  Pass pass;
  bool pooling;
  const void* weights;      // unless pooling: [taps, channels], transposed for more taps in NCHW on CUDA
  const void* bias;         // may be null
  Reciprocals reciprocals;  // for pooling's backward pass: of every window that it reads
};

template <class Backend>
void depthwise(Backend, const DepthwiseArgs& args);
template <class Backend>
void depthwise_weight_gradient(Backend, const WeightGradientArgs& args);

// Adds to the depth's gradient what comes from the windows of a forward pass.
struct DepthGradientArgs {
  Geometry geometry;
  DType dtype;
  Channels channels;
  Image source;
  // The derivative by similarity * source. Its element for a window, tap, group and input lies at the sum
  // of their products with these strides, and is multiplied by `weights` if those are given.
  Image grad;
  int64_t tap_stride;
  int64_t group_stride;
  const void* weights;  // [taps, inputs]
  bool pooling;
  Box reached;     // the input pixels within the windows
  Image gradient;  // of sums
  void* table;     // sums [taps + 1, targets], which the kernel takes from the workspace
};

template <class Backend>
void add_depth_gradient(Backend, DepthGradientArgs args);

}  // namespace myop::kernels::depth
