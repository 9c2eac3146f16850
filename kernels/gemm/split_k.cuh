// Split-K. A small problem has too few tiles to fill the GPU. Its inputs are then split among several blocks,
// which leave partials for a second launch to reduce.
#pragma once

#include "kernels/gemm/gather.cuh"

namespace myop::kernels::gemm {

constexpr int kSplitKColumns = 64;  // of the only tiles that are split

// Floats [splits, rows, groups, column tiles, kSplitKColumns].
struct SplitK {
  float* partials;
  int splits;
  int group_size;
  int row_size;
  int rows;

  __host__ __device__ int64_t size() const { return int64_t{splits} * rows * row_size; }
  __device__ float* at(int split, int row) const { return partials + (split * rows + row) * row_size; }
};

// `first_row` is the lane's. The columns are shuffled as for the epilogue.
template <class T, int kRows>
__device__ __forceinline__ void store_partials(const SplitK& to,
                                               const Accumulators<kRows, kSplitKColumns>& acc, int first_row,
                                               int first_column) {
  constexpr int kVector = kVectorSize<T>;
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (first_row + 8 * row >= to.rows) break;
    float* own = to.at(blockIdx.y, first_row + 8 * row) + first_column + threadIdx.x % kQuad * kVector;
    MYOP_UNROLL
    for (int i = 0; i < kSplitKColumns / kQuad; i += 4) {
      store_pack(own + i / kVector * kQuad * kVector + i % kVector,
                 std::array{acc.at(row, i / 2, 0), acc.at(row, i / 2, 1), acc.at(row, i / 2 + 1, 0),
                            acc.at(row, i / 2 + 1, 1)});
    }
  }
}

// A thread takes four outputs of a row, and its neighbours those that lie next in the target.
template <class T, class Gather>
__global__ void split_k_reduce_kernel(const Problem problem, const Gather gather, const SplitK split_k,
                                      const T* bias) {
  const int job = static_cast<int>(global_thread());
  const int packs = split_k.row_size / 4;
  if (job >= split_k.rows * packs) return;
  const bool rows_first = problem.target_channel_stride != 1;
  const int row = rows_first ? job % split_k.rows : job / packs;
  const int column = 4 * (rows_first ? job / split_k.rows : job % packs);
  Pack<float, 4> total{};
#pragma unroll 4
  for (int split = 0; split < split_k.splits; ++split)
    add_scaled(total, 1.F, load_pack<4>(split_k.at(split, row) + column));

  const int64_t offset = gather.target_offset(gather.row(row));
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int output = column % split_k.group_size + i;
    if (output >= problem.channels.outputs) break;
    const int64_t channel = column / split_k.group_size * problem.channels.outputs + output;
    problem.target_channel<T>(channel)[offset] =
        cast<T>(total[i] + (bias == nullptr ? 0 : cast<float>(bias[channel])));
  }
}

}  // namespace myop::kernels::gemm
