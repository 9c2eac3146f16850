// A hash table finds each voxel's first point. Counting those numbers the voxels, and a sort groups the
// points.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/primitives/hash_table.h"
#include "kernels/primitives/scan.h"
#include "kernels/primitives/sort.h"
#include "kernels/voxels/voxelize.h"

namespace myop::kernels::voxels {
namespace {

using primitives::HashTable;

struct Scratch {
  int64_t* firsts;         // [count + 1]: how many of the points before are first in their voxels
  int64_t* voxels_before;  // [clouds + 1]: how many voxels the clouds before keep. Null if they keep all.
  VoxelCounts* counts;
  uint32_t* voxels;  // [count]: of each point, and the count for a dropped one
  int32_t* order;
};

// Until the voxels have numbers, point_voxel holds a point's slot and then its voxel's first point.
template <class Real>
__global__ void insert_points_kernel(const VoxelizeArgs<Real> args, const HashTable table) {
  const int64_t point = global_thread();
  if (point >= args.count) return;
  const uint64_t key = args.key_of(point);
  const auto key_of = [&](int32_t other) { return args.key_of(other); };
  args.point_voxel[point] =
      key == kNoKey ? int64_t{-1} : table.insert(key, static_cast<int32_t>(point), key_of);
}

__global__ void mark_firsts_kernel(const HashTable table, int64_t count, int64_t* point_voxel,
                                   int64_t* firsts) {
  const int64_t point = global_thread();
  if (point >= count) return;
  if (point_voxel[point] >= 0) point_voxel[point] = table.row_at(static_cast<uint32_t>(point_voxel[point]));
  firsts[point + 1] = point_voxel[point] == point ? 1 : 0;
  if (point == 0) firsts[0] = 0;
}

__global__ void cap_clouds_kernel(Indices offsets, int64_t clouds, int64_t max_voxels,
                                  const Scratch scratch) {
  const int64_t end = global_thread();
  if (end > clouds) return;
  scratch.voxels_before[end] =
      end == 0 ? 0 : min(scratch.firsts[offsets[end]] - scratch.firsts[offsets[end - 1]], max_voxels);
}

template <class Real>
__global__ void number_voxels_kernel(const VoxelizeArgs<Real> args, const Scratch scratch) {
  const int64_t point = global_thread();
  if (point >= args.count) return;
  const int64_t first = args.point_voxel[point];
  int64_t voxel = -1;
  if (first >= 0) {
    const int64_t cloud = args.cloud_of(point);
    const int64_t earlier = args.offsets ? scratch.firsts[args.offsets[cloud]] : 0;
    const int64_t rank = scratch.firsts[first] - earlier;
    if (rank < args.max_voxels)
      voxel = rank + (scratch.voxels_before == nullptr ? earlier : scratch.voxels_before[cloud]);
    if (voxel >= 0 && first == point) args.locate(point, cloud, args.indices + 4 * voxel);
  }
  args.point_voxel[point] = voxel;
  scratch.voxels[point] = static_cast<uint32_t>(voxel < 0 ? args.count : voxel);
}

// A thread for each position of the sorted points, and one for their end.
__global__ void list_voxels_kernel(int64_t count, const Scratch scratch, int64_t* order,
                                   int64_t* voxel_offsets) {
  const int64_t position = global_thread();
  if (position > count) return;
  const int64_t previous = position == 0 ? int64_t{-1} : scratch.voxels[position - 1];
  const int64_t voxel = position == count ? count : scratch.voxels[position];
  if (position < count) order[position] = scratch.order[position];
  if (voxel == previous) return;
  voxel_offsets[previous + 1] = position;
  if (voxel == count) *scratch.counts = {previous + 1, position};
}

}  // namespace

template <class Real>
VoxelCounts voxelize(Cuda cuda, const VoxelizeArgs<Real>& args) {
  const int64_t count = args.count;
  const unsigned blocks = blocks_for(count + 1, kBlockSize);
  HashTable table(count, args.key_limit());
  auto* slots = cuda.workspace.take<uint64_t>(table.size() + 2 * count + 3);
  table.use(slots);
  Scratch scratch{reinterpret_cast<int64_t*>(slots + table.size())};
  scratch.counts = reinterpret_cast<VoxelCounts*>(scratch.firsts + count + 1);
  scratch.voxels = reinterpret_cast<uint32_t*>(scratch.counts + 1);
  scratch.order = reinterpret_cast<int32_t*>(scratch.voxels + count);

  check(cudaMemsetAsync(slots, 0xff, table.size() * sizeof(uint64_t), cuda.stream));
  insert_points_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, table);
  mark_firsts_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(table, count, args.point_voxel, scratch.firsts);
  primitives::inclusive_sum(cuda, scratch.firsts, count + 1);
  if (args.clouds > 1 && args.max_voxels < count) {
    scratch.voxels_before = cuda.workspace.take<int64_t>(args.clouds + 1);
    cap_clouds_kernel<<<blocks_for(args.clouds + 1, kBlockSize), kBlockSize, 0, cuda.stream>>>(
        args.offsets, args.clouds, args.max_voxels, scratch);
    primitives::inclusive_sum(cuda, scratch.voxels_before, args.clouds + 1);
  }
  number_voxels_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, scratch);
  const auto key_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count)));
  scratch.voxels = primitives::argsort(cuda, scratch.voxels, count, nullptr, key_bits, scratch.order);
  list_voxels_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(count, scratch, args.order, args.voxel_offsets);
  return read_back(cuda, scratch.counts);
}

template VoxelCounts voxelize(Cuda, const VoxelizeArgs<float>&);
template VoxelCounts voxelize(Cuda, const VoxelizeArgs<double>&);

}  // namespace myop::kernels::voxels
