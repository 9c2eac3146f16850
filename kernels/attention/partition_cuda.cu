// The range of the windows' numbers is not known on the host, so they are sorted by comparison, as whole
// keys. A radix sort would need a pass for every byte that they might use.

#include "kernels/attention/partition_math.h"
#include "kernels/common/cub.cuh"
#include "kernels/common/fail.cuh"
#include "kernels/common/launch.cuh"

namespace myop::kernels {
namespace {

// Unsigned numbers that sort as floats do, for atomicMin.
__device__ __forceinline__ uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits ^ (bits >> 31 != 0 ? UINT32_MAX : 1U << 31);
}

__device__ __forceinline__ float from_ordered(uint32_t bits) {
  return __uint_as_float(bits ^ (bits >> 31 != 0 ? 1U << 31 : UINT32_MAX));
}

// The workspace starts with the least coordinates.
__device__ __forceinline__ Coordinates load_least(const WindowGrid& grid) {
  const auto* least = static_cast<const uint32_t*>(grid.workspace);
  return {from_ordered(least[0]), from_ordered(least[1]), from_ordered(least[2])};
}

__global__ void find_least_kernel(WindowGrid grid) {
  Coordinates least{INFINITY, INFINITY, INFINITY};
  for (int64_t i = global_thread(); i < grid.points; i += int64_t{gridDim.x} * kBlockSize) {
    const Coordinates point = point_at(grid, i);
    MYOP_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      least[axis] = fminf(least[axis], is_finite(point) ? point[axis] : INFINITY);
  }
  MYOP_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      least[axis] = fminf(least[axis], __shfl_xor_sync(0xffffffff, least[axis], distance));
    }
    if (threadIdx.x % kWarpSize == 0)
      atomicMin(static_cast<uint32_t*>(grid.workspace) + axis, to_ordered(least[axis]));
  }
}

void find_least(Cuda cuda, const WindowGrid& grid) {
  constexpr int kPointsPerThread = 4;
  constexpr unsigned kMostBlocks = 1024;
  cudaMemsetAsync(grid.workspace, 0xff, kWindowBinsWorkspaceBytes, cuda.stream);
  const unsigned blocks = std::min(blocks_for(grid.points, kBlockSize * kPointsPerThread), kMostBlocks);
  find_least_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(grid);
}

__global__ void window_bins_kernel(WindowBinsArgs args) {
  if (global_thread() < args.grid.points) store_bins(args, global_thread(), load_least(args.grid));
}

__global__ void make_keys_kernel(WindowPartitionArgs args, WindowKey* keys) {
  const int64_t i = global_thread();
  if (i >= args.grid.points) return;
  if (args.floating_batch != nullptr && !is_batch_number(args.floating_batch[i])) {
    fail("myop::window_partition: batch must hold whole numbers");
  }
  keys[i] = WindowKey::of(args, i, load_least(args.grid));
}

// Also pads the offsets, over which the windows' starts are then written.
__global__ void write_order_kernel(WindowPartitionArgs args, const WindowKey* keys) {
  const int64_t i = global_thread();
  if (i <= args.grid.points) args.offsets[i] = args.grid.points;
  if (i < args.grid.points) args.order[i] = keys[i].point();
}

struct StartsWindow {
  const WindowKey* keys;

  __device__ bool operator()(int64_t i) const { return i == 0 || !keys[i].shares_window_with(keys[i - 1]); }
};

struct KeyOrder {
  __device__ bool operator()(const WindowKey& a, const WindowKey& b) const { return a < b; }
};

// With no scratch space, these two only set `bytes`.

void sort_keys(Cuda cuda, void* scratch, size_t& bytes, WindowKey* keys, int64_t points) {
  cub::DeviceMergeSort::SortKeys(scratch, bytes, keys, points, KeyOrder{}, cuda.stream);
}

void select_starts(Cuda cuda, void* scratch, size_t& bytes, const WindowKey* keys, int64_t points,
                   int64_t* offsets, int64_t* count) {
  cub::DeviceSelect::If(scratch, bytes, thrust::counting_iterator<int64_t>(0), offsets, count, points,
                        StartsWindow{keys}, cuda.stream);
}

// For the least coordinates and the number of windows. The keys follow, and then CUB's scratch space.
constexpr int64_t kHeaderBytes = 256;

size_t scratch_bytes(Cuda cuda, int64_t points) {
  size_t sorting = 0;
  size_t selecting = 0;
  sort_keys(cuda, nullptr, sorting, nullptr, points);
  select_starts(cuda, nullptr, selecting, nullptr, points, nullptr, nullptr);
  return std::max(sorting, selecting);
}

}  // namespace

int64_t window_partition_workspace_bytes(Cuda cuda, int64_t points) {
  return kHeaderBytes + points * sizeof(WindowKey) + scratch_bytes(cuda, points);
}

template <>
void window_partition(Cuda cuda, const WindowPartitionArgs& args) {
  const int64_t points = args.grid.points;
  auto* keys = reinterpret_cast<WindowKey*>(static_cast<std::byte*>(args.grid.workspace) + kHeaderBytes);
  const unsigned blocks = blocks_for(points + 1, kBlockSize);
  size_t bytes = scratch_bytes(cuda, points);
  find_least(cuda, args.grid);
  make_keys_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, keys);
  sort_keys(cuda, keys + points, bytes, keys, points);
  write_order_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, keys);
  select_starts(cuda, keys + points, bytes, keys, points, args.offsets, reinterpret_cast<int64_t*>(keys) - 1);
}

template <>
void window_bins(Cuda cuda, const WindowBinsArgs& args) {
  find_least(cuda, args.grid);
  window_bins_kernel<<<blocks_for(args.grid.points, kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
}

}  // namespace myop::kernels
