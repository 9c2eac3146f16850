#include "kernels/voxels/voxelize.h"

#include <numeric>
#include <utility>

#include "kernels/common/cpu/parallel.h"
#include "kernels/primitives/hash_table.h"

namespace myop::kernels::voxels {

template <class Real>
VoxelCounts voxelize(AnyCpu cpu, const VoxelizeArgs<Real>& args) {
  auto* keys = cpu.workspace.take<uint64_t>(args.count);
  parallel_for(args.count, 16, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) keys[point] = args.key_of(point);
  });

  // The table holds only the voxels that are kept.
  const int64_t max_voxels = std::min(args.count, args.clouds * args.max_voxels);
  primitives::HashTable table(max_voxels, args.key_limit());
  auto* slots = cpu.workspace.take<uint64_t>(table.size() + max_voxels);
  uint64_t* voxel_keys = std::fill_n(slots, table.size(), primitives::HashTable::kEmpty);
  table.use(slots);
  const auto key_of = [=](int32_t voxel) { return voxel_keys[voxel]; };

  int32_t voxels = 0;
  int32_t voxel = -1;
  uint64_t last_key = kNoKey;
  int64_t* ends = args.voxel_offsets + 1;
  for (int64_t cloud = 0, point = 0; cloud < args.clouds; ++cloud) {
    const int64_t limit = voxels + args.max_voxels;
    for (const int64_t end = args.offsets ? args.offsets[cloud + 1] : args.count; point < end; ++point) {
      const uint64_t key = keys[point];
      // A sweep's next point is often in the same voxel.
      if (std::exchange(last_key, key) != key) voxel = key == kNoKey ? -1 : table.find(key, key_of);
      if (voxel < 0 && key != kNoKey && voxels < limit) {
        voxel = voxels++;
        voxel_keys[voxel] = key;
        table.insert(key, voxel, key_of);
        args.locate(point, cloud, args.indices + int64_t{4} * voxel);
        ends[voxel] = 0;
      }
      args.point_voxel[point] = voxel;
      if (voxel >= 0) ++ends[voxel];
    }
  }

  // A counting sort, which moves each voxel's start to its end.
  std::exclusive_scan(ends, ends + voxels, ends, int64_t{0});
  for (int64_t point = 0; point < args.count; ++point) {
    if (args.point_voxel[point] >= 0) args.order[ends[args.point_voxel[point]]++] = point;
  }
  args.voxel_offsets[0] = 0;
  return {voxels, args.voxel_offsets[voxels]};
}

template VoxelCounts voxelize(AnyCpu, const VoxelizeArgs<float>&);
template VoxelCounts voxelize(AnyCpu, const VoxelizeArgs<double>&);

}  // namespace myop::kernels::voxels
