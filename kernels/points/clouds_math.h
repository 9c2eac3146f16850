// Distances, and the bounds by which a search leaves points out.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "kernels/common/scalar.h"
#include "kernels/points/clouds.h"

namespace myop::kernels::points {

// After every index, so that it loses every tie.
constexpr int32_t kNoPoint = std::numeric_limits<int32_t>::max();

// A point of a cloud as the results name it.
MYOP_INLINE int32_t result_index(int32_t index, int32_t first_index) {
  return index == kNoPoint ? -1 : first_index + index;
}

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real>
using Position = std::array<Real, 3>;

template <class Real>
MYOP_INLINE Position<Real> position_at(const Real* xyz, int64_t i) {
  return {xyz[3 * i], xyz[3 * i + 1], xyz[3 * i + 2]};
}

template <class Real>
MYOP_INLINE bool is_finite(const Position<Real>& p) {
  return std::abs(p[0]) < kInfinity<Real> && std::abs(p[1]) < kInfinity<Real> &&
         std::abs(p[2]) < kInfinity<Real>;
}

template <class Real>
struct alignas(16) CloudPoint {
  Position<Real> at;
  int32_t index;

  // It fails every comparison of distances.
  static MYOP_INLINE CloudPoint none() {
    constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
    return {{kNan, kNan, kNan}, kNoPoint};
  }

  // none() for a point that is padding or not finite.
  static MYOP_INLINE CloudPoint read(const Real* xyz, int32_t index, int32_t length) {
    if (index >= length) return none();
    const CloudPoint point{position_at(xyz, index), index};
    return is_finite(point.at) ? point : none();
  }
};

// For numbers and for CPU vectors. Each step is rounded, so every device finds the same points.
template <class Value>
MYOP_INLINE Value length2(const Value& x, const Value& y, const Value& z) {
  return (rounded_product(x, x) + rounded_product(y, y)) + rounded_product(z, z);
}

template <class Value>
MYOP_INLINE Value distance2(const Position<Value>& a, const Position<Value>& b) {
  return length2<Value>(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

// What is known of a group of points without looking at them.
template <class Real>
struct alignas(16) BoundingBox {
  Position<Real> low;
  int32_t min_index;
  Position<Real> high;

  static MYOP_INLINE BoundingBox empty() {
    constexpr Real kFar = kInfinity<Real>;
    return {{kFar, kFar, kFar}, kNoPoint, {-kFar, -kFar, -kFar}};
  }

  MYOP_INLINE void add(const BoundingBox& other) {
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = min_of(other.low[axis], low[axis]);
      high[axis] = max_of(other.high[axis], high[axis]);
    }
    min_index = min_of(other.min_index, min_index);
  }
  MYOP_INLINE void add(const CloudPoint<Real>& point) { add(BoundingBox{point.at, point.index, point.at}); }

  MYOP_INLINE Real side(int axis) const { return high[axis] - low[axis]; }

  // Rounding is monotonic, so no point of the box has a smaller distance2, not even in the last bit.
  MYOP_INLINE Real gap2(const Position<Real>& p) const {
    Position<Real> gap;
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      gap[axis] = p[axis] - min_of(high[axis], max_of(low[axis], p[axis]));
    }
    return length2(gap[0], gap[1], gap[2]);
  }

  // Likewise from any point of another box.
  MYOP_INLINE Real gap2(const BoundingBox& other) const {
    const auto gap = [&](int axis) {
      return max_of(max_of(low[axis] - other.high[axis], other.low[axis] - high[axis]), Real{0});
    };
    return length2(gap(0), gap(1), gap(2));
  }

  // No point of the box has a greater distance2.
  MYOP_INLINE Real reach2(const Position<Real>& p) const {
    const auto reach = [&](int axis) { return max_of(high[axis] - p[axis], p[axis] - low[axis]); };
    return length2(reach(0), reach(1), reach(2));
  }
};

// `query` counts through all clouds.
template <class Real>
MYOP_INLINE void knn_backward_of(const KnnBackwardArgs<Real>& args, int64_t query) {
  const Real* points = args.points + query / args.queries * args.size * 3;
  const Position<Real> centre = position_at(args.xyz, query);
  Position<Real> sum{};
  for (int64_t pair = query * args.k; pair < (query + 1) * args.k; ++pair) {
    const int64_t index = args.index[pair];
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Real term = index < 0 ? 0 : 2 * args.grad[pair] * (points[3 * index + axis] - centre[axis]);
      sum[axis] -= term;
      if (args.to_neighbours != nullptr) args.to_neighbours[3 * pair + axis] = term;
    }
  }
  MYOP_UNROLL
  for (int axis = 0; axis < 3; ++axis) args.to_queries[3 * query + axis] = sum[axis];
}

}  // namespace myop::kernels::points
