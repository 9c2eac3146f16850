#include "kernels/depth/entries.cuh"

namespace myop::kernels::depth {
namespace {

template <class T, class V>
__global__ void __launch_bounds__(kBlockSize)
    im2col_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Tiling tiling, T* columns) {
  using A = Acc<T>;
  const BlockEntries<A, (V::kWidth > 1)> entries(pass, nullptr, tiling, blockIdx.x);
  const int64_t taps = pass.geometry.taps();
  const int64_t inputs = pass.channels.inputs;
  entries.for_each_vector([&](int pixel, int64_t vector) {
    const int64_t channel = vector * V::kWidth;
    const int64_t group = channel / inputs;
    const int64_t row = (int64_t{blockIdx.x} * tiling.pixels + pixel) * pass.channels.groups + group;
    const T* plane = pass.source.channel<T>(channel);
    T* to = columns + row * taps * inputs + (channel - group * inputs);
    entries.template for_each_tap<V>(pixel, plane, [&](int64_t tap, A factor, typename V::Values values) {
      MYOP_UNROLL
      for (int i = 0; i < V::kWidth; ++i) values[i] *= factor;
      store_wide(to + tap * inputs, values);
    });
  });
}

}  // namespace

void im2col(Cuda cuda, const Pass& pass, void* columns) {
  const bool channels_last = pass.source.channel_stride == 1;
  dispatch_vectors(pass, channels_last, pass.channels.inputs, [&]<class T, class V>() {
    // In NCHW, a warp transposes eight pixels by four vectors, so that it reads and writes whole sectors.
    const Tiling tiling(pass.geometry, pass.channels.groups * pass.channels.inputs / V::kWidth,
                        channels_last ? 1 : 8);
    im2col_kernel<T, V><<<tiling.grid, kBlockSize, tiling.shared_bytes, cuda.stream>>>(
        pass, tiling, static_cast<T*>(columns));
  });
}

}  // namespace myop::kernels::depth
