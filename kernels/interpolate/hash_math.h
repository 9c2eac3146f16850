// From a point in [0, 1]^3 to its cell on a level of a hash grid.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/common/scalar.h"
#include "kernels/interpolate/hash.h"
#include "kernels/interpolate/weights_math.h"

namespace myop::kernels::interpolate {

// NaN becomes 0, and is dealt with apart.
template <class Real>
MYOP_INLINE Real clamp_to_unit(Real coordinate) {
  const Real raised = coordinate > 0 ? coordinate : 0;
  return raised < 1 ? raised : 1;
}

// A rate of change by a coordinate, of which the clamp leaves nothing beyond [0, 1].
template <class A, class Real>
MYOP_INLINE A unless_clamped(A rate, Real coordinate) {
  return clamp_to_unit(coordinate) == coordinate ? rate : 0;
}

template <class Real>
MYOP_INLINE bool has_nan(const Triple<Real>& point) {
  return std::isnan(std::abs(point[0]) + std::abs(point[1]) + std::abs(point[2]));
}

// a * b + c without rounding the product.
MYOP_INLINE float exact_multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__)
  return std::fma(a, b, c);
#else
  return static_cast<float>(double{a} * b + c);
#endif
}

// Also sets `cell`. The position scale * unit + 0.5 is never rounded, which at a scale of 2,048 would cost
// the weights 11 of their 24 bits.
template <class A>
MYOP_INLINE Axis<A> locate_on_level(float unit, float scale, uint32_t& cell) {
  // Adding this leaves the nearest integer in the last bits.
  constexpr float kRounder = 0x1p23F;
  constexpr uint32_t kRounderBits = 0x4b000000;
  const float rounded = exact_multiply_add(scale, unit, kRounder);
  const float fraction = exact_multiply_add(scale, unit, (kRounder - rounded) + 0.5F);
  // A tie is rounded to even, but belongs to the upper cell.
  const bool tie = fraction >= 1;
  memcpy(&cell, &rounded, sizeof(cell));
  cell += (tie ? 1 : 0) - kRounderBits;
  const float high = tie ? 0 : fraction;
  return {1 - high, high, scale};
}

template <class A>
MYOP_INLINE Axis<A> locate_on_level(double unit, float scale, uint32_t& cell) {
  const double position = rounded_product(unit, double{scale}) + 0.5;
  const double start = std::floor(position);
  cell = static_cast<uint32_t>(static_cast<int32_t>(start));
  return {static_cast<A>(start + 1 - position), static_cast<A>(position - start), scale};
}

// Calls `body`, a lambda of the form []<class T, class Real, int kWidth>() {...}, with the types of the table
// and of the geometry, and the number of channels to take at a time.
template <class Body>
void dispatch_hash(const HashArgs& args, const Body& body) {
  dispatch_floating(args.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      if (!args.wide && args.channels % 4 == 0) return body.template operator()<T, float, 4>();
      if (!args.wide && args.channels % 2 == 0) return body.template operator()<T, float, 2>();
      if (!args.wide) return body.template operator()<T, float, 1>();
    }
    body.template operator()<T, double, 1>();
  });
}

}  // namespace myop::kernels::interpolate
