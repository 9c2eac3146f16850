#include "kernels/gemm/packed_weights.cuh"

namespace myop::kernels::gemm {
namespace {

// A chunk to a thread.
template <class T>
__global__ void pack_weights_kernel(const Problem problem, const Weights weights, const PackedWeights packed,
                                    int64_t chunks) {
  int64_t rest = global_thread();
  if (rest >= chunks) return;
  const auto split_off = [&](int count) {
    const int64_t whole = rest;
    rest /= count;
    return static_cast<int>(whole - rest * count);
  };
  // Neighbouring threads take the taps of the same inputs, which are neighbours in a contiguous filter.
  const KOrder& order = packed.order;
  const int chunk = split_off(kStepChunks);
  const int tap_step = split_off(order.tap_steps);
  const int column = split_off(packed.columns);
  const int input_block = split_off(order.input_blocks);
  const int64_t tile = (rest * order.input_blocks + input_block) * order.tap_steps + tap_step;
  const int output =
      split_off(packed.column_tiles) * packed.columns + output_in_column(column, kVectorSize<T>);
  const int64_t group = rest;

  constexpr int kPerWord = 4 / sizeof(T);
  const Channels& channels = problem.channels;
  Vector words;
  MYOP_UNROLL
  for (int lane = 0; lane < kQuad; ++lane) {
    const int tap = order.tap(tap_step, lane);
    const int input = (input_block * order.block_vectors() + order.vector(lane, chunk / 4)) * kVectorSize<T> +
                      chunk % 4 * kPerWord;
    const T* first = static_cast<const T*>(weights.data) + weights.offset(group, output, input, tap);
    const int wanted = output < channels.outputs && tap < problem.taps ? channels.inputs - input : 0;
    words.words[lane] =
        rounded_word<T>(load_strided(first, min(wanted, kPerWord), weights.input_stride).words[0]);
  }
  packed.tiles[tile * packed.columns * kStepChunks + tile_chunk(column, chunk)] = words;
}

// Wide tiles are more efficient, but may leave columns or multiprocessors empty.
int choose_columns(Cuda cuda, const Problem& problem, int64_t row_tiles) {
  const int64_t at_once = multiprocessors();
  const auto cost = [&](int columns) {
    const int tile_time = columns == 64 ? 7 : columns == 128 ? 10 : 18;
    return ceil_div(row_tiles * ceil_div<int64_t>(problem.channels.outputs, columns), at_once) * tile_time;
  };
  const bool fits = TileShape<float, 1, 128>::shared_bytes(problem.taps) <= shared_memory_limit();
  const int columns = fits && cost(128) < cost(64) ? 128 : 64;
  // A block of 256 has its multiprocessor to itself, so nothing hides its prologue and its epilogue.
  constexpr int64_t kMinStepsAlone = 24;
  const bool widest = KOrder(problem).steps() >= kMinStepsAlone && cost(256) < cost(columns) &&
                      tensor_cores(cuda) == TensorCores::kWgmma;
  return widest ? 256 : columns;
}

int choose_splits(const KOrder& order, int64_t tiles) {
  constexpr int64_t kBlocksPerSm = 2;
  constexpr int64_t kMinSteps = 8;  // that repay a block's start, or a launch
  const int64_t splits = std::min<int64_t>(
      {kBlocksPerSm * multiprocessors() / tiles, order.steps() / kMinSteps, order.input_blocks});
  return splits > 1 && order.steps() - order.steps() / splits > 2 * kMinSteps ? static_cast<int>(splits) : 1;
}

// Its one property tells the host how the code for this device was compiled.
__global__ void __launch_bounds__(kHasWgmma ? kWarpgroupSize : kWarpSize) probe_kernel() {}

}  // namespace

TensorCores tensor_cores(Cuda) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe_kernel));
  if (attributes.ptxVersion < 80) return TensorCores::kNone;
  return attributes.maxThreadsPerBlock == kWarpgroupSize ? TensorCores::kWgmma : TensorCores::kMmaSync;
}

PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights) {
  const int64_t row_tiles = ceil_div<int64_t>(problem.rows, kTileRows) * problem.channels.groups;
  const int columns = choose_columns(cuda, problem, row_tiles);
  const int64_t tiles = row_tiles * ceil_div<int64_t>(problem.channels.outputs, columns);
  return pack_weights(cuda, problem, weights, columns,
                      columns == kSplitKColumns ? choose_splits(KOrder(problem), tiles) : 1);
}

PackedWeights pack_weights(Cuda cuda, const Problem& problem, const Weights& weights, int columns,
                           int splits) {
  const int64_t groups = problem.channels.groups;
  PackedWeights packed{KOrder(problem),
                       columns,
                       static_cast<int>(ceil_div<int64_t>(problem.channels.outputs, columns)),
                       {.splits = 1}};
  const int group_size = packed.column_tiles * columns;
  if (splits > 1)
    packed.split_k = {nullptr, splits, group_size, static_cast<int>(groups) * group_size,
                      static_cast<int>(problem.rows)};

  const int64_t chunks = groups * group_size * packed.order.steps() * kStepChunks;
  packed.tiles = cuda.workspace.take<Vector>(chunks + packed.split_k.size() / kVectorSize<float>);
  packed.split_k.partials = reinterpret_cast<float*>(packed.tiles + chunks);
  dispatch_tensor_core_type(problem.dtype, [&]<class T>() {
    pack_weights_kernel<T>
        <<<blocks_for(chunks, kBlockSize), kBlockSize, 0, cuda.stream>>>(problem, weights, packed, chunks);
  });
  return packed;
}

}  // namespace myop::kernels::gemm
