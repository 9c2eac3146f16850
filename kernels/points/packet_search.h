// knn on the CPU for a small k. Nearby queries go through the tree together, one in each lane of a vector,
// and their lists are kept sorted without a branch. One query at a time would mostly wait for mispredictions.
#pragma once

#include <bit>

#include "kernels/points/kd_tree.h"

namespace myop::kernels::points {
inline namespace CPU_CAPABILITY {

class PacketSearch {
 public:
  using V = Vec<float>;
  using Tree = KdTree<float>;
  static constexpr int64_t kMaxNeighbours = 64;

  PacketSearch(const Tree& points, int64_t k) : points_(points), k_(k) {}

  // Answers the queries of one leaf. The other arguments are those of their cloud.
  void answer(const Tree& queries, const Tree::Node& leaf, int32_t first_index, float* dist2,
              int64_t* index) {
    for (int axis = 0; axis < 3; ++axis) {
      const V own = queries.coordinates(leaf.begin, axis);
      centres_[axis] = V::blendv(own, V(queries.position(leaf.begin)[axis]), own.isnan());
      middle_[axis] = leaf.box.low[axis] / 2 + leaf.box.high[axis] / 2;
    }
    std::fill_n(lists_.begin(), k_, pack(V(kInfinity<float>), kNoPoint));
    threshold_ = unpack(lists_[0]);
    visit(0);

    std::array<float, V::size()> distances;
    std::array<int32_t, V::size()> indices;
    for (int64_t place = 0; place < k_; ++place) {
      const Candidates found = unpack(lists_[place]);
      found.distances.store(distances.data());
      found.indices.store(indices.data());
      for (int lane = 0; lane < V::size() && queries.index(leaf.begin + lane) != kNoPoint; ++lane) {
        const int64_t target = queries.index(leaf.begin + lane) * k_ + place;
        dist2[target] = distances[lane];
        index[target] = result_index(indices[lane], first_index);
      }
    }
  }

 private:
  struct Candidates {
    V distances;
    Vec<int32_t> indices;
  };

  // A distance and an index, as the halves of a double that sorts like the pair. Every instruction set has a
  // minimum and a maximum of those. The bias keeps them from being subnormal, which may count as 0.
  using Keys = std::array<Vec<double>, 2>;
  static constexpr int32_t kBias = 1 << 20;

  static MYOP_INLINE Keys pack(const V& distances, int32_t index) {
    using at::vec::cast;
    const auto [low, high] = at::vec::interleave2(
        cast<float>(Vec<int32_t>(index)), cast<float>(cast<int32_t>(distances) + Vec<int32_t>(kBias)));
    return {cast<double>(low), cast<double>(high)};
  }

  static MYOP_INLINE Candidates unpack(const Keys& keys) {
    using at::vec::cast;
    const auto [indices, distances] = at::vec::deinterleave2(cast<float>(keys[0]), cast<float>(keys[1]));
    return {cast<float>(cast<int32_t>(distances) - Vec<int32_t>(kBias)), cast<int32_t>(indices)};
  }

  MYOP_INLINE bool may_be_kept(const BoundingBox<float>& box) const {
    const auto gap = [&](int axis) {
      return centres_[axis] - at::vec::clamp(centres_[axis], V(box.low[axis]), V(box.high[axis]));
    };
    const V gap2 = length2(gap(0), gap(1), gap(2));
    const V earlier = at::vec::cast<float>(Vec<int32_t>(box.min_index) < threshold_.indices);
    return movemask((gap2 < threshold_.distances) | ((gap2 == threshold_.distances) & earlier)) != 0;
  }

  void visit(int32_t node) {
    const Tree::Node& entry = points_.nodes()[node];
    if (entry.right == 0) return scan(entry);
    const std::array children{node + 1, entry.right};
    const auto rank = [&](int side) {
      const BoundingBox<float>& box = points_.nodes()[children[side]].box;
      return uint64_t{std::bit_cast<uint32_t>(box.gap2(middle_))} << 32 |
             static_cast<uint32_t>(box.min_index);
    };
    const auto first = static_cast<size_t>(rank(1) < rank(0));
    for (const int32_t child : {children[first], children[1 - first]}) {
      if (may_be_kept(points_.nodes()[child].box)) visit(child);
    }
  }

  void scan(const Tree::Node& leaf) {
    std::array<Keys, V::size()> may_qualify;
    for (int64_t first = leaf.begin; first < leaf.end; first += V::size()) {
      int count = 0;
      for (int64_t slot = first; slot < first + V::size(); ++slot) {
        const Position<float> point = points_.position(slot);
        const V distances = distance2(Position<V>{V(point[0]), V(point[1]), V(point[2])}, centres_);
        may_qualify[count] = pack(distances, points_.index(slot));
        count += static_cast<int>(movemask(distances <= threshold_.distances) != 0);
      }
      // Each place keeps the lesser of its key and a newcomer's, and hands the greater on to the next.
      for (int64_t place = 0; place < k_; ++place) {
        Keys kept = lists_[place];
        for (int i = 0; i < count; ++i) {
          for (size_t half = 0; half < kept.size(); ++half) {
            const Vec<double> newcomer = may_qualify[i][half];
            may_qualify[i][half] = at::vec::clamp_min(newcomer, kept[half]);
            kept[half] = at::vec::clamp_max(newcomer, kept[half]);
          }
        }
        lists_[place] = kept;
      }
      threshold_ = unpack(lists_[k_ - 1]);
    }
  }

  Position<V> centres_;
  Candidates threshold_;
  std::array<Keys, kMaxNeighbours> lists_;
  Position<float> middle_{};
  const Tree& points_;
  int64_t k_;
};

// Queries that are few for the cloud lie too far apart to share much.
inline bool suits_packets(const SearchArgs<float>& args) {
  constexpr int64_t kMaxPointsPerNeighbour = 4;
  return args.k <= PacketSearch::kMaxNeighbours && args.queries.size <= (1 << 30) &&
         args.queries.total * args.k * kMaxPointsPerNeighbour >= args.clouds.rows.total;
}

inline void nearest_in_packets(const SearchArgs<float>& args, float* dist2) {
  constexpr int64_t kMinLeaf = 48;
  constexpr int64_t kNodesPerTask = 64;
  constexpr int64_t kWorkPerQuery = 256;
  const Ranges& rows = args.queries;
  const auto points = build_trees(
      args.clouds, [&](int64_t cloud) { return rows.count(cloud); }, kMinLeaf);
  const auto queries = build_trees<float>(
      {rows, args.xyz, {}}, [](int64_t) { return INT64_MAX; }, Vec<float>::size());

  // The trees leave out the queries that are not finite.
  for (int64_t row = 0; row < rows.total; ++row) {
    if (is_finite(position_at(args.xyz, row))) continue;
    std::fill_n(dist2 + row * args.k, args.k, kInfinity<float>);
    std::fill_n(args.index + row * args.k, args.k, -1);
  }

  std::vector<std::array<int64_t, 2>> tasks;
  for (int64_t cloud = 0; cloud < rows.batch; ++cloud) {
    for (int64_t first = 0; first < std::ssize(queries[cloud].nodes()); first += kNodesPerTask)
      tasks.push_back({cloud, first});
  }
  parallel_queue(std::ssize(tasks), rows.total * kWorkPerQuery, [&](int64_t task) {
    const auto [cloud, first] = tasks[task];
    const int64_t start = rows.start(cloud) * args.k;
    const auto& nodes = queries[cloud].nodes();
    PacketSearch search(points[cloud], args.k);
    for (int64_t node = first; node < std::min(first + kNodesPerTask, std::ssize(nodes)); ++node) {
      if (nodes[node].begin < nodes[node].end)
        search.answer(queries[cloud], nodes[node], args.clouds.first_index(cloud), dist2 + start,
                      args.index + start);
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::points
