// Which entry of a position table a pair of points takes, on one axis.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/common/inline.h"

namespace myop::kernels::attention {

// clamp(query's bin - key's bin + (length - 1) / 2, 0, length - 1), seen from one of the two points. It
// clamps the other's bin before it subtracts, so that no bins overflow.
template <bool kFromQuery>
struct LinearAxis {
  int32_t minimum;
  int32_t maximum;
  uint32_t origin;

  LinearAxis() = default;
  MYOP_INLINE LinearAxis(int32_t own_bin, int32_t length) {
    const int32_t centre = (length - 1) / 2;
    const int32_t below = kFromQuery ? length - 1 - centre : centre;
    const int32_t above = length - 1 - below;
    minimum = std::max(own_bin, INT32_MIN + below) - below;
    maximum = std::min(own_bin, INT32_MAX - above) + above;
    origin = static_cast<uint32_t>(own_bin) + static_cast<uint32_t>(kFromQuery ? above : -below);
  }

  MYOP_INLINE int32_t entry(int32_t other_bin) const {
    const auto bin = static_cast<uint32_t>(std::min(std::max(other_bin, minimum), maximum));
    return static_cast<int32_t>(kFromQuery ? origin - bin : bin - origin);
  }
};

// 1 / step, rounded up so that a distance of exactly n steps counts n of them.
template <class Real>
Real steps_per_unit(double radial_step) {
  const auto step = static_cast<Real>(
      std::clamp<double>(radial_step, std::numeric_limits<Real>::min(), std::numeric_limits<Real>::max()));
  const Real inverse = 1 / step;
  return std::fma(inverse, step, Real{-1}) < 0 ? std::nextafter(inverse, 2 * inverse) : inverse;
}

// SphereFormer's exponential split of the query's radius less the key's. The edges lie at 1, 2, 4, 6, 10, 14,
// ... steps. Adding 2 gives 3, 4, 6, 8, 12, 16, ..., the numbers with one bit of mantissa, so the leading
// bits of a float count the edges.
template <class Real>
MYOP_INLINE int32_t radial_entry(Real difference, Real steps_per_unit, int32_t length) {
  using Word = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  constexpr int kShift = std::numeric_limits<Real>::digits - 2;
  constexpr auto kBitsOfTwo = static_cast<int32_t>(2 * std::numeric_limits<Real>::max_exponent);
  const Real steps = std::abs(difference) * steps_per_unit;
  const Real shifted = std::floor(steps > 0 ? steps : 0) + 2;
  const int32_t edges = static_cast<int32_t>(__builtin_bit_cast(Word, shifted) >> kShift) - kBitsOfTwo;
  return std::min(std::max((difference < 0 ? -edges - 1 : edges) + length / 2, 0), length - 1);
}

}  // namespace myop::kernels::attention
