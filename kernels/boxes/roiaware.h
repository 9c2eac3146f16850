// Pooling of features into a grid of cells in each box (Shi et al. 2020).
#pragma once

#include "kernels/boxes/pool.h"
#include "kernels/boxes/shapes_math.h"

namespace myop::kernels::boxes {

template <class Real>
struct RoiAwareArgs {
  BoxedClouds<Real> cloud;  // one, of at most 2^30 points
  std::array<int32_t, 3> grid;
  int32_t cells;       // of a box, at most 2^30
  int32_t max_points;  // of a cell
  bool selects;        // a maximum, or else a mean
  DType dtype;
  int64_t channels;
  const void* features;  // [points, channels]

  // For a point that the box holds.
  MYOP_INLINE int32_t cell_of(const Enclosure<Real>& box, int64_t point) const {
    const Real* at = cloud.xyz + 3 * point;
    const std::array<Real, 3> local = box.local(at[0], at[1], at[2]);
    const std::array<Real, 3> reach{box.reach_x, box.reach_y, box.reach_z};
    int32_t cell = 0;
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const auto count = static_cast<Real>(grid[axis]);
      const Real place = (local[axis] + reach[axis]) / (2 * reach[axis] / count);
      cell = cell * grid[axis] +
             min_of(static_cast<int32_t>(min_of(max_of(place, Real{0}), count)), grid[axis] - 1);
    }
    return cell;
  }
};

// `out` is [boxes, cells, channels].
template <class Backend, class Real>
void roiaware_pool(Backend backend, const RoiAwareArgs<Real>& args, void* out);

// Adds to `sums`, which is like the features but of the accumulator type, in a fixed order. A mean needs no
// features.
template <class Backend, class Real>
void roiaware_gradient(Backend backend, const RoiAwareArgs<Real>& args, const void* grad, void* sums);

}  // namespace myop::kernels::boxes
