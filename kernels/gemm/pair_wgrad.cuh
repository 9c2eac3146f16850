// The weights' gradient where rows have few of the taps: for each tap, a GEMM whose K is a list of pairs.
// Both operands are gathered, so they pass through shared memory as they lie, and not through the mainloop's
// packed tiles.
#pragma once

#include "kernels/gemm/pair_accumulators.cuh"
#include "kernels/gemm/pair_splits.cuh"

namespace myop::kernels::gemm::paired {

// kHopper says that the code is for sm_90a, which has wgmma and room for longer steps.
template <class T, int kTileSide, bool kTensorCores, bool kHopper>
struct TileShape {
  static constexpr int kSide = kTileSide;
  using Accumulators =
      std::conditional_t<!kTensorCores, SimtAccumulators<T, kSide>,
                         std::conditional_t<kHopper && sizeof(T) == 2 && kSide == 128, WgmmaAccumulators<T>,
                                            MmaAccumulators<T, kSide>>>;
  static constexpr int kVectors = kSide / kVectorSize<T>;
  static constexpr int kLanes = kVectors % 8 == 0 ? 8 : 4;  // that load one pair
  // A step takes about 16 KiB, or twice that.
  static constexpr int kPairs =
      std::bit_ceil((kHopper && kTensorCores && kSide % 64 == 0 ? 1024U : 512U) / kVectors);
  static constexpr int kRounds = kPairs * kLanes / kThreads;
  static constexpr int kStages = 3;
  static constexpr int kMatrixVectors = kPairs * Accumulators::kRowVectors;
  static constexpr int kSharedBytes =
      (kStages * 2 * kMatrixVectors - 1) * sizeof(Vector) + Accumulators::kAlignment;
};

constexpr int blocks_per_sm(bool tensor_cores) {
  return tensor_cores ? 2 : 3;
}

template <class T, int kSide, bool kTensorCores, class Pairs>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kTensorCores))
    pair_wgrad_kernel(const Problem problem, const Pairs pairs, unsigned row_tiles, unsigned column_tiles) {
  using Shape = TileShape<T, kSide, kTensorCores, kHasWgmma>;
  using Accumulators = typename Shape::Accumulators;
  const auto groups = static_cast<unsigned>(problem.channels.groups);
  const int row_tile = blockIdx.x / column_tiles % row_tiles;
  const int column_tile = blockIdx.x % column_tiles;
  const int group = blockIdx.x / column_tiles / row_tiles % groups;
  const int split = blockIdx.x / column_tiles / row_tiles / groups;
  const Share share = Splits(problem, pairs).share_of(split);
  if (share.count == 0) return;
  const auto list = pairs.list(share.tap);

  const unsigned lane = threadIdx.x % Shape::kLanes;
  const int first_pair = threadIdx.x / Shape::kLanes;
  // The pairs come through shared memory too, and earlier than their rows. Loads return in order, so one into
  // a register would wait for all the rows that were asked for before it.
  __shared__ int2 stored[Shape::kStages][Shape::kPairs];
  const auto copy_pairs = [&](int step) {
    static_assert(Shape::kPairs <= kThreads);
    if (threadIdx.x >= Shape::kPairs) return;
    const int64_t index = (int64_t{step} * share.count + share.index) * Shape::kPairs + threadIdx.x;
    int2* to = &stored[step % Shape::kStages][threadIdx.x];
    if (index < list.count) return __pipeline_memcpy_async(to, list.pairs + index, sizeof(int2));
    *to = {-1, -1};
  };
  const auto copy_row = [&](Vector* to, int pair, const Vector* array, int32_t row, int vectors, int tile) {
    const int first = tile * Shape::kVectors + lane;
    const Vector* from =
        array + uint64_t{groups * vectors} * static_cast<uint32_t>(max(row, 0)) + group * vectors + first;
    MYOP_UNROLL
    for (int i = 0; i < Shape::kVectors; i += Shape::kLanes) {
      const bool wanted = row >= 0 && first + i < vectors;
      ptx::cp_async_or_zero(to + Accumulators::template place<Shape::kPairs>(pair, lane + i),
                            wanted ? from + i : array, wanted);
    }
  };
  Vector* const matrices = shared_array<Vector>() + -ptx::shared_address(shared_array<Vector>()) %
                                                        Accumulators::kAlignment / sizeof(Vector);
  const auto matrix = [&](unsigned stage, int which) {
    return matrices + (2 * stage + which) * Shape::kMatrixVectors;
  };
  const auto steps = static_cast<int>(
      (ceil_div<int64_t>(list.count, Shape::kPairs) + share.count - 1 - share.index) / share.count);
  const auto load = [&](int step) {
    if (step < steps) {
      MYOP_UNROLL
      for (int round = 0; round < Shape::kRounds; ++round) {
        const int pair = first_pair + round * (kThreads / Shape::kLanes);
        const int2 rows = list.rows(stored[step % Shape::kStages][pair]);
        copy_row(matrix(step % Shape::kStages, 0), pair, list.grad, rows.x, problem.output_vectors, row_tile);
        copy_row(matrix(step % Shape::kStages, 1), pair, problem.source, rows.y, problem.input_vectors,
                 column_tile);
      }
      copy_pairs(step + Shape::kStages - 1);
    }
    __pipeline_commit();
  };

  Accumulators acc;
  for (int step = 0; step < Shape::kStages - 1; ++step) copy_pairs(step);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  MYOP_KEEP_LOOP
  for (int step = 0; step < Shape::kStages - 1; ++step) __syncthreads(), load(step);
  MYOP_KEEP_LOOP
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(Shape::kStages - 2);
    acc.publish();
    __syncthreads();
    // wgmma runs while the copies are issued.
    constexpr bool kAsync = std::is_same_v<Accumulators, WgmmaAccumulators<T>>;
    if constexpr (!kAsync) load(step + Shape::kStages - 1);
    acc.template add<Shape::kPairs>(matrix(step % Shape::kStages, 0), matrix(step % Shape::kStages, 1));
    if constexpr (kAsync) load(step + Shape::kStages - 1);
    acc.wait();
  }

  ptx::launch_dependents();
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
  const unsigned row_tiles = blocks_for(problem.channels.outputs, kSide);
  const unsigned column_tiles = blocks_for(problem.channels.inputs, kSide);
  const int64_t tiles = problem.channels.groups * row_tiles * column_tiles;
  // One wave of blocks, or two if one has too few splits to balance the taps. Few rows need fewer.
  const int64_t wave = multiprocessors() * blocks_per_sm(kTensorCores) / tiles;
  const int64_t wanted = wave >= 3 * problem.taps ? wave : std::max<int64_t>(2 * wave, 2 * problem.taps);
  problem.splits = static_cast<int>(std::min(wanted, problem.taps + rows / 128));

  const int shared_bytes = problem.cores == TensorCores::kWgmma
                               ? TileShape<T, kSide, kTensorCores, true>::kSharedBytes
                               : TileShape<T, kSide, kTensorCores, false>::kSharedBytes;
  const auto kernel = pair_wgrad_kernel<T, kSide, kTensorCores, Pairs>;
  allow_shared_memory(kernel, shared_bytes);
  with_splits<T>(cuda, problem, pairs, gradient, [&](const Problem& whole) {
    kernel<<<blocks_for(tiles * whole.splits, 1), kThreads, shared_bytes, cuda.stream>>>(
        whole, pairs, row_tiles, column_tiles);
  });
}

// The side of the tiles that cover the weights fastest. A tile's time grows with the rows that it reads, and
// with its area.
inline int choose_side(const Channels& channels, std::initializer_list<int> sides) {
  const auto cost = [&](int64_t side) {
    return ceil_div(channels.inputs, side) * ceil_div(channels.outputs, side) * side * (side + 128);
  };
  return std::min(sides, [&](int a, int b) { return cost(a) < cost(b); });
}

// The problem's splits and partials are set here. `rows` is about as many as a tap has pairs at most.
template <class Pairs>
void weight_gradient(Cuda cuda, const Problem& problem, const Pairs& pairs, const Weights& gradient,
                     int64_t rows) {
  if (problem.cores != TensorCores::kNone) {
    return dispatch_tensor_core_type(problem.dtype, [&]<class T>() {
      const int side = choose_side(problem.channels, {32, 64, 96, 128});
      if (side == 32) return launch_tiles<T, 32, true>(cuda, problem, pairs, gradient, rows);
      if (side == 64) return launch_tiles<T, 64, true>(cuda, problem, pairs, gradient, rows);
      const bool wgmma =
          problem.cores == TensorCores::kWgmma && sizeof(T) == 2;  // faster even a quarter empty
      if (side == 96 && !wgmma) return launch_tiles<T, 96, true>(cuda, problem, pairs, gradient, rows);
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
