// The searches of a ray's samples advance together, so that none waits for its own loads.
#include <vector>

#include "kernels/common/cpu/parallel.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/render/resample_math.h"

namespace myop::kernels::render {

template <class Backend, class Real>
void resample(Backend, const ResampleArgs<Real>& args) {
  const int count = args.count;
  parallel_for(args.rays, args.bins + int64_t{8} * count, [&](int64_t begin, int64_t end) {
    std::vector<int> all_bins(count);
    int* __restrict bins = all_bins.data();
    for (int64_t ray = begin; ray < end; ++ray) {
      const InverseCdf<Real> inverse(args, ray);
      Real* __restrict samples = args.samples + ray * count;
      for (int i = 0; i < count; ++i) samples[i] = inverse.level(i);
      std::fill_n(bins, count, 0);
      for (int left = args.bins; left > 1; left -= left / 2) {
        for (int i = 0; i < count; ++i) bins[i] = inverse.advance(bins[i], left / 2, samples[i]);
      }
      for (int i = 0; i < count; ++i) samples[i] = inverse.sample_in(bins[i], samples[i]);

      Real* __restrict edges = args.new_edges + ray * (count + 1);
      edges[0] = inverse.first_edge(samples[0], samples[std::min(1, count - 1)], count);
      for (int i = 1; i < count; ++i) edges[i] = inverse.between(samples[i - 1], samples[i]);
      edges[count] = inverse.last_edge(samples[std::max(count - 2, 0)], samples[count - 1], count);
    }
  });
}

template void resample(ThisCpu, const ResampleArgs<float>&);
template void resample(ThisCpu, const ResampleArgs<double>&);

}  // namespace myop::kernels::render
