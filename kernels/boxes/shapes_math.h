// Boxes in the form that the kernels work on.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "kernels/common/scalar.h"

namespace myop::kernels::boxes {

constexpr int kBoxValues = 7;

template <class Real>
MYOP_INLINE bool all_finite(const Real* values, int count) {
  bool finite = true;
  for (int i = 0; i < count; ++i) finite &= std::abs(values[i]) <= std::numeric_limits<Real>::max();
  return finite;
}

// A 2D box, and the AABB of a 3D one. That of a box which is not valid is NaN, and meets nothing.
template <class Real>
struct alignas(16) Rectangle {
  using Scalar = Real;
  static constexpr int kValues = 4;

  Real x1, y1, x2, y2;

  static MYOP_INLINE Rectangle none() {
    constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
    return {kNan, kNan, kNan, kNan};
  }
  static MYOP_INLINE Rectangle read(const Real* box, bool /*bev*/) {
    const bool valid = all_finite(box, kValues) && box[0] < box[2] && box[1] < box[3];
    return valid ? Rectangle{box[0], box[1], box[2], box[3]} : none();
  }

  MYOP_INLINE Rectangle aabb() const { return *this; }

  // Touching counts, so that rounding an AABB cannot hide an overlap.
  MYOP_INLINE bool meets(const Rectangle& other) const {
    return x1 <= other.x2 && other.x1 <= x2 && y1 <= other.y2 && other.y1 <= y2;
  }
};

// A 3D box. The heading stays in double: the angle between two long, thin boxes needs more than float has.
template <class Real>
struct alignas(16) Cuboid {
  using Scalar = Real;
  static constexpr int kValues = kBoxValues;

  double cos, sin;
  Real x, y, z;
  Real half_x, half_y, half_z;

  // In BEV, all boxes have the same heights. One that is not valid has NaN as its x.
  template <class Value>
  static MYOP_INLINE Cuboid read(const Value* box, bool bev) {
    const Real half_x = Real(box[3]) / 2;
    const Real half_y = Real(box[4]) / 2;
    const Real half_z = Real(box[5]) / 2;
    if (!(all_finite(box, kValues) && half_x > 0 && half_y > 0 && half_z > 0)) {
      return {1, 0, std::numeric_limits<Real>::quiet_NaN(), 0, 0, 1, 1, 1};
    }
    const auto heading = static_cast<double>(box[6]);
    return {std::cos(heading),
            std::sin(heading),
            box[0],
            box[1],
            bev ? Real(0) : Real(box[2]),
            half_x,
            half_y,
            bev ? Real(0.5) : half_z};
  }

  MYOP_INLINE Cuboid<double> widened() const { return {cos, sin, x, y, z, half_x, half_y, half_z}; }

  MYOP_INLINE Rectangle<Real> aabb() const {
    const double reach_x = std::abs(cos) * half_x + std::abs(sin) * half_y;
    const double reach_y = std::abs(sin) * half_x + std::abs(cos) * half_y;
    return {Real(x - reach_x), Real(y - reach_y), Real(x + reach_x), Real(y + reach_y)};
  }
};

// Where a box lies in another's frame.
template <class Real>
struct Pose {
  Real x, y, cos, sin;
};

template <class Real>
MYOP_INLINE Pose<Real> pose_of(const Cuboid<Real>& box, const Cuboid<Real>& frame) {
  const double dx = double{box.x} - frame.x;
  const double dy = double{box.y} - frame.y;
  // The cosine comes from the chord between the headings, so that it is exactly 1 for equal ones.
  const double chord_x = box.cos - frame.cos;
  const double chord_y = box.sin - frame.sin;
  return {Real(dx * frame.cos + dy * frame.sin), Real(dy * frame.cos - dx * frame.sin),
          Real(1 - (chord_x * chord_x + chord_y * chord_y) / 2),
          Real(box.sin * frame.cos - box.cos * frame.sin)};
}

// A 3D box with its margin, for asking which points it holds.
template <class Real>
struct alignas(16) Enclosure {
  Real x, y, z, cos, sin;
  Real reach_x, reach_y, reach_z;

  static MYOP_INLINE Enclosure read(const Real* values, Real margin) {
    const auto box = Cuboid<Real>::read(values, /*bev=*/false);
    // A finite reach keeps out points at infinity.
    const auto reach = [&](Real half) { return min_of(half + margin, std::numeric_limits<Real>::max()); };
    return {box.x,
            box.y,
            box.z,
            Real(box.cos),
            Real(box.sin),
            reach(box.half_x),
            reach(box.half_y),
            reach(box.half_z)};
  }

  // In the box's own frame. Each step is rounded, so that every kernel finds the same points.
  MYOP_INLINE std::array<Real, 3> local(Real point_x, Real point_y, Real point_z) const {
    const Real dx = point_x - x;
    const Real dy = point_y - y;
    return {rounded_product(dx, cos) + rounded_product(dy, sin),
            rounded_product(dy, cos) - rounded_product(dx, sin), point_z - z};
  }

  // Without a branch, so that a loop over points becomes vector instructions.
  MYOP_INLINE bool holds(Real point_x, Real point_y, Real point_z) const {
    const auto [along, across, up] = local(point_x, point_y, point_z);
    return (static_cast<int>(std::abs(along) <= reach_x) & static_cast<int>(std::abs(across) <= reach_y) &
            static_cast<int>(std::abs(up) <= reach_z)) != 0;
  }
};

}  // namespace myop::kernels::boxes
