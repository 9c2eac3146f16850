// The kernels of depthconv and depth_avg_pool. Sources are contiguous or channels-last, and aligned.
// "Sums" are of the type in which `dtype` is accumulated.
#pragma once

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/depth/windows.h"

namespace myop::kernels::depth {

struct Channels {
  int64_t groups;
  int64_t inputs;   // of a group, in the source
  int64_t outputs;  // of a group, in the target
};

// What every pass over the features has.
struct Pass {
  Sweep sweep;
  DType dtype;
  Channels channels;
  Image source;
  Image target;  // read only, where it is the gradient of the result
};

// Weights as [groups, outputs, inputs, slot rows, slot columns], with strides in elements.
struct Filter {
  const void* data;
  int64_t group_stride;
  int64_t output_stride;
  int64_t input_stride;
  int64_t row_stride;
  int64_t column_stride;

  MYOP_INLINE int64_t offset(int64_t group, int64_t output, int64_t input, int row, int column) const {
    return group * group_stride + output * output_stride + input * input_stride + row * row_stride +
           column * column_stride;
  }
};

// target = bias + the sum over slots and inputs of weight * similarity * source.
struct ConvolveArgs {
  Pass pass;
  Filter filter;
  const void* bias;  // may be null
};

// The gradient to the weights, shared among zeroed copies that the caller adds up.
struct WeightGradientArgs {
  Pass pass;
  void* sums;  // [copies, groups, outputs, slots, inputs]
  int64_t copies;
};

// On the CPU: cache-sized tiles of columns, and a matrix product for each.
template <class Backend>
void convolve_tiles(Backend, const ConvolveArgs& args);
template <class Backend>
void weight_gradient_of_tiles(Backend, const WeightGradientArgs& args);

// Adds each channel of the target to sums [copies, channels]. On the CPU only.
template <class Backend>
void sum_channels(Backend, const WeightGradientArgs& args);

// Writes similarity * source as columns [targets, groups, slots, inputs], for a matrix product.
void write_columns(Cuda, const Pass& pass, void* columns);

// For one group with at most kFewChannels on one side, as at either end of a network.
constexpr int kFewChannels = 4;
// Writes the columns turned over, as [slots x inputs, targets].
void write_few_columns(Cuda, const Pass& pass, void* rows, int64_t row_stride);
// The source has [slots x outputs] channels that are already multiplied by the weights. `bias` may be null.
void sum_terms(Cuda, const Pass& pass, const void* bias);

// 1 over window_total, for the windows of a forward sweep.
struct Reciprocals {
  Sweep sweep;
  void* sums;  // [targets]

  template <class A>
  MYOP_INLINE A at(Pixel window) const {
    return static_cast<const A*>(sums)[sweep.targets.index(window)];
  }
};

template <class Backend>
void write_reciprocals(Backend, DType dtype, const Reciprocals& reciprocals);

// A pass in which each channel is a group of its own: a depthwise convolution, or pooling.
struct ChannelwiseArgs {
  Pass pass;
  bool pooling;
  const void* weights;      // [slots, channels], unless pooling
  const void* bias;         // may be null
  Reciprocals reciprocals;  // for pooling's backward sweep: of every window that it reads
};

template <class Backend>
void convolve_channels(Backend, const ChannelwiseArgs& args);
template <class Backend>
void weight_gradient_of_channels(Backend, const WeightGradientArgs& args);

// Adds to the depth's gradient what comes from the windows of a forward sweep.
struct DepthGradientArgs {
  Sweep sweep;
  DType dtype;
  Channels channels;
  Image source;
  // The derivative by similarity * source. Its element for a window, slot, group and input lies at the sum
  // of their products with these strides, and is multiplied by `weights` if those are given.
  Image grad;
  int64_t slot_stride;
  int64_t group_stride;
  const void* weights;  // [slots, inputs]
  bool pooling;
  void* table;     // workspace: sums [slots + 1, targets]
  Box reached;     // the input pixels within the windows
  Image gradient;  // of sums
};

template <class Backend>
void add_depth_gradient(Backend, const DepthGradientArgs& args);

}  // namespace myop::kernels::depth
