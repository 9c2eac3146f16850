// The two halves of volume rendering on their own: from alphas to weights, and from weights to sums along
// rays. They do not read the t of their PackedRays.
#pragma once

#include "kernels/render/composite.h"

namespace myop::kernels::render {

// The results, or with a const element their gradients, of which either may be null.
template <class Element>
struct AlphaWeights {
  Element* weights;
  Element* transmittance;
};

template <class Backend, class A>
void alpha_weights(Backend backend, const PackedRays<A>& packed, const A* alphas, const AlphaWeights<A>& out);

// Let `behind` be the gradient to the transmittance behind a sample. It follows from the ray's end by
// behind' = (1 - alpha) behind + alpha grad_weight + grad_transmittance, so nothing divides by 1 - alpha.
template <class Backend, class A>
void alpha_weights_backward(Backend backend, const PackedRays<A>& packed, const A* alphas,
                            const A* transmittance, const AlphaWeights<const A>& grads, A* grad_alphas);

// Into [rays, channels], with at least one channel.
template <class Backend, class A>
void accumulate(Backend backend, const WeightedValues<A>& samples, A* out);

// grad_values may be null.
template <class Backend, class A>
void accumulate_backward(Backend backend, const WeightedValues<A>& samples, const A* grad, A* grad_weights,
                         A* grad_values);

// NOLINTBEGIN(bugprone-macro-parentheses): A is a type
#define MYOP_INSTANTIATE_WEIGHTS(Backend, A)                                                    \
  template void alpha_weights(Backend, const PackedRays<A>&, const A*, const AlphaWeights<A>&); \
  template void alpha_weights_backward(Backend, const PackedRays<A>&, const A*, const A*,       \
                                       const AlphaWeights<const A>&, A*);                       \
  template void accumulate(Backend, const WeightedValues<A>&, A*);                              \
  template void accumulate_backward(Backend, const WeightedValues<A>&, const A*, A*, A*);
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace myop::kernels::render
