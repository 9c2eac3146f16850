// Inverse transform sampling of a piecewise linear CDF on each ray. Real is float or double.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"

namespace myop::kernels::render {

template <class Real>
struct ResampleArgs {
  int64_t rays;
  int bins;   // at least 1
  int count;  // likewise

  const Real* edges;   // [rays, bins + 1]
  const Real* cdf;     // [rays, bins + 1]
  const Real* jitter;  // [rays] or null
  Real* new_edges;     // [rays, count + 1]
  Real* samples;       // [rays, count]
};

template <class Backend, class Real>
void resample(Backend backend, const ResampleArgs<Real>& args);

}  // namespace myop::kernels::render
