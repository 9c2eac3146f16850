// A k-d tree (Bentley 1975) for the CPU, whose leaves are scanned a vector at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/points/clouds_math.h"

namespace myop::kernels::points {
inline namespace CPU_CAPABILITY {

constexpr int64_t kWorkPerTreePoint = 64;

template <class Real>
class KdTree {
 public:
  static constexpr int64_t kLanes = Vec<Real>::size();

  struct Node {
    BoundingBox<Real> box;
    int32_t right;  // 0 for a leaf. The left child is the next node.
    int64_t begin;  // a leaf's slots, padded to whole vectors with CloudPoint::none()
    int64_t end;
  };

  KdTree() = default;

  // Of the usable points among the cloud's first `limit`.
  KdTree(const Clouds<Real>& clouds, int64_t cloud, int64_t leaf_size, int32_t limit = kNoPoint)
      : leaf_size_(leaf_size) {
    const int32_t length = std::min(clouds.length(cloud), limit);
    const Real* xyz = clouds.points(cloud);
    std::vector<Point> points;
    points.reserve(length);
    for (int32_t i = 0; i < length; ++i) {
      const Point point = Point::read(xyz, i, length);
      if (point.index != kNoPoint) points.push_back(point);
    }
    const auto count = static_cast<int64_t>(points.size());
    for (std::vector<Real>& axis : axes_) axis.reserve(count + count / 2);
    indices_.reserve(count + count / 2);
    add_node(points.data(), count);
    indices_.resize(indices_.size() + Vec<int32_t>::size());  // for a vector that is wider than one of Real
  }

  const std::vector<Node>& nodes() const { return nodes_; }
  int64_t slots() const { return std::ssize(axes_[0]); }
  int32_t index(int64_t slot) const { return indices_[slot]; }
  Position<Real> position(int64_t slot) const { return {axes_[0][slot], axes_[1][slot], axes_[2][slot]}; }

  Vec<Real> coordinates(int64_t slot, int axis) const { return Vec<Real>::loadu(axes_[axis].data() + slot); }

  // Bit i says whether slot + i has a lower index.
  MYOP_INLINE uint32_t indices_below(int64_t slot, int32_t index) const {
    return movemask(at::vec::cast<float>(Vec<int32_t>::loadu(indices_.data() + slot) < Vec<int32_t>(index)));
  }

  // From the points in the slots that start here.
  MYOP_INLINE Vec<Real> distances(int64_t slot, const Position<Real>& to) const {
    const auto along = [&](int axis) { return coordinates(slot, axis) - Vec<Real>(to[axis]); };
    return length2(along(0), along(1), along(2));
  }

 private:
  using Point = CloudPoint<Real>;

  void add_node(Point* points, int64_t count) {
    const size_t node = nodes_.size();
    if (count <= leaf_size_) return add_leaf(points, count);
    nodes_.emplace_back();
    const int64_t left = split(points, count);
    add_node(points, left);
    const auto right = static_cast<int32_t>(nodes_.size());
    add_node(points + left, count - left);
    nodes_[node] = {.box = nodes_[node + 1].box, .right = right};
    nodes_[node].box.add(nodes_[right].box);
  }

  void add_leaf(const Point* points, int64_t count) {
    Node leaf{BoundingBox<Real>::empty(), 0, slots(), slots() + ceil_div(count, kLanes) * kLanes};
    for (int axis = 0; axis < 3; ++axis) axes_[axis].resize(leaf.end, Point::none().at[axis]);
    indices_.resize(leaf.end, kNoPoint);
    for (int64_t i = 0; i < count; ++i) {
      for (int axis = 0; axis < 3; ++axis) axes_[axis][leaf.begin + i] = points[i].at[axis];
      indices_[leaf.begin + i] = points[i].index;
      leaf.box.add(points[i]);
    }
    nodes_.push_back(leaf);
  }

  // Parts the points near the median of their widest axis, and returns how many come first. Equal
  // coordinates part by index, which keeps the tree balanced where points repeat.
  static int64_t split(Point* points, int64_t count) {
    constexpr int kSamples = 15;
    std::array<Point, kSamples> samples;
    BoundingBox<Real> box = BoundingBox<Real>::empty();
    for (int i = 0; i < kSamples; ++i) box.add(samples[i] = points[count * (2 * i + 1) / 2 / kSamples]);
    int axis = 0;
    for (int other = 1; other < 3; ++other) axis = box.side(other) > box.side(axis) ? other : axis;
    const auto before = [axis](const Point& a, const Point& b) {
      return static_cast<int>(a.at[axis] < b.at[axis]) |
             (static_cast<int>(a.at[axis] == b.at[axis]) & static_cast<int>(a.index < b.index));
    };
    std::nth_element(samples.begin(), samples.begin() + kSamples / 2, samples.end(), before);

    // No branch depends on the data: half of them would be mispredicted.
    const Point pivot = samples[kSamples / 2];
    int64_t left = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int goes_left = before(points[i], pivot);
      const Point point = points[i];
      points[i] = points[left];
      points[left] = point;
      left += goes_left;
    }
    if (std::min(left, count - left) > count / 8) return left;
    std::nth_element(points, points + count / 2, points + count, before);
    return count / 2;
  }

  int64_t leaf_size_ = 0;
  std::vector<Node> nodes_;
  std::array<std::vector<Real>, 3> axes_;
  std::vector<int32_t> indices_;
};

// A split costs as much as dozens of scans, so a cloud that gets few visits gets large leaves.
inline int64_t leaf_size_for(int64_t points, int64_t visits, int64_t minimum) {
  constexpr int64_t kVisitsPerLeaf = 24;
  return std::max(minimum, kVisitsPerLeaf * points / visits);
}

// Of each cloud's first `limit` points, for visits(cloud) searches. One that gets none has no tree.
template <class Real>
std::vector<KdTree<Real>> build_trees(const Clouds<Real>& clouds, c10::function_ref<int64_t(int64_t)> visits,
                                      int64_t min_leaf, int32_t limit = kNoPoint) {
  const Ranges& rows = clouds.rows;
  std::vector<KdTree<Real>> trees(rows.batch);
  parallel_queue(
      rows.batch, std::min(rows.total, rows.batch * limit) * kWorkPerTreePoint, [&](int64_t cloud) {
        const int64_t count = visits(cloud);
        if (count == 0) return;
        const int64_t leaf_size = leaf_size_for(std::min(clouds.length(cloud), limit), count, min_leaf);
        trees[cloud] = KdTree<Real>(clouds, cloud, leaf_size, limit);
      });
  return trees;
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::points
