// From a point in [-1, 1] on each axis to the cell of a grid that holds it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/common/scalar.h"
#include "kernels/interpolate/weights_math.h"

namespace myop::kernels::interpolate {

// One axis of a grid. Positions are computed in Real and vertices numbered in Index.
template <class Real, class Index>
struct GridAxis {
  // A cell with both ends outside the grid, for points that are far below it or NaN.
  static constexpr Real kOutside = -2;

  Index size;
  Real scale;
  Real shift;
  // Positions are clamped to these before they become integers, so that no value can overflow.
  Real minimum;
  Real maximum;

  GridAxis() = default;
  GridAxis(const GridShape& shape, int axis)
      : size(static_cast<Index>(shape.size[axis])),
        scale(static_cast<Real>(size - (shape.align_corners ? 1 : 0)) / 2),
        shift(shape.align_corners ? 0 : -0.5),
        minimum(shape.border ? 0 : kOutside),
        maximum(static_cast<Real>(size - (shape.border ? 1 : 0))) {}

  // In units of cells, with vertex i at i. NaN stays NaN.
  MYOP_INLINE Real position(Real coordinate) const {
    // The rounding decides which cell a point on a vertex falls in, and so its gradient.
    const Real scaled = rounded_product(coordinate + 1, scale) + shift;
    // An infinity times the scale of an aligned axis of size 1, which is 0, is NaN but must not be.
    const Real unclamped = std::isnan(scaled) ? coordinate : scaled;
    const Real raised = unclamped < minimum ? minimum : unclamped;
    return raised > maximum ? maximum : raised;
  }

  // Also sets `low_vertex`, the index of the cell's low end.
  template <class A>
  MYOP_INLINE Axis<A> locate(Real coordinate, Index& low_vertex) const {
    const Real at = position(coordinate);
    const Real start = std::floor(at > kOutside ? at : kOutside);
    low_vertex = static_cast<Index>(start);
    // A clamped position has no slope, and a NaN has a NaN.
    const Real slope = (at - minimum) * (maximum - at) > 0 ? scale : at * 0;
    return {static_cast<A>(start + 1 - at), static_cast<A>(at - start), static_cast<A>(slope)};
  }
};

template <class Real, class Index, size_t kAxes>
struct Grid {
  static constexpr size_t kDims = kAxes;

  PerAxis<GridAxis<Real, Index>, kDims> axes;

  explicit Grid(const GridShape& shape) {
    for (int a = 0; a < int{kDims}; ++a) axes[a] = {shape, a};
  }

  // The row of the grid at one corner of a cell, or -1 if that is outside.
  MYOP_INLINE Index vertex(const PerAxis<Index, kDims>& low_vertex, int corner) const {
    using Unsigned = std::make_unsigned_t<Index>;
    Unsigned row = 0;
    bool inside = true;
    MYOP_UNROLL
    for (int a = 0; a < int{kDims}; ++a) {
      const auto index = static_cast<Unsigned>(low_vertex[a] + end_of<kDims>(corner, a));
      inside &= index < static_cast<Unsigned>(axes[a].size);
      row = row * static_cast<Unsigned>(axes[a].size) + index;
    }
    return inside ? static_cast<Index>(row) : -1;
  }
};

// Calls `body`, a lambda of the form []<class T>(auto grid) {...}, with the feature type and a Grid: one of
// 32-bit numbers where those lose nothing, or else of 64.
template <class Body>
void dispatch_grid(const InterpolateArgs& args, const Body& body) {
  // Leaves room to number a CUDA block's work, which is points times corners times channels, in 32 bits.
  constexpr int64_t kMaxNarrowChannels = 1 << 18;
  const auto& [x, y, z] = args.grid.size;
  const bool narrow = args.point_dtype != DType::kFloat64 && std::max({x, y, z}) <= kMaxFloatAxis &&
                      x * y * z * args.channels <= std::numeric_limits<int32_t>::max() &&
                      args.channels <= kMaxNarrowChannels;
  const auto with_numbers = [&]<class T, class Real, class Index>() {
    args.grid.dims == 2 ? body.template operator()<T>(Grid<Real, Index, 2>(args.grid))
                        : body.template operator()<T>(Grid<Real, Index, 3>(args.grid));
  };
  dispatch_floating(args.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      if (narrow) return with_numbers.template operator()<T, float, int32_t>();
    }
    with_numbers.template operator()<T, double, int64_t>();
  });
}

}  // namespace myop::kernels::interpolate
