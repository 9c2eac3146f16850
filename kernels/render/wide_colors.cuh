// Colours with too many channels for a lane's registers. A warp takes one ray, with a group of lanes across
// the channels of each sample. These run after a kernel that has checked the offsets.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/render/composite.h"

namespace myop::kernels::render {

// A warp for each ray and each 32 channels.
template <class A>
__global__ void blend_wide_kernel(WeightedValues<A> samples, A* color, int lanes_log2, int64_t parts) {
  const int64_t ray = global_thread() / kWarpSize / parts;
  if (ray >= samples.packed.rays) return;
  const int lane = threadIdx.x % kWarpSize;
  const int lanes = 1 << lanes_log2;
  const int64_t channel = global_thread() / kWarpSize % parts * kWarpSize + (lane & (lanes - 1));
  const int64_t end = channel < samples.channels ? samples.packed.offsets[ray + 1] : 0;
  A sum = 0;
#pragma unroll 4
  for (int64_t i = samples.packed.offsets[ray] + (lane >> lanes_log2); i < end; i += kWarpSize >> lanes_log2)
    sum += samples.weights[i] * samples.values[i * samples.channels + channel];
  for (int distance = lanes; distance < kWarpSize; distance *= 2)
    sum += __shfl_xor_sync(kFullMask, sum, distance);
  if (lane < lanes && channel < samples.channels) color[ray * samples.channels + channel] = sum;
}

template <class A>
__global__ void wide_backward_kernel(WeightedValues<A> samples, Rendering<const A> grads,
                                     A* __restrict__ grad_colors, A* __restrict__ grad_weights,
                                     int lanes_log2) {
  const int64_t ray = global_thread() / kWarpSize;
  if (ray >= samples.packed.rays) return;
  const int lane = threadIdx.x % kWarpSize;
  const int lanes = 1 << lanes_log2;
  const int64_t end = samples.packed.offsets[ray + 1];
  for (int64_t first = samples.packed.offsets[ray]; first < end; first += kWarpSize >> lanes_log2) {
    const int64_t i = first + (lane >> lanes_log2);
    std::array<A, 1> grad_weight{};
#pragma unroll 4
    for (int64_t channel = lane & (lanes - 1); channel < (i < end ? samples.channels : 0); channel += lanes) {
      const A grad = __ldg(grads.color + ray * samples.channels + channel);
      grad_weight[0] += grad * __ldg(samples.values + i * samples.channels + channel);
      if (grad_colors != nullptr)
        grad_colors[i * samples.channels + channel] = grad * __ldg(samples.weights + i);
    }
    sum_over_lanes(grad_weight, lanes);
    if (i < end && (lane & (lanes - 1)) == 0)
      grad_weights[i] = grad_weight[0] + (grads.weights == nullptr ? 0 : grads.weights[i]);
  }
}

template <class A>
void blend_wide_colors(Cuda cuda, const WeightedValues<A>& samples, A* color) {
  const int64_t parts = ceil_div<int64_t>(samples.channels, kWarpSize);
  blend_wide_kernel<<<blocks_for(samples.packed.rays * parts, kBlockSize / kWarpSize), kBlockSize, 0,
                      cuda.stream>>>(samples, color, group_size_log2(samples.channels), parts);
}

// Also sets `grad_weights` to the gradient to the weights, with that through the colours added.
template <class A>
void wide_colors_backward(Cuda cuda, const WeightedValues<A>& samples, const Rendering<const A>& grads,
                          A* grad_colors, A* grad_weights) {
  // Eight lanes still read whole sectors, and leave room for four samples at a time.
  const int lanes_log2 =
      group_size_log2(std::min(samples.channels, std::max<int64_t>(samples.channels / 4, 8)));
  wide_backward_kernel<<<blocks_for(samples.packed.rays, kBlockSize / kWarpSize), kBlockSize, 0,
                         cuda.stream>>>(samples, grads, grad_colors, grad_weights, lanes_log2);
}

}  // namespace myop::kernels::render
