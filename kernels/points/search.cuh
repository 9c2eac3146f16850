// knn and ball_query are one search, for the k first points under a rule that ranks them.
#pragma once

#include "kernels/points/top_k.cuh"
#include "kernels/points/tree.cuh"

namespace myop::kernels::points {

// A rule's rank never falls when the distance or the index grows. So the rank of a box's gap and minimum
// index bounds that of all its points, and ties prune as well as distances do where points repeat.
template <class Real>
struct Nearest {
  using Key = DistanceRank<Real>;
  Real* dist2;

  __device__ bool skips(const Ranges&, int64_t) const { return false; }
  __device__ Key rank(Real distance, int32_t index) const { return nearest_first(distance, index); }
  __device__ void store(int64_t place, const Key& key) const { dist2[place] = distance_in(key); }
};

template <class Real>
struct InBall {
  using Key = Rank<1>;
  Real radius2;
  int32_t min_size;  // smaller clouds are left to another kernel

  __device__ bool skips(const Ranges& rows, int64_t cloud) const {
    return min_size > 0 && rows.count(cloud) < min_size;
  }
  __device__ Key rank(Real distance, int32_t index) const {
    return {{static_cast<uint32_t>(distance < radius2 ? index : kNoPoint)}};
  }
  __device__ void store(int64_t, const Key&) const {}
};

// One warp's search for a query. It finds up to 32 points in a pass, and the next pass resumes after them.
template <class Real, class Rule>
class Search {
  using Key = typename Rule::Key;

 public:
  // The tile is one query.
  __device__ Search(const SearchArgs<Real>& args, Rule rule, const Tile& tile)
      : args_(args),
        rule_(rule),
        range_(args.clouds, tile.cloud),
        row_(tile.start + tile.first),
        centre_(position_at(args.xyz, row_)) {}

  __device__ int64_t row() const { return row_; }

  // `pass` offers the candidates, by one of the functions below. keep(j, key) gets the j-th best.
  template <class Pass, class Keep>
  __device__ __forceinline__ void find(const Pass& pass, const Keep& keep) {
    bool more = is_finite(centre_) && range_.length > 0;
    for (int64_t first = 0; first < args_.k; first += kWarpSize) {
      const int size = static_cast<int>(min(args_.k - first, int64_t{kWarpSize}));
      list_ = {size, none()};
      if (more) pass();
      if (lane_id() < size) keep(first + lane_id(), list_.own());
      resumed_ = true;
      reached_ = list_.threshold();
      more = reached_ < none();
    }
  }

  template <class Pass>
  __device__ __forceinline__ void find_results(const Pass& pass) {
    find(pass, [&](int64_t j, const Key& key) {
      args_.index[row_ * args_.k + j] = result_index(key.index(), args_.clouds.first_index(range_.cloud));
      rule_.store(row_ * args_.k + j, key);
    });
  }

  // Visits the children at kLevel of a node, the most promising first. Above the top there is one child.
  template <int kLevel = CloudTrees<Real>::kMaxLevels - 1>
  __device__ __forceinline__ void descend(const CloudTrees<Real>& trees, int32_t node = 0) {
    const int32_t child = node * kWarpSize + lane_id();
    if constexpr (kLevel < 0) {
      const CloudPoint<Real> point = trees.points[int64_t{range_.first(0) + node} * kWarpSize + lane_id()];
      offer(rule_.rank(distance2(point.at, centre_), point.index));
    } else {
      const bool above_top = range_.has_one_node(kLevel);
      Key bound = Key::last();
      if (!above_top && child << level_shift(kLevel) < range_.length) {
        const BoundingBox<Real> box = trees.nodes[kLevel][range_.first(kLevel) + child];
        bound = rule_.rank(box.gap2(centre_), box.min_index);
        if (resumed_ && rule_.rank(box.reach2(centre_), kNoPoint) < reached_) bound = Key::last();
      }
      do {
        int lane = 0;
        if (!above_top) {
          const bool may_qualify = bound < list_.threshold();
          const uint32_t candidate = warp_min(may_qualify ? bound.words[0] : UINT32_MAX);
          if (candidate == UINT32_MAX) return;
          bool chosen = may_qualify && bound.words[0] == candidate;
          if (__popc(ballot(chosen)) > 1) chosen = warp_first(bound).here;
          lane = lowest_bit(ballot(chosen));
          if (lane == lane_id()) bound = Key::last();
        }
        descend<kLevel - 1>(trees, node * kWarpSize + lane);
      } while (!above_top);
    }
  }

  // Up to `count` points of the cloud.
  __device__ __forceinline__ void scan(int32_t first, int32_t count) {
    const Real* xyz = args_.clouds.points(range_.cloud);
    offer_all(
        first, first + min(count, range_.length - first),
        [&](int32_t index) { return position_at(xyz, index); },
        [&](const Position<Real>& at, int32_t index) {
          return is_finite(at) ? rule_.rank(distance2(at, centre_), index) : Key::last();
        });
  }

  // What other searches have found.
  __device__ __forceinline__ void merge(const Key* keys, int32_t count) {
    offer_all(
        0, count, [&](int32_t index) { return keys[index]; }, [](const Key& key, int32_t) { return key; });
  }

 private:
  __device__ __forceinline__ Key none() const { return rule_.rank(kInfinity<Real>, kNoPoint); }

  __device__ __forceinline__ void offer(const Key& key) {
    list_.offer(resumed_ && !(reached_ < key) ? Key::last() : key);
  }

  // Loads several rounds ahead, because a job of few queries has no other warps to hide the wait.
  template <class Load, class KeyOf>
  __device__ __forceinline__ void offer_all(int32_t begin, int32_t end, const Load& load,
                                            const KeyOf& key_of) {
    constexpr int kRounds = 4;
    if (begin >= end) return;
    std::array<decltype(load(0)), kRounds> loaded;
    const auto load_from = [&](int32_t first) {
      MYOP_UNROLL
      for (int i = 0; i < kRounds; ++i) loaded[i] = load(min(first + i * kWarpSize + lane_id(), end - 1));
    };
    load_from(begin);
    for (int32_t first = begin; first < end; first += kRounds * kWarpSize) {
      std::array<Key, kRounds> keys;
      MYOP_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const int32_t index = first + i * kWarpSize + lane_id();
        keys[i] = index < end ? key_of(loaded[i], index) : Key::last();
      }
      load_from(first + kRounds * kWarpSize);
      MYOP_UNROLL
      for (int i = 0; i < kRounds; ++i) offer(keys[i]);
    }
  }

  const SearchArgs<Real>& args_;
  Rule rule_;
  TreeRange range_;
  int64_t row_;
  Position<Real> centre_;
  bool resumed_ = false;
  Key reached_ = none();
  TopK<Key> list_{1, none()};
};

}  // namespace myop::kernels::points
