// Clouds in the order of a Hilbert curve, along which any run of points is compact, however dense they are.
#pragma once

#include "kernels/common/warp.cuh"
#include "kernels/points/clouds_math.h"

namespace myop::kernels {

// Returns [batch, padded_size] points. Those that are not usable come last, as CloudPoint::none().
template <class Real>
const CloudPoint<Real>* sort_along_curve(Cuda cuda, const Clouds<Real>& clouds, int32_t padded_size,
                                         Workspace& workspace);

template <class Real>
__device__ __forceinline__ Region<Real> warp_region(const Region<Real>& region) {
  return warp_reduce(region, [](Region<Real> a, const Region<Real>& b) {
    a.add(b);
    return a;
  });
}

}  // namespace myop::kernels
