// Volume rendering and the distortion loss, on samples that are packed ray by ray. A is float or double, and
// every array is aligned to 16 bytes.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/indices.h"

namespace myop::kernels::render {

// The CUDA kernels check the offsets themselves, since a launch for that would cost a small call a third
// more.
template <class A>
struct PackedRays {
  int64_t rays;  // at least 1
  int64_t samples;
  Indices offsets;    // [rays + 1]
  const A* t_starts;  // [samples]
  const A* t_ends;    // [samples]
};

template <class A>
struct WeightedValues {
  PackedRays<A> packed;
  int64_t channels;
  const A* weights;  // [samples]
  const A* values;   // [samples, channels]
};

template <class A>
struct Medium {
  PackedRays<A> packed;
  int64_t channels;
  const A* sigmas;  // [samples]
  const A* colors;  // [samples, channels]
  A min_transmittance;

  WeightedValues<A> weighted(const A* weights) const { return {packed, channels, weights, colors}; }
};

// The results, or with a const element their gradients, of which any may be null.
template <class Element>
struct Rendering {
  Element* color;    // [rays, channels]
  Element* opacity;  // [rays]
  Element* depth;    // [rays]
  Element* weights;  // [samples]
};

template <class Backend, class A>
void composite(Backend backend, const Medium<A>& medium, const Rendering<A>& out);

// Null where none is wanted, but for `values`, which is also scratch space. The two of t go together.
template <class A>
struct SampleGradients {
  A* values;  // to the sigmas, or to the weights of the distortion loss
  A* colors;
  A* t_starts;
  A* t_ends;
};

// On CUDA, float colours of up to this many channels are fused with the scan along the ray. Others take a
// pass of their own.
template <class A>
constexpr int kMaxFusedChannels = sizeof(A) == sizeof(float) ? 4 : 0;

// out.colors needs grads.color.
template <class Backend, class A>
void composite_backward(Backend backend, const Medium<A>& medium, const Rendering<const A>& grads,
                        const SampleGradients<A>& out);

template <class Backend, class A>
void distortion(Backend backend, const PackedRays<A>& packed, const A* weights, A* losses);

template <class Backend, class A>
void distortion_backward(Backend backend, const PackedRays<A>& packed, const A* weights, const A* grad_losses,
                         const SampleGradients<A>& out);

}  // namespace myop::kernels::render
