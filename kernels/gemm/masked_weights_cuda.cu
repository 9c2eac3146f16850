#include "kernels/common/cuda/fail.cuh"
#include "kernels/gemm/masked_tile.cuh"

namespace myop::kernels::gemm::masked {
namespace {

constexpr int kCheckedVectors = 4;  // by a thread
constexpr int kCheckedPerBlock = 4 * kCheckedVectors * kBlockSize;

// This also brings the table into L2.
__device__ __forceinline__ bool part_is_valid(const IndexCheckArgs& table, unsigned block) {
  const auto* entries = static_cast<const int32_t*>(table.values.data);
  const auto minimum = static_cast<int32_t>(table.minimum);
  int32_t lowest = minimum;
  int32_t highest = minimum;
  MYOP_UNROLL
  for (int i = 0; i < kCheckedVectors; ++i) {
    const int64_t first = int64_t{block} * kCheckedPerBlock + 4 * (i * kBlockSize + threadIdx.x);
    const int4 four = first + 4 <= table.count ? __ldg(reinterpret_cast<const int4*>(entries + first))
                                               : int4{minimum, minimum, minimum, minimum};
    lowest = min(lowest, min(min(four.x, four.y), min(four.z, four.w)));
    highest = max(highest, max(max(four.x, four.y), max(four.z, four.w)));
  }
  if (block == 0 && threadIdx.x < table.count % 4) {
    const int32_t last = entries[table.count - 1 - threadIdx.x];
    lowest = min(lowest, last), highest = max(highest, last);
  }
  return lowest >= minimum && highest < table.limit;
}

// The blocks after `packing_blocks` check the table. Otherwise a thread takes one vector of inputs of one
// column, and its neighbours what lies next in the weights.
template <class T, Layout kLayout>
__global__ void pack_weights_kernel(const Problem problem, const Weights weights, const PackedWeights packed,
                                    unsigned blocks_per_tile, unsigned packing_blocks,
                                    const __grid_constant__ Message message) {
  ptx::launch_dependents();
  if (blockIdx.x >= packing_blocks) {
    if (!part_is_valid(problem.table, blockIdx.x - packing_blocks)) fail(message);
    return;
  }
  constexpr int kVector = kVectorSize<T>;
  constexpr int kVectors = step_vectors(kLayout);
  const unsigned tile = blockIdx.x / blocks_per_tile;
  const int columns = packed.columns;
  const int item = static_cast<int>(blockIdx.x % blocks_per_tile * kBlockSize + threadIdx.x);
  if (item >= columns * kVectors) return;
  const bool by_inputs = weights.input_stride == 1;
  const int column = by_inputs ? item / kVectors : item / kQuad % columns;
  const int vector = by_inputs ? item % kVectors : item / kQuad / columns * kQuad + item % kQuad;

  const int input = (static_cast<int>(tile % packed.steps) * kVectors + vector) * kVector;
  const int tap = static_cast<int>(tile / packed.steps % problem.taps);
  const int across = static_cast<int>(tile / packed.steps / problem.taps);
  const int output = across % packed.column_tiles * columns +
                     (kLayout == Layout::kSimt ? column : output_in_column(column, output_width<T>(columns)));
  const int wanted =
      output < problem.channels.outputs ? static_cast<int>(problem.channels.inputs) - input : 0;
  const T* first =
      static_cast<const T*>(weights.data) + weights.offset(across / packed.column_tiles, output, input, tap);

  if constexpr (kLayout == Layout::kSimt) {
    auto* to =
        static_cast<Acc<T>*>(packed.tiles) + (int64_t{tile} * kVectors + vector) * kVector * columns + column;
    MYOP_UNROLL
    for (int i = 0; i < kVector; ++i)
      to[i * columns] = load_pack_if<1>(i < wanted, first, i * weights.input_stride)[0];
  } else {
    Vector words = by_inputs && problem.channels.inputs % kVector == 0
                       ? load_vector_if(wanted > 0, first)
                       : load_strided(first, wanted, weights.input_stride);
    MYOP_UNROLL
    for (uint32_t& word : words.words) word = rounded_word<T>(word);
    Vector* to = static_cast<Vector*>(packed.tiles) + int64_t{tile} * columns * kVectors;
    if constexpr (kLayout == Layout::kFragments) {
      to[column * kQuad + vector] = words;
    } else {
      MYOP_UNROLL
      for (int i = 0; i < 4; ++i)
        to[tile_chunk(column, vector / kQuad * 4 + i)].words[vector % kQuad] = words.words[i];
    }
  }
}

}  // namespace

PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights, Layout layout,
                           int columns) {
  PackedWeights packed{nullptr, columns,
                       static_cast<int>(ceil_div<int64_t>(problem.channels.outputs, columns)),
                       ceil_div(problem.vectors, step_vectors(layout))};
  const int64_t tiles = problem.channels.groups * packed.column_tiles * problem.taps * packed.steps;
  const int vectors = columns * step_vectors(layout);
  const unsigned blocks_per_tile = blocks_for(vectors, kBlockSize);
  const auto launch = [&](auto kernel, int growth) {
    packed.tiles = cuda.workspace.take<Vector>(tiles * vectors * growth);
    const unsigned packing_blocks = blocks_for(tiles * blocks_per_tile, 1);
    kernel<<<blocks_for(packing_blocks + ceil_div<int64_t>(problem.table.count, kCheckedPerBlock), 1),
             kBlockSize, 0, cuda.stream>>>(problem, weights, packed, blocks_per_tile, packing_blocks,
                                           Message(problem.table.message));
  };
  if (layout == Layout::kSimt) {
    dispatch_floating(problem.dtype, [&]<class T>() {
      launch(pack_weights_kernel<T, Layout::kSimt>, sizeof(Acc<T>) / sizeof(T));
    });
  } else {
    dispatch_tensor_core_type(problem.dtype, [&]<class T>() {
      launch(layout == Layout::kMainloop ? pack_weights_kernel<T, Layout::kMainloop>
                                         : pack_weights_kernel<T, Layout::kFragments>,
             1);
    });
  }
  return packed;
}

}  // namespace myop::kernels::gemm::masked
