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

template <class Real, size_t kDims = 3>
__device__ __forceinline__ PerAxis<Real, kDims> load_point(const void* array, DType dtype, int64_t point) {
  PerAxis<Real, kDims> coordinates;
  with_point_type(dtype, [&]<class P>() {
    MYOP_UNROLL
    for (int a = 0; a < kDims; ++a)
      coordinates[a] = cast<Real>(static_cast<const P*>(array)[kDims * point + a]);
  });
  return coordinates;
}

template <class A, size_t kDims>
__device__ __forceinline__ PerCorner<A, kDims> point_weights(const InterpolateArgs& args,
                                                             const Cell<A, kDims>& cell, int64_t point) {
  if (args.direction == nullptr) return corner_weights(cell);
  return corner_weights(cell, load_point<A, kDims>(args.direction, args.point_dtype, point));
}

// Finishes the gradient to a point from the dot products that each of its `lanes` lanes took over some
// channels. The whole warp must call it, with `writes` true in one lane of each point.
template <class A, size_t kDims>
__device__ __forceinline__ void store_point_grad(const InterpolateArgs& args, const Cell<A, kDims>& cell,
                                                 const PerCorner<A, kDims>& dots, int64_t point, int lanes,
                                                 bool writes) {
  // The gradient is linear in the dots, so a sum for each axis does instead of one for each corner.
  PerAxis<A, kDims> slope =
      args.direction == nullptr
          ? point_gradient(cell, dots)
          : point_gradient(cell, dots, load_point<A, kDims>(args.direction, args.point_dtype, point));
  sum_over_lanes(slope, lanes);
  if (!writes) return;
  with_point_type(args.point_dtype, [&]<class P>() {
    MYOP_UNROLL
    for (int a = 0; a < kDims; ++a) static_cast<P*>(args.out)[kDims * point + a] = cast<P>(slope[a]);
  });
}

}  // namespace myop::kernels::interpolate
