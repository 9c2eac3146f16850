// A chain of bias-free linear layers, evaluated a tile of rows at a time, so that no activation reaches
// memory (Müller et al. 2021). Every array is contiguous, aligned to 16 bytes, and of the network's type.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/dtype.h"
#include "kernels/common/inline.h"

namespace myop::kernels::mlp {

// The derivative of each follows from its result alone.
enum class Activation { kNone, kRelu, kSigmoid, kSoftplus, kTanh, kExp };

constexpr int kMaxLayers = 16;
constexpr int kMaxLayerWidth = 128;

template <class T>
using PerLayer = std::array<T, kMaxLayers>;

struct Network {
  DType dtype;  // on CUDA, not float64
  int layers;
  std::array<int, kMaxLayers + 1> widths;  // of each layer's input, and of the result; none is 0
  PerLayer<const void*> weights;           // [widths[layer + 1], widths[layer]]
  Activation hidden_activation;
  Activation output_activation;

  int64_t rows;  // at least 1
  const void* input;

  MYOP_INLINE Activation activation(int layer) const {
    return layer + 1 < layers ? hidden_activation : output_activation;
  }
};

// On CUDA both passes need sm_80.
template <class Backend>
void forward(Backend backend, const Network& network, void* out);

// Null where none is wanted. Those to the weights go together.
struct Gradients {
  void* input;
  PerLayer<void*> weights;
};

// It computes the activations again. The order of its sums is fixed.
template <class Backend>
void backward(Backend backend, const Network& network, const void* grad, const Gradients& out);

// Whether shared memory holds the activations of enough rows for that.
bool backward_fits(Cuda cuda, const Network& network);

}  // namespace myop::kernels::mlp
