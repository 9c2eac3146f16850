#include "kernels/depth/links.cuh"

namespace myop::kernels::depth {
namespace {

template <class T, class R>
__global__ void __launch_bounds__(kBlockSize)
    fill_columns(const __grid_constant__ Pass pass, const __grid_constant__ Tiling tiling, T* columns) {
  using A = Acc<T>;
  const BlockLinks<A, (R::kWidth > 1)> links(pass, nullptr, tiling, blockIdx.x);
  const int64_t slots = pass.sweep.slots();
  const int64_t inputs = pass.channels.inputs;
  links.for_each_run([&](int pixel, int64_t run) {
    const int64_t channel = run * R::kWidth;
    const int64_t group = channel / inputs;
    const int64_t row = (int64_t{blockIdx.x} * tiling.pixels + pixel) * pass.channels.groups + group;
    const T* plane = pass.source.channel<T>(channel);
    T* to = columns + row * slots * inputs + (channel - group * inputs);
    links.template for_each_slot<R>(pixel, plane, [&](int64_t slot, A factor, typename R::Values values) {
      MYOP_UNROLL
      for (int i = 0; i < R::kWidth; ++i) values[i] *= factor;
      store_wide(to + slot * inputs, values);
    });
  });
}

}  // namespace

void write_columns(Cuda cuda, const Pass& pass, void* columns) {
  const bool adjacent = pass.source.channel_stride == 1;
  dispatch_runs(pass, adjacent, pass.channels.inputs, [&]<class T, class R>() {
    // From planes, a warp turns eight pixels by four runs, so that it reads and writes whole sectors.
    const Tiling tiling(pass.sweep, pass.channels.groups * pass.channels.inputs / R::kWidth,
                        adjacent ? 1 : 8);
    fill_columns<T, R><<<tiling.grid, kBlockSize, tiling.shared_bytes, cuda.stream>>>(
        pass, tiling, static_cast<T*>(columns));
  });
}

}  // namespace myop::kernels::depth
