// Farthest point sampling, a block for each cloud.
//
// Picks follow one another, so their time is latency. A round therefore makes several: each warp puts forward
// its farthest point, and these are taken in order for as long as the earlier ones provably change nothing.
#include "kernels/points/sample_stores.cuh"

namespace myop::kernels::points {
namespace {

constexpr int kMaxThreads = 1024;

template <class Real, class Store>
__global__ void __launch_bounds__(kMaxThreads)
    farthest_points_kernel(typename Store::Args clouds, int64_t count, int64_t* all_picks) {
  __shared__ CloudPoint<Real> candidates[kWarpSize];
  __shared__ std::array<Real, 2> distances[kWarpSize];
  __shared__ CloudPoint<Real> queue[kWarpSize];  // the candidates in order, with kNoPoint for those in doubt
  const bool has_rival = lane_id() < blockDim.x / kWarpSize;
  int64_t* picks = all_picks + blockIdx.x * count;

  Store store(clouds, blockIdx.x);
  int64_t made = 0;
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
    if (threadIdx.x < sure && made + threadIdx.x < count) picks[made + threadIdx.x] = index;
    made += sure;
    if (sure == 0 || made >= count) break;
    own = store.update({queue, sure, place < sure ? own.index : -1});
  }
  for (int64_t i = made + threadIdx.x; i < count; i += blockDim.x) picks[i] = -1;
}

template <class Real>
struct Sampling {
  Cuda cuda;
  const Clouds<Real>& clouds;
  int64_t count;
  int64_t* picks;

  template <class Store>
  void launch(const typename Store::Args& args, int threads) const {
    farthest_points_kernel<Real, Store>
        <<<blocks_for(clouds.batch, 1), threads, 0, cuda.stream>>>(args, count, picks);
  }

  template <int kPerThread>
  void in_registers() const {
    launch<RegisterStore<Real, kPerThread>>(clouds,
                                            ceil_div(clouds.size, kPerThread * kWarpSize) * kWarpSize);
  }

  template <int kRows, template <class, int> class Cells>
  void in_cells() const {
    constexpr int kSize = Buckets<Real, kRows>::kSize;
    const int32_t buckets = ceil_div(clouds.size, kSize);
    const SortedClouds<Real> sorted{
        .buckets = buckets,
        .points = sort_along_curve(cuda, clouds, buckets * kSize),
        .distances = cuda.workspace.take<Real>(clouds.batch * buckets * kSize),
        .cells = buckets > kMaxThreads ? cuda.workspace.take<Cell<Real>>(clouds.batch * buckets) : nullptr};
    // More warps make more picks a round, even if some of their lanes have no cell.
    launch<CellStore<Real, Cells<Real, kRows>>>(sorted,
                                                buckets <= kMaxThreads / 4 ? kMaxThreads / 2 : kMaxThreads);
  }
};

}  // namespace

template <class Backend, class Real>
void farthest_points(Backend cuda, const Clouds<Real>& clouds, int64_t count, int64_t* picks) {
  const Sampling<Real> sampling{cuda, clouds, count, picks};
  if (clouds.size <= 1024) return sampling.template in_registers<2>();
  if (clouds.size <= kMaxThreads * 4) return sampling.template in_registers<4>();
  if (clouds.size <= kMaxThreads * 64) return sampling.template in_cells<2, Buckets>();
  if (clouds.size <= kMaxThreads * 128) return sampling.template in_cells<4, Buckets>();
  sampling.template in_cells<4, NestedCells>();
}

template void farthest_points(Cuda, const Clouds<float>&, int64_t, int64_t*);
template void farthest_points(Cuda, const Clouds<double>&, int64_t, int64_t*);

}  // namespace myop::kernels::points
