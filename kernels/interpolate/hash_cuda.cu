// Two neighbouring lanes share a point, one for each end of its cell in x. The rows of those two ends mostly
// lie in one 32-byte sector, even on a hashed level, so one load or atomic serves both.
//
// A unit is one pack of one level's channels. Blocks take a few units at a time, over all the points, so that
// only those levels have to stay in the L2 cache.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/interpolate/hash_math.h"

namespace myop::kernels::interpolate {
namespace {

constexpr int kPairsPerBlock = kBlockSize / 2;
template <size_t kDims>
constexpr int kFace = kCornersIn<kDims> / 2;  // a lane's corners

// Consecutive levels, as many as suit a kernel's parameters.
struct Band {
  static constexpr size_t kMaxLevels = 32;

  std::array<HashLevel, kMaxLevels> levels;
  int first_column;
  int units;
  Divisor<int32_t> packs;  // of a level

  Band(const HashArgs& args, HashLevels all, size_t first, size_t limit, int width)
      : first_column(static_cast<int>(first * args.channels)), packs(args.channels / width) {
    const size_t count = std::min(limit, all.size() - first);
    std::copy_n(all.begin() + first, count, levels.begin());
    units = static_cast<int>(count) * packs.value;
  }
};

// One unit's view of a table or of its gradient.
template <class T, int kWidth>
struct Unit {
  HashLevel level;
  T* first;
  int channels;

  __device__ Unit(const Band& band, int unit, T* table) : channels(band.packs.value * kWidth) {
    const int index = band.packs.divide(unit);
    level = band.levels[index];
    first = table + level.first_row * channels + (unit - index * band.packs.value) * kWidth;
  }
  __device__ T* operator[](uint32_t row) const {
    return first + uint64_t{row} * static_cast<uint32_t>(channels);
  }
};

template <class A, class Real, size_t kDims>
struct Point {
  PerAxis<Real, kDims> given;
  PerAxis<A, kDims> direction{};
  bool directed;
  bool smoothstep;

  Point() = default;
  __device__ Point(const HashArgs& args, int64_t index)
      : directed(args.direction != nullptr), smoothstep(args.smoothstep) {
    MYOP_UNROLL
    for (int a = 0; a < kDims; ++a) {
      given[a] = __ldg(static_cast<const Real*>(args.points) + kDims * index + a);
      if (directed) direction[a] = __ldg(static_cast<const Real*>(args.direction) + kDims * index + a);
    }
  }
  __device__ PerAxis<A, kDims> free_direction() const {
    PerAxis<A, kDims> free;
    MYOP_UNROLL
    for (int a = 0; a < kDims; ++a) free[a] = unless_clamped(direction[a], given[a]);
    return free;
  }
};

// A cell, mirrored so that the first half of its corners are this lane's. With kByParity a corner is named by
// the parities of its vertex, so a step into the next cell keeps the names of the vertices that both have.
template <class A, size_t kDims>
struct Face {
  Cell<A, kDims> cell;  // with linear weights
  std::array<uint32_t, kFace<kDims>> rows;

  template <bool kByParity, class Real>
  __device__ static Face locate(const Point<A, Real, kDims>& point, const HashLevel& level, int side) {
    Face face;
    PerAxis<std::array<uint32_t, 2>, kDims> ends;
    MYOP_UNROLL
    for (int a = 0; a < kDims; ++a) {
      uint32_t low = 0;
      const Axis<A> axis = locate_on_level<A>(clamp_to_unit(point.given[a]), level.scale, low);
      const uint32_t mirrored = ((kByParity ? low : 0) ^ (a == 0 ? side : 0)) & 1;
      face.cell[a] = mirrored != 0 ? Axis<A>{axis.high, axis.low, -axis.slope} : axis;
      ends[a] = {low + mirrored, low + 1 - mirrored};
    }
    MYOP_UNROLL
    for (int c = 0; c < kFace<kDims>; ++c) {
      PerAxis<uint32_t, kDims> vertex;
      MYOP_UNROLL
      for (int a = 0; a < kDims; ++a) vertex[a] = ends[a][end_of<kDims>(c, a)];
      face.rows[c] = level.row(vertex);
    }
    return face;
  }

  template <class Real>
  __device__ PerCorner<A, kDims> weights(const Point<A, Real, kDims>& point) const {
    if (!point.directed && !point.smoothstep) return corner_weights(cell);
    const Cell<A, kDims> own = point.smoothstep ? smoothed(cell) : cell;
    return point.directed ? corner_weights(own, point.free_direction()) : corner_weights(own);
  }

  template <class Real>
  __device__ PerAxis<A, kDims> slope(const Point<A, Real, kDims>& point,
                                     const PerCorner<A, kDims>& dots) const {
    if (!point.directed) return point_gradient(point.smoothstep ? smoothed(cell) : cell, dots);
    return point.smoothstep ? smoothed_point_gradient(cell, dots, point.free_direction())
                            : point_gradient(cell, dots, point.free_direction());
  }
};

// A pair of lanes fills one 32-byte sector of a point's result, half each.
template <class T, int kWidth>
constexpr int kUnitsPerLane = kMaxWidth<T> / kWidth;

template <class T, class Real, int kWidth, size_t kDims, bool kUsual>
__global__ void __launch_bounds__(kBlockSize)
    sample_kernel(HashArgs args, const __grid_constant__ Band band, Divisor<int32_t> blocks_per_sweep) {
  using A = Acc<T>;
  if (kUsual) args.smoothstep = false;
  constexpr int kUnits = kUnitsPerLane<T, kWidth>;
  const int sweep = blocks_per_sweep.divide(blockIdx.x);
  const int side = threadIdx.x % 2;
  const int64_t index =
      int64_t{blockIdx.x - sweep * blocks_per_sweep.value} * kPairsPerBlock + threadIdx.x / 2;
  const Point<A, Real, kDims> point(args, std::min(index, args.count - 1));
  const A start = has_nan(point.given) ? NAN : 0;

  Pack<T, kMaxWidth<T>> mine{};
  MYOP_KEEP_LOOP
  for (int half = 0; half < 2 && (2 * sweep + half) * kUnits < band.units; ++half) {
    std::array<Face<A, kDims>, kUnits> faces;
    std::array<std::array<Pack<T, kWidth>, kFace<kDims>>, kUnits> values;
    MYOP_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const Unit<const T, kWidth> unit(band, std::min((2 * sweep + half) * kUnits + u, band.units - 1),
                                       static_cast<const T*>(args.table));
      faces[u] = Face<A, kDims>::template locate<false>(point, unit.level, side);
      MYOP_UNROLL
      for (int c = 0; c < kFace<kDims>; ++c)
        values[u][c] = load_pack_if<kWidth>(true, unit[faces[u].rows[c]], 0);
    }
    MYOP_UNROLL
    for (int u = 0; u < kUnits; ++u) {
      const PerCorner<A, kDims> weights = faces[u].weights(point);
      MYOP_UNROLL
      for (int f = 0; f < kWidth; ++f) {
        A sum = start;
        MYOP_UNROLL
        for (int c = 0; c < kFace<kDims>; ++c) sum += weights[c] * values[u][c][f];
        sum += __shfl_xor_sync(kFullMask, sum, 1);
        if (half == side) mine[u * kWidth + f] = sum;
      }
    }
  }

  const int first = (2 * sweep + side) * kUnits;
  if (index >= args.count || first >= band.units) return;
  T* out = static_cast<T*>(args.out) + index * args.columns + band.first_column + first * kWidth;
  if (args.columns % kMaxWidth<T> == 0) return store_pack(out, mine);
  MYOP_UNROLL
  for (int f = 0; f < kMaxWidth<T>; ++f) {
    if (first + f / kWidth < band.units) out[f] = cast<T>(mine[f]);
  }
}

// A pair of lanes follows one unit over a run of consecutive points. It sums each vertex's share in
// registers, and issues an atomic only when the run moves on from that vertex.
constexpr int kRunLength = 32;
constexpr int kUnitsPerRun = 4;
constexpr int kRunsPerBlock = kPairsPerBlock / kUnitsPerRun;

template <class A, size_t kWidth>
__device__ __forceinline__ void add_unless_zero(A* to, const std::array<A, kWidth>& sum) {
  bool any = false;
  MYOP_UNROLL
  for (int f = 0; f < kWidth; ++f) any |= sum[f] != 0;
  if (any) atomic_add_pack(to, sum);
}

template <class T, class Real, int kWidth, size_t kDims, bool kUsual>
__global__ void __launch_bounds__(kBlockSize)
    splat_kernel(HashArgs args, const __grid_constant__ Band band, Divisor<int32_t> blocks_per_sweep) {
  using A = Acc<T>;
  if (kUsual) args.smoothstep = false;
  const int sweep = blocks_per_sweep.divide(blockIdx.x);
  const int unit_index = sweep * kUnitsPerRun + threadIdx.x / 2 % kUnitsPerRun;
  const int64_t run =
      int64_t{blockIdx.x - sweep * blocks_per_sweep.value} * kRunsPerBlock + threadIdx.x / 2 / kUnitsPerRun;
  const int64_t first = run * kRunLength;
  if (unit_index >= band.units || first >= args.count) return;
  const int length = static_cast<int>(std::min(args.count - first, int64_t{kRunLength}));
  const Unit<A, kWidth> unit(band, unit_index, static_cast<A*>(args.out));
  const T* grads = static_cast<const T*>(args.grad) + band.first_column + unit_index * kWidth;

  std::array<uint32_t, kFace<kDims>> rows{};
  std::array<Pack<T, kWidth>, kFace<kDims>> sums{};
  Point<A, Real, kDims> next(args, first);
  Pack<T, kWidth> next_grad = load_pack_if<kWidth>(true, grads, first * args.columns);
  MYOP_KEEP_LOOP
  for (int step = 1; step <= length; ++step) {
    const Point<A, Real, kDims> point = next;
    const Pack<T, kWidth> grad = next_grad;
    const int64_t ahead = first + std::min(step, length - 1);
    next = Point<A, Real, kDims>(args, ahead);
    next_grad = load_pack_if<kWidth>(true, grads, ahead * args.columns);
    if (has_nan(point.given)) continue;

    const auto face = Face<A, kDims>::template locate<true>(point, unit.level, threadIdx.x % 2);
    const PerCorner<A, kDims> weights = face.weights(point);
    MYOP_UNROLL
    for (int c = 0; c < kFace<kDims>; ++c) {
      if (face.rows[c] != rows[c]) {
        add_unless_zero(unit[rows[c]], sums[c]);
        sums[c] = {};
      }
      rows[c] = face.rows[c];
      add_scaled(sums[c], weights[c], grad);
    }
  }
  MYOP_UNROLL
  for (int c = 0; c < kFace<kDims>; ++c) add_unless_zero(unit[rows[c]], sums[c]);
}

// A launch adds its levels to what the earlier ones have left, so the order of the sum is fixed.
template <class T, class Real, int kWidth, size_t kDims, bool kUsual>
__global__ void __launch_bounds__(kBlockSize)
    point_grad_kernel(HashArgs args, const __grid_constant__ Band band) {
  using A = Acc<T>;
  if (kUsual) args.smoothstep = false;
  const int side = threadIdx.x % 2;
  const int64_t index = std::min(global_thread() / 2, args.count - 1);
  const Point<A, Real, kDims> point(args, index);
  const T* grads = static_cast<const T*>(args.grad) + index * args.columns + band.first_column;

  PerAxis<A, kDims> total{};
#pragma unroll 2
  for (int u = 0; u < band.units; ++u) {
    const Unit<const T, kWidth> unit(band, u, static_cast<const T*>(args.table));
    const auto face = Face<A, kDims>::template locate<false>(point, unit.level, side);
    const Pack<T, kWidth> grad = load_pack_if<kWidth>(true, grads, u * kWidth);
    PerCorner<A, kDims> dots{};
    MYOP_UNROLL
    for (int c = 0; c < kFace<kDims>; ++c)
      add_dot(dots[c], grad, load_pack_if<kWidth>(true, unit[face.rows[c]], 0));
    MYOP_UNROLL
    for (int c = 0; c < kFace<kDims>; ++c) dots[kFace<kDims> + c] = __shfl_xor_sync(kFullMask, dots[c], 1);
    add_scaled(total, A{1}, face.slope(point, dots));
  }

  if (global_thread() != 2 * index) return;
  Real* out = static_cast<Real*>(args.out) + kDims * index;
  MYOP_UNROLL
  for (int a = 0; a < kDims; ++a) {
    const A slope = has_nan(point.given) ? NAN : unless_clamped(total[a], point.given[a]);
    out[a] = band.first_column == 0 ? slope : out[a] + slope;
  }
}

template <class A, class Real, size_t kDims>
__global__ void list_corners_kernel(HashArgs args, HashLevel level, int64_t* rows) {
  const int64_t index = global_thread() / 2;
  if (index >= args.count) return;
  const Point<A, Real, kDims> point(args, index);
  const auto face = Face<A, kDims>::template locate<false>(point, level, threadIdx.x % 2);
  const PerCorner<A, kDims> weights = face.weights(point);
  MYOP_UNROLL
  for (int c = 0; c < kFace<kDims>; ++c) {
    rows[global_thread() * kFace<kDims> + c] = has_nan(point.given) ? -1 : level.first_row + face.rows[c];
    static_cast<A*>(args.out)[global_thread() * kFace<kDims> + c] = weights[c];
  }
}

// Each pass over the points takes `units_per_pass` units.
template <class Kernel>
void launch_sweeps(Cuda cuda, Kernel kernel, const HashArgs& args, HashLevels levels, int width,
                   int points_per_block, int units_per_pass) {
  const int64_t blocks = blocks_for(args.count, points_per_block);
  for (size_t first = 0; first < levels.size(); first += Band::kMaxLevels) {
    const Band band(args, levels, first, Band::kMaxLevels, width);
    const unsigned all_blocks = blocks_for(blocks * ceil_div<int64_t>(band.units, units_per_pass), 1);
    kernel<<<all_blocks, kBlockSize, 0, cuda.stream>>>(args, band, Divisor<int32_t>(blocks));
  }
}

}  // namespace

template <>
void hash_sample(Cuda cuda, const HashArgs& args, HashLevels levels) {
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool kUsual>() {
    launch_sweeps(cuda, sample_kernel<T, Real, kWidth, kDims, kUsual>, args, levels, kWidth, kPairsPerBlock,
                  2 * kUnitsPerLane<T, kWidth>);
  });
}

template <>
void hash_splat(Cuda cuda, const HashArgs& args, HashLevels levels) {
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool kUsual>() {
    launch_sweeps(cuda, splat_kernel<T, Real, kWidth, kDims, kUsual>, args, levels, kWidth,
                  kRunsPerBlock * kRunLength, kUnitsPerRun);
  });
}

template <>
void hash_point_grad(Cuda cuda, const HashArgs& args, HashLevels levels) {
  dispatch_hash(args, [&]<class T, class Real, int kWidth, size_t kDims, bool kUsual>() {
    // A launch takes a sector of each row of grad, unless it would then be too short to be worth its start.
    constexpr int64_t kManyPoints = 1 << 16;
    const size_t limit =
        args.count < kManyPoints ? Band::kMaxLevels : ceil_div<size_t>(2 * kMaxWidth<T>, args.channels);
    for (size_t first = 0; first < levels.size(); first += limit) {
      point_grad_kernel<T, Real, kWidth, kDims, kUsual>
          <<<blocks_for(args.count, kPairsPerBlock), kBlockSize, 0, cuda.stream>>>(
              args, Band(args, levels, first, limit, kWidth));
    }
  });
}

void hash_list_corners(Cuda cuda, const HashArgs& args, const HashLevel& level, int64_t* rows) {
  dispatch_hash(args, [&]<class T, class Real, int, size_t kDims, bool>() {
    list_corners_kernel<Acc<T>, Real, kDims>
        <<<blocks_for(args.count, kPairsPerBlock), kBlockSize, 0, cuda.stream>>>(args, level, rows);
  });
}

}  // namespace myop::kernels::interpolate
