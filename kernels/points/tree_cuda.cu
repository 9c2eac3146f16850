#include "kernels/points/tree.cuh"

namespace myop::kernels::points {
namespace {

// A warp for each node.
template <class Real>
__global__ void bound_nodes_kernel(Tiles tiles, int level, const BoundingBox<Real>* children,
                                   BoundingBox<Real>* nodes) {
  const int64_t node = global_thread() / kWarpSize;
  const Tile tile = tiles[node];
  if (tile.is_empty()) return;
  const TreeRange range{tile.cloud, tile.start, static_cast<int32_t>(tile.count)};
  const int64_t child = (tile.first >> level_shift(level - 1)) + lane_id();
  BoundingBox<Real> box = BoundingBox<Real>::empty();
  if (child < range.count(level - 1)) box = children[range.first(level - 1) + child];
  box = warp_bounding_box(box);
  if (lane_id() == 0) nodes[node] = box;
}

}  // namespace

template <class Real>
CloudTrees<Real> build_trees(Cuda cuda, const Clouds<Real>& clouds) {
  CloudTrees<Real> trees{.curves = sort_along_curves(cuda, clouds)};
  for (int level = 0; level == 0 || clouds.rows.size > int64_t{1} << level_shift(level); ++level) {
    const Tiles tiles(clouds.rows, level_shift(level));
    auto* nodes = cuda.workspace.take<BoundingBox<Real>>(tiles.count());
    trees.nodes[level] = nodes;
    if (level == 0) {
      trees.points = gather_along_curves(cuda, clouds, trees.curves, nodes);
    } else {
      bound_nodes_kernel<<<tiles.blocks(kWarpSize), kBlockSize, 0, cuda.stream>>>(
          tiles, level, trees.nodes[level - 1], nodes);
    }
  }
  return trees;
}

template CloudTrees<float> build_trees(Cuda, const Clouds<float>&);
template CloudTrees<double> build_trees(Cuda, const Clouds<double>&);

}  // namespace myop::kernels::points
