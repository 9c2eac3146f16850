// The definition of a ray's samples, and a test that rules out a whole chunk of them.
//
// Every step from t to a cell's index is monotonic, rounding included. So the samples of a chunk lie in the
// box of cells between its two ends, and skipping it where that box is empty changes no result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/common/scalar.h"
#include "kernels/render/march.h"

namespace myop::kernels::render {

template <class Real>
using Vector = std::array<Real, 3>;

template <class Real>
MYOP_INLINE Vector<Real> load_vector(const Real* from) {
  return {from[0], from[1], from[2]};
}

template <class Real>
struct Interval {
  Real from;
  Real to;
};

// The part of a ray within a closed box, or [0, 0]. It selects only numbers, so that it can be vectorised.
template <class Real>
MYOP_INLINE Interval<Real> clip_ray(const Vector<Real>& origin, const Vector<Real>& direction,
                                    const Vector<Real>& low, const Vector<Real>& high) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  constexpr Real kMiss = -1;
  Real from = 0;
  Real to = kInfinity;
  Real speed = 0;
  MYOP_UNROLL
  for (int a = 0; a < 3; ++a) {
    const Real at_low = (low[a] - origin[a]) / direction[a];
    const Real at_high = (high[a] - origin[a]) / direction[a];
    const Real enters = at_low < at_high ? at_low : at_high;
    const Real leaves = at_low < at_high ? at_high : at_low;
    const Real above_low = low[a] <= origin[a] ? kInfinity : kMiss;
    const Real if_parallel = origin[a] <= high[a] ? above_low : kMiss;
    from = std::max(from, direction[a] == 0 ? Real{0} : enters);
    to = std::min(to, direction[a] == 0 ? if_parallel : leaves);
    to = low[a] <= high[a] ? to : kMiss;
    to = origin[a] * 0 == direction[a] * 0 ? to : kMiss;  // both are finite
    speed += std::abs(direction[a]);
  }
  to = speed > 0 ? to : kMiss;
  to = from < kInfinity ? to : kMiss;
  return {from <= to ? from : 0, from <= to ? to : 0};
}

template <class Real>
struct Exponent {
  using Word = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  static constexpr int kShift = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;

  MYOP_INLINE static Real power_of_two(int exponent) {
    const Word bits = static_cast<Word>(kBias + exponent) << kShift;
    Real power = 0;
    memcpy(&power, &bits, sizeof(bits));
    return power;
  }
  // The logarithm, rounded up, of a number that has no sign.
  MYOP_INLINE static int above(Real value) {
    Word bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    return static_cast<int>((bits - 1) >> kShift) + 1 - kBias;
  }
};

// A ray's plan beside the grid and the steps that all rays share.
template <class Real>
struct Marcher {
  const MarchArgs<Real>& args;
  RayPlan<Real> plan;

  MYOP_INLINE Real straight_edge(int i) const {
    return plan.start + rounded_product(static_cast<Real>(i), args.step);
  }
  MYOP_INLINE Real edge(int i) const {
    if (i <= plan.straight) return straight_edge(i);
    return rounded_product(plan.bend, std::exp2(static_cast<Real>(i - plan.straight) * args.log2_growth));
  }
  MYOP_INLINE static Real midpoint(Real from, Real to) { return (from + to) * Real{0.5}; }

  MYOP_INLINE Vector<Real> position(Real t) const {
    Vector<Real> at{};
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) at[a] = plan.origin[a] + rounded_product(t, plan.direction[a]);
    return at;
  }
  MYOP_INLINE int cascade(const Vector<Real>& at) const {
    const Real furthest = std::max(std::max(std::abs(at[0]), std::abs(at[1])), std::abs(at[2]));
    return std::min(std::max(Exponent<Real>::above(furthest), 0), args.grid.cascades - 1);
  }
  // Within the grid, whatever the coordinate.
  MYOP_INLINE int cell(Real coordinate, int cascade, int axis) const {
    const auto size = static_cast<Real>(args.grid.size[axis]);
    const Real at = (coordinate * Exponent<Real>::power_of_two(-cascade) + 1) * (size / 2);
    return static_cast<int>(std::min(at > 0 ? at : 0, size - 1));
  }
  MYOP_INLINE int64_t cell_index(Real t) const {
    const Vector<Real> at = position(t);
    const int k = cascade(at);
    int64_t index = k;
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) index = index * args.grid.size[a] + cell(at[a], k, a);
    return index;
  }

  // Far from the origin, rounding may leave an interval empty.
  MYOP_INLINE bool keeps(int step) const {
    const Real from = edge(step);
    const Real to = edge(step + 1);
    const Real t = midpoint(from, to);
    return from < to && t < plan.end && args.grid.cells[cell_index(t)] != 0;
  }

  // False only if no t in [from, to] before the ray's end lies in an occupied cell.
  MYOP_INLINE bool may_keep(Real from, Real to) const {
    const Vector<Real> first = position(from);
    const Vector<Real> last = position(std::min(to, plan.end));
    if (args.grid.cascades == 1) return may_hold(first, last, 0);
    Vector<Real> nearest{};
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a)
      nearest[a] = (first[a] > 0) == (last[a] > 0) ? std::min(std::abs(first[a]), std::abs(last[a])) : 0;
    for (int k = cascade(nearest); k <= std::max(cascade(first), cascade(last)); ++k) {
      if (may_hold(first, last, k)) return true;
    }
    return false;
  }

 private:
  // Whether a brick in the box between two points holds an occupied cell.
  MYOP_INLINE bool may_hold(const Vector<Real>& first, const Vector<Real>& last, int cascade) const {
    Vector<int> low{};
    Vector<int> span{};
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) {
      const auto one = static_cast<int>(static_cast<unsigned>(cell(first[a], cascade, a)) / kBrickSide);
      const auto other = static_cast<int>(static_cast<unsigned>(cell(last[a], cascade, a)) / kBrickSide);
      low[a] = std::min(one, other);
      span[a] = std::max(one, other) - low[a];
    }
    const Vector<int>& bricks = args.grid.bricks;
    const int corner = ((cascade * bricks[0] + low[0]) * bricks[1] + low[1]) * bricks[2] + low[2];
    const auto filled = [&](int x, int y, int z) {
      return args.grid.filled_bricks[corner + (x * bricks[1] + y) * bricks[2] + z];
    };
    int any = 0;
    if ((span[0] | span[1] | span[2]) <= 1) {
      MYOP_UNROLL
      for (int c = 0; c < 8; ++c) any |= filled(c >> 2 & span[0], c >> 1 & span[1], c & span[2]);
      return any != 0;
    }
    // A larger box would take longer than the steps themselves.
    if ((span[0] + 1) * (span[1] + 1) * (span[2] + 1) > 2 * kChunkSteps) return true;
    for (int x = 0; x <= span[0]; ++x) {
      for (int y = 0; y <= span[1]; ++y) {
        const int depth = span[2] + 1;
        MYOP_KEEP_LOOP
        for (int z = 0; z < depth; ++z) any |= filled(x, y, z);
      }
    }
    return any != 0;
  }
};

// A ray with no samples, or with a fault, ends before it starts.
template <class Real>
MYOP_INLINE RayPlan<Real> plan_ray(const MarchArgs<Real>& args, int64_t ray) {
  const Real* aabb = args.rays.aabb;
  const Vector<Real> origin = load_vector(args.rays.origins + 3 * ray);
  const Vector<Real> direction = load_vector(args.rays.directions + 3 * ray);
  const Real jitter = args.jitter == nullptr ? 0 : args.jitter[ray];
  RayPlan<Real> plan{.straight = 2 * kMaxSteps};
  if (!(jitter >= 0 && jitter <= 1)) plan.fault = MarchFault::kJitter;

  Vector<Real> low{};
  Vector<Real> high{};
  MYOP_UNROLL
  for (int a = 0; a < 3; ++a) {
    const Real half = (aabb[a + 3] - aabb[a]) / 2;
    const Real centre = aabb[a] + half;
    const Real growth = rounded_product(half, Exponent<Real>::power_of_two(args.grid.cascades - 1) - 1);
    low[a] = aabb[a] - growth;
    high[a] = aabb[a + 3] + growth;
    if (!(half > 0 && std::isfinite(high[a] - low[a]))) plan.fault = MarchFault::kAabb;
    plan.origin[a] = (origin[a] - centre) / half;
    plan.direction[a] = direction[a] / half;
  }
  const Interval<Real> inside = clip_ray(origin, direction, low, high);
  // A ray's own bound comes first, where std::max and std::min keep a NaN.
  const Real near = args.t_min == nullptr ? args.near : std::max(args.t_min[ray], args.near);
  const Real far = args.t_max == nullptr ? args.far : std::min(args.t_max[ray], args.far);
  const Real start = std::max(near, inside.from) + rounded_product(jitter, args.step);
  const Real end = std::min(far, inside.to);
  if (plan.fault != MarchFault::kNone || !(start <= end)) return plan;

  plan.start = start;
  Marcher<Real> marcher{args, plan};
  if (args.cone_angle > 0) {
    const Real steps = std::ceil((args.step / args.cone_angle - start) / args.step);
    plan.straight =
        static_cast<int32_t>(std::min(std::max(steps, Real{0}), static_cast<Real>(plan.straight)));
    plan.bend = marcher.straight_edge(plan.straight);
    marcher.plan = plan;
  }
  if (marcher.midpoint(marcher.edge(kMaxSteps), marcher.edge(kMaxSteps + 1)) < end) {
    plan.fault = MarchFault::kTooManySteps;
  } else if (end + std::max(args.step, rounded_product(end, args.cone_angle)) == end) {
    plan.fault = MarchFault::kStepTooSmall;  // against t, the last step is the smallest
  } else {
    plan.end = end;
  }
  return plan;
}

MYOP_INLINE void fill_brick(const Occupancy& grid, int brick) {
  Vector<int> first{};
  int cascade = brick;
  MYOP_UNROLL
  for (int a = 2; a >= 0; --a) {
    first[a] = cascade % grid.bricks[a] * kBrickSide;
    cascade /= grid.bricks[a];
  }
  const auto index = [&](int axis, int within) {
    return std::min(first[axis] + within, grid.size[axis] - 1);
  };
  const auto row = [&](int r) {
    const int64_t plane = int64_t{cascade} * grid.size[0] + index(0, r / kBrickSide);
    return grid.cells + (plane * grid.size[1] + index(1, r % kBrickSide)) * grid.size[2];
  };
  uint32_t any = 0;
  if (grid.size[2] % kBrickSide == 0) {
    MYOP_UNROLL
    for (int r = 0; r < kBrickSide * kBrickSide; ++r)
      any |= *reinterpret_cast<const uint32_t*>(row(r) + first[2]);
  } else {
    for (int r = 0; r < kBrickSide * kBrickSide; ++r) {
      MYOP_UNROLL
      for (int z = 0; z < kBrickSide; ++z) any |= row(r)[index(2, z)];
    }
  }
  grid.filled_bricks[brick] = any != 0 ? 1 : 0;
}

}  // namespace myop::kernels::render
