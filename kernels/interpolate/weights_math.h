// The weights of a cell's corners and their derivatives. Corner 4i + 2j + k is at the high end of x if i is
// 1, of y if j is, and of z if k is.
#pragma once

#include <array>

#include "kernels/common/inline.h"
#include "kernels/interpolate/interpolate.h"

namespace myop::kernels::interpolate {

template <class A>
using Triple = std::array<A, 3>;

template <class A>
using PerCorner = std::array<A, kCorners>;

// Where a point lies between the two ends of its cell on one axis.
template <class A>
struct Axis {
  A low;    // the weight of the low end
  A high;   // the weight of the high end
  A slope;  // of `high` by the coordinate; that of `low` is its negative

  MYOP_INLINE A weight(int end) const { return end != 0 ? high : low; }
  MYOP_INLINE A blend(A at_low, A at_high) const { return low * at_low + high * at_high; }
};

template <class A>
using Cell = Triple<Axis<A>>;

MYOP_INLINE constexpr int end_of(int corner, int axis) {
  return (corner >> (2 - axis)) & 1;
}

// The axis of a cell that spans [-1, 1].
template <class A, class Real>
MYOP_INLINE Axis<A> unit_axis(Real coordinate) {
  return {static_cast<A>((1 - coordinate) / 2), static_cast<A>((1 + coordinate) / 2), static_cast<A>(0.5)};
}

template <class A>
MYOP_INLINE PerCorner<A> corner_weights(const Cell<A>& cell) {
  PerCorner<A> weights{};
  MYOP_UNROLL
  for (int c = 0; c < kCorners; ++c) {
    weights[c] = cell[0].weight(end_of(c, 0)) * cell[1].weight(end_of(c, 1)) * cell[2].weight(end_of(c, 2));
  }
  return weights;
}

// The derivatives of the weights along `direction`.
template <class A>
MYOP_INLINE PerCorner<A> corner_weights(const Cell<A>& cell, const Triple<A>& direction) {
  PerCorner<A> weights{};
  MYOP_UNROLL
  for (int c = 0; c < kCorners; ++c) {
    Triple<A> weight{};
    Triple<A> rate{};
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) {
      weight[a] = cell[a].weight(end_of(c, a));
      rate[a] = end_of(c, a) != 0 ? cell[a].slope * direction[a] : -(cell[a].slope * direction[a]);
    }
    weights[c] = (rate[0] * weight[1] + weight[0] * rate[1]) * weight[2] + weight[0] * weight[1] * rate[2];
  }
  return weights;
}

// The gradient of the interpolant of `v`. Differences come first, so a constant has exactly none.
template <class A>
MYOP_INLINE Triple<A> point_gradient(const Cell<A>& cell, const PerCorner<A>& v) {
  const Axis<A>& x = cell[0];
  const Axis<A>& y = cell[1];
  const Axis<A>& z = cell[2];
  return {x.slope * y.blend(z.blend(v[4] - v[0], v[5] - v[1]), z.blend(v[6] - v[2], v[7] - v[3])),
          y.slope * x.blend(z.blend(v[2] - v[0], v[3] - v[1]), z.blend(v[6] - v[4], v[7] - v[5])),
          z.slope * x.blend(y.blend(v[1] - v[0], v[3] - v[2]), y.blend(v[5] - v[4], v[7] - v[6]))};
}

// The derivative of that gradient along `direction`. The Hessian has mixed terms only.
template <class A>
MYOP_INLINE Triple<A> point_gradient(const Cell<A>& cell, const PerCorner<A>& v, const Triple<A>& direction) {
  const Axis<A>& x = cell[0];
  const Axis<A>& y = cell[1];
  const Axis<A>& z = cell[2];
  const A xy = x.slope * y.slope * z.blend((v[6] - v[4]) - (v[2] - v[0]), (v[7] - v[5]) - (v[3] - v[1]));
  const A xz = x.slope * z.slope * y.blend((v[5] - v[4]) - (v[1] - v[0]), (v[7] - v[6]) - (v[3] - v[2]));
  const A yz = y.slope * z.slope * x.blend((v[3] - v[2]) - (v[1] - v[0]), (v[7] - v[6]) - (v[5] - v[4]));
  return {xy * direction[1] + xz * direction[2], xy * direction[0] + yz * direction[2],
          xz * direction[0] + yz * direction[1]};
}

}  // namespace myop::kernels::interpolate
