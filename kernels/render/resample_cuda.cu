// A lane for each sample, whichever ray it is on. An edge needs a neighbour's sample, so a warp's first and
// last lanes repeat the work of the warps beside it.
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/render/resample_math.h"

namespace myop::kernels::render {
namespace {

constexpr int kSamplesPerWarp = kWarpSize - 2;

template <class Real>
__global__ void __launch_bounds__(kBlockSize)
    resample_kernel(ResampleArgs<Real> args, AnyDivisor count, float bins_per_sample) {
  const int64_t wanted = global_thread() / kWarpSize * kSamplesPerWarp + lane_id() - 1;
  const int64_t index = std::clamp<int64_t>(wanted, 0, args.rays * args.count - 1);
  const int64_t ray = count.divide(index);
  const int i = static_cast<int>(index - ray * args.count);
  // A ray's lanes ask for all its bins at once, or each step of the search would wait for memory.
  const int64_t place = ray * (args.bins + 1) + min(static_cast<int>(i * bins_per_sample), args.bins);
  ptx::prefetch_l2(args.cdf + place);
  ptx::prefetch_l2(args.edges + place);
  const InverseCdf<Real> inverse(args, ray);
  const Real level = inverse.level(i);
  int bin = 0;
  for (int left = args.bins; left > 1; left -= left / 2) bin = inverse.advance(bin, left / 2, level);
  const Real sample = inverse.sample_in(bin, level);
  const Real previous = __shfl_up_sync(kFullMask, sample, 1);
  const Real next = __shfl_down_sync(kFullMask, sample, 1);
  if (wanted != index || lane_id() == 0 || lane_id() == kWarpSize - 1) return;

  args.samples[index] = sample;
  Real* edge = args.new_edges + index + ray;
  edge[0] = i == 0 ? inverse.first_edge(sample, next, args.count) : inverse.between(previous, sample);
  if (i == args.count - 1) edge[1] = inverse.last_edge(previous, sample, args.count);
}

}  // namespace

template <class Backend, class Real>
void resample(Backend cuda, const ResampleArgs<Real>& args) {
  const unsigned blocks = blocks_for(args.rays * args.count, kBlockSize / kWarpSize * kSamplesPerWarp);
  resample_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(args, AnyDivisor(args.count),
                                                          static_cast<float>(args.bins) / args.count);
}

template void resample(Cuda, const ResampleArgs<float>&);
template void resample(Cuda, const ResampleArgs<double>&);

}  // namespace myop::kernels::render
