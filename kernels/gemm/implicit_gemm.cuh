// An output-stationary implicit GEMM on tensor cores: rows by (taps x inputs), times the packed weights. It
// gives a convolution's result, and with the gather reversed the gradient to its input.
#pragma once

#include "kernels/gemm/packed_weights.cuh"

namespace myop::kernels::gemm {

// The prologue. The row after the last tap gets empty entries, for the lanes that a step has to spare.
template <class T, class Shape, class Gather>
__device__ __forceinline__ void load_entries(const Problem& problem, const Gather& gather, int64_t first_row,
                                             uint32_t row_bytes, typename Shape::Shared& shared) {
  static_assert(Shape::kThreads % kTileRows == 0);
  const int taps = problem.taps;
  const int own = threadIdx.x % kTileRows;
  const bool real = first_row + own < problem.rows;
  const auto row = gather.row(real ? first_row + own : first_row);
  GatherEntry* entries = shared.entries[0] + own;
  int first = taps;
  int last = -1;
  const auto keep = [&](int tap, int32_t source_row, float scale) {
    entries[tap * kTileRows] = GatherEntry::of<T>(source_row, row_bytes, scale);
    first = min(first, source_row >= 0 ? tap : taps);
    last = max(last, source_row >= 0 ? tap : -1);
  };
  if (threadIdx.x == 0) shared.first_tap = taps, shared.last_tap = -1;
  __syncthreads();
  gather.for_each_entry(row, keep, threadIdx.x / kTileRows, Shape::kThreads / kTileRows);
  if (threadIdx.x < kTileRows) {
    entries[taps * kTileRows] = GatherEntry::none();
    shared.targets[own] = real ? gather.target_offset(row) : -1;
  }
#if __CUDA_ARCH__ >= 800
  first = __reduce_min_sync(kFullMask, first);
  last = __reduce_max_sync(kFullMask, last);
#endif
  if (threadIdx.x % kWarpSize == 0) atomicMin(&shared.first_tap, first), atomicMax(&shared.last_tap, last);
  __syncthreads();
}

// Adds the bias, and stores.
template <class T, class Shape, bool kStrided>
__device__ __forceinline__ void epilogue(const Problem& problem, const T* all_bias,
                                         const Accumulators<Shape::kRows, Shape::kColumns>& acc,
                                         const int64_t* targets, int64_t group, int first_output) {
  constexpr int kVector = kVectorSize<T>;
  const int64_t channel_stride = problem.target_channel_stride;
  int64_t offsets[Shape::kRows];
  MYOP_UNROLL
  for (int row = 0; row < Shape::kRows; ++row) offsets[row] = targets[8 * row];
  MYOP_UNROLL
  for (int v = 0; v < Shape::kColumns / kQuad / kVector; ++v) {
    const int output = first_output + (v * kQuad + threadIdx.x % kQuad) * kVector;
    const int wanted = static_cast<int>(problem.channels.outputs) - output;
    if (wanted <= 0) break;
    const int64_t channel = group * problem.channels.outputs + output;
    T* start = kStrided ? problem.target_channel<T>(channel) : problem.target_channel<T>(0) + channel;
    Pack<T, kVector> bias{};
    if (all_bias != nullptr) {
      const T* first = all_bias + channel;
      bias = unpack<T, kVector>(
          bit_cast<uint4>(kStrided ? load_strided(first, wanted, 1) : load_vector_if(true, first)));
    }
    MYOP_UNROLL
    for (int row = 0; row < Shape::kRows; ++row) {
      if (offsets[row] < 0) continue;
      Pack<T, kVector> values;
      MYOP_UNROLL
      for (int i = 0; i < kVector; ++i) values[i] = acc.at(row, (v * kVector + i) / 2, i % 2) + bias[i];
      T* to = start + offsets[row];
      if constexpr (kStrided) {
        MYOP_UNROLL
        for (int i = 0; i < kVector; ++i, to += channel_stride) {
          if (i < wanted) *to = cast<T>(values[i]);
        }
      } else {
        store_pack(to, values);
      }
    }
  }
}

template <class T, class Shape, class Gather>
__device__ __forceinline__ void implicit_gemm_tile(const Problem& problem, const Gather& gather,
                                                   const PackedWeights& weights, const T* bias,
                                                   uint32_t row_bytes, bool strided_target) {
  const KOrder& order = weights.order;
  // The blocks that read the same rows run together.
  const unsigned tiles_across = weights.column_tiles * static_cast<unsigned>(problem.channels.groups);
  const unsigned across = blockIdx.x % tiles_across;
  const int64_t group = across / weights.column_tiles;

  const typename Shape::Loop mainloop;
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(shared_array<char>() + Shape::Loop::kSharedBytes);
  load_entries<T, Shape>(problem, gather, int64_t{blockIdx.x / tiles_across} * kTileRows, row_bytes, shared);

  // Near the edge of a dilated layer, whole rows of taps lie in the padding.
  const int first_step = order.step_of(shared.first_tap);
  const int live_steps = shared.last_tap < 0 ? 0 : order.step_of(shared.last_tap) + 1 - first_step;
  constexpr int kTileChunks = Shape::kColumns * kStepChunks;
  const int splits = Shape::kColumns == kSplitKColumns ? weights.split_k.splits : 1;
  const int first_block = splits == 1 ? 0 : blockIdx.y * order.input_blocks / splits;
  const int end_block = splits == 1 ? order.input_blocks : (blockIdx.y + 1) * order.input_blocks / splits;
  int tile = first_block * order.tap_steps + first_step;
  int tiles_left = live_steps;
  const auto next_tile = [&] {
    const Vector* next = weights.tiles + (across * order.steps() + tile++) * kTileChunks;
    if (--tiles_left == 0) tiles_left = live_steps, tile += order.tap_steps - live_steps;
    return next;
  };

  // Odd rows load their vectors in the other order. Otherwise all rows would meet in the same half of L1's
  // banks.
  const int lane = threadIdx.x % kQuad;
  const int swapped = keep_in_register(threadIdx.x / kQuad % 2);
  const int first_row = threadIdx.x / kWarpSize * 8 * Shape::kRows + threadIdx.x % kWarpSize / kQuad;
  const Vector* source = problem.source + (group * order.input_blocks + first_block) * order.block_vectors();
  const uint32_t own_bytes[2] = {keep_in_register(order.vector(lane, swapped) * sizeof(Vector)),
                                 keep_in_register(order.vector(lane, 1 - swapped) * sizeof(Vector))};
  const int first_tap = order.tap(first_step, lane);
  const uint32_t first_entry = keep_in_register(ptx::shared_address(shared.entries[0] + first_row));
  int tap = first_tap;
  int taps_left = live_steps;

  Vector vectors[Shape::kRows][2];
  uint32_t scales[Shape::kRows];
  const auto fetch = [&] {
    const GatherEntry* entries = static_cast<const GatherEntry*>(__cvta_shared_to_generic(first_entry)) +
                                 min(tap, problem.taps) * kTileRows;
    MYOP_UNROLL
    for (int row = 0; row < Shape::kRows; ++row) {
      const GatherEntry entry = entries[8 * row];
      vectors[row][0] = entry.load(source, own_bytes[0]);
      vectors[row][1] = entry.load(source, own_bytes[1]);
      scales[row] = entry.scale;
    }
    tap += order.tap(1, 0);
    if (--taps_left == 0) {
      taps_left = live_steps;
      tap = first_tap;
      source += order.block_vectors();
    }
  };
  const auto take = [&](FragmentA<Shape::kRows>& words) {
    MYOP_UNROLL
    for (int row = 0; row < Shape::kRows; ++row) {
      MYOP_UNROLL
      for (int i = 0; i < kStepChunks; ++i) {
        const uint32_t word =
            swapped ? vectors[row][1 - i / 4].words[i % 4] : vectors[row][i / 4].words[i % 4];
        words[row][i] = operand_word<T, Gather::kScaled>(word, scales[row]);
      }
    }
  };

  Accumulators<Shape::kRows, Shape::kColumns> acc;
  mainloop.run(acc, live_steps * (end_block - first_block), next_tile, fetch, take);
  if constexpr (Shape::kColumns == kSplitKColumns) {
    if (splits > 1) {
      return store_partials<T>(weights.split_k, acc, blockIdx.x / tiles_across * kTileRows + first_row,
                               across * kSplitKColumns);
    }
  }
  const int first_output = blockIdx.x % weights.column_tiles * Shape::kColumns;
  if (strided_target) {
    epilogue<T, Shape, true>(problem, bias, acc, shared.targets + first_row, group, first_output);
  } else {
    epilogue<T, Shape, false>(problem, bias, acc, shared.targets + first_row, group, first_output);
  }
}

// The parameters stay apart. From one struct the compiler loads them again in every step, and no longer keeps
// the loop's counters in uniform registers.
template <class T, class Shape, class Gather>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    implicit_gemm_kernel(const Problem problem, const Gather gather, const PackedWeights weights,
                         const T* bias, uint32_t row_bytes, bool strided_target) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Shape::kIsUsed)
    return implicit_gemm_tile<T, Shape>(problem, gather, weights, bias, row_bytes, strided_target);
#endif
  __trap();
}

template <class Shape, class T, class Gather>
void launch_implicit_gemm(Cuda cuda, const Problem& problem, const Gather& gather,
                          const PackedWeights& weights, const T* bias) {
  const int64_t tiles =
      ceil_div<int64_t>(problem.rows, kTileRows) * weights.column_tiles * problem.channels.groups;
  const auto kernel = implicit_gemm_kernel<T, Shape, Gather>;
  allow_shared_memory(kernel, std::min(Shape::shared_bytes(kMaxTaps), shared_memory_limit()));
  const SplitK& split_k = weights.split_k;
  kernel<<<dim3(blocks_for(tiles, 1), split_k.splits), Shape::kThreads, Shape::shared_bytes(problem.taps),
           cuda.stream>>>(problem, gather, weights, bias, problem.row_bytes(), problem.has_strided_target());
  if (split_k.splits == 1) return;
  split_k_reduce_kernel<<<blocks_for(split_k.rows * split_k.row_size / 4, kBlockSize), kBlockSize, 0,
                          cuda.stream>>>(problem, gather, split_k, bias);
}

// `bias` may be null, and is otherwise aligned.
template <class Gather>
void implicit_gemm(Cuda cuda, const Problem& problem, const Gather& gather, PackedWeights weights,
                   const void* bias) {
  if (weights.split_k.splits > 1) weights.split_k.rows = static_cast<int>(problem.rows);
  dispatch_gather_type<Gather>(problem.dtype, [&]<class T>() {
    const auto launch = [&]<class Shape>(Shape) {
      launch_implicit_gemm<Shape>(cuda, problem, gather, weights, static_cast<const T*>(bias));
    };
    if (weights.columns == 64) return launch(TileShape<T, 1, 64>());
    if (weights.columns == 256) return launch(TileShape<T, 2, 256>());
    if (tensor_cores(cuda) == TensorCores::kMmaSync) return launch(TileShape<T, 1, 128>());
    launch(TileShape<T, 2, 128>());
  });
}

}  // namespace myop::kernels::gemm
