// Prefix sums of whole arrays.
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/common/backend.h"

namespace myop::kernels::primitives {

// In place.
void inclusive_sum(Cuda cuda, int64_t* values, int64_t count);

inline void inclusive_sum(AnyCpu, int64_t* values, int64_t count) {
  std::partial_sum(values, values + count, values);
}

}  // namespace myop::kernels::primitives
