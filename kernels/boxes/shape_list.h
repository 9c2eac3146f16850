// Boxes on the CPU, kept so that one box is compared with a vector of them at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "kernels/boxes/overlap_math.h"
#include "kernels/common/cpu/simd.h"

namespace myop::kernels::boxes {
inline namespace CPU_CAPABILITY {

// Enough for the widest vector of floats.
constexpr int kPairsAtOnce = 16;

template <class Real>
using Overlaps = std::array<Real, kPairsAtOnce>;
using Places = std::array<int64_t, kPairsAtOnce>;

template <class Real>
MYOP_INLINE Overlaps<Real> ious(const Rectangle<Real>& own, const Rectangle<Real>* shapes,
                                const Places& places, int count) {
  Overlaps<Real> results;
  for (int i = 0; i < count; ++i) results[i] = iou(own, shapes[places[i]]);
  return results;
}

// The boxes are first laid out field by field, for which the compiler turns iou() into vector instructions.
template <class Real>
Overlaps<Real> ious(const Cuboid<Real> own, const Cuboid<Real>* shapes, const Places& places, int count) {
  Overlaps<Real> results;
  if (count == 1) {
    results[0] = iou(own, shapes[places[0]]);
    return results;
  }
  std::array<std::array<double, kPairsAtOnce>, 2> headings;
  std::array<Overlaps<Real>, 6> fields;
  for (int i = 0; i < kPairsAtOnce; ++i) {
    const Cuboid<Real>& box = shapes[places[std::min(i, count - 1)]];
    std::tie(headings[0][i], headings[1][i]) = std::tie(box.cos, box.sin);
    std::tie(fields[0][i], fields[1][i], fields[2][i]) = std::tie(box.x, box.y, box.z);
    std::tie(fields[3][i], fields[4][i], fields[5][i]) = std::tie(box.half_x, box.half_y, box.half_z);
  }
  MYOP_KEEP_LOOP
  for (int i = 0; i < kPairsAtOnce; ++i) {
    results[i] = iou(own, Cuboid<Real>{headings[0][i], headings[1][i], fields[0][i], fields[1][i],
                                       fields[2][i], fields[3][i], fields[4][i], fields[5][i]});
  }
  return results;
}

template <class Shape>
class ShapeList {
 public:
  using Real = typename Shape::Scalar;

  int64_t size() const { return std::ssize(shapes_); }
  const Shape& operator[](int64_t place) const { return shapes_[place]; }

  void add(const Shape& shape) {
    if (size() % kLanes == 0) groups_.emplace_back().fill(Rectangle<Real>::none().x1);
    const Rectangle<Real> aabb = shape.aabb();
    Real* lane = groups_.back().data() + size() % kLanes;
    std::tie(lane[0], lane[kLanes], lane[2 * kLanes], lane[3 * kLanes]) =
        std::tie(aabb.x1, aabb.y1, aabb.x2, aabb.y2);
    shapes_.push_back(shape);
  }

  // Calls stop(place, IoU) until it returns true, for the boxes from `first` on whose AABBs meet the
  // shape's and for which counts(place) holds.
  template <class Counts, class Stop>
  bool any_overlap(const Shape& shape, int64_t first, const Counts& counts, const Stop& stop) const {
    Places places;
    int count = 0;
    const auto flush = [&] {
      const Overlaps<Real> overlaps = ious(shape, shapes_.data(), places, count);
      for (int i = 0; i < count; ++i) {
        if (stop(places[i], overlaps[i])) return true;
      }
      count = 0;
      return false;
    };
    const bool stopped = any_near(shape, first, [&](int64_t place) {
      places[count] = place;
      count += static_cast<int>(counts(place));
      return count == kPairsAtOnce && flush();
    });
    return stopped || (count > 0 && flush());
  }

 private:
  static constexpr int64_t kLanes = Vec<Real>::size();

  // Likewise stop(place), for all whose AABBs meet it.
  template <class Stop>
  MYOP_INLINE bool any_near(const Shape& shape, int64_t first, const Stop& stop) const {
    using V = Vec<Real>;
    const Rectangle<Real> aabb = shape.aabb();
    uint32_t wanted = UINT32_MAX << first % kLanes;
    for (int64_t group = first / kLanes, end = std::ssize(groups_); group < end;
         ++group, wanted = UINT32_MAX) {
      const auto side = [&](int64_t which) { return V::loadu(groups_[group].data() + which * kLanes); };
      const V meets = (side(0) <= V(aabb.x2)) & (side(1) <= V(aabb.y2)) & (side(2) >= V(aabb.x1)) &
                      (side(3) >= V(aabb.y1));
      for (uint32_t lanes = movemask(meets) & wanted; lanes != 0; lanes &= lanes - 1) {
        if (stop(group * kLanes + std::countr_zero(lanes))) return true;
      }
    }
    return false;
  }

  std::vector<Shape> shapes_;
  std::vector<std::array<Real, 4 * kLanes>> groups_;  // of AABBs, side by side, padded with NaN
};

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::boxes
