// Applies a kernel map: each row of the result is the sum, over the taps, of a source row times that tap's
// weights.
#pragma once

#include <utility>

#include "kernels/common/dtype.h"
#include "kernels/gemm/gemm.h"
#include "kernels/sparse/map.h"

namespace myop::kernels::sparse {

struct Layer {
  DType dtype;
  KernelMap map;
  bool inverse;  // from the map's outputs to its inputs
  gemm::Channels channels;
  const void* features;
  const void* weight;  // [groups, outputs, taps, inputs]
  bool allow_tf32;

  int64_t source_rows() const { return inverse ? map.outputs : map.inputs; }
  int64_t rows() const { return inverse ? map.inputs : map.outputs; }
  bool is_depthwise() const { return channels.inputs == 1 && channels.outputs == 1; }

  // Of the weight or its gradient.
  gemm::Weights strides_of(const void* data) const {
    const int64_t output_stride = map.taps * channels.inputs;
    return {const_cast<void*>(data),
            channels.outputs * output_stride,
            output_stride,
            1,
            0,
            channels.inputs,
            map.taps};
  }
};

struct Epilogue {
  const void* bias;      // may be null
  const void* residual;  // like the result, and may be null
  bool relu;
};

// One convolution over one of the tables: the layer's own, or that which gives the gradient to its features.
//
// Where sites repeat, the gradient differs in two ways from a convolution over the reversed table. Rows of
// one site read the same neighbours, so their gradients are first summed into the lowest. And no other site
// reads a row that is not the lowest, so it gets nothing. Neither holds at a submanifold layer's centre,
// where each row reads itself.
struct Pass {
  gemm::Channels channels;
  gemm::Weights weights;
  int taps;
  int64_t rows;
  int64_t source_rows;
  const int32_t* table;
  const int32_t* order;
  int centre;             // or -1
  const int32_t* lowest;  // null unless only such rows gather
  bool merges;            // whether the source is summed over the rows of each site

  static Pass forward(const Layer& layer) {
    const KernelMap& map = layer.map;
    return {layer.channels,
            layer.strides_of(layer.weight),
            map.taps,
            layer.rows(),
            layer.source_rows(),
            layer.inverse ? map.reverse : map.neighbors,
            layer.inverse ? map.reverse_order : map.order,
            -1,
            nullptr,
            false};
  }

  static Pass backward(const Layer& layer, int64_t element_size) {
    Layer reversed = layer;
    reversed.inverse = !layer.inverse && !layer.map.submanifold;
    Pass pass = forward(reversed);
    std::swap(pass.channels.inputs, pass.channels.outputs);
    gemm::Weights& weights = pass.weights;
    std::swap(weights.input_stride, weights.output_stride);
    if (layer.map.submanifold) {
      // Its table is its own reverse, with the taps mirrored.
      weights.data =
          static_cast<char*>(weights.data) + (pass.taps - 1) * weights.tap_column_stride * element_size;
      weights.tap_column_stride = -weights.tap_column_stride;
      pass.centre = pass.taps / 2;
    }
    pass.lowest = layer.inverse ? nullptr : layer.map.lowest;
    pass.merges = layer.inverse || layer.map.submanifold;
    return pass;
  }
};

// Which list of pairs a tap takes, and whether each pair's input is then the row of the result.
struct ListOfTap {
  int list;
  bool swapped;

  MYOP_INLINE ListOfTap(const KernelMap& map, bool inverse, int tap)
      : list(tap < map.listed_taps() ? tap : map.taps - 1 - tap),
        swapped(inverse || tap >= map.listed_taps()) {}
};

struct Gradients {
  const void* grad;  // to the sum, before any ReLU
  void* features;    // may be null
  void* weight;      // likewise. It needs the map's pairs.
  bool deterministic;
};

// The result has at least one row, and for the gradients the source too. The CPU's caller has checked the
// tables' entries, and CUDA checks them itself.
template <class Backend>
void convolve(Backend backend, const Layer& layer, const Epilogue& epilogue, void* out);

template <class Backend>
void convolve_backward(Backend backend, const Layer& layer, const Gradients& gradients);

}  // namespace myop::kernels::sparse
