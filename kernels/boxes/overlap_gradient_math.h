// The gradient of the IoU, in double.
//
// When a box moves, the intersection grows by the outward speed of those parts of its edges that lie inside
// the other box. An edge on the other's boundary counts half, the mean of the derivatives to either side, so
// that equal boxes have the gradient 0.
#pragma once

#include <array>

#include "kernels/boxes/overlap_math.h"

namespace myop::kernels::boxes {

using BoxGradient = std::array<double, kBoxValues>;

// Numbers along an edge.
struct EdgeSpan {
  double from;
  double to;

  // Keeps those t for which |start + t / run| <= reach. The run is infinite along a parallel edge.
  MYOP_INLINE void keep_within(double start, double run, double reach) {
    if (std::abs(run) > std::numeric_limits<double>::max()) {
      if (std::abs(start) > reach) to = from;
      return;
    }
    const double one = (-reach - start) * run;
    const double other = (reach - start) * run;
    from = max_of(from, min_of(one, other));
    to = min_of(to, max_of(one, other));
  }
};

// Adds `scale` times the gradient to `own`, which may be in BEV. `overlap` is their IoU.
MYOP_INLINE void add_iou_gradient(BoxGradient& sum, double scale, const Cuboid<double>& own,
                                  const Cuboid<double>& other, double overlap, bool bev) {
  if (overlap == 0) return;
  const double dz = own.z - other.z;
  const double height =
      min_of(own.half_z + other.half_z - std::abs(dz), 2 * min_of(own.half_z, other.half_z));
  const double volume = 8 * own.half_x * own.half_y * own.half_z;
  const double united = (volume + 8 * other.half_x * other.half_y * other.half_z) / (1 + overlap);
  const double by_common = scale / united * (1 + overlap);
  const double by_own = -scale / united * overlap;

  // The edges, counter-clockwise from the one at +x, in the other box's frame.
  const Pose<double> pose = pose_of(own, other);
  const double doubt = 1e-12 * (own.half_x + own.half_y + other.half_x + other.half_y);
  std::array<double, 4> lengths{};
  double turning = 0;
  std::array normal{pose.cos, pose.sin};
  std::array run{-1 / pose.sin, 1 / pose.cos};
  MYOP_UNROLL
  for (int edge = 0; edge < 4; ++edge) {
    const double distance = edge % 2 == 0 ? own.half_x : own.half_y;
    const double half = edge % 2 == 0 ? own.half_y : own.half_x;
    MYOP_UNROLL
    for (int side = -1; side <= 1; side += 2) {
      EdgeSpan span{-half, half};
      span.keep_within(pose.x + distance * normal[0], run[0], other.half_x + side * doubt);
      span.keep_within(pose.y + distance * normal[1], run[1], other.half_y + side * doubt);
      if (span.to <= span.from) continue;
      lengths[edge] += (span.to - span.from) / 2;
      turning -= (span.to - span.from) * (span.to + span.from) / 4;
    }
    normal = {-normal[1], normal[0]};
    run = {-run[1], run[0]};
  }

  const double by_area = by_common * height;
  const double along = lengths[0] - lengths[2];
  const double across = lengths[1] - lengths[3];
  sum[0] += by_area * (along * own.cos - across * own.sin);
  sum[1] += by_area * (along * own.sin + across * own.cos);
  sum[3] += by_area * (lengths[0] + lengths[2]) / 2 + by_own * 4 * own.half_y * own.half_z;
  sum[4] += by_area * (lengths[1] + lengths[3]) / 2 + by_own * 4 * own.half_x * own.half_z;
  sum[6] += by_area * turning;
  if (bev) return;

  const auto inside = [](double room) { return room == 0 ? 0.5 : static_cast<double>(room > 0); };
  const double top = inside(other.half_z - own.half_z - dz);
  const double bottom = inside(other.half_z - own.half_z + dz);
  const double by_height = by_common * overlap * united / height;
  sum[2] += by_height * (top - bottom);
  sum[5] += by_height * (top + bottom) / 2 + by_own * 4 * own.half_x * own.half_y;
}

template <class Real>
MYOP_INLINE void store_gradient(Real* out, const BoxGradient& gradient) {
  MYOP_UNROLL
  for (int i = 0; i < kBoxValues; ++i) out[i] = static_cast<Real>(gradient[i]);
}

// Of one pair of any boxes.
template <class Real>
MYOP_INLINE void gradient_of_values(Real* out, Real grad, const Real* own, const Real* other, bool bev) {
  const auto first = Cuboid<double>::read(own, bev);
  const auto second = Cuboid<double>::read(other, bev);
  BoxGradient gradient{};
  if (grad != 0 && first.aabb().meets(second.aabb()))
    add_iou_gradient(gradient, grad, first, second, iou(first, second), bev);
  store_gradient(out, gradient);
}

}  // namespace myop::kernels::boxes
