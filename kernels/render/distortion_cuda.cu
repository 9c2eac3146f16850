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

// Two scans, of the weights and then of the distances, which have the numbers from `first_scan` on.
template <class A, bool kReverse>
class SpreadScan {
 public:
  __device__ SpreadScan(const PackedRays<A>& packed, const RayGroup& group, int first_scan)
      : first_scan_(first_scan),
        weight_(group.carried<kReverse>(first_scan)),
        distance_(group.carried<kReverse>(first_scan + 1)) {
    // Only a piece of a ray starts between two of its samples.
    const int64_t before = kReverse ? group.end : group.begin - 1;
    if (group.is_cut && group.first <= before && before < group.last)
      start_ = packed.t_starts[before], end_ = packed.t_ends[before];
  }

  // True if the pass ends here.
  __device__ bool hand_on(const RayGroup& group) const {
    if (group.stops_at(first_scan_)) group.hand_on(first_scan_, weight_);
    if (group.stops_at(first_scan_ + 1)) group.hand_on(first_scan_ + 1, distance_);
    return group.stops_at(first_scan_) || group.stops_at(first_scan_ + 1);
  }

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
  int first_scan_;
  A start_ = 0;
  A end_ = 0;
  double weight_;
  double distance_;
};

// Left alone, the compiler spills in the kernel that usually runs.
template <class A, bool kCut>
__global__ void __launch_bounds__(kPackedThreads, !kCut && std::is_same_v<A, float> ? 7 : 0)
    distortion_kernel(PackedRays<A> packed, const A* weights, A* losses,
                      const __grid_constant__ Schedule schedule) {
  const RayGroup group(packed, schedule, kCut, kBadOffsets);
  SpreadScan<A, false> scan(packed, group, 0);
  A loss = 0;
  for_each_step<false>(group, [&](Step<false>& step) {
    const Spread<A> front = scan.advance(packed, weights, step);
    Quad<A> terms;
    MYOP_UNROLL
    for (int k = 0; k < kPerLane; ++k)
      terms[k] = distortion_term(front.weights[k], front.lengths[k], front.distance_before[k]);
    loss += step.ray_sum(terms);
  });
  if (!scan.hand_on(group)) group.store_sum(0, losses, group.ray, loss);
}

// The way out leaves its sums in the gradients, where the way back finds them.
template <class A, bool kCut>
__global__ void __launch_bounds__(kPackedThreads, kCut ? 1 : kMinBlocks<A, 6>)
    distortion_backward_kernel(PackedRays<A> packed, const A* weights, const A* grad_losses,
                               SampleGradients<A> out, const __grid_constant__ Schedule schedule) {
  const RayGroup group(packed, schedule, kCut, kBadOffsets);
  const A grad = group.owns ? grad_losses[group.ray] : 0;
  SpreadScan<A, false> scan(packed, group, 0);
  for_each_step<false>(group, [&](Step<false>& step) {
    const Spread<A> front = scan.advance(packed, weights, step);
    step.store(out.values, front.distance_before);
    if (out.t_starts != nullptr) step.store(out.t_starts, front.weight_before);
  });
  if (scan.hand_on(group)) return;

  SpreadScan<A, true> scan_back(packed, group, 2);
  int owner_carry = 0;
  for_each_step<true>(group, [&](Step<true>& step) {
    const Quad<A> distance_in_front = step.template load<1, true>(out.values);
    const Quad<A> weight_in_front =
        out.t_starts == nullptr ? Quad<A>{} : step.template load<1, true>(out.t_starts);
    const Spread<A> back = scan_back.advance(packed, weights, step);
    const Quad<int> owners = step.owners(owner_carry);
    store_gradients(step, out, [&](int k) {
      return distortion_gradient(__shfl_sync(kFullMask, grad, owners[k]), back.weights[k], back.lengths[k],
                                 distance_in_front[k] + back.distance_before[k],
                                 weight_in_front[k] - back.weight_before[k]);
    });
  });
  scan_back.hand_on(group);
}

}  // namespace

template <class Backend, class A>
void distortion(Backend cuda, const PackedRays<A>& packed, const A* weights, A* losses) {
  launch_on_rays(cuda, packed, {.scans = 2, .sums = 1}, distortion_kernel<A, false>,
                 distortion_kernel<A, true>, packed, weights, losses);
}

template <class Backend, class A>
void distortion_backward(Backend cuda, const PackedRays<A>& packed, const A* weights, const A* grad_losses,
                         const SampleGradients<A>& out) {
  launch_on_rays(cuda, packed, {.scans = 4}, distortion_backward_kernel<A, false>,
                 distortion_backward_kernel<A, true>, packed, weights, grad_losses, out);
}

template void distortion(Cuda, const PackedRays<float>&, const float*, float*);
template void distortion(Cuda, const PackedRays<double>&, const double*, double*);
template void distortion_backward(Cuda, const PackedRays<float>&, const float*, const float*,
                                  const SampleGradients<float>&);
template void distortion_backward(Cuda, const PackedRays<double>&, const double*, const double*,
                                  const SampleGradients<double>&);

}  // namespace myop::kernels::render
