// Only the device knows how many bits the windows' numbers use. So one cooperative kernel finds their range,
// packs them into keys, sorts by just those bits, and finds where each window starts.

#include "kernels/attention/partition_math.h"
#include "kernels/common/cuda/fail.cuh"
#include "kernels/primitives/grid_sort.cuh"

namespace myop::kernels::attention {
namespace {

using primitives::block_scan;
using primitives::kSortThreads;
using SortArrays = primitives::SortArrays<uint64_t, uint32_t>;

// The bins need no more of the bounds than this, which is quicker to reduce.
struct MinCorner {
  Coordinates min{INFINITY, INFINITY, INFINITY};

  __device__ __forceinline__ MinCorner joined(const MinCorner& other) const {
    return {{fminf(min[0], other.min[0]), fminf(min[1], other.min[1]), fminf(min[2], other.min[2])}};
  }
};

// Of the finite points.
struct Bounds : MinCorner {
  Coordinates max{-INFINITY, -INFINITY, -INFINITY};
  int64_t min_batch = INT64_MAX;
  int64_t max_batch = INT64_MIN;

  __device__ __forceinline__ Bounds joined(Bounds other) const {
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis) other.max[axis] = fmaxf(max[axis], other.max[axis]);
    return {MinCorner::joined(other), other.max, std::min(min_batch, other.min_batch),
            std::max(max_batch, other.max_batch)};
  }

  __device__ __forceinline__ Coordinates corner(const WindowGrid& grid) const {
    return grid.from_zero ? Coordinates{} : min;
  }
};

__device__ __forceinline__ void synchronize_grid() {
  cooperative_groups::this_grid().sync();
}

template <class Body>
__device__ __forceinline__ void for_each_index(int64_t count, const Body& body) {
  for (int64_t i = global_thread(); i < count; i += gridDim.x * kSortThreads) body(i);
}

template <class Value>
__device__ __forceinline__ Value join_in_block(const Value& own) {
  __shared__ std::byte of_warps[primitives::kSortWarps][sizeof(Value)];
  const auto join = [](const Value& a, const Value& b) { return a.joined(b); };
  Value value = warp_reduce(own, join);
  if (lane_id() == 0) memcpy(of_warps[warp_id()], &value, sizeof(value));
  __syncthreads();
  memcpy(&value, of_warps[lane_id() % primitives::kSortWarps], sizeof(value));
  return warp_reduce(value, join);
}

// Joins value_of(index, point) of the finite points. The whole grid must call it.
template <class Value, class ValueOf>
__device__ __forceinline__ Value join_points(const WindowGrid& grid, Value* of_blocks,
                                             const ValueOf& value_of) {
  Value own;
  for_each_index(grid.points, [&](int64_t i) {
    const Coordinates point = point_at(grid, i);
    const Value value = value_of(i, point);
    if (is_finite(point)) own = own.joined(value);
  });
  own = join_in_block(own);
  if (threadIdx.x == 0) of_blocks[blockIdx.x] = own;
  synchronize_grid();
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kSortThreads)
    own = own.joined(of_blocks[block]);
  return join_in_block(own);
}

struct BinsJob {
  WindowBinsArgs args;
  MinCorner* corners;  // of each block
};

__global__ void __launch_bounds__(kSortThreads) window_bins_kernel(BinsJob job) {
  const WindowGrid& grid = job.args.grid;
  const auto corner_of = [](int64_t, const Coordinates& point) { return MinCorner{point}; };
  const Coordinates corner = grid.from_zero ? Coordinates{} : join_points(grid, job.corners, corner_of).min;
  for_each_index(grid.points, [&](int64_t i) { store_bins(job.args, i, corner); });
}

// What the points are sorted by, least significant first: the window's x, y and z, the batch, and whether the
// point is not finite. Each counts from its minimum.
class KeyFields {
 public:
  static constexpr int kCount = 5;

  __device__ __forceinline__ KeyFields(const WindowPartitionArgs& args, const Bounds& bounds)
      : args_(args), corner_(bounds.corner(args.grid)), min_(numbers(bounds.min, bounds.min_batch)) {
    const auto max = numbers(bounds.max, bounds.max_batch);
    MYOP_UNROLL
    for (int i = 0; i < kCount - 1; ++i)
      bits_[i] = is_finite(bounds.min) ? 64 - __clzll(max[i] - min_[i]) : 0;
    bits_[kCount - 1] = 1;
  }

  // The fields from `first` to `end`, which fit in one key.
  struct Part {
    int first;
    int end;
    int bits;
  };

  __device__ __forceinline__ Part part_from(int first) const {
    Part part{first, first, 0};
    MYOP_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i == part.end && part.bits + bits_[i] <= 64) part = {first, i + 1, part.bits + bits_[i]};
    }
    return part;
  }

  __device__ __forceinline__ uint64_t key(const Part& part, int64_t index) const {
    const Coordinates point = point_at(args_.grid, index);
    if (!is_finite(point)) return part.end == kCount ? uint64_t{1} << (part.bits - 1) : 0;
    const auto values = numbers(point, batch_of(args_, index));
    uint64_t key = 0;
    int shift = 0;
    MYOP_UNROLL
    for (int i = 0; i < kCount - 1; ++i) {
      if (i < part.first || i >= part.end || bits_[i] == 0) continue;
      key |= (values[i] - min_[i]) << shift;
      shift += bits_[i];
    }
    return key;
  }

 private:
  using Numbers = std::array<uint64_t, kCount - 1>;

  __device__ __forceinline__ Numbers numbers(const Coordinates& point, int64_t batch) const {
    const auto rank = [&](int axis) {
      return window_rank(window_on_axis(args_.grid, axis, point[axis], corner_[axis]));
    };
    return {rank(0), rank(1), rank(2), static_cast<uint64_t>(batch)};
  }

  const WindowPartitionArgs& args_;
  Coordinates corner_;
  Numbers min_;
  std::array<int, kCount> bits_;
};

// Each block takes a range of the sorted points. The keys' array is free, and marks where a window starts.
__device__ __forceinline__ void write_windows(const WindowPartitionArgs& args, const Coordinates& corner,
                                              const SortArrays& sorted) {
  const int64_t points = args.grid.points;
  const int64_t share = ceil_div<int64_t>(points, gridDim.x);
  const int64_t begin = blockIdx.x * share;
  const int64_t end = min(begin + share, points);
  const auto key_at = [&](int64_t i) { return WindowKey::of(args, sorted.order[i], corner); };
  int starts = 0;
  for (int64_t i = begin + threadIdx.x; i < end; i += kSortThreads) {
    const bool is_start = i == 0 || !key_at(i).shares_window_with(key_at(i - 1));
    sorted.keys[i] = is_start;
    starts += is_start;
    args.order[i] = sorted.order[i];
    args.offsets[i + 1] = points;
  }
  starts = block_scan(starts).total;
  if (threadIdx.x == 0) sorted.histograms[blockIdx.x] = starts;
  synchronize_grid();

  uint32_t earlier = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x; block += kSortThreads)
    earlier += sorted.histograms[block];
  uint32_t window = block_scan(static_cast<int>(earlier)).total;
  for (int64_t first = begin; first < end; first += kSortThreads) {
    const int64_t i = first + threadIdx.x;
    const bool is_start = i < end && sorted.keys[i] != 0;
    const primitives::BlockScan scan = block_scan(is_start);
    if (is_start) args.offsets[window + scan.start] = i;
    window += scan.total;
  }
}

struct PartitionJob {
  WindowPartitionArgs args;
  SortArrays arrays;
  Bounds* bounds;  // of each block
};

__global__ void __launch_bounds__(kSortThreads, 1)
    window_partition_kernel(const __grid_constant__ PartitionJob job) {
  const WindowPartitionArgs& args = job.args;
  const Bounds bounds = join_points(args.grid, job.bounds, [&](int64_t i, const Coordinates& point) {
    if (args.floating_batch != nullptr && !is_batch_number(args.floating_batch[i]))
      fail("myop::window_partition: batch must hold whole numbers");
    const int64_t batch = batch_of(args, i);
    return Bounds{{point}, point, batch, batch};
  });
  const KeyFields fields(args, bounds);
  auto arrays = job.arrays;
  // Fields that do not fit in one key are sorted by in turn.
  for (KeyFields::Part part{}; part.end < KeyFields::kCount;) {
    part = fields.part_from(part.end);
    const bool ordered = part.first > 0;
    for_each_index(args.grid.points,
                   [&](int64_t i) { arrays.keys[i] = fields.key(part, ordered ? arrays.order[i] : i); });
    synchronize_grid();
    const int passes = primitives::passes_for(part.bits);
    primitives::grid_sort(arrays, static_cast<uint32_t>(args.grid.points), ordered, 0, passes,
                          ceil_div(part.bits, passes));
    synchronize_grid();
  }
  write_windows(args, bounds.corner(args.grid), arrays);
}

}  // namespace

template <>
void window_partition(Cuda cuda, const WindowPartitionArgs& args) {
  const int64_t points = args.grid.points;
  const int64_t blocks = primitives::sort_blocks(points);
  auto* keys = cuda.workspace.take<uint64_t>(2 * points);
  auto* histograms = cuda.workspace.take<uint32_t>(blocks * kSortThreads + 2 * points);
  uint32_t* order = histograms + blocks * kSortThreads;
  launch_cooperative(cuda, window_partition_kernel, blocks, kSortThreads,
                     PartitionJob{args,
                                  {keys, keys + points, order, order + points, histograms},
                                  cuda.workspace.take<Bounds>(blocks)});
}

template <>
void window_bins(Cuda cuda, const WindowBinsArgs& args) {
  const int blocks =
      persistent_blocks(window_bins_kernel, blocks_for(args.grid.points, kSortThreads), kSortThreads, 0);
  launch_cooperative(cuda, window_bins_kernel, blocks, kSortThreads,
                     BinsJob{args, cuda.workspace.take<MinCorner>(blocks)});
}

}  // namespace myop::kernels::attention
