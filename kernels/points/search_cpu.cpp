// knn and ball_query are one search of a k-d tree, for the k first points under a rule that ranks them.
#include <bit>
#include <utility>

#include "kernels/common/cpu/parallel.h"
#include "kernels/points/kd_tree.h"
#include "kernels/points/packet_search.h"

namespace myop::kernels::points {
namespace {

// A rule's rank never falls when the distance or the index grows. So the rank of a box's gap and minimum
// index bounds that of all its points. `may_qualify` says which of a vector's points might come before the
// threshold.
template <class Real>
struct Nearest {
  using Key = std::pair<Real, int32_t>;
  Real* dist2;

  static Key rank(Real distance, int32_t index) { return {distance, index}; }
  static uint32_t may_qualify(const KdTree<Real>&, int64_t, const Vec<Real>& distances,
                              const Key& threshold) {
    return movemask(distances <= Vec<Real>(threshold.first));
  }
  int32_t store(int64_t place, const Key& key) const {
    dist2[place] = key.first;
    return key.second;
  }
};

template <class Real>
struct InBall {
  using Key = int32_t;
  Real radius2;

  Key rank(Real distance, int32_t index) const { return distance < radius2 ? index : kNoPoint; }
  uint32_t may_qualify(const KdTree<Real>& tree, int64_t slot, const Vec<Real>& distances,
                       Key threshold) const {
    return movemask(distances < Vec<Real>(radius2)) & tree.indices_below(slot, threshold);
  }
  static int32_t store(int64_t, Key key) { return key; }
};

// The first of the keys that it has been given, padded with `none`. A few are kept sorted. Many pile up in no
// order, and are thinned out now and then.
template <class Key>
class TopK {
 public:
  TopK(int64_t size, Key none)
      : size_(size), keys_(size > kMaxSorted ? size + size / 2 : size), none_(std::move(none)) {}

  void clear() {
    count_ = 0;
    threshold_ = none_;
  }

  // What a key has to come before.
  const Key& threshold() const { return threshold_; }

  MYOP_INLINE void add(Key key) {
    Key* keys = keys_.data();
    const int64_t size = size_;
    if (size > kMaxSorted) [[unlikely]]
      return pile_up(key);
    int64_t place = count_ < size ? count_++ : size - 1;
    for (; place > 0 && key < keys[place - 1]; --place) keys[place] = keys[place - 1];
    keys[place] = key;
    if (count_ == size) threshold_ = keys[size - 1];
  }

  // It ends a search.
  void sort() {
    if (size_ <= kMaxSorted) return;
    if (count_ > size_) thin_out();
    std::sort(keys_.begin(), keys_.begin() + count_);
  }
  const Key& operator[](int64_t place) const { return place < count_ ? keys_[place] : none_; }

 private:
  static constexpr int64_t kMaxSorted = 64;

  void pile_up(Key key) {
    keys_[count_++] = key;
    if (count_ == std::ssize(keys_)) thin_out();
  }

  void thin_out() {
    std::nth_element(keys_.begin(), keys_.begin() + size_ - 1, keys_.begin() + count_);
    count_ = size_;
    threshold_ = keys_[size_ - 1];
  }

  int64_t size_;
  std::vector<Key> keys_;
  Key none_;
  Key threshold_ = none_;
  int64_t count_ = 0;
};

template <class Real, class Rule>
class Search {
 public:
  Search(const SearchArgs<Real>& args, int64_t cloud, const KdTree<Real>& tree, Rule rule)
      : args_(args),
        tree_(tree),
        rule_(rule),
        list_(std::clamp<int64_t>(args.clouds.length(cloud), 1, args.k),
              rule.rank(kInfinity<Real>, kNoPoint)),
        first_index_(args.clouds.first_index(cloud)) {}

  void answer(int64_t row) {
    centre_ = position_at(args_.xyz, row);
    list_.clear();
    if (is_finite(centre_)) visit(0);
    list_.sort();
    for (int64_t i = 0; i < args_.k; ++i) {
      const int32_t index = rule_.store(row * args_.k + i, list_[i]);
      args_.index[row * args_.k + i] = result_index(index, first_index_);
    }
  }

 private:
  using Key = typename Rule::Key;

  Key bound(int32_t node) const {
    const BoundingBox<Real>& box = tree_.nodes()[node].box;
    return rule_.rank(box.gap2(centre_), box.min_index);
  }

  void visit(int32_t node) {
    while (tree_.nodes()[node].right != 0) {
      const std::array children{node + 1, tree_.nodes()[node].right};
      const std::array bounds{bound(children[0]), bound(children[1])};
      const auto first = static_cast<size_t>(bounds[1] < bounds[0]);
      if (bounds[1 - first] < list_.threshold()) {
        visit(children[first]);
        if (!(bounds[1 - first] < list_.threshold())) return;
        node = children[1 - first];
      } else {
        if (!(bounds[first] < list_.threshold())) return;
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
      for (uint32_t lanes = rule_.may_qualify(tree_, first, found, list_.threshold()); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        const Key key = rule_.rank(distances[lane], tree_.index(first + lane));
        if (key < list_.threshold()) list_.add(key);
      }
    }
  }

  const SearchArgs<Real>& args_;
  const KdTree<Real>& tree_;
  Rule rule_;
  TopK<Key> list_;
  int32_t first_index_;
  Position<Real> centre_{};
};

// Answers the rows for which is_open(row) holds, in the clouds that have a tree.
template <class Real, class Rule, class IsOpen>
void search(const SearchArgs<Real>& args, const std::vector<KdTree<Real>>& trees, Rule rule,
            const IsOpen& is_open) {
  constexpr int64_t kMaxQueriesPerTask = 64;
  constexpr int64_t kMinTasks = 64;
  const Ranges& rows = args.queries;
  const int64_t work_per_query = 512 + 32 * std::min(args.k, args.clouds.rows.size);
  const int64_t queries_per_task = std::min(ceil_div(rows.total, kMinTasks), kMaxQueriesPerTask);
  parallel_queue(ceil_div(rows.total, queries_per_task), rows.total * work_per_query, [&](int64_t task) {
    const int64_t end = std::min((task + 1) * queries_per_task, rows.total);
    for (int64_t row = task * queries_per_task; row < end;) {
      const int64_t cloud = rows.cloud_of(row);
      Search<Real, Rule> search(args, cloud, trees[cloud], rule);
      for (const int64_t stop = std::min(end, rows.start(cloud + 1)); row < stop; ++row) {
        if (!trees[cloud].nodes().empty() && is_open(row)) search.answer(row);
      }
    }
  });
}

constexpr auto kEveryRow = [](int64_t) { return true; };

}  // namespace

template <class Backend, class Real>
void nearest_points(Backend, const SearchArgs<Real>& args, Real* dist2) {
  constexpr int64_t kMinLeaf = 32;
  if constexpr (std::is_same_v<Real, float>) {
    if (suits_packets(args)) return nearest_in_packets(args, dist2);
  }
  const auto queries = [&](int64_t cloud) { return args.queries.count(cloud); };
  search(args, build_trees(args.clouds, queries, kMinLeaf), Nearest<Real>{dist2}, kEveryRow);
}

template <class Backend, class Real>
void points_in_balls(Backend, const SearchArgs<Real>& args, Real radius2) {
  constexpr int64_t kMinLeaf = 128;
  constexpr int64_t kPrefixPerNeighbour = 16;
  constexpr int32_t kGrowth = 8;
  const Clouds<Real>& clouds = args.clouds;
  const Ranges& rows = args.queries;
  const auto size = static_cast<int32_t>(clouds.rows.size);
  const InBall<Real> rule{radius2};

  // A search looks into most of a ball, but one that holds many points is filled by the cloud's first. So the
  // balls that are still open are tried on longer and longer prefixes, of which the first needs no tree.
  const int64_t enough = std::max(kPrefixPerNeighbour * args.k, clouds.rows.total / rows.total);
  int32_t prefix = 2 * enough >= size ? size : static_cast<int32_t>(enough);
  search(args,
         build_trees(
             clouds, [&](int64_t cloud) { return rows.count(cloud); }, prefix, prefix),
         rule, kEveryRow);
  const auto is_open = [&](int64_t row) { return args.index[(row + 1) * args.k - 1] < 0; };
  while (prefix < size) {
    const auto open_balls = [&, searched = prefix](int64_t cloud) {
      int64_t open = 0;
      if (clouds.length(cloud) <= searched) return open;
      for (int64_t row = rows.start(cloud), end = rows.start(cloud + 1); row < end; ++row)
        open += is_open(row);
      return open;
    };
    int32_t longer = size;
    while (longer / kGrowth / kGrowth >= prefix) longer /= kGrowth;
    prefix = longer;
    search(args, build_trees(clouds, open_balls, kMinLeaf, prefix), rule, is_open);
  }
}

template <class Backend, class Real>
void knn_backward(Backend, const KnnBackwardArgs<Real>& args) {
  parallel_for(args.batch * args.queries, 8 * args.k, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) knn_backward_of(args, query);
  });
}

template void nearest_points(ThisCpu, const SearchArgs<float>&, float*);
template void nearest_points(ThisCpu, const SearchArgs<double>&, double*);
template void points_in_balls(ThisCpu, const SearchArgs<float>&, float);
template void points_in_balls(ThisCpu, const SearchArgs<double>&, double);
template void knn_backward(ThisCpu, const KnnBackwardArgs<float>&);
template void knn_backward(ThisCpu, const KnnBackwardArgs<double>&);

}  // namespace myop::kernels::points
