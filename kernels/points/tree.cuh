// A tree of bounding boxes over each cloud, in which a node has a child for each lane of a warp.
#pragma once

#include "kernels/points/curve.cuh"

namespace myop::kernels::points {

// Level 0 holds the leaves, which are runs of 32 points along the curve. The nodes of each level are Tiles.
// A level at which no cloud has more than one is left out.
template <class Real>
struct CloudTrees {
  static constexpr int kMaxLevels = 5;  // for 2^30 points

  Curves<Real> curves;
  const CloudPoint<Real>* points;
  std::array<const BoundingBox<Real>*, kMaxLevels> nodes;
};

MYOP_INLINE constexpr int level_shift(int level) {
  return kWarpShift * (level + 1);
}

// Where one cloud lies in the trees. No memory holds 2^32 leaves.
struct TreeRange {
  uint32_t cloud;
  uint32_t earlier_leaves;  // whole ones
  int32_t length;

  __device__ __forceinline__ TreeRange(int64_t cloud, int64_t start, int32_t length)
      : cloud(static_cast<uint32_t>(cloud)),
        earlier_leaves(static_cast<uint32_t>(start >> kWarpShift)),
        length(length) {}
  template <class Real>
  __device__ __forceinline__ TreeRange(const Clouds<Real>& clouds, int64_t cloud)
      : TreeRange(cloud, clouds.rows.start(cloud), clouds.length(cloud)) {}

  __device__ __forceinline__ uint32_t first(int level) const {
    return first_tile(cloud, earlier_leaves, kWarpShift * level);
  }
  __device__ __forceinline__ int32_t count(int level) const {
    return ((length - 1) >> level_shift(level)) + 1;
  }
  __device__ __forceinline__ bool has_one_node(int level) const { return length <= 1 << level_shift(level); }
};

template <class Real>
CloudTrees<Real> build_trees(Cuda cuda, const Clouds<Real>& clouds);

}  // namespace myop::kernels::points
