// The state of a sum or a maximum over rows, for one pack of channels.
#pragma once

#include "kernels/common/cuda/pack.cuh"
#include "kernels/primitives/segments.h"

namespace myop::kernels::primitives {

// Of some consecutive positions. A minimum is kept as the maximum of the negated values.
template <class T, int kWidth, bool kSelects>
struct Partial {
  Pack<T, kWidth> values{};
  std::array<int32_t, kSelects ? kWidth : 1> marks{};
  int32_t rows = 0;

  __device__ __forceinline__ void append(const Partial& next) {
    MYOP_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if constexpr (kSelects) {
        if (next.rows > 0 && (rows == 0 || exceeds(next.values[c], values[c])))
          values[c] = next.values[c], marks[c] = next.marks[c];
      } else {
        values[c] += next.values[c];
      }
    }
    rows += next.rows;
  }
};

}  // namespace myop::kernels::primitives
