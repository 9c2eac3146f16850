// Farthest point sampling in a k-d tree. A pick visits only the nodes in which it can bring a point nearer.
#include <bit>

#include "kernels/common/cpu/parallel.h"
#include "kernels/points/kd_tree.h"

namespace myop::kernels::points {
namespace {

template <class Real>
class Sampler {
 public:
  Sampler(const Clouds<Real>& clouds, int64_t cloud, int64_t count)
      : tree_(clouds, cloud, leaf_size_for(clouds.length(cloud), count, kLeafSize)),
        distances_(tree_.slots()),
        candidates_(tree_.nodes().size()) {
    for (int64_t slot = 0; slot < tree_.slots(); ++slot) {
      distances_[slot] = tree_.index(slot) == kNoPoint ? kSpent : kInfinity<Real>;
    }
    for (auto node = static_cast<int32_t>(candidates_.size()) - 1; node >= 0; --node) {
      const Node& entry = tree_.nodes()[node];
      candidates_[node] =
          entry.right == 0 ? candidate_at(entry, kInfinity<Real>) : candidate_of_children(node);
    }
  }

  // kNoPoint once the points have run out.
  int32_t pick() {
    const Candidate candidate = candidates_[0];
    if (candidate.distance < 0) return kNoPoint;
    distances_[candidate.slot] = kSpent;
    update(0, tree_.position(candidate.slot), candidate.slot);
    return candidate.index;
  }

 private:
  using Node = typename KdTree<Real>::Node;
  using V = Vec<Real>;
  static constexpr int64_t kLeafSize = 16 * V::size();
  static constexpr Real kSpent = -1;  // the distance of a point that has been picked, and of padding

  // A node's farthest point.
  struct Candidate {
    Real distance = kSpent;
    int32_t index = kNoPoint;
    int64_t slot = -1;
  };

  void update(int32_t node, const Position<Real>& centre, int64_t taken) {
    const Node& entry = tree_.nodes()[node];
    if (entry.right == 0) {
      candidates_[node] = candidate_at(entry, bring_nearer(entry, centre));
      return;
    }
    for (const int32_t child : {node + 1, entry.right}) {
      if (tree_.nodes()[child].box.gap2(centre) < candidates_[child].distance ||
          candidates_[child].slot == taken) {
        update(child, centre, taken);
      }
    }
    candidates_[node] = candidate_of_children(node);
  }

  // Returns the maximum distance that remains.
  Real bring_nearer(const Node& leaf, const Position<Real> centre) {
    V farthest(kSpent);
    Real* distances = distances_.data();
    for (int64_t slot = leaf.begin, end = leaf.end; slot < end; slot += V::size()) {
      const V old = V::loadu(distances + slot);
      const V found = tree_.distances(slot, centre);
      const V nearest = V::blendv(old, found, found < old);
      nearest.store(distances + slot);
      farthest = at::vec::clamp_min(farthest, nearest);
    }
    return at::vec::vec_reduce_all<Real>([](const V& a, const V& b) { return at::vec::clamp_min(a, b); },
                                         farthest);
  }

  Candidate candidate_at(const Node& leaf, Real distance) const {
    Candidate candidate;
    if (distance < 0) return candidate;
    for (int64_t first = leaf.begin; first < leaf.end; first += V::size()) {
      for (uint32_t lanes = movemask(V::loadu(distances_.data() + first) == V(distance)); lanes != 0;
           lanes &= lanes - 1) {
        const int64_t slot = first + std::countr_zero(lanes);
        if (tree_.index(slot) < candidate.index) candidate = {distance, tree_.index(slot), slot};
      }
    }
    return candidate;
  }

  Candidate candidate_of_children(int32_t node) const {
    const int32_t right = tree_.nodes()[node].right;
    const Candidate& a = candidates_[node + 1];
    const Candidate& b = candidates_[right];
    const bool second = a.distance == b.distance ? b.index < a.index : b.distance > a.distance;
    return candidates_[second ? right : node + 1];
  }

  KdTree<Real> tree_;
  std::vector<Real> distances_;  // squared, from each slot to the nearest pick
  std::vector<Candidate> candidates_;
};

}  // namespace

template <class Backend, class Real>
void farthest_points(Backend, const Clouds<Real>& clouds, const Ranges& samples, int64_t* picks) {
  parallel_queue(samples.batch, clouds.rows.total * kWorkPerTreePoint, [&](int64_t cloud) {
    const int64_t count = samples.count(cloud);
    if (count == 0) return;
    Sampler<Real> sampler(clouds, cloud, count);
    std::generate_n(picks + samples.start(cloud), count,
                    [&] { return result_index(sampler.pick(), clouds.first_index(cloud)); });
  });
}

template void farthest_points(ThisCpu, const Clouds<float>&, const Ranges&, int64_t*);
template void farthest_points(ThisCpu, const Clouds<double>&, const Ranges&, int64_t*);

}  // namespace myop::kernels::points
