// A small image has too few tiles to fill the GPU. Its inputs are then split among several blocks, which
// leave their sums for a second launch to add up.
#pragma once

#include "kernels/depth/fused.cuh"

namespace myop::kernels::depth {

constexpr int kSplitColumns = 64;  // of the only tiles that are split

// Floats [splits, pixels, groups, column tiles, kSplitColumns].
struct SplitSums {
  float* data;
  int splits;
  int group_size;
  int pixel_size;
  int pixels;

  __host__ __device__ int64_t size() const { return int64_t{splits} * pixels * pixel_size; }
  __device__ float* at(int split, int pixel) const { return data + (split * pixels + pixel) * pixel_size; }
};

// `first_pixel` is that of the lane's first row. The columns are shuffled as for store_sums.
template <class T, int kRows>
__device__ __forceinline__ void store_split(const SplitSums& to, const TileSums<kRows, kSplitColumns>& sums,
                                            int first_pixel, int first_column) {
  MYOP_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (first_pixel + 8 * row >= to.pixels) break;
    float* own = to.at(blockIdx.y, first_pixel + 8 * row) + first_column + threadIdx.x % kQuad * kRun<T>;
    MYOP_UNROLL
    for (int i = 0; i < kSplitColumns / kQuad; i += 4) {
      store_pack(own + i / kRun<T> * kQuad * kRun<T> + i % kRun<T>,
                 std::array{sums.at(row, i / 2, 0), sums.at(row, i / 2, 1), sums.at(row, i / 2 + 1, 0),
                            sums.at(row, i / 2 + 1, 1)});
    }
  }
}

// A thread takes four outputs of a pixel, and its neighbours those that lie next in the target.
template <class T>
__global__ void add_splits(const ConvolveArgs args, const SplitSums sums) {
  const Pass& pass = args.pass;
  const int job = static_cast<int>(global_thread());
  const int fours = sums.pixel_size / 4;
  if (job >= sums.pixels * fours) return;
  const bool planes = pass.target.channel_stride != 1;
  const int pixel = planes ? job % sums.pixels : job / fours;
  const int column = 4 * (planes ? job / sums.pixels : job % fours);
  Pack<float, 4> total{};
#pragma unroll 4
  for (int split = 0; split < sums.splits; ++split)
    add_scaled(total, 1.F, load_pack<4>(sums.at(split, pixel) + column));

  const int64_t offset = pass.target.offset(pass.sweep.targets.pixel(pixel));
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int output = column % sums.group_size + i;
    if (output >= pass.channels.outputs) break;
    const int64_t channel = column / sums.group_size * pass.channels.outputs + output;
    const float bias = args.bias == nullptr ? 0 : cast<float>(static_cast<const T*>(args.bias)[channel]);
    pass.target.channel<T>(channel)[offset] = cast<T>(total[i] + bias);
  }
}

}  // namespace myop::kernels::depth
