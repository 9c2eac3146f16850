#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/interpolate/grid_math.h"
#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/tile.h"

namespace myop::kernels {
namespace {

template <class A, class Index>
struct GridTile {
  CellTile<A> cells;
  TileOf<Index, 3> low_vertices;
  TileOf<Index, kCorners> vertices;
};

// The grid comes by value, so that the compiler knows that stores to the tile leave it alone.
template <class A, class Real, class Index, class Points>
GridTile<A, Index> locate(const InterpolateArgs& args, const Grid<Real, Index> grid, const Points& points) {
  const auto coordinates = load_triples<Real>(args.points, args.point_dtype, points);
  GridTile<A, Index> tile;
  for (int a = 0; a < 3; ++a) {
    const GridAxis<Real, Index> axis = grid.axes[a];
    for (int i = 0; i < kTileSize; ++i) {
      tile.cells.set(a, i, axis.template locate<A>(coordinates.fields[a][i], tile.low_vertices.fields[a][i]));
    }
  }
  for (int i = 0; i < kTileSize; ++i) {
    MYOP_UNROLL
    for (int c = 0; c < kCorners; ++c) tile.vertices.fields[c][i] = grid.vertex(tile.low_vertices.get(i), c);
  }
  return tile;
}

// Starts every cache miss of a tile at once; the loop that uses the rows would overlap only a few.
template <class T, class Index>
void prefetch_rows(const T* grid, int64_t channels, const TileOf<Index, kCorners>& vertices, int count) {
  // Once into a longer row, the hardware follows by itself.
  constexpr int64_t kMostBytes = 256;
  // The two ends along z lie side by side.
  const auto pair_bytes = std::min(static_cast<int64_t>(2 * channels * sizeof(T)), kMostBytes);
  for (int i = 0; i < count; ++i) {
    MYOP_UNROLL
    for (int c = 0; c < kCorners; c += 2) {
      const auto* pair =
          reinterpret_cast<const char*>(grid + std::max<Index>(vertices.fields[c][i], 0) * channels);
      prefetch(pair, pair_bytes);
      prefetch(pair + pair_bytes - 1, 1);
    }
  }
}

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
    prefetch_rows(values, args.channels, tile.vertices, points.count);
    body(points, tile.cells, [&tile, values, zeros](int i, int64_t channels) MYOP_INLINE_LAMBDA {
      PerCorner<const T*> rows{};
      MYOP_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        const auto vertex = tile.vertices.fields[c][i];
        rows[c] = vertex < 0 ? zeros : values + vertex * channels;
      }
      return rows;
    });
  });
}

// The splat needs no atomics: each thread owns a slab of the grid, and adds to it what every point gives it.
// So each vertex is summed in the order of the points, whatever the number of threads.
struct Slab {
  int axis;
  int64_t begin;
  int64_t end;
};

template <class Real, class Index>
Real position_of(const InterpolateArgs& args, const Grid<Real, Index>& grid, int axis, int64_t point) {
  Real position = 0;
  dispatch_floating(args.point_dtype, [&]<class P>() {
    position = grid.axes[axis].position(cast<Real>(static_cast<const P*>(args.points)[3 * point + axis]));
  });
  return position;
}

// Cuts the grid where a sample of the points says that the slabs get equal shares, across the axis along
// which they are most spread out.
template <class AnyGrid>
std::vector<Slab> balanced_slabs(const InterpolateArgs& args, const AnyGrid& grid, int slab_count) {
  if (slab_count == 1) return {Slab{0, 0, grid.axes[0].size}};
  constexpr int64_t kSamplesPerSlab = 64;
  // Steps of the golden ratio fall in with no period that the points may have.
  constexpr double kStep = 0.6180339887498949;
  const int64_t samples = kSamplesPerSlab * slab_count;

  int axis = 0;
  int64_t widest = -1;
  std::vector<int64_t> sorted;
  for (int a = 0; a < 3; ++a) {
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

template <class T, class Real, class Index>
void splat_tile(const InterpolateArgs& args, const Grid<Real, Index>& grid, const Slab slab,
                const PointList& points) {
  auto tile = locate<Acc<T>>(args, grid, points);
  for (int c = 0; c < kCorners; ++c) {
    const auto begin = static_cast<Index>(slab.begin - end_of(c, slab.axis));
    const auto end = static_cast<Index>(slab.end - end_of(c, slab.axis));
    for (int i = 0; i < kTileSize; ++i) {
      const Index low = tile.low_vertices.fields[slab.axis][i];
      tile.vertices.fields[c][i] = low >= begin && low < end ? tile.vertices.fields[c][i] : -1;
    }
  }

  const auto weights = tile_weights(args, tile.cells, points);
  auto* const out = static_cast<Acc<T>*>(args.out);
  prefetch_rows(out, args.channels, tile.vertices, points.count);
  dispatch_row<T>(args.channels, [&](const auto row) MYOP_INLINE_LAMBDA {
    for (int i = 0; i < points.count; ++i) {
      const T* grad = static_cast<const T*>(args.grad) + points[i] * args.grad_stride;
      const PerCorner<Index> vertices = tile.vertices.get(i);
      row.for_each_lanes([&](auto lanes, int64_t f) MYOP_INLINE_LAMBDA {
        using Value = typename decltype(lanes)::Value;
        const Value value = lanes.load(grad + f);
        // All loads come first: one that follows a masked store to the row beside it has to wait.
        PerCorner<Value> sums;
        MYOP_UNROLL
        for (int c = 0; c < kCorners; ++c) {
          sums[c] = vertices[c] < 0 ? value : lanes.load(out + vertices[c] * row.size + f);
        }
        MYOP_UNROLL
        for (int c = 0; c < kCorners; ++c) {
          if (vertices[c] < 0) continue;
          lanes.store(out + vertices[c] * row.size + f,
                      multiply_add(Value(weights.fields[c][i]), value, sums[c]));
        }
      });
    }
  });
}

template <class T, class Real, class Index>
void splat_slab(const InterpolateArgs& args, const Grid<Real, Index> grid, const Slab slab) {
  const auto least = static_cast<Real>(slab.begin - 1);
  const auto limit = static_cast<Real>(slab.end);
  const GridAxis<Real, Index> axis = grid.axes[slab.axis];
  PointList points{};
  dispatch_floating(args.point_dtype, [&]<class P>() {
    const P* coordinates = static_cast<const P*>(args.points) + slab.axis;
    for (int64_t point = 0; point < args.count;) {
      int count = 0;
      for (; point < args.count && count < kTileSize; ++point) {
        const Real position = axis.position(cast<Real>(coordinates[3 * point]));
        points.points[count] = point;
        count += (position >= least) & (position < limit);
      }
      points.count = count;
      splat_tile<T>(args, grid, slab, points);
    }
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
void grid_splat(ThisCpu, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T>(const auto& grid) {
    const auto slabs = balanced_slabs(args, grid, useful_threads(args.count * kCorners * args.channels));
    parallel_tasks(static_cast<int>(slabs.size()), [&](int s) { splat_slab<T>(args, grid, slabs[s]); });
  });
}

template <>
void grid_slope(ThisCpu, const InterpolateArgs& args) {
  dispatch_grid(args, [&]<class T>(const auto& grid) {
    for_each_gathered_tile<T>(args, grid, [&](const auto&... tile) { slope_tile<T>(args, tile...); });
  });
}

}  // namespace myop::kernels
