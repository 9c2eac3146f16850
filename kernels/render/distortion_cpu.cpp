// The gaps are vectorised over the samples of a batch. The two running sums go ray by ray, in float64.
#include <vector>

#include "kernels/render/composite_math.h"
#include "kernels/render/packed_cpu.h"

namespace myop::kernels::render {
namespace {

constexpr int64_t kElementsPerSample = 6;

template <class A>
struct Batch {
  const A* weights;
  const A* starts;
  const A* ends;
  A* gaps;  // in front of each sample, whichever ray the other is on

  Batch(const PackedRays<A>& packed, const A* all_weights, const RayBatch& batch, std::vector<A>& scratch)
      : weights(all_weights + batch.first),
        starts(packed.t_starts + batch.first),
        ends(packed.t_ends + batch.first) {
    if (std::ssize(scratch) < batch.count) scratch.resize(batch.count);
    gaps = scratch.data();
    for (int64_t i = 1; i < batch.count; ++i)
      gaps[i] = gap_between(starts[i - 1], ends[i - 1], starts[i], ends[i]);
  }

  // Calls body(i, the weight before it, its weighted distance to that), from one end of a ray or the other.
  template <bool kReverse, class Body>
  MYOP_INLINE void scan(int64_t from, int64_t to, const Body& body) const {
    double weight = 0;
    double distance = 0;
    for (int64_t n = 0; n < to - from; ++n) {
      const int64_t i = kReverse ? to - 1 - n : from + n;
      if (n > 0) distance += weight * gaps[kReverse ? i + 1 : i];
      body(i, static_cast<A>(weight), static_cast<A>(distance));
      weight += weights[i];
    }
  }
};

}  // namespace

template <class Backend, class A>
void distortion(Backend, const PackedRays<A>& packed, const A* weights, A* losses) {
  for_each_batch<std::vector<A>>(
      packed, kElementsPerSample, [&](const RayBatch& rays, std::vector<A>& scratch) {
        const Batch<A> batch(packed, weights, rays, scratch);
        rays.for_each_ray([&](int64_t ray, int64_t from, int64_t to) {
          double loss = 0;
          batch.template scan<false>(from, to, [&](int64_t i, A, A distance) {
            loss += distortion_term(batch.weights[i], batch.ends[i] - batch.starts[i], distance);
          });
          losses[ray] = static_cast<A>(loss);
        });
      });
}

template <class Backend, class A>
void distortion_backward(Backend, const PackedRays<A>& packed, const A* weights, const A* grad_losses,
                         const SampleGradients<A>& out) {
  const bool to_t = out.t_starts != nullptr;
  for_each_batch<std::vector<A>>(
      packed, kElementsPerSample, [&](const RayBatch& rays, std::vector<A>& scratch) {
        const Batch<A> batch(packed, weights, rays, scratch);
        rays.for_each_ray([&](int64_t ray, int64_t from, int64_t to) {
          const A grad = grad_losses[ray];
          batch.template scan<false>(from, to, [&](int64_t i, A weight, A distance) {
            out.values[rays.first + i] = distance;
            if (to_t) out.t_starts[rays.first + i] = weight;
          });
          batch.template scan<true>(from, to, [&](int64_t i, A weight, A distance) {
            const int64_t sample = rays.first + i;
            const IntervalGradient<A> gradient =
                distortion_gradient(grad, batch.weights[i], batch.ends[i] - batch.starts[i],
                                    out.values[sample] + distance, to_t ? out.t_starts[sample] - weight : 0);
            out.values[sample] = gradient.value;
            if (!to_t) return;
            out.t_starts[sample] = gradient.t_start;
            out.t_ends[sample] = gradient.t_end;
          });
        });
      });
}

template void distortion(ThisCpu, const PackedRays<float>&, const float*, float*);
template void distortion(ThisCpu, const PackedRays<double>&, const double*, double*);
template void distortion_backward(ThisCpu, const PackedRays<float>&, const float*, const float*,
                                  const SampleGradients<float>&);
template void distortion_backward(ThisCpu, const PackedRays<double>&, const double*, const double*,
                                  const SampleGradients<double>&);

}  // namespace myop::kernels::render
