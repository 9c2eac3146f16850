// Farthest point sampling, a block for each cloud.
//
// Picks follow one another, so their time is latency. A round therefore makes several: each warp puts forward
// its farthest point, and these are taken in order for as long as the earlier ones provably change nothing.
#include "kernels/points/sample_stores.cuh"

namespace myop::kernels::points {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kBucketShift = 7;  // of the largest buckets

// The most points that each store takes.
constexpr int32_t kMaxInPairs = 1024;
constexpr int32_t kMaxInRegisters = kMaxThreads * 4;
constexpr int32_t kMaxInHalfBlock = kMaxThreads * 16;
constexpr int32_t kMaxInSmallBuckets = kMaxThreads * 64;
constexpr int32_t kMaxInBuckets = kMaxThreads << kBucketShift;

// More warps make more picks a round, even if some of their lanes have no cell.
MYOP_INLINE int warps_for(int32_t size) {
  if (size <= kMaxInRegisters) return max_of(ceil_div(size, (size <= kMaxInPairs ? 2 : 4) * kWarpSize), 1);
  return size <= kMaxInHalfBlock ? kMaxWarps / 2 : kMaxWarps;
}

template <class Real>
struct Board {
  CloudPoint<Real> candidates[kWarpSize];
  std::array<Real, 2> distances[kWarpSize];
  CloudPoint<Real> queue[kWarpSize];  // the candidates in order, with kNoPoint for those in doubt
};

// Returns how many it has made.
template <class Real, class Store>
__device__ __forceinline__ int32_t make_picks(Store store, Board<Real>& board, int warps, int32_t count,
                                              int32_t first_index, int64_t* picks) {
  auto& [candidates, distances, queue] = board;
  const bool has_rival = lane_id() < warps;
  int32_t made = 0;
  for (Candidate<Real> own = store.start();;) {
    if (lane_id() == 0) {
      candidates[warp_id()] = {own.at, own.index};
      distances[warp_id()] = {own.best, own.second};
    }
    __syncthreads();
    const CloudPoint<Real> rival = candidates[has_rival ? lane_id() : warp_id()];
    const auto [best, second] = distances[has_rival ? lane_id() : warp_id()];
    // Warps that have run out tie with each other, and still need places of their own.
    const bool earlier = own.best < 0 ? has_rival && (best >= 0 || lane_id() < warp_id())
                                      : farthest_first(best, rival.index) < own.rank();
    // An earlier pick may bring this point nearer, or its warp's next point may come before it.
    const bool in_doubt = ballot(earlier && (distance2(rival.at, own.at) < own.best || second >= own.best));
    const int place = __popc(ballot(earlier));
    if (lane_id() == 0) queue[place] = {own.at, in_doubt || own.best < 0 ? kNoPoint : own.index};
    __syncthreads();

    const int32_t index = has_rival ? queue[lane_id()].index : kNoPoint;
    const int sure = __clz(static_cast<int>(__brev(ballot(index == kNoPoint))));
    if (threadIdx.x < sure && made + threadIdx.x < count) picks[made + threadIdx.x] = first_index + index;
    made += sure;
    if (sure == 0 || made >= count) return made;
    own = store.update({queue, sure, place < sure ? own.index : -1});
  }
}

template <class Real>
struct Sampling {
  Clouds<Real> clouds;
  Ranges samples;
  int64_t* picks;
  CloudPoint<Real>* sorted;  // and the distances, in the buckets of the clouds that need them
  Real* distances;
  Cell<Real>* cells;
};

// Only a cloud beyond kMaxInRegisters has buckets. A spare one for each so many rows stands in for a prefix
// sum.
MYOP_INLINE int64_t first_bucket(int64_t start) {
  return (start >> kBucketShift) + start / kMaxInRegisters;
}

template <class Real>
__global__ void fill_buckets_kernel(const Sampling<Real> job, Curves<Real> curves) {
  const Ranges& rows = job.clouds.rows;
  if (global_thread() >= rows.total) return;
  const int64_t cloud = rows.cloud_of(global_thread());
  const int64_t start = rows.start(cloud);
  const int64_t size = rows.count(cloud);
  if (size <= kMaxInRegisters) return;
  CloudPoint<Real>* sorted = job.sorted + (first_bucket(start) << kBucketShift);
  const int64_t place = global_thread() - start;
  sorted[place] =
      CloudPoint<Real>::read(job.clouds.points(cloud), curves.index(start, place), job.clouds.length(cloud));
  if (place < (-size & ((1 << kBucketShift) - 1))) sorted[size + place] = CloudPoint<Real>::none();
}

// Each block chooses the store for its cloud, if that has from `min_size` to `max_size` rows. With fewer
// blocks than clouds, a cloud falls to the first multiple of `min_size` among its rows.
template <class Real>
__global__ void __launch_bounds__(kMaxThreads)
    farthest_points_kernel(const Sampling<Real> job, int32_t min_size, int32_t max_size) {
  __shared__ Board<Real> board;
  int64_t cloud = blockIdx.x;
  if (gridDim.x < job.clouds.rows.batch) {
    const int64_t row = int64_t{blockIdx.x} * min_size;
    cloud = job.clouds.rows.cloud_of(row);
    if (row - job.clouds.rows.start(cloud) >= min_size) return;
  }
  const auto size = static_cast<int32_t>(job.clouds.rows.count(cloud));
  const int warps = warps_for(size);
  if (size < min_size || size > max_size || warp_id() >= warps) return;

  int64_t* picks = job.picks + job.samples.start(cloud);
  const auto count = static_cast<int32_t>(min(job.samples.count(cloud), int64_t{size}));
  const auto pick = [&](auto store) {
    return make_picks(store, board, warps, count, job.clouds.first_index(cloud), picks);
  };
  const int32_t length = job.clouds.length(cloud);
  const Real* xyz = job.clouds.points(cloud);
  const int64_t bucket = first_bucket(job.clouds.rows.start(cloud));
  const SortedCloud<Real> sorted{size, job.sorted + (bucket << kBucketShift),
                                 job.distances + (bucket << kBucketShift), job.cells + bucket};
  const int32_t made =
      size <= kMaxInPairs          ? pick(RegisterStore<Real, 2>(xyz, length, warps))
      : size <= kMaxInRegisters    ? pick(RegisterStore<Real, 4>(xyz, length, warps))
      : size <= kMaxInHalfBlock    ? pick(CellStore<Real, Buckets<Real, 2>, kMaxWarps / 2>(sorted))
      : size <= kMaxInSmallBuckets ? pick(CellStore<Real, Buckets<Real, 2>, kMaxWarps>(sorted))
      : size <= kMaxInBuckets      ? pick(CellStore<Real, Buckets<Real, 4>, kMaxWarps>(sorted))
                                   : pick(CellStore<Real, NestedCells<Real, 4>, kMaxWarps>(sorted));
  for (int64_t i = min(made, count) + threadIdx.x; i < job.samples.count(cloud); i += warps * kWarpSize)
    picks[i] = -1;
}

}  // namespace

template <class Backend, class Real>
void farthest_points(Backend cuda, const Clouds<Real>& clouds, const Ranges& samples, int64_t* picks) {
  const Ranges& rows = clouds.rows;
  const auto size = static_cast<int32_t>(rows.size);
  Sampling<Real> job{clouds, samples, picks};
  if (size > kMaxInRegisters) {
    const int64_t buckets = first_bucket(rows.total);
    const Curves<Real> curves = sort_along_curves(cuda, clouds, kMaxInRegisters);
    job.sorted = cuda.workspace.template take<CloudPoint<Real>>(buckets << kBucketShift);
    fill_buckets_kernel<<<blocks_for(rows.total, kBlockSize), kBlockSize, 0, cuda.stream>>>(job, curves);
    job.distances = cuda.workspace.template take<Real>(buckets << kBucketShift);
    if (size > kMaxInBuckets) job.cells = cuda.workspace.template take<Cell<Real>>(buckets);
  }
  const auto launch = [&](int32_t min_size, int32_t max_size, int warps) {
    const int64_t blocks =
        min_size > 0 ? std::min(rows.batch, ceil_div<int64_t>(rows.total, min_size)) : rows.batch;
    farthest_points_kernel<<<blocks_for(blocks, 1), warps * kWarpSize, 0, cuda.stream>>>(job, min_size,
                                                                                         max_size);
  };
  // A whole block fills a multiprocessor. So where clouds would queue for one, the small ones go apart.
  constexpr int32_t kSmall = 512;
  if (!rows.offsets || size <= kSmall) return launch(0, size, warps_for(size));
  const bool apart = rows.batch > multiprocessors();
  if (apart) launch(0, kSmall, warps_for(kSmall));
  launch(apart ? kSmall + 1 : 0, size, kMaxWarps);
}

template void farthest_points(Cuda, const Clouds<float>&, const Ranges&, int64_t*);
template void farthest_points(Cuda, const Clouds<double>&, const Ranges&, int64_t*);

}  // namespace myop::kernels::points
