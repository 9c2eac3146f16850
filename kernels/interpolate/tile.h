// The CPU's way through the points. A tile of them is first located with one point in each vector lane; then
// each point's rows are combined with one channel in each lane.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/rows.h"
#include "kernels/interpolate/weights_math.h"

namespace myop::kernels::interpolate {
inline namespace CPU_CAPABILITY {

// Loops over a tile always run to this size, so that they vectorise whole and a point's result does not
// depend on where the threads' shares end.
constexpr int kTileSize = 32;

// kFields numbers for each point of a tile, stored field by field.
template <class A, size_t kFields>
struct TileOf {
  alignas(64) std::array<std::array<A, kTileSize>, kFields> fields;

  MYOP_INLINE std::array<A, kFields> get(int i) const {
    std::array<A, kFields> values{};
    MYOP_UNROLL
    for (size_t field = 0; field < kFields; ++field) values[field] = fields[field][i];
    return values;
  }
  MYOP_INLINE void set(int i, const std::array<A, kFields>& values) {
    MYOP_UNROLL
    for (size_t field = 0; field < kFields; ++field) fields[field][i] = values[field];
  }
};

template <class A, size_t kDims = 3>
struct CellTile {
  PerAxis<TileOf<A, 3>, kDims> axes;

  MYOP_INLINE Cell<A, kDims> get(int i) const {
    Cell<A, kDims> cell{};
    MYOP_UNROLL
    for (size_t a = 0; a < kDims; ++a)
      cell[a] = {axes[a].fields[0][i], axes[a].fields[1][i], axes[a].fields[2][i]};
    return cell;
  }
  MYOP_INLINE void set(int a, int i, const Axis<A>& axis) {
    axes[a].set(i, {axis.low, axis.high, axis.slope});
  }
};

// The points of a tile: consecutive ones, or any.
struct PointRange {
  int64_t first;
  int count;
  MYOP_INLINE int64_t operator[](int i) const { return first + i; }
};

MYOP_INLINE PointRange tile_at(int64_t first, int64_t end) {
  return {first, static_cast<int>(std::min<int64_t>(kTileSize, end - first))};
}

struct PointList {
  std::array<int64_t, kTileSize> points;
  int count;
  MYOP_INLINE int64_t operator[](int i) const { return points[i]; }
};

// Reads rows of an [N, kDims] array; the rest of the tile is zero.
template <class Real, size_t kDims, class Points>
TileOf<Real, kDims> load_points(const void* array, DType dtype, const Points& points) {
  TileOf<Real, kDims> tile;
  for (int i = points.count; i < kTileSize; ++i) tile.set(i, {});
  dispatch_floating(dtype, [&]<class P>() {
    for (int i = 0; i < points.count; ++i) {
      const P* point = static_cast<const P*>(array) + kDims * points[i];
      MYOP_UNROLL
      for (size_t a = 0; a < kDims; ++a) tile.fields[a][i] = cast<Real>(point[a]);
    }
  });
  return tile;
}

template <class A, size_t kDims, class Points>
TileOf<A, kCornersIn<kDims>> tile_weights(const InterpolateArgs& args, const CellTile<A, kDims>& cells,
                                          const Points& points) {
  TileOf<A, kCornersIn<kDims>> weights;
  if (args.direction == nullptr) {
    for (int i = 0; i < kTileSize; ++i) weights.set(i, corner_weights(cells.get(i)));
  } else {
    const auto directions = load_points<A, kDims>(args.direction, args.point_dtype, points);
    for (int i = 0; i < kTileSize; ++i) weights.set(i, corner_weights(cells.get(i), directions.get(i)));
  }
  return weights;
}

MYOP_INLINE int64_t elements_per_point(const InterpolateArgs& args) {
  // Locating a point costs about as much as this many channels.
  constexpr int64_t kLocateCost = 4;
  return kCorners * (args.channels + kLocateCost);
}

// Calls body(points) for each tile, on several threads.
template <class Body>
void for_each_tile(const InterpolateArgs& args, const Body& body) {
  parallel_for(args.count, elements_per_point(args), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kTileSize) body(tile_at(first, end));
  });
}

// In both of these, rows_of(i, channels) gives pointers to the corners of the tile's point i.

template <class T, size_t kDims, class Rows>
MYOP_INLINE void sample_tile(const InterpolateArgs& args, const PointRange points,
                             const CellTile<Acc<T>, kDims>& cells, const Rows rows_of) {
  const auto weights = tile_weights(args, cells, points);
  dispatch_row<T>(args.channels, [&](const auto row) MYOP_INLINE_LAMBDA {
    T* out = static_cast<T*>(args.out) + points.first * row.size;
    for (int i = 0; i < points.count; ++i, out += row.size) {
      const PerCorner<const T*, kDims> rows = rows_of(i, row.size);
      row.for_each_lanes([&](auto lanes, int64_t f) MYOP_INLINE_LAMBDA {
        using Value = typename decltype(lanes)::Value;
        Value sum = Value(weights.fields[0][i]) * lanes.load(rows[0] + f);
        MYOP_UNROLL
        for (int c = 1; c < kCornersIn<kDims>; ++c) {
          sum = multiply_add(Value(weights.fields[c][i]), lanes.load(rows[c] + f), sum);
        }
        lanes.store(out + f, sum);
      });
    }
  });
}

template <class T, size_t kDims, class Rows>
MYOP_INLINE void point_grad_tile(const InterpolateArgs& args, const PointRange points,
                                 const CellTile<Acc<T>, kDims>& cells, const Rows rows_of) {
  using A = Acc<T>;
  TileOf<A, kCornersIn<kDims>> dots;
  dispatch_row<T>(args.channels, [&](const auto row) MYOP_INLINE_LAMBDA {
    for (int i = 0; i < points.count; ++i) {
      const T* grad = static_cast<const T*>(args.grad) + points[i] * args.grad_stride;
      dots.set(i, dot_rows(row, rows_of(i, row.size), grad));
    }
  });
  for (int i = points.count; i < kTileSize; ++i) dots.set(i, {});

  TileOf<A, kDims> slopes;
  if (args.direction == nullptr) {
    for (int i = 0; i < kTileSize; ++i) slopes.set(i, point_gradient(cells.get(i), dots.get(i)));
  } else {
    const auto directions = load_points<A, kDims>(args.direction, args.point_dtype, points);
    for (int i = 0; i < kTileSize; ++i) {
      slopes.set(i, point_gradient(cells.get(i), dots.get(i), directions.get(i)));
    }
  }
  dispatch_floating(args.point_dtype, [&]<class P>() {
    P* out = static_cast<P*>(args.out) + kDims * points.first;
    for (int i = 0; i < points.count; ++i) {
      for (size_t a = 0; a < kDims; ++a) out[kDims * i + a] = cast<P>(slopes.fields[a][i]);
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::interpolate
