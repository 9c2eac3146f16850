// The splat needs no atomics: each thread owns a slab of the grid, and adds to it what every point gives it.
// So each vertex is summed in the order of the points, whatever the number of threads.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/interpolate/grid_tile.h"
#include "kernels/interpolate/interpolate.h"

namespace myop::kernels::interpolate {
namespace {

struct Slab {
  int axis;
  int64_t begin;
  int64_t end;
};

template <class Real, class Index, size_t kDims>
Real position_of(const InterpolateArgs& args, const Grid<Real, Index, kDims>& grid, int axis, int64_t point) {
  Real position = 0;
  dispatch_floating(args.point_dtype, [&]<class P>() {
    position = grid.axes[axis].position(cast<Real>(static_cast<const P*>(args.points)[kDims * point + axis]));
  });
  return position;
}

// Cuts the grid where a sample of the points says that the slabs get equal shares, across the axis along
// which they are most spread out.
template <class AnyGrid>
std::vector<Slab> balanced_slabs(const InterpolateArgs& args, const AnyGrid& grid, int slab_count) {
  constexpr int64_t kSamplesPerSlab = 64;
  // Steps of the golden ratio fall in with no period that the points may have.
  constexpr double kStep = 0.6180339887498949;
  const int64_t samples = kSamplesPerSlab * slab_count;

  int axis = 0;
  int64_t widest = -1;
  std::vector<int64_t> sorted;
  for (int a = 0; a < args.grid.dims; ++a) {
    std::vector<int64_t> vertices;
    for (int64_t s = 0; s < samples; ++s) {
      const double share = std::fmod(static_cast<double>(s) * kStep, 1.0);
      const auto point = static_cast<int64_t>(share * static_cast<double>(args.count - 1));
      const auto position = position_of(args, grid, a, point);
      if (position > -1 && position < grid.axes[a].size) vertices.push_back(std::llround(position));
    }
    std::sort(vertices.begin(), vertices.end());
    const size_t quarter = vertices.size() / 4;
    const int64_t spread = vertices.empty() ? 0 : vertices[vertices.size() - 1 - quarter] - vertices[quarter];
    // An outer axis keeps a slab's memory together, so an inner one has to be much better.
    if (spread > 2 * widest) {
      axis = a;
      widest = spread;
      sorted = std::move(vertices);
    }
  }

  std::vector<Slab> slabs{Slab{axis, 0, grid.axes[axis].size}};
  for (int s = 1; s < slab_count && !sorted.empty(); ++s) {
    const int64_t cut = sorted[sorted.size() * s / slab_count];
    if (cut <= slabs.back().begin || cut >= grid.axes[axis].size) continue;
    slabs.back().end = cut;
    slabs.push_back({axis, cut, grid.axes[axis].size});
  }
  return slabs;
}

template <class T, class Real, class Index, size_t kDims>
void splat_tile(const InterpolateArgs& args, const Grid<Real, Index, kDims>& grid, const Slab slab,
                const PointList& points) {
  auto tile = locate<Acc<T>>(args, grid, points);
  for (int c = 0; c < kCornersIn<kDims>; ++c) {
    const auto begin = static_cast<Index>(slab.begin - end_of<kDims>(c, slab.axis));
    const auto end = static_cast<Index>(slab.end - end_of<kDims>(c, slab.axis));
    for (int i = 0; i < kTileSize; ++i) {
      const Index low = tile.low_vertices.fields[slab.axis][i];
      tile.vertices.fields[c][i] = low >= begin && low < end ? tile.vertices.fields[c][i] : -1;
    }
  }

  const auto weights = tile_weights(args, tile.cells, points);
  auto* const out = static_cast<Acc<T>*>(args.out);
  prefetch_rows(args, out, tile.vertices, points.count);
  dispatch_row<T>(args.channels, [&](const auto row) MYOP_INLINE_LAMBDA {
    for (int i = 0; i < points.count; ++i) {
      const T* grad = static_cast<const T*>(args.grad) + points[i] * args.grad_stride;
      const PerCorner<Index, kDims> vertices = tile.vertices.get(i);
      row.for_each_lanes([&](auto lanes, int64_t f) MYOP_INLINE_LAMBDA {
        using Value = typename decltype(lanes)::Value;
        const Value value = lanes.load(grad + f);
        // All loads come first: one that follows a masked store to the row beside it has to wait.
        PerCorner<Value, kDims> sums;
        MYOP_UNROLL
        for (int c = 0; c < kCornersIn<kDims>; ++c) {
          sums[c] = vertices[c] < 0 ? value : lanes.load(out + vertices[c] * row.size + f);
        }
        MYOP_UNROLL
        for (int c = 0; c < kCornersIn<kDims>; ++c) {
          if (vertices[c] < 0) continue;
          lanes.store(out + vertices[c] * row.size + f,
                      multiply_add(Value(weights.fields[c][i]), value, sums[c]));
        }
      });
    }
  });
}

// Each point's low vertex along one axis, tile by tile. Every thread reads all of these, so they are made
// once.
template <class Real, class Index, size_t kDims>
std::vector<TileOf<Index, 1>> low_vertices(const InterpolateArgs& args, const Grid<Real, Index, kDims>& grid,
                                           int a) {
  std::vector<TileOf<Index, 1>> tiles(ceil_div<int64_t>(args.count, kTileSize));
  parallel_for(std::ssize(tiles), kTileSize, [&](int64_t begin, int64_t end) {
    const GridAxis<Real, Index> axis = grid.axes[a];
    for (int64_t t = begin; t < end; ++t) {
      const auto coordinates =
          load_points<Real, kDims>(args.points, args.point_dtype, tile_at(t * kTileSize, args.count));
      for (int i = 0; i < kTileSize; ++i)
        axis.template locate<Real>(coordinates.fields[a][i], tiles[t].fields[0][i]);
    }
  });
  return tiles;
}

// Collects the points that touch a slab, and splats them a tile at a time.
template <class T, class Real, class Index, size_t kDims>
void splat_slab(const InterpolateArgs& args, const Grid<Real, Index, kDims>& grid, const Slab slab,
                const std::vector<TileOf<Index, 1>>& lows) {
  const auto touches = [minimum = static_cast<Index>(slab.begin - 1),
                        limit = static_cast<Index>(slab.end)](Index low) {
    return static_cast<int>(low >= minimum) & static_cast<int>(low < limit);
  };
  PointList chosen{};
  int count = 0;
  for (int64_t t = 0; t < std::ssize(lows); ++t) {
    int hits = 0;
    for (const Index low : lows[t].fields[0]) hits += touches(low);
    if (hits == 0) continue;

    const PointRange points = tile_at(t * kTileSize, args.count);
    for (int i = 0; i < points.count; ++i) {
      chosen.points[count] = points[i];
      count += touches(lows[t].fields[0][i]);
      if (count < kTileSize) continue;
      chosen.count = std::exchange(count, 0);
      splat_tile<T>(args, grid, slab, chosen);
    }
  }
  chosen.count = count;
  splat_tile<T>(args, grid, slab, chosen);
}

}  // namespace

template <>
void grid_splat(ThisCpu, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T>(const auto& grid) {
    const int threads = useful_threads(args.count * elements_per_point(args));
    const auto slabs =
        threads > 1 ? balanced_slabs(args, grid, threads) : std::vector{Slab{0, 0, args.grid.size[0]}};
    const auto lows = low_vertices(args, grid, slabs[0].axis);
    parallel_tasks(static_cast<int>(slabs.size()), [&](int s) { splat_slab<T>(args, grid, slabs[s], lows); });
  });
}

}  // namespace myop::kernels::interpolate
