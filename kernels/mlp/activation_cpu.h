// The activations and their derivatives, on whole vectors.
#pragma once

#include "kernels/common/cpu/simd.h"
#include "kernels/mlp/mlp.h"

namespace myop::kernels::mlp {
inline namespace CPU_CAPABILITY {

// log(1 + x) for x in [0, 1]. The second term restores what rounding 1 + x lost.
template <class A>
MYOP_INLINE Vec<A> log1p_of(const Vec<A>& x) {
  const Vec<A> sum = Vec<A>(1) + x;
  return log_of_positive(sum) + (x - (sum - Vec<A>(1))) / sum;
}

// 1 - e^-x for x >= 0, which near 0 takes a series.
template <class A>
MYOP_INLINE Vec<A> one_less_exp_of_minus(const Vec<A>& x) {
  if constexpr (std::is_same_v<A, double>) {
    return x.neg().map(std::expm1).neg();
  } else {
    Vec<A> series(-1.F / 720);
    MYOP_UNROLL
    for (const float factor : {1.F / 120, -1.F / 24, 1.F / 6, -1.F / 2, 1.F})
      series = at::vec::fmadd(series, x, Vec<A>(factor));
    return Vec<A>::blendv(Vec<A>(1) - exp_of_negative(x.neg()), series * x, x < Vec<A>(0.25F));
  }
}

// `count` is a number of whole vectors' elements.
template <class A>
void activate(Activation activation, A* values, int64_t count) {
  using V = Vec<A>;
  const auto apply = [&](const auto& function) {
    for (int64_t i = 0; i < count; i += V::size()) function(V::loadu(values + i)).store(values + i);
  };
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return apply([](const V& x) { return at::vec::clamp_min(x, V(0)); });
    case Activation::kSigmoid:
      return apply([](const V& x) { return V(1) / (V(1) + exp_of(x.neg())); });
    case Activation::kSoftplus:
      return apply(
          [](const V& x) { return at::vec::clamp_min(x, V(0)) + log1p_of(exp_of_negative(x.abs().neg())); });
    case Activation::kTanh:
      return apply([](const V& x) {
        const V rise = one_less_exp_of_minus(V(2) * x.abs());
        const V size = rise / (V(2) - rise);
        return V::blendv(size, size.neg(), x < V(0));
      });
    case Activation::kExp:
      return apply([](const V& x) { return exp_of(x); });
  }
}

// From the gradient to an activation's results to that to its inputs.
template <class A>
void activation_backward(Activation activation, A* grads, const A* results, int64_t count) {
  using V = Vec<A>;
  const auto apply = [&](const auto& function) {
    for (int64_t i = 0; i < count; i += V::size())
      function(V::loadu(grads + i), V::loadu(results + i)).store(grads + i);
  };
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return apply([](const V& grad, const V& y) { return V::blendv(grad, V(0), y <= V(0)); });
    case Activation::kSigmoid:
      return apply([](const V& grad, const V& y) { return grad * y * (V(1) - y); });
    case Activation::kSoftplus:
      return apply([](const V& grad, const V& y) { return grad * one_less_exp_of_minus(y); });
    case Activation::kTanh:
      return apply([](const V& grad, const V& y) { return grad * (V(1) - y * y); });
    case Activation::kExp:
      return apply([](const V& grad, const V& y) { return grad * y; });
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::mlp
