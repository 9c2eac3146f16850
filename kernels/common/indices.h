// Index arrays of either width, and the checks of their values on CUDA.
#pragma once

#include <cstdint>

#include "kernels/common/backend.h"
#include "kernels/common/inline.h"

namespace myop::kernels {

// Contiguous int32 or int64. Every thread takes the same branch, which is cheaper than twice the kernels.
struct Indices {
  const void* data = nullptr;
  bool wide = true;

  MYOP_INLINE explicit operator bool() const { return data != nullptr; }
  MYOP_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Whether entry i of `count` offsets keeps to a rise from 0 to `total` that never falls.
MYOP_INLINE bool offset_is_valid(Indices offsets, int64_t i, int64_t count, int64_t total) {
  const int64_t offset = offsets[i];
  if (offset < 0 || offset > total || (i == 0 && offset != 0)) return false;
  return i + 1 == count ? offset == total : offset <= offsets[i + 1];
}

// The last segment that starts at or before `position`, which is the one that holds it.
MYOP_INLINE int64_t find_segment(Indices offsets, int64_t segments, int64_t position, int64_t low = 0) {
  for (int64_t high = segments; high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (offsets[middle] <= position ? low : high) = middle;
  }
  return low;
}

// A failure trips a device assertion, after which no later kernel runs. So those may trust the values.
struct IndexCheckArgs {
  const char* message;
  Indices values;
  int64_t count;
  int64_t minimum;
  int64_t limit;
  bool offsets;  // whether they must rise from 0 to the limit, or else lie in [minimum, limit)
};

// A second one shares the launch.
void check_indices(Cuda cuda, const IndexCheckArgs& args, const IndexCheckArgs* second = nullptr);

}  // namespace myop::kernels
