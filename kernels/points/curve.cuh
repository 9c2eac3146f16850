// Clouds in the order of a Hilbert curve, along which any run of points is compact, however dense they are.
#pragma once

#include "kernels/common/cuda/warp.cuh"
#include "kernels/points/clouds_math.h"

namespace myop::kernels::points {

// Returns [batch, padded_size] points. Those that are not usable come last, as CloudPoint::none().
template <class Real>
const CloudPoint<Real>* sort_along_curve(Cuda cuda, const Clouds<Real>& clouds, int32_t padded_size);

template <class Real>
__device__ __forceinline__ BoundingBox<Real> warp_bounding_box(const BoundingBox<Real>& box) {
  return warp_reduce(box, [](BoundingBox<Real> a, const BoundingBox<Real>& b) {
    a.add(b);
    return a;
  });
}

}  // namespace myop::kernels::points
