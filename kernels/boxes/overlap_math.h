// Intersection over union. The CPU and CUDA run these very operations, none of them fused.
//
// One box is mapped to the square [-1, 1]^2. Clamping the other's boundary to that square gives a closed
// curve that encloses exactly their intersection, whose area is then the integral of x dy (Green's theorem).
// There is no list of vertices, no sorting, and no decision that rounding could get wrong: every step is
// continuous.
#pragma once

#include <array>

#include "kernels/boxes/shapes_math.h"

namespace myop::kernels::boxes {

template <class Real>
MYOP_INLINE Real clamp_to_square(Real value) {
  return min_of(max_of(value, Real(-1)), Real(1));
}

// The integral of x dy along the edge from (x, y) to (next_x, next_y), clamped.
template <class Real>
MYOP_INLINE Real clamped_edge_integral(Real x, Real y, Real next_x, Real next_y) {
  constexpr auto kTiny = Real(1e-30);
  const Real from_y = clamp_to_square(y);
  const Real to_y = clamp_to_square(next_y);
  // Where this is ill-conditioned, to_y - from_y is as small as the error is large.
  const Real per_y = 1 / max_of(std::abs(next_y - y), kTiny);
  const Real from_x = x + (next_x - x) * min_of(std::abs(from_y - y) * per_y, Real(1));
  const Real to_x = next_x - (next_x - x) * min_of(std::abs(to_y - next_y) * per_y, Real(1));

  // The mean of the clamped x weighs its parts to the left of the square, within it and to its right.
  const Real low = min_of(from_x, to_x);
  const Real high = max_of(from_x, to_x);
  const Real left = max_of(min_of(high, Real(-1)) - low, Real(0));
  const Real within = clamp_to_square(high) - clamp_to_square(low);
  const Real right = max_of(high - max_of(low, Real(1)), Real(0));
  const Real middle = (clamp_to_square(low) + clamp_to_square(high)) / 2;
  // A GPU takes a slow path to divide 0, but not to multiply it.
  const Real shift =
      (right * (1 - middle) - left * (1 + middle)) * (1 / max_of(left + within + right, kTiny));
  return (to_y - from_y) * (middle + shift);
}

// The part of a's footprint that b's covers.
template <class Real>
MYOP_INLINE Real covered_from_above(const Cuboid<Real>& a, const Cuboid<Real>& b) {
  // b becomes the parallelogram c +- u +- v.
  const Pose<Real> pose = pose_of(b, a);
  const Real cx = pose.x / a.half_x;
  const Real cy = pose.y / a.half_y;
  const Real ux = pose.cos * b.half_x / a.half_x;
  const Real uy = pose.sin * b.half_x / a.half_y;
  const Real vx = -pose.sin * b.half_y / a.half_x;
  const Real vy = pose.cos * b.half_y / a.half_y;

  const std::array x{cx - ux - vx, cx + ux - vx, cx + ux + vx, cx - ux + vx};
  const std::array y{cy - uy - vy, cy + uy - vy, cy + uy + vy, cy - uy + vy};
  const auto edge = [&](int from, int to)
                        MYOP_INLINE_LAMBDA { return clamped_edge_integral(x[from], y[from], x[to], y[to]); };
  const Real area = (edge(0, 1) + edge(2, 3)) + (edge(1, 2) + edge(3, 0));

  // The integral of boxes that lie apart cancels only up to rounding. A separating axis makes it exactly 0.
  const auto room = [cos = std::abs(pose.cos), sin = std::abs(pose.sin)](Real half, Real along, Real across,
                                                                         Real offset) {
    return half + cos * along + sin * across - std::abs(offset);
  };
  const Real depth =
      min_of(min_of(room(a.half_x, b.half_x, b.half_y, pose.x), room(a.half_y, b.half_y, b.half_x, pose.y)),
             min_of(room(b.half_x, a.half_x, a.half_y, pose.x * pose.cos + pose.y * pose.sin),
                    room(b.half_y, a.half_y, a.half_x, pose.y * pose.cos - pose.x * pose.sin)));
  return depth > 0 ? area / 4 : 0;
}

template <class Real>
MYOP_INLINE Cuboid<Real> either(bool first, const Cuboid<Real>& a, const Cuboid<Real>& b) {
  return {first ? a.cos : b.cos,       first ? a.sin : b.sin,      first ? a.x : b.x,
          first ? a.y : b.y,           first ? a.z : b.z,          first ? a.half_x : b.half_x,
          first ? a.half_y : b.half_y, first ? a.half_z : b.half_z};
}

// Measured by the longer box, the other's corners stay near, where numbers are precise. The other fields only
// break ties, so that iou(a, b) is iou(b, a) to the last bit.
template <class Real>
MYOP_INLINE bool is_the_measure(const Cuboid<Real>& a, const Cuboid<Real>& b) {
  int first = 0;
  const auto overrule = [&](auto p, auto q)
                            MYOP_INLINE_LAMBDA { first = int{p > q} | (int{p == q} & first); };
  overrule(Real(a.cos), Real(b.cos));
  overrule(Real(a.sin), Real(b.sin));
  overrule(a.half_x, b.half_x);
  overrule(a.half_y, b.half_y);
  overrule(a.half_z, b.half_z);
  overrule(a.x, b.x);
  overrule(a.y, b.y);
  overrule(max_of(a.half_x, a.half_y), max_of(b.half_x, b.half_y));
  return first != 0;
}

// Of boxes whose AABBs meet.
template <class Real>
MYOP_INLINE Real iou(const Cuboid<Real>& first, const Cuboid<Real>& second) {
  const bool in_order = is_the_measure(first, second);
  const Cuboid<Real> a = either(in_order, first, second);
  const Cuboid<Real> b = either(in_order, second, first);

  const Real common_height =
      min_of((a.half_z + b.half_z - std::abs(b.z - a.z)) / 2, min_of(a.half_z, b.half_z));
  const Real ratio = b.half_x / a.half_x * (b.half_y / a.half_y) * (b.half_z / a.half_z);
  const Real covered = min_of(covered_from_above(a, b) * (max_of(common_height, Real(0)) / a.half_z), ratio);
  const Real result = (covered > 0 ? covered : 1) / (1 + (ratio - covered));
  // NaN comes only of sizes whose ratio overflows.
  return covered > 0 && result > 0 ? min_of(result, Real(1)) : 0;
}

template <class Real>
MYOP_INLINE Real iou(const Rectangle<Real>& a, const Rectangle<Real>& b) {
  const Real common = (min_of(a.x2, b.x2) - max_of(a.x1, b.x1)) * (min_of(a.y2, b.y2) - max_of(a.y1, b.y1));
  const Real both = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - common;
  using Limits = std::numeric_limits<Real>;
  if (both >= Limits::min() / Limits::epsilon() && both <= Limits::max())
    return min_of(common / both, Real(1));

  // The areas are beyond the type's range, but their ratios are not.
  const auto side = [](Real low, Real high) { return high / 2 - low / 2; };
  const Real width = side(max_of(a.x1, b.x1), min_of(a.x2, b.x2));
  const Real height = side(max_of(a.y1, b.y1), min_of(a.y2, b.y2));
  const auto ratio = [&](const Rectangle<Real>& box) {
    return side(box.x1, box.x2) / width * (side(box.y1, box.y2) / height);
  };
  return width > 0 && height > 0 ? 1 / (ratio(a) + ratio(b) - 1) : 0;
}

// Of any two boxes.
template <class Real>
MYOP_INLINE Real iou_of_values(const Real* a, const Real* b, bool bev) {
  const auto first = Cuboid<Real>::read(a, bev);
  const auto second = Cuboid<Real>::read(b, bev);
  return first.aabb().meets(second.aabb()) ? iou(first, second) : 0;
}

}  // namespace myop::kernels::boxes
