#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/depth/depth_gradient_math.h"

namespace myop::kernels::depth {
namespace {

// Fills the table with similarity * (source . grad). A group of lanes takes one tap of one window.
template <class T, int kWidth>
__global__ void fill_table(const DepthGradientArgs args, int lanes_log2) {
  using A = Acc<T>;
  const Geometry& geometry = args.geometry;
  const int64_t job = global_thread() >> lanes_log2;
  const int lanes = 1 << lanes_log2;
  const int lane = threadIdx.x % lanes;
  // The taps of 32 windows lie together, since they read the same pixels.
  const int64_t tap = job / kWarpSize % geometry.taps();
  const int64_t index = job / kWarpSize / geometry.taps() * kWarpSize + job % kWarpSize;
  const bool real = index < geometry.targets.pixels();
  const Pixel window = geometry.targets.pixel(real ? index : 0);
  const Entry<A> entry = entry_at_tap<A>(geometry, window, tap);

  std::array<A, 1> dot{};
  if (real && entry.exists) {
    const T* values = args.source.channel<T>(0) + args.source.offset(entry.source);
    const T* grads = args.grad.channel<T>(0) + args.grad.offset(window) + tap * args.tap_stride;
    const T* weights = static_cast<const T*>(args.weights) + tap * args.channels.inputs;
    for (int64_t group = 0; group < args.channels.groups; ++group) {
#pragma unroll 4
      for (int64_t input = lane * kWidth; input < args.channels.inputs; input += lanes * kWidth) {
        auto terms = load_pack<kWidth>(grads + input * args.grad.channel_stride);
        if (args.weights != nullptr) {
          const auto factors = load_pack<kWidth>(weights + input);
          MYOP_UNROLL
          for (int i = 0; i < kWidth; ++i) terms[i] *= factors[i];
        }
        add_dot(dot[0], terms, load_pack<kWidth>(values + input * args.source.channel_stride));
      }
      values += args.channels.inputs * args.source.channel_stride;
      grads += args.group_stride;
    }
  }
  sum_over_lanes(dot, lanes);
  if (real && lane == 0)
    static_cast<A*>(args.table)[tap * geometry.targets.pixels() + index] = dot[0] * similarity(entry.gap);
}

template <class A>
__global__ void differentiate_windows(const DepthGradientArgs args) {
  if (global_thread() < args.geometry.targets.pixels()) differentiate_window<A>(args, global_thread());
}

template <class A>
__global__ void collect_pixels(const DepthGradientArgs args) {
  if (global_thread() < args.reached.pixels()) collect_pixel<A>(args, global_thread());
}

}  // namespace

template <>
void add_depth_gradient(Cuda cuda, DepthGradientArgs args) {
  constexpr int64_t kInputsPerLane = 32;
  const int64_t windows = args.geometry.targets.pixels();
  const int lanes_log2 =
      args.source.channel_stride == 1 ? group_size_log2(ceil_div(args.channels.inputs, kInputsPerLane)) : 0;
  const int64_t jobs = ceil_div<int64_t>(windows, kWarpSize) * kWarpSize * args.geometry.taps();
  dispatch_floating(args.dtype, [&]<class T>() {
    using A = Acc<T>;
    args.table = cuda.workspace.take<A>((args.geometry.taps() + 1) * windows);
    const bool packs = args.source.channel_stride == 1 && args.grad.channel_stride == 1 &&
                       args.channels.inputs % kMaxWidth<T> == 0;
    const auto fill = packs ? fill_table<T, kMaxWidth<T>> : fill_table<T, 1>;
    fill<<<blocks_for(jobs << lanes_log2, kBlockSize), kBlockSize, 0, cuda.stream>>>(args, lanes_log2);
    differentiate_windows<A><<<blocks_for(windows, kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
    collect_pixels<A><<<blocks_for(args.reached.pixels(), kBlockSize), kBlockSize, 0, cuda.stream>>>(args);
  });
}

}  // namespace myop::kernels::depth
