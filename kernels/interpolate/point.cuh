// What a CUDA thread does for one point, whichever its corners are.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/interpolate/weights_math.h"

namespace myop::kernels::interpolate {

// Geometry has a type of its own. All threads take the same branch on it, which costs less than compiling
// each kernel four times.
template <class Body>
__device__ __forceinline__ void with_point_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body.template operator()<float>();
  } else if (dtype == DType::kFloat64) {
    body.template operator()<double>();
  } else if (dtype == DType::kFloat16) {
    body.template operator()<Half>();
  } else {
    body.template operator()<BFloat16>();
  }
}

template <class Real>
__device__ __forceinline__ Triple<Real> load_triple(const void* array, DType dtype, int64_t point) {
  Triple<Real> triple;
  with_point_type(dtype, [&]<class P>() {
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) triple[a] = cast<Real>(static_cast<const P*>(array)[3 * point + a]);
  });
  return triple;
}

template <class A>
__device__ __forceinline__ PerCorner<A> point_weights(const InterpolateArgs& args, const Cell<A>& cell,
                                                      int64_t point) {
  if (args.direction == nullptr) return corner_weights(cell);
  return corner_weights(cell, load_triple<A>(args.direction, args.point_dtype, point));
}

// Finishes the gradient to a point from the dot products that each of its `lanes` lanes took over some
// channels. The whole warp must call it, with `writes` true in one lane of each point.
template <class A>
__device__ __forceinline__ void store_point_grad(const InterpolateArgs& args, const Cell<A>& cell,
                                                 const PerCorner<A>& dots, int64_t point, int lanes,
                                                 bool writes) {
  // The gradient is linear in the dots, so three sums across the lanes do instead of eight.
  Triple<A> slope = args.direction == nullptr
                        ? point_gradient(cell, dots)
                        : point_gradient(cell, dots, load_triple<A>(args.direction, args.point_dtype, point));
  sum_over_lanes(slope, lanes);
  if (!writes) return;
  with_point_type(args.point_dtype, [&]<class P>() {
    MYOP_UNROLL
    for (int a = 0; a < 3; ++a) static_cast<P*>(args.out)[3 * point + a] = cast<P>(slope[a]);
  });
}

}  // namespace myop::kernels::interpolate
