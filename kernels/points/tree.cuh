// A tree of bounding boxes over each cloud, in which a node has a child for each lane of a warp.
#pragma once

#include "kernels/points/curve.cuh"

namespace myop::kernels::points {

// Level 0 holds the leaves, which are runs of 32 points along the curve. The top level has up to 32 nodes.
template <class Real>
struct CloudTrees {
  static constexpr int kMaxLevels = 5;  // for 2^30 points

  int levels = 0;  // none if the clouds are to be scanned
  std::array<int32_t, kMaxLevels> counts{};
  std::array<const BoundingBox<Real>*, kMaxLevels> nodes{};  // [batch, count]
  const CloudPoint<Real>* points = nullptr;                  // [batch, 32 * leaves]
};

template <class Real>
CloudTrees<Real> build_trees(Cuda cuda, const Clouds<Real>& clouds);

}  // namespace myop::kernels::points
