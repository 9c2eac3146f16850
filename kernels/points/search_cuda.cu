// knn and ball_query are one search, for the k first points under a rule that ranks them.
#include "kernels/points/scan.cuh"
#include "kernels/points/shortlist.cuh"
#include "kernels/points/tree.cuh"

namespace myop::kernels {
namespace {

// A rule's rank never falls when the distance or the index grows. So the rank of a region's gap and least
// index bounds that of all its points, and ties prune as well as distances do where points repeat.
template <class Real>
struct Nearest {
  using Key = DistanceRank<Real>;
  Real* dist2;

  __device__ Key rank(Real distance, int32_t index) const { return nearest_first(distance, index); }
  __device__ void store(int64_t place, const Key& key) const { dist2[place] = distance_in(key); }
};

template <class Real>
struct InBall {
  using Key = Rank<1>;
  Real radius2;

  __device__ Key rank(Real distance, int32_t index) const {
    return {{static_cast<uint32_t>(distance < radius2 ? index : kNoPoint)}};
  }
  __device__ void store(int64_t, const Key&) const {}
};

// One warp's search for up to 32 points of a query. A larger k takes several, each after the last one's end.
template <class Real, class Rule>
struct Search {
  using Key = typename Rule::Key;

  const CloudTrees<Real>& trees;
  Rule rule;
  int64_t cloud;
  Position<Real> centre;
  bool resumed;
  Key reached;
  Shortlist<Key> list;

  __device__ __forceinline__ void offer(const CloudPoint<Real>& point) {
    const Key key = rule.rank(distance2(point.at, centre), point.index);
    list.offer(resumed && !(reached < key) ? Key::last() : key);
  }

  // Visits the children at kLevel of a node, the most promising first. Above the top there is one child.
  template <int kLevel>
  __device__ __forceinline__ void descend(int32_t node) {
    const int32_t child = node * kWarpSize + this_lane();
    if constexpr (kLevel < 0) {
      offer(CloudPoint<Real>(trees.points[cloud * trees.counts[0] * kWarpSize + child]));
    } else {
      const bool above_top = kLevel >= trees.levels;
      Key bound = Key::last();
      if (child < trees.counts[kLevel]) {
        const Region<Real> region = trees.nodes[kLevel][cloud * trees.counts[kLevel] + child];
        bound = rule.rank(region.gap2(centre), region.least_index);
        if (resumed && rule.rank(region.reach2(centre), kNoPoint) < reached) bound = Key::last();
      }
      do {
        int lane = 0;
        if (!above_top) {
          const bool hopeful = bound < list.bar();
          const uint32_t lead = warp_min(hopeful ? bound.words[0] : UINT32_MAX);
          if (lead == UINT32_MAX) return;
          bool chosen = hopeful && bound.words[0] == lead;
          if (__popc(lanes_where(chosen)) > 1) chosen = warp_first(bound).here;
          lane = lowest_bit(lanes_where(chosen));
          if (lane == this_lane()) bound = Key::last();
        }
        descend<kLevel - 1>(node * kWarpSize + lane);
      } while (!above_top);
    }
  }

  __device__ __forceinline__ void scan(const Clouds<Real>& clouds) {
    for (PointStream<Real> stream(clouds.points(cloud), clouds.length(cloud)); stream.has_more();) {
      const CloudPoint<Real> point = stream.take();
      offer(is_finite(point.at) ? point : CloudPoint<Real>::none());
    }
  }
};

template <bool kWithTrees, class Real, class Rule>
__global__ void __launch_bounds__(kBlockSize)
    search_kernel(SearchArgs<Real> args, const __grid_constant__ CloudTrees<Real> trees, AnyDivisor queries,
                  Rule rule) {
  const int64_t row = global_thread() / kWarpSize;
  const int64_t cloud = queries.divide(row);
  if (cloud >= args.clouds.batch) return;
  const auto none = rule.rank(kFarAway<Real>, kNoPoint);
  Search<Real, Rule> search{trees, rule, cloud, position_at(args.xyz, row), false, none, {1, none}};
  bool more = is_finite(search.centre);
  for (int64_t first = 0; first < args.k; first += kWarpSize) {
    const int size = static_cast<int>(min(args.k - first, int64_t{kWarpSize}));
    search.list = {size, none};
    if (more) {
      if constexpr (kWithTrees) {
        search.template descend<CloudTrees<Real>::kMostLevels - 1>(0);
      } else {
        search.scan(args.clouds);
      }
    }
    if (this_lane() < size) {
      const int64_t place = row * args.k + first + this_lane();
      const int32_t index = search.list.own().index();
      args.index[place] = index == kNoPoint ? -1 : index;
      rule.store(place, search.list.own());
    }
    search.resumed = true;
    search.reached = search.list.bar();
    more = search.reached < none;
  }
}

template <bool kWithTrees, class Real, class Rule>
void search(Cuda cuda, const SearchArgs<Real>& args, const CloudTrees<Real>& trees, Rule rule) {
  const unsigned blocks = blocks_for(args.clouds.batch * args.queries * kWarpSize, kBlockSize);
  search_kernel<kWithTrees>
      <<<blocks, kBlockSize, 0, cuda.stream>>>(args, trees, AnyDivisor(args.queries), rule);
}

// Building the trees takes a dozen launches. `longest` is the cloud that the scans get through in that time.
template <class Real>
bool is_worth_trees(const SearchArgs<Real>& args, int64_t longest) {
  constexpr int32_t kSmallCloud = 512;
  constexpr double kFewPairs = 1 << 26;
  const int32_t size = args.clouds.size;
  const double pairs = static_cast<double>(args.clouds.batch * args.queries) * size;
  return size > longest || (size > kSmallCloud && pairs > kFewPairs);
}

template <class Real>
__global__ void knn_backward_kernel(KnnBackwardArgs<Real> args) {
  if (global_thread() < args.batch * args.queries) knn_backward_of(args, global_thread());
}

constexpr int32_t kLongestThreadScan = 2048;
constexpr int32_t kLongestWarpScan = 8192;

}  // namespace

template <class Backend, class Real>
void nearest_points(Backend cuda, const SearchArgs<Real>& args, Real* dist2, Workspace& workspace) {
  constexpr int64_t kEnoughThreads = 8192;
  const bool fills_threads = args.clouds.batch * args.queries >= kEnoughThreads && args.queries >= kWarpSize;
  if (args.k <= kFewNeighbours && fills_threads && !is_worth_trees(args, kLongestThreadScan)) {
    constexpr int kThreads = 128;
    const unsigned blocks_per_cloud = blocks_for(args.queries, kThreads);
    const auto kernel = args.k == 1   ? scan_nearest_kernel<Real, 1>
                        : args.k <= 3 ? scan_nearest_kernel<Real, 3>
                                      : scan_nearest_kernel<Real, kFewNeighbours>;
    kernel<<<blocks_for(args.clouds.batch * blocks_per_cloud, 1), kThreads, 0, cuda.stream>>>(
        args, blocks_per_cloud, dist2);
  } else if (is_worth_trees(args, kLongestWarpScan / ceil_div<int64_t>(args.k, kWarpSize))) {
    search<true>(cuda, args, build_trees(cuda, args.clouds, workspace), Nearest<Real>{dist2});
  } else {
    search<false>(cuda, args, {}, Nearest<Real>{dist2});
  }
}

template <class Backend, class Real>
void points_in_balls(Backend cuda, const SearchArgs<Real>& args, Real radius2, Workspace& workspace) {
  // A tree gives 32 points a search, and each search looks into most of a ball. A scan is one pass for any k.
  const bool many_searches = args.k > kWarpSize && args.k / 2 > args.clouds.size / args.k;
  if (is_worth_trees(args, kLongestWarpScan) && !many_searches) {
    return search<true>(cuda, args, build_trees(cuda, args.clouds, workspace), InBall<Real>{radius2});
  }
  const int64_t warps_per_cloud = ceil_div<int64_t>(args.queries, kBallsPerWarp);
  const unsigned blocks = blocks_for(args.clouds.batch * warps_per_cloud * kWarpSize, kBlockSize);
  scan_balls_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, AnyDivisor(warps_per_cloud), radius2);
}

template <class Backend, class Real>
void knn_backward(Backend cuda, const KnnBackwardArgs<Real>& args) {
  knn_backward_kernel<<<blocks_for(args.batch * args.queries, kBlockSize), kBlockSize, 0, cuda.stream>>>(
      args);
}

template void nearest_points(Cuda, const SearchArgs<float>&, float*, Workspace&);
template void nearest_points(Cuda, const SearchArgs<double>&, double*, Workspace&);
template void points_in_balls(Cuda, const SearchArgs<float>&, float, Workspace&);
template void points_in_balls(Cuda, const SearchArgs<double>&, double, Workspace&);
template void knn_backward(Cuda, const KnnBackwardArgs<float>&);
template void knn_backward(Cuda, const KnnBackwardArgs<double>&);

}  // namespace myop::kernels
