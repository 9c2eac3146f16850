// knn and ball_query are one search of a k-d tree, for the k first points under a rule that ranks them.
#include <bit>
#include <utility>

#include "kernels/common/parallel.h"
#include "kernels/points/kd_tree.h"

namespace myop::kernels {
namespace {

// A rule's rank never falls when the distance or the index grows. So the rank of a region's gap and least
// index bounds that of all its points. `hopeful` says which of some distances might come before the bar.
template <class Real>
struct Nearest {
  using Key = std::pair<Real, int32_t>;
  Real* dist2;

  static Key rank(Real distance, int32_t index) { return {distance, index}; }
  static Vec<Real> hopeful(const Vec<Real>& distances, const Key& bar) {
    return distances <= Vec<Real>(bar.first);
  }
  int32_t store(int64_t place, const Key& key) const {
    dist2[place] = key.first;
    return key.second;
  }
};

// The bits of a distance sort like it, so here one comparison does.
template <>
struct Nearest<float> {
  using Key = uint64_t;
  float* dist2;

  static Key rank(float distance, int32_t index) {
    return Key{std::bit_cast<uint32_t>(distance)} << 32 | static_cast<uint32_t>(index);
  }
  static float distance_in(Key key) { return std::bit_cast<float>(static_cast<uint32_t>(key >> 32)); }
  static Vec<float> hopeful(const Vec<float>& distances, Key bar) {
    return distances <= Vec<float>(distance_in(bar));
  }
  int32_t store(int64_t place, Key key) const {
    dist2[place] = distance_in(key);
    return static_cast<int32_t>(key);
  }
};

template <class Real>
struct InBall {
  using Key = int32_t;
  Real radius2;

  Key rank(Real distance, int32_t index) const { return distance < radius2 ? index : kNoPoint; }
  Vec<Real> hopeful(const Vec<Real>& distances, Key) const { return distances < Vec<Real>(radius2); }
  static int32_t store(int64_t, Key key) { return key; }
};

// The first of the keys that it has been given, padded with `none`: sorted if they are few, or else a heap.
template <class Key>
class Shortlist {
 public:
  Shortlist(int64_t size, Key none) : keys_(size), none_(none) {}

  void clear() {
    count_ = 0;
    bar_ = none_;
  }

  // What a key has to come before.
  const Key& bar() const { return bar_; }

  MYOP_INLINE void add(Key key) {
    Key* keys = keys_.data();
    const int64_t size = std::ssize(keys_);
    if (size > kLongestSorted) return add_to_heap(key);
    int64_t place = count_ < size ? count_++ : size - 1;
    for (; place > 0 && key < keys[place - 1]; --place) keys[place] = keys[place - 1];
    keys[place] = key;
    if (count_ == size) bar_ = keys[size - 1];
  }

  // It ends a search.
  void sort() {
    if (std::ssize(keys_) > kLongestSorted) std::sort(keys_.begin(), keys_.begin() + count_);
  }
  const Key& operator[](int64_t place) const { return place < count_ ? keys_[place] : none_; }

 private:
  static constexpr int64_t kLongestSorted = 64;

  void add_to_heap(Key key) {
    if (count_ == std::ssize(keys_)) std::pop_heap(keys_.begin(), keys_.begin() + count_--);
    keys_[count_++] = key;
    std::push_heap(keys_.begin(), keys_.begin() + count_);
    if (count_ == std::ssize(keys_)) bar_ = keys_.front();
  }

  std::vector<Key> keys_;
  Key none_;
  Key bar_ = none_;
  int64_t count_ = 0;
};

template <class Real, class Rule>
class Search {
 public:
  Search(const SearchArgs<Real>& args, const KdTree<Real>& tree, Rule rule)
      : args_(args),
        tree_(tree),
        rule_(rule),
        list_(std::min<int64_t>(args.k, args.clouds.size), rule.rank(kFarAway<Real>, kNoPoint)) {}

  void answer(int64_t row) {
    centre_ = position_at(args_.xyz, row);
    list_.clear();
    if (is_finite(centre_)) visit(0);
    list_.sort();
    for (int64_t i = 0; i < args_.k; ++i) {
      const int32_t index = rule_.store(row * args_.k + i, list_[i]);
      args_.index[row * args_.k + i] = index == kNoPoint ? -1 : index;
    }
  }

 private:
  using Key = typename Rule::Key;

  Key bound(int32_t node) const {
    const Region<Real>& region = tree_.nodes()[node].region;
    return rule_.rank(region.gap2(centre_), region.least_index);
  }

  void visit(int32_t node) {
    while (tree_.nodes()[node].right != 0) {
      const std::array children{node + 1, tree_.nodes()[node].right};
      const std::array bounds{bound(children[0]), bound(children[1])};
      const auto first = static_cast<size_t>(bounds[1] < bounds[0]);
      if (bounds[1 - first] < list_.bar()) {
        visit(children[first]);
        if (!(bounds[1 - first] < list_.bar())) return;
        node = children[1 - first];
      } else {
        if (!(bounds[first] < list_.bar())) return;
        node = children[first];
      }
    }
    scan(tree_.nodes()[node]);
  }

  MYOP_INLINE void scan(const typename KdTree<Real>::Node& leaf) {
    std::array<Real, Vec<Real>::size()> distances;
    for (int64_t first = leaf.begin; first < leaf.end; first += Vec<Real>::size()) {
      const Vec<Real> found = tree_.distances(first, centre_);
      found.store(distances.data());
      for (uint32_t lanes = lanes_where(rule_.hopeful(found, list_.bar())); lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        const Key key = rule_.rank(distances[lane], tree_.index(first + lane));
        if (key < list_.bar()) list_.add(key);
      }
    }
  }

  const SearchArgs<Real>& args_;
  const KdTree<Real>& tree_;
  Rule rule_;
  Shortlist<Key> list_;
  Position<Real> centre_{};
};

template <class Real, class Rule>
void search(const SearchArgs<Real>& args, Rule rule, int64_t leaf_size) {
  constexpr int64_t kWorkPerPoint = 64;
  constexpr int64_t kWorkPerQuery = 512;
  constexpr int64_t kQueriesPerTask = 128;
  const Clouds<Real>& clouds = args.clouds;
  std::vector<KdTree<Real>> trees(clouds.batch);
  parallel_queue(clouds.batch, clouds.batch * clouds.size * kWorkPerPoint,
                 [&](int64_t cloud) { trees[cloud] = KdTree<Real>(clouds, cloud, args.queries, leaf_size); });

  const int64_t tasks = ceil_div(args.queries, kQueriesPerTask);
  parallel_queue(clouds.batch * tasks, clouds.batch * args.queries * kWorkPerQuery, [&](int64_t task) {
    const int64_t cloud = task / tasks;
    const int64_t first = task % tasks * kQueriesPerTask;
    Search<Real, Rule> search(args, trees[cloud], rule);
    for (int64_t query = first; query < std::min(first + kQueriesPerTask, args.queries); ++query) {
      search.answer(cloud * args.queries + query);
    }
  });
}

}  // namespace

template <class Backend, class Real>
void nearest_points(Backend, const SearchArgs<Real>& args, Real* dist2, Workspace&) {
  search(args, Nearest<Real>{dist2}, /*leaf_size=*/32);
}

template <class Backend, class Real>
void points_in_balls(Backend, const SearchArgs<Real>& args, Real radius2, Workspace&) {
  search(args, InBall<Real>{radius2}, /*leaf_size=*/128);
}

template <class Backend, class Real>
void knn_backward(Backend, const KnnBackwardArgs<Real>& args) {
  parallel_for(args.batch * args.queries, 8 * args.k, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) knn_backward_of(args, query);
  });
}

template void nearest_points(ThisCpu, const SearchArgs<float>&, float*, Workspace&);
template void nearest_points(ThisCpu, const SearchArgs<double>&, double*, Workspace&);
template void points_in_balls(ThisCpu, const SearchArgs<float>&, float, Workspace&);
template void points_in_balls(ThisCpu, const SearchArgs<double>&, double, Workspace&);
template void knn_backward(ThisCpu, const KnnBackwardArgs<float>&);
template void knn_backward(ThisCpu, const KnnBackwardArgs<double>&);

}  // namespace myop::kernels
