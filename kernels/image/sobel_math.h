// The filters at one pixel. Rows are passed as pointers to the pixel's left neighbour.
#pragma once

#include <cmath>

#include "kernels/common/scalar.h"

namespace myop::kernels::image {

// Differences come first, so that a flat region gives exactly 0, however bright.
template <class A>
MYOP_INLINE A slope_across(const A* above, const A* level, const A* below) {
  return ((above[2] - above[0]) + (below[2] - below[0])) + 2 * (level[2] - level[0]);
}

template <class A>
MYOP_INLINE A slope_down(const A* above, const A* below) {
  return ((below[0] - above[0]) + (below[2] - above[2])) + 2 * (below[1] - above[1]);
}

template <class A>
struct Slopes {
  A across;
  A down;

  static MYOP_INLINE Slopes at(const A* above, const A* level, const A* below) {
    return {slope_across(above, level, below), slope_down(above, below)};
  }

  MYOP_INLINE A squared() const { return rounded_product(across, across) + rounded_product(down, down); }

  MYOP_INLINE A magnitude() const {
#ifdef __CUDA_ARCH__
    // sqrtf calls a subroutine for 0, which is common here. One step of Newton's method needs no branch.
    if constexpr (std::is_same_v<A, float>) {
      const float inverse = rsqrtf(squared());
      const float rough = squared() * inverse;
      const float root = fmaf(fmaf(-rough, rough, squared()), inverse / 2, rough);
      return isnan(root) ? squared() : root;
    }
#endif
    return std::sqrt(squared());
  }

  // The gradient to the two slopes, negated. The filters' transposes are then the filters themselves, on rows
  // whose replicated border changes its sign along the filter's own axis.
  MYOP_INLINE Slopes pulled_back(A grad) const {
#ifdef __CUDA_ARCH__
    const A scale = squared() == 0 ? 0 : -grad * rsqrt(squared());
#else
    const A scale = squared() == 0 ? 0 : -grad / magnitude();
#endif
    return {scale * across, scale * down};
  }
};

}  // namespace myop::kernels::image
