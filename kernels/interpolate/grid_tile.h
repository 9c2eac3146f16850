// A tile of points, located in a grid on the CPU.
#pragma once

#include <algorithm>

#include "kernels/interpolate/grid_math.h"
#include "kernels/interpolate/tile.h"

namespace myop::kernels::interpolate {
inline namespace CPU_CAPABILITY {

template <class A, class Index, size_t kDims>
struct GridTile {
  CellTile<A, kDims> cells;
  TileOf<Index, kDims> low_vertices;
  TileOf<Index, kCornersIn<kDims>> vertices;
};

// The grid comes by value, so that the compiler knows that stores to the tile leave it alone.
template <class A, class Real, class Index, size_t kDims, class Points>
GridTile<A, Index, kDims> locate(const InterpolateArgs& args, const Grid<Real, Index, kDims> grid,
                                 const Points& points) {
  const auto coordinates = load_points<Real, kDims>(args.points, args.point_dtype, points);
  GridTile<A, Index, kDims> tile;
  for (int a = 0; a < int{kDims}; ++a) {
    const GridAxis<Real, Index> axis = grid.axes[a];
    for (int i = 0; i < kTileSize; ++i) {
      tile.cells.set(a, i, axis.template locate<A>(coordinates.fields[a][i], tile.low_vertices.fields[a][i]));
    }
  }
  for (int i = 0; i < kTileSize; ++i) {
    MYOP_UNROLL
    for (int c = 0; c < kCornersIn<kDims>; ++c)
      tile.vertices.fields[c][i] = grid.vertex(tile.low_vertices.get(i), c);
  }
  return tile;
}

// Starts every cache miss of a tile at once; the loop that uses the rows would overlap only a few.
template <class T, class Index, size_t kCount>
void prefetch_rows(const InterpolateArgs& args, const T* grid, const TileOf<Index, kCount>& vertices,
                   int count) {
  constexpr size_t kBytesThatStayCached = 512 << 10;
  const int64_t channels = args.channels;
  const auto& [x, y, z] = args.grid.size;
  if (x * y * z * channels * sizeof(T) <= kBytesThatStayCached) return;
  // Once into a longer row, the hardware follows by itself.
  constexpr int64_t kMaxBytes = 256;
  // The two ends along the last axis lie side by side.
  const auto pair_bytes = std::min(static_cast<int64_t>(2 * channels * sizeof(T)), kMaxBytes);
  for (int i = 0; i < count; ++i) {
    MYOP_UNROLL
    for (size_t c = 0; c < kCount; c += 2) {
      const auto* pair =
          reinterpret_cast<const char*>(grid + std::max<Index>(vertices.fields[c][i], 0) * channels);
      prefetch(pair, pair_bytes);
      prefetch(pair + pair_bytes - 1, 1);
    }
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::interpolate
