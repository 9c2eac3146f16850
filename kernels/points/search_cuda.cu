// The kernels of knn and ball_query, and the choice between a tree and a scan.
#include <cmath>

#include "kernels/points/packet_search.cuh"
#include "kernels/points/scan.cuh"
#include "kernels/points/search.cuh"

namespace myop::kernels::points {
namespace {

// Queries differ in their time, and a block holds its registers until its slowest is done.
constexpr int kThreads = 128;
template <class Real>
constexpr int kMinBlocks = 32 / sizeof(Real);

// Where there are few queries, a warp scans each slice of a cloud, and another merges what those find.
template <class Key>
struct Slices {
  int32_t count;
  int32_t size;
  Key* keys;  // [queries, count, k], or null for a single slice
};

template <class Real, class Rule>
__global__ void __launch_bounds__(kThreads)
    search_trees_kernel(SearchArgs<Real> args, Tiles queries, Rule rule,
                        const __grid_constant__ CloudTrees<Real> trees) {
  const Tile tile = queries[global_thread() / kWarpSize];
  if (tile.is_empty() || rule.skips(args.clouds.rows, tile.cloud)) return;
  Search search(args, rule, tile);
  search.find_results([&] { search.descend(trees); });
}

template <class Real, class Rule>
__global__ void __launch_bounds__(kThreads, kMinBlocks<Real>)
    search_slices_kernel(SearchArgs<Real> args, Tiles queries, Rule rule, Slices<typename Rule::Key> slices) {
  const Tile tile = queries[global_thread() / kWarpSize];
  if (tile.is_empty() || rule.skips(args.clouds.rows, tile.cloud)) return;
  Search search(args, rule, tile);
  const auto scan = [&] { search.scan(blockIdx.y * slices.size, slices.size); };
  if (slices.keys == nullptr) return search.find_results(scan);
  auto* keys = slices.keys + (search.row() * slices.count + blockIdx.y) * args.k;
  search.find(scan, [&](int64_t j, const auto& key) { keys[j] = key; });
}

template <class Real, class Rule>
__global__ void __launch_bounds__(kThreads)
    merge_slices_kernel(SearchArgs<Real> args, Tiles queries, Rule rule, Slices<typename Rule::Key> slices) {
  const Tile tile = queries[global_thread() / kWarpSize];
  if (tile.is_empty() || rule.skips(args.clouds.rows, tile.cloud)) return;
  const auto count = static_cast<int32_t>(slices.count * args.k);
  Search search(args, rule, tile);
  search.find_results([&] { search.merge(slices.keys + search.row() * count, count); });
}

template <class Real>
__global__ void knn_backward_kernel(KnnBackwardArgs<Real> args) {
  if (global_thread() < args.batch * args.queries) knn_backward_of(args, global_thread());
}

// Building the trees takes a dozen launches. In that time a thread or a warp scans this many points,
constexpr int32_t kMaxThreadScan = 2048;
constexpr int32_t kMaxWarpScan = 8192;

// and the whole GPU this many pairs. A ragged batch is judged as if all its points were in one cloud.
template <class Real>
bool has_many_pairs(const SearchArgs<Real>& args, double few_pairs = 1 << 26) {
  constexpr int32_t kSmallCloud = 512;
  const int64_t size = args.clouds.rows.size;
  return size > kSmallCloud &&
         static_cast<double>(args.queries.total) * static_cast<double>(size) > few_pairs;
}

// Enough to fill the GPU, unless merging them would then take longer than scanning one.
template <class Real>
int32_t slice_count(const SearchArgs<Real>& args) {
  constexpr int64_t kWarpsPerMultiprocessor = 16;
  constexpr int64_t kMinSize = 256;
  constexpr int64_t kMinCount = 3;  // that repays the second launch
  const int64_t size = args.clouds.rows.size;
  const int64_t count = std::min({multiprocessors() * kWarpsPerMultiprocessor / args.queries.total,
                                  static_cast<int64_t>(std::sqrt(size / args.k)), size / kMinSize});
  return count < kMinCount ? 1 : static_cast<int32_t>(count);
}

template <class Real, class Rule>
void search(Cuda cuda, const SearchArgs<Real>& args, Rule rule) {
  const auto queries = Tiles::to_launch(args.queries, 0);
  const unsigned blocks = queries.blocks(kWarpSize, kThreads);
  const int32_t count = slice_count(args);
  Slices<typename Rule::Key> slices{count, ceil_div(static_cast<int32_t>(args.clouds.rows.size), count),
                                    nullptr};
  const int64_t merged = count > 1 ? count * args.k : 0;
  if (has_many_pairs(args) || slices.size + merged > kMaxWarpScan / ceil_div<int64_t>(args.k, kWarpSize)) {
    const CloudTrees<Real> trees = build_trees(cuda, args.clouds);
    search_trees_kernel<<<blocks, kThreads, 0, cuda.stream>>>(args, queries, rule, trees);
    return;
  }
  if (count > 1) slices.keys = cuda.workspace.take<typename Rule::Key>(args.queries.total * merged);
  search_slices_kernel<<<dim3(blocks, count), kThreads, 0, cuda.stream>>>(args, queries, rule, slices);
  if (count > 1) merge_slices_kernel<<<blocks, kThreads, 0, cuda.stream>>>(args, queries, rule, slices);
}

template <class Real>
bool suits_threads(const SearchArgs<Real>& args) {
  constexpr int64_t kEnoughThreads = 8192;
  constexpr double kFewNeighbourPairs = 1 << 28;
  return args.k <= kFewNeighbours &&
         args.queries.total >= std::max(kEnoughThreads, args.queries.batch * kWarpSize) &&
         args.clouds.rows.size <= kMaxThreadScan &&
         !has_many_pairs(args, kFewNeighbourPairs / static_cast<double>(args.k));
}

template <class Real>
void search_in_threads(Cuda cuda, const SearchArgs<Real>& args, Real* dist2) {
  const auto queries = Tiles::to_launch(args.queries, kNearestShift);
  const auto kernel = args.k == 1   ? scan_nearest_kernel<Real, 1>
                      : args.k <= 3 ? scan_nearest_kernel<Real, 3>
                                    : scan_nearest_kernel<Real, kFewNeighbours>;
  kernel<<<blocks_for(queries.count(), 1), 1 << kNearestShift, 0, cuda.stream>>>(args, queries, dist2);
}

// The queries must repay a sort of their own, and lie close enough together to share leaves.
bool suits_packets(const SearchArgs<float>& args) {
  constexpr int64_t kMinQueries = 1 << 15;
  constexpr int64_t kMaxPointsPerQuery = 2;
  const Ranges& queries = args.queries;
  return args.k <= kWarpSize && has_many_pairs(args) && queries.size <= 1 << 30 &&
         queries.total >= std::max(kMinQueries, queries.batch * kWarpSize) &&
         queries.total * kMaxPointsPerQuery >= args.clouds.rows.total;
}

void search_in_packets(Cuda cuda, const SearchArgs<float>& args, float* dist2) {
  const Clouds<float>& clouds = args.clouds;
  const CloudTrees<float> trees = build_trees(cuda, clouds);
  const bool among_themselves = args.xyz == clouds.xyz && args.queries.size == clouds.rows.size &&
                                args.queries.offsets.data == clouds.rows.offsets.data && !clouds.lengths;
  const Curves<float> queries =
      among_themselves ? trees.curves : sort_along_curves<float>(cuda, {args.queries, args.xyz, {}});
  const auto tiles = Tiles::to_launch(args.queries, kWarpShift);
  const auto kernel = args.k == 1    ? search_packets_kernel<1>
                      : args.k <= 4  ? search_packets_kernel<4>
                      : args.k <= 8  ? search_packets_kernel<8>
                      : args.k <= 16 ? search_packets_kernel<16>
                                     : search_packets_kernel<kWarpSize>;
  kernel<<<blocks_for(tiles.count(), kPacketWarps), kPacketWarps * kWarpSize, 0, cuda.stream>>>(
      args, tiles, queries, trees, dist2);
}

// A scan's time goes by the pairs. A search takes a pass for each 32 points, which looks into most of a ball,
// so its time goes by k^2, and is no shorter for a few queries than for enough to fill the GPU.
template <class Real>
int64_t max_size_to_scan(const SearchArgs<Real>& args) {
  constexpr double kFewPairs = 1 << 24;
  constexpr double kQueriesAtOnce = 2048;
  const auto queries = static_cast<double>(args.queries.total);
  const auto k = static_cast<double>(args.k);
  const double pairs = std::max(kFewPairs, k * k / 2 * std::max(queries, kQueriesAtOnce));
  return static_cast<int64_t>(std::min(pairs / queries, static_cast<double>(args.clouds.rows.size)));
}

// For the clouds of up to `max_size` points.
template <class Real>
void scan_balls(Cuda cuda, const SearchArgs<Real>& args, Real radius2, int32_t max_size) {
  constexpr int64_t kWarpsPerMultiprocessor = 32;
  constexpr int64_t kMinSliceSize = 1024;
  constexpr int64_t kMinSlices = 4;  // that repay scanning twice
  const auto queries = Tiles::to_launch(args.queries, kBallsShift);
  const int64_t wanted =
      std::min(multiprocessors() * kWarpsPerMultiprocessor / queries.count(), max_size / kMinSliceSize);
  const dim3 grid(queries.blocks(kWarpSize), wanted < kMinSlices ? 1 : wanted);
  BallSlices slices{ceil_div<int32_t>(max_size, grid.y), nullptr, grid.y > 1};
  if (slices.counting) {
    slices.counts = cuda.workspace.take<int32_t>(args.queries.total * grid.y);
    scan_balls_kernel<<<grid, kBlockSize, 0, cuda.stream>>>(args, queries, radius2, max_size, slices);
    slices.counting = false;
  }
  scan_balls_kernel<<<grid, kBlockSize, 0, cuda.stream>>>(args, queries, radius2, max_size, slices);
}

}  // namespace

template <class Backend, class Real>
void nearest_points(Backend cuda, const SearchArgs<Real>& args, Real* dist2) {
  if (suits_threads(args)) return search_in_threads(cuda, args, dist2);
  if constexpr (std::is_same_v<Real, float>) {
    if (suits_packets(args)) return search_in_packets(cuda, args, dist2);
  }
  search(cuda, args, Nearest<Real>{dist2});
}

template <class Backend, class Real>
void points_in_balls(Backend cuda, const SearchArgs<Real>& args, Real radius2) {
  const int64_t size = args.clouds.rows.size;
  const int64_t max_scanned = args.k <= kWarpSize ? -1 : max_size_to_scan(args);
  const bool slices_pay = args.k <= kWarpSize && size > kMaxThreadScan && slice_count(args) > 1;
  const bool searches = (size > kMaxWarpScan || has_many_pairs(args) || slices_pay) && size > max_scanned;
  // The clouds of a ragged batch each take their own way.
  const bool mixed = searches && args.clouds.rows.offsets && max_scanned >= 0;
  if (searches) search(cuda, args, InBall<Real>{radius2, mixed ? static_cast<int32_t>(max_scanned + 1) : 0});
  if (searches && !mixed) return;
  scan_balls(cuda, args, radius2, static_cast<int32_t>(mixed ? max_scanned : size));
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
