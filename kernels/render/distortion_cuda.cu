#include "kernels/render/composite_math.h"
#include "kernels/render/packed.cuh"

namespace myop::kernels::render {
namespace {

__device__ const char kBadOffsets[] =
    "myop::distortion_loss: offsets must rise from 0 to the number of samples and never fall";

// Of a step's samples, against those that come before each in the order of the scan.
template <class A>
struct Spread {
  Quad<A> weights;
  Quad<A> lengths;
  Quad<A> weight_before;
  Quad<A> distance_before;  // weighted
};

template <class A>
class SpreadScan {
 public:
  template <bool kReverse>
  __device__ Spread<A> advance(const PackedRays<A>& packed, const A* weights, Step<kReverse>& step) {
    Spread<A> spread{.weights = step.load(weights)};
    const Quad<A> starts = step.load(packed.t_starts);
    const Quad<A> ends = step.load(packed.t_ends);
    step.find_heads();
    const Quad<A> other_starts = step.previous(starts, start_);
    const Quad<A> other_ends = step.previous(ends, end_);
    spread.weight_before = step.sums_before(spread.weights, weight_);
    Quad<A> terms;
    MYOP_UNROLL
    for (int k = 0; k < kPerLane; ++k) {
      const A gap = kReverse ? gap_between(starts[k], ends[k], other_starts[k], other_ends[k])
                             : gap_between(other_starts[k], other_ends[k], starts[k], ends[k]);
      terms[k] = step.is_head(k) ? 0 : gap * spread.weight_before[k];
      spread.lengths[k] = ends[k] - starts[k];
    }
    spread.distance_before = step.sums_before(terms, distance_);
    add_scaled(spread.distance_before, A{1}, terms);
    return spread;
  }

 private:
  A start_ = 0;
  A end_ = 0;
  double weight_ = 0;
  double distance_ = 0;
};

template <class A>
__global__ void __launch_bounds__(kPackedThreads)
    distortion_kernel(PackedRays<A> packed, const A* weights, A* losses, int rays_per_warp) {
  const RayGroup group(packed, rays_per_warp, kBadOffsets);
  SpreadScan<A> scan;
  A loss = 0;
  for_each_step<false>(group, [&](Step<false>& step) {
    const Spread<A> front = scan.advance(packed, weights, step);
    Quad<A> terms;
    MYOP_UNROLL
    for (int k = 0; k < kPerLane; ++k)
      terms[k] = distortion_term(front.weights[k], front.lengths[k], front.distance_before[k]);
    loss += step.ray_sum(terms);
  });
  if (group.owns) losses[group.ray] = loss;
}

// The way out leaves its sums in the gradients, where the way back finds them.
template <class A>
__global__ void __launch_bounds__(kPackedThreads, kMinBlocks<A, 6>)
    distortion_backward_kernel(PackedRays<A> packed, const A* weights, const A* grad_losses,
                               SampleGradients<A> out, int rays_per_warp) {
  const RayGroup group(packed, rays_per_warp, kBadOffsets);
  const A grad = group.owns ? grad_losses[group.ray] : 0;
  SpreadScan<A> scan;
  for_each_step<false>(group, [&](Step<false>& step) {
    const Spread<A> front = scan.advance(packed, weights, step);
    step.store(out.values, front.distance_before);
    if (out.t_starts != nullptr) step.store(out.t_starts, front.weight_before);
  });

  int owner_carry = 0;
  for_each_step<true>(group, [&](Step<true>& step) {
    const Quad<A> distance_in_front = step.template load<1, true>(out.values);
    const Quad<A> weight_in_front =
        out.t_starts == nullptr ? Quad<A>{} : step.template load<1, true>(out.t_starts);
    const Spread<A> back = scan.advance(packed, weights, step);
    const Quad<int> owners = step.owners(owner_carry);
    store_gradients(step, out, [&](int k) {
      return distortion_gradient(__shfl_sync(kFullMask, grad, owners[k]), back.weights[k], back.lengths[k],
                                 distance_in_front[k] + back.distance_before[k],
                                 weight_in_front[k] - back.weight_before[k]);
    });
  });
}

}  // namespace

template <class Backend, class A>
void distortion(Backend cuda, const PackedRays<A>& packed, const A* weights, A* losses) {
  launch_on_rays(cuda, packed, distortion_kernel<A>, packed, weights, losses);
}

template <class Backend, class A>
void distortion_backward(Backend cuda, const PackedRays<A>& packed, const A* weights, const A* grad_losses,
                         const SampleGradients<A>& out) {
  launch_on_rays(cuda, packed, distortion_backward_kernel<A>, packed, weights, grad_losses, out);
}

template void distortion(Cuda, const PackedRays<float>&, const float*, float*);
template void distortion(Cuda, const PackedRays<double>&, const double*, double*);
template void distortion_backward(Cuda, const PackedRays<float>&, const float*, const float*,
                                  const SampleGradients<float>&);
template void distortion_backward(Cuda, const PackedRays<double>&, const double*, const double*,
                                  const SampleGradients<double>&);

}  // namespace myop::kernels::render
