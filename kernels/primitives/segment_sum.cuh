// The sum of each segment of a list of rows, on CUDA. segment_sum_cpu.h has the same for the CPU.
#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/pack.cuh"
#include "kernels/common/indices.h"

namespace myop::kernels::primitives {

// A thread takes one pack of one segment.
template <class T, int kWidth, class Terms>
__global__ void segment_sum_kernel(Terms terms, Indices offsets, int64_t segments, int64_t packs, T* out) {
  constexpr int kBlock = 32;  // summing in blocks keeps a long segment accurate
  const int64_t segment = global_thread() / packs;
  if (segment >= segments) return;
  const auto add_row = terms.template adder<kWidth>(global_thread() % packs * kWidth);
  const int64_t end = offsets[segment + 1];
  Pack<T, kWidth> total{};
  for (int64_t start = offsets[segment]; start < end; start += kBlock) {
    Pack<T, kWidth> sum{};
    const int count = static_cast<int>(min(end - start, int64_t{kBlock}));
#pragma unroll 4
    for (int i = 0; i < count; ++i) add_row(sum, start + i);
    add_scaled(total, Acc<T>{1}, sum);
  }
  store_pack(out + global_thread() * kWidth, total);
}

// terms.adder<kWidth>(column) is a function (Pack<T, kWidth>& sum, row) that adds those columns of a row.
// `out` is [segments, columns], and kWidth divides the columns.
template <int kWidth, class T, class Terms>
void segment_sum(Cuda cuda, const Terms& terms, Indices offsets, int64_t segments, int64_t columns, T* out) {
  const int64_t packs = columns / kWidth;
  segment_sum_kernel<T, kWidth><<<blocks_for(segments * packs, kBlockSize), kBlockSize, 0, cuda.stream>>>(
      terms, offsets, segments, packs, out);
}

}  // namespace myop::kernels::primitives
