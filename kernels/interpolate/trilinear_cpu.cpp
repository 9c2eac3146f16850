#include "kernels/interpolate/interpolate.h"
#include "kernels/interpolate/tile.h"

namespace myop::kernels::interpolate {
namespace {

template <class A, class Real>
CellTile<A> locate_in(const InterpolateArgs& args, const PointRange& points) {
  const auto coordinates = load_points<Real, 3>(args.points, args.point_dtype, points);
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

// The eight rows of an [N, 8, F] array that belong to each point of a tile.
template <class T>
struct OwnRows {
  T* array;
  int64_t first_point;

  MYOP_INLINE PerCorner<T*> operator()(int i, int64_t channels) const {
    T* first = array + (first_point + i) * kCorners * channels;
    // The hardware's prefetcher stops at each page, and some ignore masked loads.
    constexpr int64_t kBytesAhead = 2048;
    const auto point_bytes = static_cast<int64_t>(kCorners * channels * sizeof(T));
    if (point_bytes < kBytesAhead) prefetch(reinterpret_cast<const char*>(first) + kBytesAhead, point_bytes);
    PerCorner<T*> rows{};
    MYOP_UNROLL
    for (int c = 0; c < kCorners; ++c) rows[c] = first + c * channels;
    return rows;
  }
};

template <class T>
void splat_tile(const InterpolateArgs& args, const PointRange points) {
  const auto weights = tile_weights(args, locate<Acc<T>>(args, points), points);
  const OwnRows<T> rows_of{static_cast<T*>(args.out), points.first};
  const int64_t grad_stride = args.grad_stride;
  dispatch_row<T>(args.channels, [&](const auto row) MYOP_INLINE_LAMBDA {
    const T* grad = static_cast<const T*>(args.grad) + points.first * grad_stride;
    for (int i = 0; i < points.count; ++i, grad += grad_stride) {
      const PerCorner<T*> rows = rows_of(i, row.size);
      row.for_each_lanes([&](auto lanes, int64_t f) MYOP_INLINE_LAMBDA {
        using Value = typename decltype(lanes)::Value;
        const Value value = lanes.load(grad + f);
        MYOP_UNROLL
        for (int c = 0; c < kCorners; ++c) lanes.store(rows[c] + f, Value(weights.fields[c][i]) * value);
      });
    }
  });
}

}  // namespace

template <>
void trilinear_sample(ThisCpu, const InterpolateArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_tile(args, [&](const PointRange& points) {
      const OwnRows<const T> rows_of{static_cast<const T*>(args.values), points.first};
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
void trilinear_point_grad(ThisCpu, const InterpolateArgs& args) {
  dispatch_floating(args.dtype, [&]<class T>() {
    for_each_tile(args, [&](const PointRange& points) {
      const OwnRows<const T> rows_of{static_cast<const T*>(args.values), points.first};
      point_grad_tile<T>(args, points, locate<Acc<T>>(args, points), rows_of);
    });
  });
}

}  // namespace myop::kernels::interpolate
