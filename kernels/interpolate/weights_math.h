// The weights of a cell's corners and their derivatives. Corner 4i + 2j + k is at the high end of x if i is
// 1, of y if j is, and of z if k is; and likewise in other dimensions.
#pragma once

#include <array>

#include "kernels/common/inline.h"
#include "kernels/interpolate/interpolate.h"

namespace myop::kernels::interpolate {

template <class A, size_t kDims = 3>
using PerAxis = std::array<A, kDims>;

template <class A, size_t kDims = 3>
using PerCorner = std::array<A, kCornersIn<kDims>>;

// Where a point lies between the two ends of its cell on one axis.
template <class A>
struct Axis {
  A low;    // the weight of the low end
  A high;   // the weight of the high end
  A slope;  // of `high` by the coordinate; that of `low` is its negative

  MYOP_INLINE A weight(int end) const { return end != 0 ? high : low; }
  MYOP_INLINE A blend(A at_low, A at_high) const { return low * at_low + high * at_high; }
};

template <class A, size_t kDims = 3>
using Cell = PerAxis<Axis<A>, kDims>;

// The bit of a corner's number that stands for an axis.
template <size_t kDims>
MYOP_INLINE constexpr int bit_of(int axis) {
  return 1 << (kDims - 1 - axis);
}

template <size_t kDims>
MYOP_INLINE constexpr int end_of(int corner, int axis) {
  return (corner >> (kDims - 1 - axis)) & 1;
}

// The axis of a cell that spans [-1, 1].
template <class A, class Real>
MYOP_INLINE Axis<A> unit_axis(Real coordinate) {
  return {static_cast<A>((1 - coordinate) / 2), static_cast<A>((1 + coordinate) / 2), static_cast<A>(0.5)};
}

template <class A, size_t kDims>
MYOP_INLINE PerCorner<A, kDims> corner_weights(const Cell<A, kDims>& cell) {
  PerCorner<A, kDims> weights{};
  MYOP_UNROLL
  for (int c = 0; c < kCornersIn<kDims>; ++c) {
    weights[c] = cell[0].weight(end_of<kDims>(c, 0));
    MYOP_UNROLL
    for (int a = 1; a < int{kDims}; ++a) weights[c] *= cell[a].weight(end_of<kDims>(c, a));
  }
  return weights;
}

// The derivatives of the weights along `direction`.
template <class A, size_t kDims>
MYOP_INLINE PerCorner<A, kDims> corner_weights(const Cell<A, kDims>& cell,
                                               const PerAxis<A, kDims>& direction) {
  PerCorner<A, kDims> rates{};
  MYOP_UNROLL
  for (int c = 0; c < kCornersIn<kDims>; ++c) {
    A product = 1;
    MYOP_UNROLL
    for (int a = 0; a < int{kDims}; ++a) {
      const A weight = cell[a].weight(end_of<kDims>(c, a));
      const A rate =
          end_of<kDims>(c, a) != 0 ? cell[a].slope * direction[a] : -(cell[a].slope * direction[a]);
      rates[c] = a == 0 ? rate : rates[c] * weight + product * rate;
      product *= weight;
    }
  }
  return rates;
}

// The interpolant of `v`, differentiated by the weights of the axes whose bits are set. Differences come
// first, so a constant has exactly none.
template <class A, size_t kDims>
MYOP_INLINE A partial_derivative(const Cell<A, kDims>& cell, PerCorner<A, kDims> v, int axes) {
  MYOP_UNROLL
  for (int a = 0; a < int{kDims}; ++a) {
    const int bit = bit_of<kDims>(a);
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c) {
      if ((axes & bit) != 0 && (c & bit) == 0) v[c] = v[c | bit] - v[c];
    }
  }
  MYOP_UNROLL
  for (int a = kDims - 1; a >= 0; --a) {
    const int bit = bit_of<kDims>(a);
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c) {
      if (((axes | c) & bit) == 0) v[c] = cell[a].blend(v[c], v[c | bit]);
    }
  }
  return v[0];
}

template <class A, size_t kDims>
MYOP_INLINE PerAxis<A, kDims> point_gradient(const Cell<A, kDims>& cell, const PerCorner<A, kDims>& v) {
  PerAxis<A, kDims> gradient{};
  MYOP_UNROLL
  for (int a = 0; a < int{kDims}; ++a)
    gradient[a] = cell[a].slope * partial_derivative(cell, v, bit_of<kDims>(a));
  return gradient;
}

// The derivative of that gradient along `direction`. With linear weights the Hessian has mixed terms only.
template <class A, size_t kDims>
MYOP_INLINE PerAxis<A, kDims> point_gradient(const Cell<A, kDims>& cell, const PerCorner<A, kDims>& v,
                                             const PerAxis<A, kDims>& direction) {
  PerAxis<A, kDims> gradient{};
  MYOP_UNROLL
  for (int a = 0; a < int{kDims}; ++a) {
    MYOP_UNROLL
    for (int b = 0; b < int{kDims}; ++b) {
      if (b <= a) continue;
      const A mixed =
          cell[a].slope * cell[b].slope * partial_derivative(cell, v, bit_of<kDims>(a) | bit_of<kDims>(b));
      gradient[a] += mixed * direction[b];
      gradient[b] += mixed * direction[a];
    }
  }
  return gradient;
}

}  // namespace myop::kernels::interpolate
