// knn for many queries and a small k. Queries that follow each other on their own curve go through the tree
// together, one in each lane, with their lists in registers. They share most of the leaves that they need.
#pragma once

#include "kernels/points/rank.cuh"
#include "kernels/points/tree.cuh"

namespace myop::kernels::points {

constexpr int kPacketWarps = 2;  // few, since their times differ widely

template <int kKept>
class PacketSearch {
 public:
  using Key = Rank<2>;
  using Point = CloudPoint<float>;

  // The list ends with the k best, so that its threshold has a fixed place. Nothing displaces a key of 0.
  __device__ PacketSearch(const CloudTrees<float>& trees, const TreeRange& range, const Point& query, int k,
                          Point* staged)
      : trees_(trees), range_(range), query_(query), staged_(staged) {
    MYOP_UNROLL
    for (int j = 0; j < kKept; ++j)
      kept_[j] = j < kKept - k ? Key{} : nearest_first(kInfinity<float>, kNoPoint);
    packet_.add(query);
    packet_ = warp_bounding_box(packet_);
  }

  // `start` is the cloud's first row.
  __device__ __forceinline__ const std::array<Key, kKept>& find(int64_t start) {
    if (range_.length == 0) return kept_;
    seed(start);
    descend<CloudTrees<float>::kMaxLevels - 1>(0);
    return kept_;
  }

 private:
  static constexpr int kWindow = kKept < 4 ? 8 : 2 * kKept;

  __device__ __forceinline__ void insert(const Point& point) {
    const Key key = nearest_first(distance2(point.at, query_.at), point.index);
    bool before = key < kept_[kKept - 1];
    MYOP_UNROLL
    for (int j = kKept - 1; j > 0; --j) {
      const bool before_previous = key < kept_[j - 1];
      kept_[j] = before_previous ? kept_[j - 1] : before ? key : kept_[j];
      before = before_previous;
    }
    if (before) kept_[0] = key;
  }

  __device__ __forceinline__ void update_reach() {
    reach_ = ~warp_min(query_.index == kNoPoint ? UINT32_MAX : ~kept_[kKept - 1].words[0]);
  }

  // Each lane starts from the points beside it on the cloud's curve (Connor and Kumar 2010). Otherwise one
  // that lies apart from its packet would want every leaf on the way.
  __device__ __forceinline__ void seed(int64_t start) {
    const Curves<float>& curves = trees_.curves;
    const uint64_t key = curves.frames[range_.cloud].key(range_.cloud, query_, curves.bits);
    int32_t place = 0;
    for (int32_t end = range_.length; place < end;) {
      const int32_t middle = place + (end - place) / 2;
      curves.keys[start + middle] < key ? place = middle + 1 : end = middle;
    }
    window_ = max(min(place - kWindow / 2, range_.length - kWindow), 0);
    const Point* points = trees_.points + int64_t{range_.first(0)} * kWarpSize + window_;
#pragma unroll 2
    for (int i = 0; i < min(kWindow, range_.length); ++i) insert(Point(points[i]));
    update_reach();
  }

  // Each lane lists the points that it wants and then takes its own, since few lanes want any one of them.
  __device__ __forceinline__ void scan(int32_t leaf) {
    __syncwarp();
    staged_[lane_id()] = trees_.points[int64_t{range_.first(0) + leaf} * kWarpSize + lane_id()];
    __syncwarp();
    const float threshold = distance_in(kept_[kKept - 1]);
    uint32_t wanted = 0;
    MYOP_UNROLL
    for (int i = 0; i < kWarpSize; ++i) {
      if (distance2(Point(staged_[i]).at, query_.at) <= threshold) wanted |= 1U << i;
    }
    const auto slots_before = [&](int32_t place) {
      return __funnelshift_lc(UINT32_MAX, 0, max(place - leaf * kWarpSize, 0));
    };
    wanted &= slots_before(window_) | ~slots_before(window_ + kWindow);
    if (ballot(wanted != 0) == 0) return;
    MYOP_KEEP_LOOP
    for (; wanted != 0; wanted &= wanted - 1) insert(Point(staged_[lowest_bit(wanted)]));
    update_reach();
  }

  // A lane for each child finds the nearest to the packet, and a lane for each query says if any needs it.
  template <int kLevel>
  __device__ __forceinline__ void descend(int32_t node) {
    if constexpr (kLevel < 0) {
      scan(node);
    } else {
      const bool above_top = range_.has_one_node(kLevel);
      const auto child = [&](int lane) {
        return BoundingBox<float>(trees_.nodes[kLevel][range_.first(kLevel) + node * kWarpSize + lane]);
      };
      uint32_t gap = UINT32_MAX;
      if (!above_top && (node * kWarpSize + lane_id()) << level_shift(kLevel) < range_.length) {
        gap = __float_as_uint(child(lane_id()).gap2(packet_));
      }
      do {
        int lane = 0;
        if (!above_top) {
          const uint32_t nearest = warp_min(gap);
          if (nearest > reach_) return;
          lane = lowest_bit(ballot(gap == nearest));
          if (lane == lane_id()) gap = UINT32_MAX;
          const BoundingBox<float> box = child(lane);
          if (!ballot(nearest_first(box.gap2(query_.at), box.min_index) < kept_[kKept - 1])) continue;
        }
        descend<kLevel - 1>(node * kWarpSize + lane);
      } while (!above_top);
    }
  }

  const CloudTrees<float>& trees_;
  TreeRange range_;
  Point query_;  // none() in a lane without one
  Point* staged_;
  BoundingBox<float> packet_ = BoundingBox<float>::empty();
  std::array<Key, kKept> kept_;
  int32_t window_ = 0;  // the first place that seed() took
  uint32_t reach_ = 0;  // the bits of the lanes' greatest threshold
};

template <int kKept>
__global__ void __launch_bounds__(kPacketWarps* kWarpSize, 8)
    search_packets_kernel(SearchArgs<float> args, Tiles tiles, Curves<float> queries,
                          const __grid_constant__ CloudTrees<float> trees, float* dist2) {
  __shared__ CloudPoint<float> staged[kPacketWarps][kWarpSize];
  __shared__ uint64_t results[kPacketWarps][kKept][kWarpSize + 1];
  const Tile tile = tiles[global_thread() / kWarpSize];
  if (tile.is_empty()) return;
  const int32_t own =
      tile.first + lane_id() < tile.count ? queries.index(tile.start, tile.first + lane_id()) : kNoPoint;
  const TreeRange range(args.clouds, tile.cloud);
  const auto query =
      CloudPoint<float>::read(args.xyz + 3 * tile.start, own, static_cast<int32_t>(tile.count));
  const auto k = static_cast<int>(args.k);
  PacketSearch<kKept> search(trees, range, query, k, staged[warp_id()]);
  const auto& kept = search.find(args.clouds.rows.start(tile.cloud));

  // Transposed, so that each row is written in whole sectors.
  MYOP_UNROLL
  for (int j = 0; j < kKept; ++j) results[warp_id()][j][lane_id()] = kept[j].head();
  __syncwarp();
  const int32_t first_index = args.clouds.first_index(tile.cloud);
  const int place = lane_id() % kKept - (kKept - k);
  for (int lane = lane_id() / kKept; lane < kWarpSize; lane += kWarpSize / kKept) {
    const int32_t row = shuffle(own, lane);
    if (row == kNoPoint || place < 0) continue;
    const uint64_t key = results[warp_id()][lane_id() % kKept][lane];
    args.index[(tile.start + row) * k + place] = result_index(static_cast<int32_t>(key), first_index);
    dist2[(tile.start + row) * k + place] = __uint_as_float(static_cast<uint32_t>(key >> 32));
  }
}

}  // namespace myop::kernels::points
