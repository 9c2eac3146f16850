#include <vector>

#include "kernels/interpolate/grid_tile.h"
#include "kernels/interpolate/interpolate.h"

namespace myop::kernels::interpolate {
namespace {

// Calls body(points, cells, rows_of) for each tile. A corner outside the grid reads a row of zeros.
template <class T, class AnyGrid, class Body>
void for_each_gathered_tile(const InterpolateArgs& args, const AnyGrid& grid, const Body& body) {
  // A small call should not pay for an allocation.
  const std::array<T, 64> few_zeros{};
  const std::vector<T> many_zeros(args.channels > std::ssize(few_zeros) ? args.channels : 0);
  const T* zeros = many_zeros.empty() ? few_zeros.data() : many_zeros.data();
  for_each_tile(args, [&](const PointRange& points) {
    const auto tile = locate<Acc<T>>(args, grid, points);
    const auto* values = static_cast<const T*>(args.values);
    prefetch_rows(args, values, tile.vertices, points.count);
    body(points, tile.cells, [&tile, values, zeros](int i, int64_t channels) MYOP_INLINE_LAMBDA {
      PerCorner<const T*, AnyGrid::kDims> rows{};
      MYOP_UNROLL
      for (int c = 0; c < kCornersIn<AnyGrid::kDims>; ++c) {
        const auto vertex = tile.vertices.fields[c][i];
        rows[c] = vertex < 0 ? zeros : values + vertex * channels;
      }
      return rows;
    });
  });
}

}  // namespace

template <>
void grid_sample(ThisCpu, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T>(const auto& grid) {
    for_each_gathered_tile<T>(args, grid, [&](const auto&... tile) { sample_tile<T>(args, tile...); });
  });
}

template <>
void grid_point_grad(ThisCpu, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T>(const auto& grid) {
    for_each_gathered_tile<T>(args, grid, [&](const auto&... tile) { point_grad_tile<T>(args, tile...); });
  });
}

}  // namespace myop::kernels::interpolate
