// From a tile's sums and histograms to its results and the tables' gradients.
#pragma once

#include "kernels/attention/tables_block.cuh"
#include "kernels/common/cuda/pack.cuh"

namespace myop::kernels::attention::tables {

// Six warps take half of the owners and a third of the rows each, and leave three partial results. It starts
// with a barrier, before which the table is already on its way.
template <class Block>
__device__ __forceinline__ void multiply_histogram(const Block& block) {
  using Float = typename Block::Float;
  constexpr int kStride = Block::Memory::kSumStride;
  constexpr int kHeld = 2 * Block::kHeldBlocks;
  // The last warps have least to do until the barrier.
  const int job = kThreads / kWarpSize - 1 - block.warp;
  const int part = job / 2;
  const int owner = job % 2 * kFragmentSize;
  const int steps = block.layout.histograms[0] < 0 || part >= kAxes
                        ? 0
                        : (2 * block.layout.row_blocks - part + kAxes - 1) / kAxes;

  const float4* table = block.packed(Block::own_table(Block::kForward ? 1 : 0), kAlongRows) +
                        part * Block::kHeadTiles * kWarpSize;
  std::array<std::array<float4, Block::kHeadTiles>, kHeld> columns;
  const auto load_columns = [&] {
    MYOP_UNROLL
    for (int i = 0; i < kHeld * Block::kHeadTiles; ++i) {
      columns[i / Block::kHeadTiles][i % Block::kHeadTiles] = load_early(
          table + (i / Block::kHeadTiles * kAxes * Block::kHeadTiles + i % Block::kHeadTiles) * kWarpSize);
    }
    table += kHeld * kAxes * Block::kHeadTiles * kWarpSize;
  };
  if (part >= kAxes) return synchronize_block();
  load_columns();
  const SharedAddress histogram = Block::address(block.layout.histograms[0]) + owner + 2 * block.g;
  SharedAddress upper = (histogram + block.row_offset(8 * part + block.t)).opaque();
  SharedAddress lower = (histogram + block.row_offset(8 * part + block.t + 4)).opaque();
  synchronize_block();

  std::array<MmaAccumulator, Block::kMmaSteps> sums;
#pragma unroll 1
  for (int done = 0; done < steps; done += kHeld) {
    // 24 rows on, the axes are the same and the entries 8 further.
    std::array<float4, kHeld> weights;
    MYOP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const float2 first = done + i < steps ? (upper + i * 8 * kOwners).load_two() : float2{};
      const float2 second = done + i < steps ? (lower + i * 8 * kOwners).load_two() : float2{};
      weights[i] = {first.x, first.y, second.x, second.y};
    }
    MYOP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      MYOP_UNROLL
      for (int n = 0; n < Block::kMmaSteps; ++n)
        multiply_add(sums[n], on_left<Float>(weights[i]), on_right<Float>(columns[i][n / 2])[n % 2]);
    }
    upper = upper + kHeld * 8 * kOwners;
    lower = lower + kHeld * 8 * kOwners;
    if (done + kHeld < steps) load_columns();
  }
  // The even owners were the top operand. They are stored before the odd ones, which keeps the banks apart.
  const SharedAddress even = Block::address((part * kOwners + owner + block.g) * kStride + 2 * block.t);
  MYOP_UNROLL
  for (int n = 0; n < Block::kMmaSteps; ++n) {
    (even + 8 * n).store(sums[n].top);
    (even + 8 * kStride + 8 * n).store(sums[n].bottom);
  }
}

// Four threads take an owner, in this and the next function.
template <class Block>
__device__ __forceinline__ bool sums_are_finite(const Block& block) {
  const int owner = block.thread / 4;
  bool finite = true;
  MYOP_UNROLL
  for (int i = 0; i < Block::Memory::kResults * Block::kHeadTiles; ++i) {
    if (owner >= kOwners) break;
    finite &= is_finite(load_floats(
        &Block::shared()
             .sums[i / Block::kHeadTiles][owner][i % Block::kHeadTiles * kFragmentSize + fragment_column()]));
  }
  return finite;
}

template <class Block>
__device__ __forceinline__ void store_results(const Block& block) {
  using T = typename Block::Element;
  const PassArgs& args = block.args;
  const auto& shared = Block::shared();
  const int owner = block.thread / 4;
  if (!block.owners.holds(owner)) return;
  const uint32_t point = point_at(args, block.first + owner);
  const int partial_row = owner / 16 * 16 + owner % 16 / 2 + owner % 2 * 8;

  float sums_factor = static_cast<float>(args.scale);
  if constexpr (Block::kForward) {
    float total = -0.F;
    MYOP_UNROLL
    for (int part = 0; part < kPairWarps; ++part) total += shared.exchange[part][owner];
    sums_factor = __fdividef(1, total);
    if (block.t == 0) {
      static_cast<float*>(args.lse)[block.head * args.points + block.first + owner] =
          (shared.exchange[kPairWarps][owner] + __log2f(total)) * kLn2;
    }
  }
  MYOP_UNROLL
  for (int d = 0; d < Block::kHeadTiles; ++d) {
    const int channel = d * kFragmentSize + fragment_column();
    Quad<float> result = scaled(load_floats(&shared.sums[0][owner][channel]), sums_factor);
    MYOP_UNROLL
    for (int part = 0; part < kAxes; ++part) {
      const float* partial = Block::floats() + (part * kOwners + partial_row) * Block::Memory::kSumStride;
      add(result, load_floats(partial + channel), Block::kKey ? 1 : sums_factor);
    }
    if (args.results[0]) store_quad<T>(args, args.results[0], point, block.head, channel, result);
    if constexpr (Block::kKey) {
      if (args.results[1])
        store_quad<T>(args, args.results[1], point, block.head, channel,
                      load_floats(&shared.sums[1][owner][channel]));
    }
  }
}

// Adds four channels to a row of a table's gradient.
__device__ __forceinline__ void add_to_row(float* row, int channel, int channels,
                                           const std::array<float, 4>& terms) {
  if (channels % 4 == 0) {
    if (channel < channels) atomic_add_pack(row + channel, terms);
    return;
  }
  MYOP_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (channel + i < channels) atomicAdd(row + channel + i, terms[i]);
  }
}

// A job is a third of the rows of one table, for 16 channels. The last warps, which store no results, start.
template <class Block>
__device__ __forceinline__ void add_table_grads(const Block& block, int64_t partial) {
  using Float = typename Block::Float;
  using Feature = typename Block::Feature;
  constexpr int kWarps = kThreads / kWarpSize;
  const PassArgs& args = block.args;
  const int rows = kAxes * args.geometry.length;
  const int channels = static_cast<int>(args.channels);
#pragma unroll 1
  for (int job = kWarps - 1 - block.warp; job < kAxes * Block::kOwnTables * Block::kHeadTiles;
       job += kWarps) {
    const int input = job / kAxes / Block::kHeadTiles;
    const int channel = job / kAxes % Block::kHeadTiles * kFragmentSize;
    if (args.table_grads[input] == nullptr) continue;
    const float factor = Block::own_table(input) == kTableQ ? static_cast<float>(args.scale) : 1;

    // Even channels make one operand and odd ones the other, so that a lane ends up with four in a row.
    std::array<std::array<Feature, 2>, kOwners / 8> own;
    MYOP_UNROLL
    for (int k = 0; k < kOwners / 8; ++k) {
      const auto pair = [&](int owner) {
        return *reinterpret_cast<const float2*>(&Block::shared().own[input][owner][channel + 2 * block.g]);
      };
      const float2 first = pair(8 * k + 2 * block.t);
      const float2 second = pair(8 * k + 2 * block.t + 1);
      own[k] = {Feature(first.x, second.x), Feature(first.y, second.y)};
    }

    const int first_row = job % kAxes * kFragmentSize + block.g;
    const float* histogram = Block::floats() + block.layout.histograms[input] + 2 * block.t;
    const float* top = histogram + block.row_offset(first_row);
    const float* bottom = histogram + block.row_offset(first_row + 8);
    float* grad =
        static_cast<float*>(args.table_grads[input]) + (partial * rows * args.heads + block.head) * channels;
    const int64_t row_stride = args.heads * channels;
#pragma unroll 1
    for (int row = first_row; row - block.g < rows; row += kAxes * kFragmentSize) {
      MmaAccumulator even;
      MmaAccumulator odd;
      MYOP_UNROLL
      for (int k = 0; k < kOwners / 8; ++k) {
        const auto operand = [&](const float* from) {
          const float2 pair = *reinterpret_cast<const float2*>(from + 8 * k);
          return Float(pair.x, pair.y);
        };
        const std::array weights{operand(top), operand(bottom)};
        multiply_add(even, weights, own[k][0]);
        multiply_add(odd, weights, own[k][1]);
      }
      const auto add_row = [&](int to, float2 a, float2 b) {
        if (to < rows)
          add_to_row(grad + to * row_stride, channel + fragment_column(), channels,
                     {factor * a.x, factor * b.x, factor * a.y, factor * b.y});
      };
      add_row(row, even.top, odd.top);
      add_row(row + 8, even.bottom, odd.bottom);
      top += kFragmentSize * kOwners;
      bottom += kFragmentSize * kOwners;
    }
  }
}

}  // namespace myop::kernels::attention::tables
