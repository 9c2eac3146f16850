// The running products go ray by ray, in float64.
#include "kernels/render/weights.h"

#include <variant>

#include "kernels/render/colors_cpu.h"
#include "kernels/render/packed_cpu.h"

namespace myop::kernels::render {
namespace {

// Calls body(ray, its first sample, one past its last).
template <class A, class Body>
void for_each_ray(const PackedRays<A>& packed, int64_t elements_per_sample, const Body& body) {
  for_each_batch<std::monostate>(packed, elements_per_sample, [&](const RayBatch& batch, std::monostate) {
    batch.for_each_ray(
        [&](int64_t ray, int64_t from, int64_t to) { body(ray, batch.first + from, batch.first + to); });
  });
}

}  // namespace

template <class Backend, class A>
void alpha_weights(Backend, const PackedRays<A>& packed, const A* alphas, const AlphaWeights<A>& out) {
  for_each_ray(packed, 4, [&](int64_t, int64_t from, int64_t to) {
    double transmittance = 1;
    for (int64_t i = from; i < to; ++i) {
      const double alpha = alphas[i];
      out.transmittance[i] = static_cast<A>(transmittance);
      out.weights[i] = static_cast<A>(transmittance * alpha);
      transmittance *= 1 - alpha;
    }
  });
}

template <class Backend, class A>
void alpha_weights_backward(Backend, const PackedRays<A>& packed, const A* alphas, const A* transmittance,
                            const AlphaWeights<const A>& grads, A* grad_alphas) {
  for_each_ray(packed, 6, [&](int64_t, int64_t from, int64_t to) {
    double behind = 0;
    for (int64_t i = to - 1; i >= from; --i) {
      const double alpha = alphas[i];
      const double grad_weight = grads.weights == nullptr ? 0 : grads.weights[i];
      const double grad_transmittance = grads.transmittance == nullptr ? 0 : grads.transmittance[i];
      grad_alphas[i] = static_cast<A>(transmittance[i] * (grad_weight - behind));
      behind = multiply_add(1 - alpha, behind, alpha * grad_weight + grad_transmittance);
    }
  });
}

template <class Backend, class A>
void accumulate(Backend, const WeightedValues<A>& samples, A* out) {
  const int64_t channels = samples.channels;
  for_each_ray(samples.packed, 1 + channels, [&](int64_t ray, int64_t from, int64_t to) {
    blend_colors(samples.weights + from, samples.values + from * channels, to - from, channels,
                 out + ray * channels);
  });
}

template <class Backend, class A>
void accumulate_backward(Backend, const WeightedValues<A>& samples, const A* grad, A* grad_weights,
                         A* grad_values) {
  const int64_t channels = samples.channels;
  for_each_ray(samples.packed, 2 + 2 * channels, [&](int64_t ray, int64_t from, int64_t to) {
    std::fill(grad_weights + from, grad_weights + to, A{0});
    colors_backward(grad + ray * channels, samples.values + from * channels, samples.weights + from,
                    to - from, channels, grad_weights + from,
                    grad_values == nullptr ? nullptr : grad_values + from * channels);
  });
}

MYOP_INSTANTIATE_WEIGHTS(ThisCpu, float)
MYOP_INSTANTIATE_WEIGHTS(ThisCpu, double)

}  // namespace myop::kernels::render
