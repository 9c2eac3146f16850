// The weights' gradient where rows have few of the taps: for each tap, a GEMM whose K is a list of pairs.
// Both operands are gathered, so they pass through shared memory as they lie, and not through the mainloop's
// packed tiles.
#pragma once

#include <cstdlib>

#include "kernels/gemm/pair_accumulators.cuh"
#include "kernels/gemm/pair_splits.cuh"

namespace myop::kernels::gemm::paired {

template <class T, int kTileSide, bool kTensorCores>
struct TileShape {
  using Accumulators =
      std::conditional_t<kTensorCores, MmaAccumulators<T, kTileSide>, SimtAccumulators<T, kTileSide>>;
  static constexpr int kSide = kTileSide;
  static constexpr int kVectors = kSide / kVectorSize<T>;
  static constexpr int kLanes = kVectors % 8 == 0 ? 8 : 4;       // that load one pair
  static constexpr int kPairs = std::bit_ceil(512U / kVectors);  // of a step, for about 16 KiB
  static constexpr int kRounds = kPairs * kLanes / kThreads;
  static constexpr int kStages = kTensorCores && kSide != 96 ? 4 : 3;
  static constexpr int kMatrixVectors = kPairs * Accumulators::kRowVectors;
  static constexpr int kSharedBytes = kStages * 2 * kMatrixVectors * sizeof(Vector);
  static constexpr int kBlocksPerSm = kSide == 96 ? 2 : 3;
};

template <class T, class Shape, class Pairs>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    pair_wgrad_kernel(const Problem problem, const Pairs pairs, unsigned row_tiles, unsigned column_tiles) {
  constexpr int kRowVectors = Shape::Accumulators::kRowVectors;
  const auto groups = static_cast<unsigned>(problem.channels.groups);
  const int row_tile = blockIdx.x / column_tiles % row_tiles;
  const int column_tile = blockIdx.x % column_tiles;
  const int group = blockIdx.x / column_tiles / row_tiles % groups;
  const int split = blockIdx.x / column_tiles / row_tiles / groups;
  const Share share = Splits(problem, pairs).share_of(split);
  if (share.count == 0) return;
  const auto list = pairs.list(share.tap);

  const int lane = threadIdx.x % Shape::kLanes;
  const int first_pair = threadIdx.x / Shape::kLanes;
  int64_t next = int64_t{share.index} * Shape::kPairs + first_pair;
  int2 stored[Shape::kRounds];
  const auto fetch_pairs = [&] {
    MYOP_UNROLL
    for (int round = 0; round < Shape::kRounds; ++round)
      stored[round] = list.load(next + round * (kThreads / Shape::kLanes));
    next += int64_t{share.count} * Shape::kPairs;
  };
  const auto copy_row = [&](Vector* to, const Vector* array, int32_t row, int vectors, int tile) {
    const int first = tile * Shape::kVectors + lane;
    const Vector* from =
        array + uint64_t{groups * vectors} * static_cast<uint32_t>(max(row, 0)) + group * vectors + first;
    MYOP_UNROLL
    for (int i = 0; i < Shape::kVectors; i += Shape::kLanes) {
      const bool wanted = row >= 0 && first + i < vectors;
      ptx::cp_async_or_zero(to + i, wanted ? from + i : array, wanted);
    }
  };
  const auto matrix = [](int stage, int which) {
    return shared_array<Vector>() + (2 * stage + which) * Shape::kMatrixVectors;
  };
  const auto steps = static_cast<int>(
      (ceil_div<int64_t>(list.count, Shape::kPairs) + share.count - 1 - share.index) / share.count);
  const auto load = [&](int step) {
    if (step < steps) {
      MYOP_UNROLL
      for (int round = 0; round < Shape::kRounds; ++round) {
        const int2 rows = list.rows(stored[round]);
        const int offset = (first_pair + round * (kThreads / Shape::kLanes)) * kRowVectors + lane;
        copy_row(matrix(step % Shape::kStages, 0) + offset, list.grad, rows.x, problem.output_vectors,
                 row_tile);
        copy_row(matrix(step % Shape::kStages, 1) + offset, problem.source, rows.y, problem.input_vectors,
                 column_tile);
      }
      fetch_pairs();
    }
    __pipeline_commit();
  };

  typename Shape::Accumulators acc;
  fetch_pairs();
  MYOP_KEEP_LOOP
  for (int step = 1 - Shape::kStages; step < steps; ++step) {
    __pipeline_wait_prior(Shape::kStages - 2);
    __syncthreads();
    load(step + Shape::kStages - 1);
    if (step >= 0)
      acc.template add<Shape::kPairs>(matrix(step % Shape::kStages, 0), matrix(step % Shape::kStages, 1));
  }

  const int inputs = problem.input_vectors * kVectorSize<T>;
  const int rows_left = static_cast<int>(problem.channels.outputs) - row_tile * Shape::kSide;
  const int columns_left = inputs - column_tile * Shape::kSide;
  Acc<T>* corner =
      static_cast<Acc<T>*>(problem.partials) + column_tile * Shape::kSide +
      ((int64_t{split} * groups + group) * problem.channels.outputs + row_tile * Shape::kSide) * inputs;
  acc.for_each([&](int row, int column, TwoColumns<Acc<T>> values) {
    if (row < rows_left && column < columns_left)
      *reinterpret_cast<decltype(values)*>(corner + int64_t{row} * inputs + column) = values;
  });
}

template <class T, int kSide, bool kTensorCores, class Pairs>
void launch_tiles(Cuda cuda, Problem problem, const Pairs& pairs, const Weights& gradient, int64_t rows) {
  using Shape = TileShape<T, kSide, kTensorCores>;
  const unsigned row_tiles = blocks_for(problem.channels.outputs, kSide);
  const unsigned column_tiles = blocks_for(problem.channels.inputs, kSide);
  const int64_t tiles = problem.channels.groups * row_tiles * column_tiles;
  int64_t at_once = multiprocessors() * Shape::kBlocksPerSm;
  if (getenv("TUNE_B")) at_once = multiprocessors() * atoi(getenv("TUNE_B"));  // TUNE
  // One wave, unless that leaves too few splits to balance the taps, or more than the rows can use.
  problem.splits = static_cast<int>(
      std::min(std::max<int64_t>(at_once / tiles, 2 * problem.taps), problem.taps + rows / 32));
  const auto kernel = pair_wgrad_kernel<T, Shape, Pairs>;
  allow_shared_memory(kernel, Shape::kSharedBytes);
  with_splits<T>(cuda, problem, pairs, gradient, [&](const Problem& whole) {
    kernel<<<blocks_for(tiles * whole.splits, 1), kThreads, Shape::kSharedBytes, cuda.stream>>>(
        whole, pairs, row_tiles, column_tiles);
  });
}

// The side of the tiles that cover the weights fastest. A tile's time grows with the rows that it reads, and
// with its area.
inline int choose_side(const Channels& channels, std::initializer_list<int> sides) {
  if (getenv("TUNE_S")) return atoi(getenv("TUNE_S"));  // TUNE
  const auto cost = [&](int64_t side) {
    return ceil_div(channels.inputs, side) * ceil_div(channels.outputs, side) * side * (side + 128);
  };
  return std::min(sides, [&](int a, int b) { return cost(a) < cost(b); });
}

// The problem's splits and partials are set here. `rows` is about as many as a tap has pairs at most.
template <class Pairs>
void weight_gradient(Cuda cuda, const Problem& problem, const Pairs& pairs, const Weights& gradient,
                     int64_t rows, TensorCores cores) {
  if (cores != TensorCores::kNone) {
    return dispatch_tensor_core_type(problem.dtype, [&]<class T>() {
      const int side = choose_side(problem.channels, {32, 64, 96, 128});
      if (side == 32) return launch_tiles<T, 32, true>(cuda, problem, pairs, gradient, rows);
      if (side == 64) return launch_tiles<T, 64, true>(cuda, problem, pairs, gradient, rows);
      if (side == 96) return launch_tiles<T, 96, true>(cuda, problem, pairs, gradient, rows);
      launch_tiles<T, 128, true>(cuda, problem, pairs, gradient, rows);
    });
  }
  dispatch_floating(problem.dtype, [&]<class T>() {
    const int side = choose_side(problem.channels, {32, 64, 128});
    if (side == 32) return launch_tiles<T, 32, false>(cuda, problem, pairs, gradient, rows);
    if constexpr (std::is_same_v<T, float>) {
      if (side == 128) return launch_tiles<T, 128, false>(cuda, problem, pairs, gradient, rows);
    }
    launch_tiles<T, 64, false>(cuda, problem, pairs, gradient, rows);
  });
}

}  // namespace myop::kernels::gemm::paired
