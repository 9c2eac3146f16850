// Greedy non-maximum suppression.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/common/backend.h"
#include "kernels/common/indices.h"

namespace myop::kernels::boxes {

enum class BoxKind { kRectangle, kBev, kCuboid };

// Floats or doubles, whatever the boxes are.
struct Scores {
  const void* data;
  bool wide;

  // Keys rise as scores fall. NaN comes last, and -0 is 0.
  MYOP_INLINE uint64_t key(int32_t i) const {
    return wide ? key_of(static_cast<const double*>(data)[i]) : key_of(static_cast<const float*>(data)[i]);
  }
  int key_bits() const { return wide ? 64 : 32; }

 private:
  template <class Real, class Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>>
  static MYOP_INLINE uint64_t key_of(Real score) {
    constexpr Bits kAll = ~Bits{0};
    Bits bits = 0;
    if (score != 0) memcpy(&bits, &score, sizeof(bits));
    if (score >= 0) return bits ^ (kAll >> 1);
    return score < 0 ? bits : kAll;
  }
};

template <class Real>
struct SuppressArgs {
  BoxKind kind;
  int32_t count;      // from 1 to 2^30
  const Real* boxes;  // [count, 4] or [count, 7]
  Scores scores;      // [count]
  Indices labels;     // [count], or none
  Real threshold;
  int64_t* kept;  // [count + 1]: the indices, and in the last place their number
};

template <class Backend, class Real>
void suppress(Backend backend, const SuppressArgs<Real>& args);

}  // namespace myop::kernels::boxes
