// What one sample contributes to its ray, and its gradients.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/common/inline.h"

namespace myop::kernels::render {

template <class A>
MYOP_INLINE A thickness_of(A sigma, A t_start, A t_end) {
  return t_start == t_end ? 0 : sigma * (t_end - t_start);
}

template <class A>
MYOP_INLINE A midpoint_of(A t_start, A t_end) {
  return (t_start + t_end) * A{0.5};
}

// 1 - passed, where passed = exp(-thickness). For a thin sample that difference would lose its digits.
MYOP_INLINE float alpha_of(float thickness, float passed) {
  float series = -1.F / 720;
  MYOP_UNROLL
  for (int i = 0; i < 5; ++i) {
    constexpr float kFactors[] = {1.F / 120, -1.F / 24, 1.F / 6, -1.F / 2, 1};  // NOLINT(*-avoid-c-arrays)
    series = series * thickness + kFactors[i];
  }
  return std::abs(thickness) < 0.25F ? series * thickness : 1 - passed;
}

MYOP_INLINE double alpha_of(double thickness, double /*passed*/) {
  return -std::expm1(-thickness);
}

template <class A>
struct SampleWeight {
  A weight;
  A beyond;  // the transmittance behind the sample, which is the weight's derivative by its thickness

  MYOP_INLINE static SampleWeight of(A transmittance, A thickness, A passed, A min_transmittance) {
    const A arriving = transmittance < min_transmittance ? 0 : transmittance;
    return {arriving * alpha_of(thickness, passed), arriving * passed};
  }
};

template <class A>
struct IntervalGradient {
  A value;
  A t_start;
  A t_end;
};

template <class A>
MYOP_INLINE A finite_or_zero(A value) {
  return std::abs(value) <= std::numeric_limits<A>::max() ? value : 0;
}

// `grad_weight` is the gradient to this sample's weight, and `later` the sum of weight times grad_weight
// behind it.
template <class A>
MYOP_INLINE IntervalGradient<A> sigma_gradient(A sigma, A t_start, A t_end, SampleWeight<A> term,
                                               A grad_weight, A later, A grad_depth) {
  const A to_thickness = term.beyond * grad_weight - later;
  const A to_length = to_thickness * finite_or_zero(sigma);
  const A to_each_end = grad_depth * term.weight * A{0.5};
  return {to_thickness * finite_or_zero(t_end - t_start), to_each_end - to_length, to_each_end + to_length};
}

// The distortion loss sums weight times distance over the samples in front, as a sum of the gaps between
// neighbours times all the weight in front of each. No term is negative, so a large t cancels nothing.
//
// A gap that is negative by more than rounding breaks the loss's premise, and is NaN.
template <class A>
MYOP_INLINE A gap_between(A front_start, A front_end, A back_start, A back_end) {
  const A gap = midpoint_of(back_start - front_start, back_end - front_end);
  const A rounding = 4 * std::numeric_limits<A>::epsilon() * (std::abs(back_start) + std::abs(back_end));
  return gap < -rounding ? std::numeric_limits<A>::quiet_NaN() : gap;
}

template <class A>
MYOP_INLINE A distortion_term(A weight, A length, A distance_in_front) {
  return weight * (2 * distance_in_front + weight * length * (A{1} / 3));
}

// `distance` is weighted, and summed over the whole ray. `imbalance` is the weight in front less that behind.
template <class A>
MYOP_INLINE IntervalGradient<A> distortion_gradient(A grad, A weight, A length, A distance, A imbalance) {
  const A third = weight * (A{1} / 3);
  return {2 * grad * (distance + third * length), grad * weight * (imbalance - third),
          grad * weight * (imbalance + third)};
}

}  // namespace myop::kernels::render
