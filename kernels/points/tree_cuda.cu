#include "kernels/points/tree.cuh"

namespace myop::kernels::points {
namespace {

// A warp for each node. Its children are points or boxes.
template <class Real, class Child>
__global__ void bound_nodes_kernel(int64_t batch, const Child* children, int32_t child_count,
                                   AnyDivisor count, BoundingBox<Real>* nodes) {
  const int64_t node = global_thread() / kWarpSize;
  const int64_t cloud = count.divide(node);
  if (cloud >= batch) return;
  const int64_t child = (node - cloud * count.value) * kWarpSize + lane_id();
  BoundingBox<Real> box = BoundingBox<Real>::empty();
  if (child < child_count) box.add(Child(children[cloud * child_count + child]));
  box = warp_bounding_box(box);
  if (lane_id() == 0) nodes[node] = box;
}

}  // namespace

template <class Real>
CloudTrees<Real> build_trees(Cuda cuda, const Clouds<Real>& clouds) {
  CloudTrees<Real> trees;
  const auto add_level = [&](const auto* children, int32_t child_count) {
    const int32_t count = ceil_div(child_count, kWarpSize);
    auto* nodes = cuda.workspace.take<BoundingBox<Real>>(clouds.batch * count);
    bound_nodes_kernel<<<blocks_for(clouds.batch * count * kWarpSize, kBlockSize), kBlockSize, 0,
                         cuda.stream>>>(clouds.batch, children, child_count, AnyDivisor(count), nodes);
    trees.counts[trees.levels] = count;
    trees.nodes[trees.levels++] = nodes;
  };
  const int32_t padded_size = ceil_div(clouds.size, kWarpSize) * kWarpSize;
  trees.points = sort_along_curve(cuda, clouds, padded_size);
  add_level(trees.points, padded_size);
  while (trees.counts[trees.levels - 1] > kWarpSize) {
    add_level(trees.nodes[trees.levels - 1], trees.counts[trees.levels - 1]);
  }
  return trees;
}

template CloudTrees<float> build_trees(Cuda, const Clouds<float>&);
template CloudTrees<double> build_trees(Cuda, const Clouds<double>&);

}  // namespace myop::kernels::points
