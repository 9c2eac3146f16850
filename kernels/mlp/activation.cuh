// The activations and their derivatives, on four elements of a fragment.
#pragma once

#include "kernels/gemm/fragment.cuh"
#include "kernels/mlp/mlp.h"

namespace myop::kernels::mlp {

using gemm::Quad;

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

// Rounds to T, and raises to `minimum`. With 0 that is ReLU, and with -inf nothing. A NaN stays.
template <class T>
__device__ __forceinline__ Quad<T> narrow_at_least(const Quad<float>& sums, float minimum) {
  Quad<T> values = gemm::narrow<T>(sums);
  if constexpr (std::is_same_v<T, float>) {
    MYOP_UNROLL
    for (float& value : values.values) value = value < minimum ? minimum : value;
  } else {
    Pair<T> pairs[2];
    memcpy(pairs, &values, sizeof(values));
    MYOP_UNROLL
    for (Pair<T>& pair : pairs) pair = __hmax2_nan(pair, Pair<T>(cast<T>(minimum), cast<T>(minimum)));
    memcpy(&values, pairs, sizeof(values));
  }
  return values;
}

// `values` where `gate` is positive or NaN, and otherwise zeros: the derivative of ReLU.
template <class T>
__device__ __forceinline__ Quad<T> gated(Quad<T> values, const Quad<T>& gate) {
  if constexpr (std::is_same_v<T, float>) {
    MYOP_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = gate[i] <= 0 ? 0 : values[i];
  } else {
    Pair<T> pairs[2];
    memcpy(pairs, &gate, sizeof(gate));
    MYOP_UNROLL
    for (int i = 0; i < 2; ++i) values.words[i] &= __hgtu2_mask(pairs[i], Pair<T>{});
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
