// The sum of each segment of a list of rows, on the CPU.
#pragma once

#include "kernels/common/cpu/matrix.h"
#include "kernels/common/cpu/parallel.h"
#include "kernels/common/indices.h"

namespace myop::kernels::primitives {
inline namespace CPU_CAPABILITY {

// add_row(Acc<T>* sum, row) adds all columns of a row. `out` is [segments, columns].
template <class T, class AddRow>
void segment_sum(ThisCpu, const AddRow& add_row, Indices offsets, int64_t segments, int64_t columns, T* out) {
  constexpr int64_t kSegmentsPerTask = 256;
  parallel_queue(ceil_div(segments, kSegmentsPerTask), offsets[segments] * columns, [&](int64_t task) {
    const AddRow add = add_row;  // a copy, which a vector's store cannot alias
    Matrix<Acc<T>> sum;
    const int64_t end = std::min((task + 1) * kSegmentsPerTask, segments);
    for (int64_t segment = task * kSegmentsPerTask; segment < end; ++segment) {
      sum.resize_to_zeros(1, columns);
      Acc<T>* total = sum[0];
      for (int64_t row = offsets[segment], last = offsets[segment + 1]; row < last; ++row) add(total, row);
      sum.store_row(0, out + segment * columns, columns);
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace myop::kernels::primitives
