// With only a few channels, the links are most of the work. A thread takes a pixel, and uses each as it
// comes.
#include "kernels/common/launch.cuh"
#include "kernels/common/scalar.h"
#include "kernels/depth/depth.h"
#include "kernels/depth/links_math.h"

namespace myop::kernels::depth {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockSize) fill_rows(const Pass pass, T* rows, int64_t row_stride) {
  using A = Acc<T>;
  if (global_thread() >= pass.sweep.targets.pixels()) return;
  const int inputs = static_cast<int>(pass.channels.inputs);
  for_each_link<A>(
      pass.sweep, pass.sweep.targets.pixel(global_thread()), [&](int64_t slot, const Link<A>& link) {
        const A factor = similarity(link.gap);
        const T* from = pass.source.channel<T>(0) + pass.source.offset(link.source);
        T* to = rows + slot * inputs * row_stride + global_thread();
        MYOP_UNROLL
        for (int i = 0; i < kFewChannels; ++i, from += pass.source.channel_stride, to += row_stride) {
          if (i < inputs) *to = cast<T>(link.exists ? factor * cast<A>(__ldg(from)) : A{0});
        }
      });
}

template <class T>
__global__ void __launch_bounds__(kBlockSize) add_terms(const Pass pass, const T* bias) {
  using A = Acc<T>;
  if (global_thread() >= pass.sweep.targets.pixels()) return;
  const int outputs = static_cast<int>(pass.channels.outputs);
  const Pixel pixel = pass.sweep.targets.pixel(global_thread());
  A sums[kFewChannels] = {};
  for_each_link<A>(pass.sweep, pixel, [&](int64_t slot, const Link<A>& link) {
    const A factor = similarity(link.gap);
    const T* terms = pass.source.channel<T>(slot * outputs) + pass.source.offset(link.source);
    MYOP_UNROLL
    for (int i = 0; i < kFewChannels; ++i) {
      const bool wanted = link.exists && i < outputs;
      sums[i] += factor * (wanted ? cast<A>(__ldg(terms + i * pass.source.channel_stride)) : A{0});
    }
  });
  MYOP_UNROLL
  for (int i = 0; i < kFewChannels; ++i) {
    if (i < outputs)
      pass.target.channel<T>(i)[pass.target.offset(pixel)] =
          cast<T>(bias == nullptr ? sums[i] : sums[i] + cast<A>(bias[i]));
  }
}

}  // namespace

void write_few_columns(Cuda cuda, const Pass& pass, void* rows, int64_t row_stride) {
  const unsigned blocks = blocks_for(pass.sweep.targets.pixels(), kBlockSize);
  dispatch_floating(pass.dtype, [&]<class T>() {
    fill_rows<<<blocks, kBlockSize, 0, cuda.stream>>>(pass, static_cast<T*>(rows), row_stride);
  });
}

void sum_terms(Cuda cuda, const Pass& pass, const void* bias) {
  const unsigned blocks = blocks_for(pass.sweep.targets.pixels(), kBlockSize);
  dispatch_floating(pass.dtype, [&]<class T>() {
    add_terms<<<blocks, kBlockSize, 0, cuda.stream>>>(pass, static_cast<const T*>(bias));
  });
}

}  // namespace myop::kernels::depth
