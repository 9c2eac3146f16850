// Groups points by the cell of a grid that they fall in.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/indices.h"

namespace myop::kernels::voxels {

constexpr uint64_t kNoKey = UINT64_MAX;

template <class Real>
struct VoxelizeArgs {
  const Real* points;  // [count, stride]
  int64_t count;
  int64_t stride;
  std::array<Real, 3> minimum;
  std::array<Real, 3> voxel_size;
  std::array<int64_t, 3> cells;
  Indices offsets;  // absent for one cloud
  int64_t clouds;
  int64_t max_voxels;  // of each
  // With room for a voxel for each point.
  int32_t* indices;
  int64_t* point_voxel;
  int64_t* order;
  int64_t* voxel_offsets;

  MYOP_INLINE uint64_t key_limit() const { return clouds * cells[0] * cells[1] * cells[2]; }
  MYOP_INLINE int64_t cloud_of(int64_t point) const {
    return offsets ? find_segment(offsets, clouds, point) : 0;
  }

  // Writes the point's (cloud, z, y, x), and returns its key or kNoKey.
  MYOP_INLINE uint64_t locate(int64_t point, int64_t cloud, int32_t* index) const {
    uint64_t key = cloud;
    index[0] = static_cast<int32_t>(cloud);
    MYOP_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      const Real cell = (points[point * stride + axis] - minimum[axis]) / voxel_size[axis];
      if (!(cell >= 0 && cell < Real{0x1p31}) || static_cast<int32_t>(cell) >= cells[axis]) return kNoKey;
      index[3 - axis] = static_cast<int32_t>(cell);
      key = key * cells[axis] + index[3 - axis];
    }
    return key;
  }

  MYOP_INLINE uint64_t key_of(int64_t point) const {
    std::array<int32_t, 4> index;
    return locate(point, cloud_of(point), index.data());
  }
};

struct VoxelCounts {
  int64_t voxels;
  int64_t points;  // that were kept
};

template <class Real>
VoxelCounts voxelize(AnyCpu cpu, const VoxelizeArgs<Real>& args);

// It waits for the stream.
template <class Real>
VoxelCounts voxelize(Cuda cuda, const VoxelizeArgs<Real>& args);

}  // namespace myop::kernels::voxels
