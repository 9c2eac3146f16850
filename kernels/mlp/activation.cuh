// The activations and their derivatives, on four elements of a fragment.
#pragma once

#include "kernels/gemm/fragment.cuh"
#include "kernels/mlp/mlp.h"

namespace myop::kernels::mlp {

using gemm::Quad;

// `values` where `gate` is positive or NaN, and otherwise zeros: ReLU, and its derivative.
template <class T>
__device__ __forceinline__ Quad<T> gated(Quad<T> values, const Quad<T>& gate) {
  if constexpr (std::is_same_v<T, float>) {
    MYOP_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = gate[i] <= 0 ? 0 : values[i];
  } else {
    using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
    Pair pairs[2];
    memcpy(pairs, &gate, sizeof(gate));
    MYOP_UNROLL
    for (int i = 0; i < 2; ++i) values.words[i] &= __hgtu2_mask(pairs[i], Pair{});
  }
  return values;
}

// These two serve the smooth activations. Inlined into every fragment, they would be most of a kernel.

template <class T>
__device__ __noinline__ Quad<T> smooth_activation(Activation activation, Quad<T> inputs) {
  Quad<float> values = gemm::widen(inputs);
  MYOP_UNROLL
  for (float& x : values.values) {
    if (activation == Activation::kSigmoid) {
      x = __fdividef(1, 1 + expf(-x));
    } else if (activation == Activation::kSoftplus) {
      x = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    } else {
      x = activation == Activation::kTanh ? tanhf(x) : expf(x);
    }
  }
  return gemm::narrow<T>(values);
}

template <class T>
__device__ __noinline__ Quad<T> smooth_backward(Activation activation, Quad<T> grads, Quad<T> results) {
  Quad<float> values = gemm::widen(grads);
  const Quad<float> y = gemm::widen(results);
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (activation == Activation::kSigmoid) {
      values[i] *= y[i] * (1 - y[i]);
    } else if (activation == Activation::kSoftplus) {
      values[i] *= -expm1f(-y[i]);
    } else {
      values[i] *= activation == Activation::kTanh ? 1 - y[i] * y[i] : y[i];
    }
  }
  return gemm::narrow<T>(values);
}

}  // namespace myop::kernels::mlp
