// Only the running sums go ray by ray, in float64. All else is vectorised over the samples of a batch.
#include <vector>

#include "kernels/render/colors_cpu.h"
#include "kernels/render/composite_math.h"
#include "kernels/render/packed_cpu.h"

namespace myop::kernels::render {
namespace {

template <class A>
struct SampleWeights {
  std::vector<A> weights;
  std::vector<A> beyond;

  void compute(const Medium<A>& medium, const RayBatch& batch) {
    const int64_t count = batch.count;
    const int64_t padded = ceil_div<int64_t>(count, Vec<A>::size()) * Vec<A>::size();
    if (std::ssize(weights) < padded) {
      for (std::vector<A>* array : {&weights, &beyond, &thicknesses_}) array->resize(padded);
    }
    const A* sigmas = medium.sigmas + batch.first;
    const A* starts = medium.packed.t_starts + batch.first;
    const A* ends = medium.packed.t_ends + batch.first;
    A* __restrict thicknesses = thicknesses_.data();
    A* __restrict arriving = weights.data();
    A* __restrict passed = beyond.data();

    for (int64_t i = 0; i < count; ++i) thicknesses[i] = thickness_of(sigmas[i], starts[i], ends[i]);
    batch.for_each_ray([&](int64_t, int64_t from, int64_t to) {
      double in_front = 0;
      for (int64_t i = from; i < to; ++i) {
        arriving[i] = static_cast<A>(in_front);
        in_front += thicknesses[i];
      }
    });
    for (int64_t i = 0; i < padded; i += Vec<A>::size()) {
      exp_of(Vec<A>::loadu(arriving + i).neg()).store(arriving + i);
      exp_of(Vec<A>::loadu(thicknesses + i).neg()).store(passed + i);
    }
    const A minimum = medium.min_transmittance;
    for (int64_t i = 0; i < count; ++i) {
      const SampleWeight<A> weighting = SampleWeight<A>::of(arriving[i], thicknesses[i], passed[i], minimum);
      arriving[i] = weighting.weight;
      passed[i] = weighting.beyond;
    }
  }

 private:
  std::vector<A> thicknesses_;
};

template <class A>
struct BackwardScratch {
  SampleWeights<A> weightings;
  std::vector<A> grad_weights;
};

template <class A>
void backward_of_ray(const Medium<A>& medium, const Rendering<const A>& grads, const SampleGradients<A>& out,
                     int64_t ray, int64_t first, int64_t count, const A* weights, const A* beyond,
                     A* __restrict grad_weights) {
  const A* sigmas = medium.sigmas + first;
  const A* starts = medium.packed.t_starts + first;
  const A* ends = medium.packed.t_ends + first;
  const int64_t channels = medium.channels;
  const A grad_depth = grads.depth == nullptr ? 0 : grads.depth[ray];

  std::fill_n(grad_weights, count, grads.opacity == nullptr ? 0 : grads.opacity[ray]);
  for (int64_t i = 0; grads.weights != nullptr && i < count; ++i) grad_weights[i] += grads.weights[first + i];
  for (int64_t i = 0; grads.depth != nullptr && i < count; ++i)
    grad_weights[i] += grad_depth * midpoint_of(starts[i], ends[i]);
  if (grads.color != nullptr) {
    colors_backward(grads.color + ray * channels, medium.colors + first * channels, weights, count, channels,
                    grad_weights, out.colors == nullptr ? nullptr : out.colors + first * channels);
  }

  A* __restrict values = out.values + first;
  double later = 0;
  for (int64_t i = count - 1; i >= 0; --i) {
    values[i] = static_cast<A>(later);
    later += weights[i] * grad_weights[i];
  }
  const auto gradient = [&](int64_t i) MYOP_INLINE_LAMBDA {
    return sigma_gradient(sigmas[i], starts[i], ends[i], {weights[i], beyond[i]}, grad_weights[i], values[i],
                          grad_depth);
  };
  if (out.t_starts != nullptr) {
    A* __restrict to_starts = out.t_starts + first;
    A* __restrict to_ends = out.t_ends + first;
    for (int64_t i = 0; i < count; ++i) to_starts[i] = gradient(i).t_start;
    for (int64_t i = 0; i < count; ++i) to_ends[i] = gradient(i).t_end;
  }
  for (int64_t i = 0; i < count; ++i) values[i] = gradient(i).value;
}

}  // namespace

template <class Backend, class A>
void composite(Backend, const Medium<A>& medium, const Rendering<A>& out) {
  const int64_t channels = medium.channels;
  for_each_batch<SampleWeights<A>>(
      medium.packed, 8 + channels, [&](const RayBatch& batch, SampleWeights<A>& weightings) {
        weightings.compute(medium, batch);
        const A* weights = weightings.weights.data();
        const A* starts = medium.packed.t_starts + batch.first;
        const A* ends = medium.packed.t_ends + batch.first;
        std::copy_n(weights, batch.count, out.weights + batch.first);
        batch.for_each_ray([&](int64_t ray, int64_t from, int64_t to) {
          out.opacity[ray] = sum_of<A>(from, to, [&](int64_t i) { return weights[i]; });
          out.depth[ray] =
              sum_of<A>(from, to, [&](int64_t i) { return weights[i] * midpoint_of(starts[i], ends[i]); });
          blend_colors(weights + from, medium.colors + (batch.first + from) * channels, to - from, channels,
                       out.color + ray * channels);
        });
      });
}

template <class Backend, class A>
void composite_backward(Backend, const Medium<A>& medium, const Rendering<const A>& grads,
                        const SampleGradients<A>& out) {
  using Scratch = BackwardScratch<A>;
  for_each_batch<Scratch>(medium.packed, 8 + medium.channels, [&](const RayBatch& batch, Scratch& scratch) {
    SampleWeights<A>& weightings = scratch.weightings;
    weightings.compute(medium, batch);
    scratch.grad_weights.resize(weightings.weights.size());
    batch.for_each_ray([&](int64_t ray, int64_t from, int64_t to) {
      if (from == to) return;
      backward_of_ray(medium, grads, out, ray, batch.first + from, to - from, &weightings.weights[from],
                      &weightings.beyond[from], scratch.grad_weights.data());
    });
  });
}

template void composite(ThisCpu, const Medium<float>&, const Rendering<float>&);
template void composite(ThisCpu, const Medium<double>&, const Rendering<double>&);
template void composite_backward(ThisCpu, const Medium<float>&, const Rendering<const float>&,
                                 const SampleGradients<float>&);
template void composite_backward(ThisCpu, const Medium<double>&, const Rendering<const double>&,
                                 const SampleGradients<double>&);

}  // namespace myop::kernels::render
