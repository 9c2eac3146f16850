// One ray's samples, and the edges between them. Any values, even of a CDF that falls, stay within its bins.
#pragma once

#include "kernels/common/scalar.h"
#include "kernels/render/resample.h"

namespace myop::kernels::render {

template <class Real>
class InverseCdf {
 public:
  MYOP_INLINE InverseCdf(const ResampleArgs<Real>& args, int64_t ray)
      : bins_(args.bins),
        edges_(args.edges + ray * (bins_ + 1)),
        cdf_(args.cdf + ray * (bins_ + 1)),
        first_(cdf_[0]),
        step_((cdf_[bins_] - first_) / static_cast<Real>(args.count)),
        jitter_(args.jitter == nullptr ? Real{0.5} : args.jitter[ray]) {}

  MYOP_INLINE Real level(int sample) const {
    return first_ + rounded_product(static_cast<Real>(sample) + jitter_, step_);
  }

  // A step of the search for the last bin that starts at or below a level.
  MYOP_INLINE int advance(int bin, int half, Real level) const {
    return bin + (half & -static_cast<int>(cdf_[bin + half] <= level));  // a branch would be mispredicted
  }

  MYOP_INLINE Real sample_in(int bin, Real level) const {
    const Real low = cdf_[bin];
    const Real rise = cdf_[bin + 1] - low;
    const Real share = rise < static_cast<Real>(1e-10) ? Real{0.5} : (level - low) / rise;
    const Real within = share < 0 ? 0 : share > 1 ? 1 : share;
    return edges_[bin] + rounded_product(within, edges_[bin + 1] - edges_[bin]);
  }

  MYOP_INLINE static Real between(Real sample, Real next) { return (sample + next) * Real{0.5}; }

  // A single sample has no neighbour, and its interval is the whole ray.
  MYOP_INLINE Real first_edge(Real sample, Real next, int count) const {
    const Real edge = sample - (next - sample) * Real{0.5};
    return count == 1 || edge < edges_[0] ? edges_[0] : edge;
  }
  MYOP_INLINE Real last_edge(Real previous, Real sample, int count) const {
    const Real edge = sample + (sample - previous) * Real{0.5};
    return count == 1 || edge > edges_[bins_] ? edges_[bins_] : edge;
  }

 private:
  int bins_;
  const Real* edges_;
  const Real* cdf_;
  Real first_;
  Real step_;
  Real jitter_;
};

}  // namespace myop::kernels::render
