#include "kernels/points/tree.cuh"

namespace myop::kernels {
namespace {

// A warp for each node. Its children are points or regions.
template <class Real, class Child>
__global__ void bound_nodes_kernel(int64_t batch, const Child* children, int32_t child_count,
                                   AnyDivisor count, Region<Real>* nodes) {
  const int64_t node = global_thread() / kWarpSize;
  const int64_t cloud = count.divide(node);
  if (cloud >= batch) return;
  const int64_t child = (node - cloud * count.value) * kWarpSize + this_lane();
  Region<Real> region = Region<Real>::empty();
  if (child < child_count) region.add(Child(children[cloud * child_count + child]));
  region = warp_region(region);
  if (this_lane() == 0) nodes[node] = region;
}

}  // namespace

template <class Real>
CloudTrees<Real> build_trees(Cuda cuda, const Clouds<Real>& clouds, Workspace& workspace) {
  CloudTrees<Real> trees;
  const auto add_level = [&](const auto* children, int32_t child_count) {
    const int32_t count = ceil_div(child_count, kWarpSize);
    auto* nodes = workspace.take<Region<Real>>(clouds.batch * count);
    bound_nodes_kernel<<<blocks_for(clouds.batch * count * kWarpSize, kBlockSize), kBlockSize, 0,
                         cuda.stream>>>(clouds.batch, children, child_count, AnyDivisor(count), nodes);
    trees.counts[trees.levels] = count;
    trees.nodes[trees.levels++] = nodes;
  };
  const int32_t padded_size = ceil_div(clouds.size, kWarpSize) * kWarpSize;
  trees.points = sort_along_curve(cuda, clouds, padded_size, workspace);
  add_level(trees.points, padded_size);
  while (trees.counts[trees.levels - 1] > kWarpSize) {
    add_level(trees.nodes[trees.levels - 1], trees.counts[trees.levels - 1]);
  }
  return trees;
}

template CloudTrees<float> build_trees(Cuda, const Clouds<float>&, Workspace&);
template CloudTrees<double> build_trees(Cuda, const Clouds<double>&, Workspace&);

}  // namespace myop::kernels
