// With only a few channels, the entries are most of the work. A thread takes a pixel, and uses each as it
// comes.
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/scalar.h"
#include "kernels/depth/depth.h"
#include "kernels/depth/entries_math.h"

namespace myop::kernels::depth {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockSize)
    im2col_transposed_kernel(const Pass pass, T* rows, int64_t row_stride) {
  using A = Acc<T>;
  if (global_thread() >= pass.geometry.targets.pixels()) return;
  const int inputs = static_cast<int>(pass.channels.inputs);
  for_each_entry<A>(
      pass.geometry, pass.geometry.targets.pixel(global_thread()), [&](int64_t tap, const Entry<A>& entry) {
        const A factor = similarity(entry.gap);
        const T* from = pass.source.channel<T>(0) + pass.source.offset(entry.source);
        T* to = rows + tap * inputs * row_stride + global_thread();
        MYOP_UNROLL
        for (int i = 0; i < kFewChannels; ++i, from += pass.source.channel_stride, to += row_stride) {
          if (i < inputs) *to = cast<T>(entry.exists ? factor * cast<A>(__ldg(from)) : A{0});
        }
      });
}

template <class T>
__global__ void __launch_bounds__(kBlockSize) col2im_kernel(const Pass pass, const T* bias) {
  using A = Acc<T>;
  if (global_thread() >= pass.geometry.targets.pixels()) return;
  const int outputs = static_cast<int>(pass.channels.outputs);
  const Pixel pixel = pass.geometry.targets.pixel(global_thread());
  A sums[kFewChannels] = {};
  for_each_entry<A>(pass.geometry, pixel, [&](int64_t tap, const Entry<A>& entry) {
    const A factor = similarity(entry.gap);
    const T* terms = pass.source.channel<T>(tap * outputs) + pass.source.offset(entry.source);
    MYOP_UNROLL
    for (int i = 0; i < kFewChannels; ++i) {
      const bool wanted = entry.exists && i < outputs;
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

void im2col_transposed(Cuda cuda, const Pass& pass, void* rows, int64_t row_stride) {
  const unsigned blocks = blocks_for(pass.geometry.targets.pixels(), kBlockSize);
  dispatch_floating(pass.dtype, [&]<class T>() {
    im2col_transposed_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(pass, static_cast<T*>(rows), row_stride);
  });
}

void col2im(Cuda cuda, const Pass& pass, const void* bias) {
  const unsigned blocks = blocks_for(pass.geometry.targets.pixels(), kBlockSize);
  dispatch_floating(pass.dtype, [&]<class T>() {
    col2im_kernel<<<blocks, kBlockSize, 0, cuda.stream>>>(pass, static_cast<const T*>(bias));
  });
}

}  // namespace myop::kernels::depth
