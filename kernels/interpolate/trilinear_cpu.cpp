#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/tile.h"

namespace myop::kernels {
namespace {

template <class A, class Real>
CellTile<A> locate_in(const InterpolateArgs& args, const PointRange& points) {
  const auto coordinates = load_triples<Real>(args.points, args.point_dtype, points);
  CellTile<A> cells;
  for (int a = 0; a < 3; ++a) {
    for (int i = 0; i < kTileSize; ++i) cells.set(a, i, unit_axis<A>(coordinates.fields[a][i]));
  }
  return cells;
}

template <class A>
CellTile<A> locate(const InterpolateArgs& args, const PointRange& points) {
  return args.point_dtype == DType::kFloat64 ? locate_in<A, double>(args, points)
                                             : locate_in<A, A>(args, points);
}

// A function from a point of the tile to its eight rows of an [N, 8, F] array.
template <class T>
auto own_rows(T* array, int64_t channels, const PointRange& points) {
  return [channels, first = array + points.first * kCorners * channels](int i) {
    PerCorner<T*> rows{};
    MYOP_UNROLL
    for (int c = 0; c < kCorners; ++c) rows[c] = first + (i * kCorners + c) * channels;
    return rows;
  };
}

template <class T>
void splat_tile(const InterpolateArgs& args, const PointRange& points) {
  const auto weights = tile_weights(args, locate<Acc<T>>(args, points), points);
  const int64_t channels = args.channels;
  const auto rows_of = own_rows(static_cast<T*>(args.out), channels, points);
  for (int i = 0; i < points.count; ++i) {
    const PerCorner<T*> rows = rows_of(i);
    const T* grad = static_cast<const T*>(args.grad) + points[i] * args.grad_stride;
    for_each_lanes<T>(channels, [&](auto lanes, int64_t f) {
      using Value = typename decltype(lanes)::Value;
      const Value value = lanes.load(grad + f);
      MYOP_UNROLL
      for (int c = 0; c < kCorners; ++c) lanes.store(rows[c] + f, Value(weights.fields[c][i]) * value);
    });
  }
}

}  // namespace

template <>
void trilinear_sample(ThisCpu, const InterpolateArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_tile(args, [&](const PointRange& points) {
      const auto rows_of = own_rows(static_cast<const T*>(args.values), args.channels, points);
      sample_tile<T>(args, points, locate<Acc<T>>(args, points), rows_of);
    });
  });
}

template <>
void trilinear_splat(ThisCpu, const InterpolateArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_tile(args, [&](const PointRange& points) { splat_tile<T>(args, points); });
  });
}

template <>
void trilinear_slope(ThisCpu, const InterpolateArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_tile(args, [&](const PointRange& points) {
      const auto rows_of = own_rows(static_cast<const T*>(args.values), args.channels, points);
      slope_tile<T>(args, points, locate<Acc<T>>(args, points), rows_of);
    });
  });
}

}  // namespace myop::kernels
