#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/inline.h"

namespace myop::kernels::pointwise {

// Integers wrap around, as in torch; in their own type an overflow would be undefined.
template <class Value>
MYOP_INLINE Value product(const Value& a, const Value& b) {
  if constexpr (std::is_integral_v<Value>) {
    return static_cast<Value>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  } else {
    return a * b;
  }
}

}  // namespace myop::kernels::pointwise
