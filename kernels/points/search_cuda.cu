// The kernels of knn and ball_query, and the choice between a tree and a scan.
#include <cmath>

#include "kernels/points/scan.cuh"
#include "kernels/points/search.cuh"

namespace myop::kernels::points {
namespace {

// Where there are few queries, a warp scans each slice of a cloud, and another merges what those find.
template <class Key>
struct Slices {
  int32_t count;
  int32_t size;
  Key* keys;  // [batch, queries, count, k], or null for a single slice
};

template <class Real, class Rule>
__global__ void __launch_bounds__(kBlockSize)
    search_trees_kernel(SearchArgs<Real> args, AnyDivisor queries, Rule rule,
                        const __grid_constant__ CloudTrees<Real> trees) {
  const int64_t row = global_thread() / kWarpSize;
  const int64_t cloud = queries.divide(row);
  if (cloud >= args.clouds.batch) return;
  Search search(args, rule, cloud, row);
  search.find_results([&] { search.descend(trees); });
}

template <class Real, class Rule>
__global__ void __launch_bounds__(kBlockSize)
    search_slices_kernel(SearchArgs<Real> args, AnyDivisor queries, Rule rule,
                         Slices<typename Rule::Key> slices) {
  const int64_t row = global_thread() / kWarpSize;
  const int64_t cloud = queries.divide(row);
  if (cloud >= args.clouds.batch) return;
  Search search(args, rule, cloud, row);
  const auto scan = [&] { search.scan(blockIdx.y * slices.size, slices.size); };
  if (slices.keys == nullptr) return search.find_results(scan);
  auto* keys = slices.keys + (row * slices.count + blockIdx.y) * args.k;
  search.find(scan, [&](int64_t j, const auto& key) { keys[j] = key; });
}

template <class Real, class Rule>
__global__ void __launch_bounds__(kBlockSize)
    merge_slices_kernel(SearchArgs<Real> args, AnyDivisor queries, Rule rule,
                        Slices<typename Rule::Key> slices) {
  const int64_t row = global_thread() / kWarpSize;
  const int64_t cloud = queries.divide(row);
  if (cloud >= args.clouds.batch) return;
  const auto count = static_cast<int32_t>(slices.count * args.k);
  Search search(args, rule, cloud, row);
  search.find_results([&] { search.merge(slices.keys + row * count, count); });
}

template <class Real>
__global__ void knn_backward_kernel(KnnBackwardArgs<Real> args) {
  if (global_thread() < args.batch * args.queries) knn_backward_of(args, global_thread());
}

// Building the trees takes a dozen launches. In that time a thread or a warp scans this many points,
constexpr int32_t kMaxThreadScan = 2048;
constexpr int32_t kMaxWarpScan = 8192;

// and the whole GPU this many pairs.
template <class Real>
bool has_many_pairs(const SearchArgs<Real>& args) {
  constexpr int32_t kSmallCloud = 512;
  constexpr double kFewPairs = 1 << 26;
  const int32_t size = args.clouds.size;
  return size > kSmallCloud && static_cast<double>(args.clouds.batch * args.queries) * size > kFewPairs;
}

// Enough to fill the GPU, unless merging them would then take longer than scanning one.
template <class Real>
int32_t slice_count(const SearchArgs<Real>& args) {
  constexpr int64_t kWarpsPerMultiprocessor = 16;
  constexpr int64_t kMinSize = 256;
  constexpr int64_t kMinCount = 3;  // that repays the second launch
  const int64_t count =
      std::min({multiprocessors() * kWarpsPerMultiprocessor / (args.clouds.batch * args.queries),
                static_cast<int64_t>(std::sqrt(args.clouds.size / args.k)), args.clouds.size / kMinSize});
  return count < kMinCount ? 1 : static_cast<int32_t>(count);
}

template <class Real, class Rule>
void search(Cuda cuda, const SearchArgs<Real>& args, Rule rule) {
  const int64_t rows = args.clouds.batch * args.queries;
  const unsigned blocks = blocks_for(rows * kWarpSize, kBlockSize);
  const AnyDivisor queries(args.queries);
  const int32_t count = slice_count(args);
  Slices<typename Rule::Key> slices{count, ceil_div(args.clouds.size, count), nullptr};
  const int64_t merged = count > 1 ? count * args.k : 0;
  if (has_many_pairs(args) || slices.size + merged > kMaxWarpScan / ceil_div<int64_t>(args.k, kWarpSize)) {
    const CloudTrees<Real> trees = build_trees(cuda, args.clouds);
    search_trees_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, queries, rule, trees);
    return;
  }
  if (count > 1) slices.keys = cuda.workspace.take<typename Rule::Key>(rows * merged);
  search_slices_kernel<<<dim3(blocks, count), kBlockSize, 0, cuda.stream>>>(args, queries, rule, slices);
  if (count > 1) merge_slices_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, queries, rule, slices);
}

}  // namespace

template <class Backend, class Real>
void nearest_points(Backend cuda, const SearchArgs<Real>& args, Real* dist2) {
  constexpr int64_t kEnoughThreads = 8192;
  const bool fills_threads = args.clouds.batch * args.queries >= kEnoughThreads && args.queries >= kWarpSize;
  if (args.k > kFewNeighbours || !fills_threads || args.clouds.size > kMaxThreadScan ||
      has_many_pairs(args)) {
    return search(cuda, args, Nearest<Real>{dist2});
  }
  constexpr int kThreads = 128;
  const unsigned blocks_per_cloud = blocks_for(args.queries, kThreads);
  const auto kernel = args.k == 1   ? scan_nearest_kernel<Real, 1>
                      : args.k <= 3 ? scan_nearest_kernel<Real, 3>
                                    : scan_nearest_kernel<Real, kFewNeighbours>;
  kernel<<<blocks_for(args.clouds.batch * blocks_per_cloud, 1), kThreads, 0, cuda.stream>>>(
      args, blocks_per_cloud, dist2);
}

template <class Backend, class Real>
void points_in_balls(Backend cuda, const SearchArgs<Real>& args, Real radius2) {
  // A search finds 32 points a pass, and each pass looks into most of a ball. The scan below takes one for
  // any k.
  const bool many_passes = args.k > kWarpSize && args.k / 2 > args.clouds.size / args.k;
  const bool slices_pay = args.k <= kWarpSize && args.clouds.size > kMaxThreadScan && slice_count(args) > 1;
  if ((args.clouds.size > kMaxWarpScan || has_many_pairs(args) || slices_pay) && !many_passes) {
    return search(cuda, args, InBall<Real>{radius2});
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

template void nearest_points(Cuda, const SearchArgs<float>&, float*);
template void nearest_points(Cuda, const SearchArgs<double>&, double*);
template void points_in_balls(Cuda, const SearchArgs<float>&, float);
template void points_in_balls(Cuda, const SearchArgs<double>&, double);
template void knn_backward(Cuda, const KnnBackwardArgs<float>&);
template void knn_backward(Cuda, const KnnBackwardArgs<double>&);

}  // namespace myop::kernels::points
